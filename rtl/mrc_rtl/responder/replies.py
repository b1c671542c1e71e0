"""The entries that the responder queues for the commit stage, and the steps that answer."""

from typing import Any

from amaranth.hdl import Module, Mux, Signal

from mrc_rtl.descriptors import Reason, Syndrome
from mrc_rtl.lib.block import assign, copy, held
from mrc_rtl.lib.sequencer import Sequencer
from mrc_rtl.responder.pending import Kind
from mrc_rtl.responder.sack_bitmap import SackBitmap


class Replies:
    """An event ends in SLICE for a SACK, in ACK with a `syndrome`, or in NACK with a `reason`."""

    def __init__(
        self, m: Module, engine: Sequencer, port: Any, packet: Any, options: Any, now: Signal
    ) -> None:
        self._m, self._engine, self._port = m, engine, port
        self._packet, self._options = packet, options
        self.entry = held(m, port.payload, "entry")
        self.syndrome = Signal(8, reset_less=True)
        self.reason = Signal(8, reset_less=True)
        self.always_ack = Signal()
        self.repeat = Signal()
        bth = packet.transport
        endpoint = self.entry.kind == Kind.ENDPOINT_ANSWER
        m.d.sync += [port.valid.eq(0), self.entry.plane.eq(packet.plane)]
        # An entry is pushed no later than its event commits, so these still hold.
        m.d.comb += assign(
            self.entry,
            context=engine.context,
            admitted=now,
            entropy=packet.entropy,
            rtx=bth.rtx,
            tx_timestamp=bth.tx_timestamp,
            add_service_time=(options.service_time | endpoint) & ~bth.tsr,
            penalty=options.penalty,
            repeat=self.repeat,
        )
        with m.If(engine.load):
            m.d.sync += self.repeat.eq(0)

    def push(self, kind: Any, psn: Any = 0) -> None:
        self._m.d.sync += [self._port.valid.eq(1), *assign(self.entry, kind=kind, psn=psn)]

    def steps(self, bitmap: SackBitmap, probe: Any) -> None:
        m, s, packet, body = self._m, self._engine.s, self._packet, self.entry.body
        bth = packet.transport
        bitmap.slice_steps(then="SACK")
        with m.State("SACK"):
            self.push(Kind.SACK, Mux(probe, 0, s.cack_psn))
            m.d.sync += assign(
                body.sack,
                m=packet.ce,
                pr=probe,
                ack_psn_offset=Mux(probe, bth.ext.probe.probe_id, bth.psn - s.cack_psn),
                mpr=Mux(self._options.dynamic_mpr, self._options.mpr, 0),
                rcvd_bytes=s.rcvd_bytes[8:] + s.rcvd_bytes[:8].any(),
            )
            m.d.sync += copy(body.sack, s, ("cack_psn", "ooo_count"))
            m.d.sync += copy(body.sack, bitmap, ("sack_offset", "sack_bitmap"))
            m.d.sync += [s.trigger_cnt.eq(0), self.syndrome.eq(Syndrome.ACK)]
            m.next = "ACK"
        with m.State("ACK"):
            with m.If(s.ack_owed | self.always_ack):
                self.push(Kind.ACK, s.cack_psn)
            m.d.sync += [*assign(body.ack, syndrome=Syndrome.ACK, msn=s.msn), s.ack_owed.eq(0)]
            with m.If(self.syndrome == Syndrome.ACK):
                self._engine.finish()
            with m.Else():
                m.next = "NAK"
        with m.State("NAK"):
            self.push(Kind.ACK, bth.psn)
            m.d.sync += body.ack.syndrome.eq(self.syndrome)
            m.next = "FAIL"
        with m.State("NACK"):
            trimmed = self.reason.matches(Reason.TRIMMED, Reason.TRIMMED_LASTHOP)
            self.push(Kind.NACK, bth.psn)
            m.d.sync += assign(
                body.nack, reason=self.reason, udp_length=Mux(trimmed, packet.udp_length, 0)
            )
            self._engine.finish()
