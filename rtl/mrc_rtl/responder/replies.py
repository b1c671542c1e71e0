"""The entries that the responder queues for the commit stage."""

from amaranth.hdl import Module, Mux, Signal, Value, ValueLike
from amaranth.lib import stream

from mrc_driver.config import NicConfig
from mrc_rtl.descriptors import Opcode
from mrc_rtl.lib.block import Struct, assign, copy
from mrc_rtl.responder.pending import Kind
from mrc_rtl.responder.sack_bitmap import SackBitmap
from mrc_rtl.responder.stash import Stash


class Replies:
    """Fills each entry in the cycle after its `push`, from the state as that step has left it.

    That is no later than the event's write-back, so its packet is still there.
    """

    def __init__(self, m: Module, port: stream.Interface) -> None:
        self._m, self._port, self._entry = m, port, port.payload
        self._kind = Signal(4, name="pushed_kind", reset_less=True)
        self._code = Signal(8, name="pushed_code", reset_less=True)
        self._of_window = Signal(name="pushed_cack", reset_less=True)
        m.d.sync += port.valid.eq(0)
        m.d.comb += assign(self._entry, kind=self._kind, code=self._code)

    def push(self, kind: ValueLike, code: ValueLike | None = None, *, cack: bool = False) -> None:
        """With `cack` the entry's PSN is cack_psn, and otherwise that of its packet."""
        m = self._m
        m.d.sync += [self._port.valid.eq(1), self._kind.eq(kind), self._of_window.eq(cack)]
        if code is not None:
            m.d.sync += self._code.eq(code)

    def fill(
        self,
        config: NicConfig,
        packet: Struct,
        options: Struct,
        asked: Struct,
        bitmap: SackBitmap,
        stash: Stash,
        rcvd_bytes: Value,
    ) -> None:
        """`asked` is the argument of SEND_ENDPOINT."""
        m, entry, bth, window = self._m, self._entry, packet.transport, bitmap.final
        reply, receive, endpoint = entry.body.reply, entry.body.receive, entry.body.endpoint
        probe, answer = bth.opcode == Opcode.PROBE, self._kind[2:] == Kind.ENDPOINT_ANSWER >> 2
        m.d.comb += assign(
            entry,
            psn=Mux(self._of_window, window.cack_psn, bth.psn),
            plane=packet.plane,
            entropy=packet.entropy,  # 7.5.2.3
            rtx=bth.rtx,
            tx_timestamp=bth.tx_timestamp,
            # 7.5.5.8: unless the timestamp's unit is the requestor's own.
            add_service_time=(options.service_time | answer) & ~bth.tsr,
            penalty=options.penalty,
        )
        # Later members are narrower, and leave the rest as it is: zeros would take gates.
        m.d.comb += endpoint.eq(asked)
        with m.If(answer):
            m.d.comb += copy(endpoint, bth.ext.endpoint, ("op", "port_status_mask"))
            m.d.comb += assign(endpoint, dest_ip=packet.source_ip, dest_mac=packet.source_mac)
            m.d.comb += assign(endpoint, ipv6=packet.ipv6, id=bth.psn)
        with m.Elif(self._kind[2:] == Kind.ENDPOINT_SEND >> 2):
            ev = asked.ev[: (config.evs - 1).bit_length()]
            m.d.comb += entry.plane.eq(ev[(config.evs_per_plane - 1).bit_length() :])
        with m.Elif(self._kind[2:] == Kind.RECEIVE >> 2):
            m.d.comb += assign(receive, cq=options.cq, index=stash.s.receives_taken)
            m.d.comb += [*copy(receive, stash.first, ("value", "length"))]
            m.d.comb += entry.psn.eq(stash.first.psn)
        with m.Else():
            m.d.comb += copy(reply, window, ("ooo_count", "msn"))
            m.d.comb += copy(reply, bitmap, ("sack_offset", "sack_bitmap"))
            m.d.comb += assign(
                reply,
                m=packet.ce,
                pr=probe,
                ack_psn_offset=Mux(probe, bth.ext.probe.probe_id, bth.psn - window.cack_psn),
                mpr=Mux(options.dynamic_mpr, options.mpr, 0),  # 7.5.4
                rcvd_bytes=rcvd_bytes[8:] + rcvd_bytes[:8].any(),  # 7.5.5.4: rounded up
                udp_length=packet.udp_length,
            )
        with m.If(self._port.valid & (self._kind == Kind.RECEIVE)):
            m.d.sync += stash.s.receives_taken.eq(stash.s.receives_taken + 1)
