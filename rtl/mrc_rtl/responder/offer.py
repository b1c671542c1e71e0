"""The packet that the commit stage offers to the router."""

from amaranth.hdl import Module, Mux, Value, ValueLike
from amaranth.lib import stream

from mrc_driver.config import NicConfig
from mrc_rtl.descriptors import ECN_CAPABLE, ENDPOINT_QP, Opcode, Reason
from mrc_rtl.lib.block import Declared, Struct, assign, copy, field
from mrc_rtl.lib.contracts import expect
from mrc_rtl.responder.pending import SACKED, Kind

_PENALTY = ("rcv_cwnd_pen", "restore_cwnd")
_OPCODES = {
    Kind.SACK: Opcode.SACK,
    Kind.ACK: Opcode.ACK,
    Kind.NACK: Opcode.NACK,
    Kind.ENDPOINT_SEND: Opcode.ENDPOINT_REQUEST,
    Kind.ENDPOINT_ANSWER: Opcode.ENDPOINT_RESPONSE,
}


class Chosen(Declared):
    """What the commit stage adds to an entry to make a packet of it."""

    kind = field(4)
    has_qp = field()  # its addresses are those of `context`
    context = field(lambda config: range(config.qps))
    profile = field(lambda config: range(config.profiles))
    ev = field(lambda config: range(config.evs))
    plane = field(lambda config: range(config.planes))
    psn = field(24)
    code = field(8)  # an ACK's syndrome, or a NACK's reason
    msn = field(24)
    timestamp = field(16)
    rcv_cwnd_pen = field(7)
    restore_cwnd = field()
    dscp = field(6)
    ecn_capable = field()


class Offer:
    """Most fields come straight from the entry, which must stay until the packet is taken.

    A transport ACK needs only `chosen`, so the next entry can begin while it waits.
    """

    def __init__(
        self, m: Module, config: NicConfig, port: stream.Interface, entry: Struct, asked: Struct
    ) -> None:
        """`asked` is the argument of SEND_ENDPOINT."""
        self._m, self._port = m, port
        self.chosen = x = Chosen("offer", config)
        out, reply, ask = port.payload, entry.body.reply, entry.body.endpoint
        bth, ext = out.packet.transport, out.packet.transport.ext
        asking = x.kind == Kind.ENDPOINT_SEND
        with m.If(port.ready):
            m.d.sync += port.valid.eq(0)
        m.d.comb += copy(out, x, ("has_qp", "context", "profile", "ev"))
        m.d.comb += assign(out, has_ev=x.has_qp | asking, has_peer_sid=asked.has_peer_sid)
        m.d.comb += copy(out.packet, ask, ("dest_ip", "dest_mac", "ipv6"))
        m.d.comb += assign(
            out.packet,
            plane=x.plane,
            entropy=entry.entropy,
            outer_dest=asked.peer_sid,
            dscp=x.dscp,
            ecn=Mux(x.ecn_capable, ECN_CAPABLE, 0),
        )
        m.d.comb += assign(bth, dest_qp=ENDPOINT_QP, psn=x.psn, ts=asking, tx_timestamp=x.timestamp)

        # The other headers are shorter, and leave the rest of this one as it is.
        m.d.comb += [*copy(ext.sack, reply, SACKED), *copy(ext.sack, x, _PENALTY)]
        m.d.comb += assign(ext.sack, entropy=entry.entropy, cack_psn=entry.psn)
        with m.Switch(x.kind):
            for kind, opcode in _OPCODES.items():
                with m.Case(kind):
                    m.d.comb += bth.opcode.eq(opcode)
        with m.If(x.kind[3]):
            m.d.comb += copy(ext.endpoint, ask, ("op", "port_status_mask"))
        with m.Elif(x.kind[:2] == Kind.ACK):
            m.d.comb += assign(ext.ack, syndrome=x.code, msn=x.msn)
        with m.Else():
            m.d.comb += bth.rtx.eq(entry.rtx)  # 7.5.2.3, 7.5.3
            with m.If(x.kind[:2] == Kind.NACK):
                # 7.5.5.6: the length that a trimmed packet had.
                trimmed = x.code.matches(Reason.TRIMMED, Reason.TRIMMED_LASTHOP)
                m.d.comb += assign(ext.nack, reason=x.code, entropy=entry.entropy)
                m.d.comb += assign(
                    ext.nack, nack_psn=entry.psn, udp_length=Mux(trimmed, reply.udp_length, 0)
                )
        self.needs_entry: Value = port.valid & (x.kind != Kind.ACK)

    def prepare(self, values: Chosen) -> None:
        """Keep `values` ready for `make`."""
        with self._m.If(~self._port.valid):
            self._m.d.sync += self.chosen.flat.eq(values.flat)

    def make(self, routed: ValueLike) -> None:
        expect(self._m, ~self._port.valid, "a reply overwrites the one before it")
        self._m.d.sync += self._port.valid.eq(routed)
