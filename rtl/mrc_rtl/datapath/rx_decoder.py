"""Descriptors from received headers, for all lanes."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from mrc_rtl.datapath import headers as h
from mrc_rtl.datapath.headers import cut, size, view
from mrc_rtl.datapath.rx_checker import PARSED
from mrc_rtl.descriptors import RX_PACKET, Opcode, Trim
from mrc_rtl.lib.bits import named

ARRIVAL = data.StructLayout({"parsed": PARSED, "plane": 3})


class PacketDecoder(wiring.Component):  # type: ignore[type-arg]
    """Decode the extension headers of requests, or else of responses. Unused fields are zero.

    Latency: 1 cycle. Throughput: 1 per cycle. `o.ready` reaches `i.ready` combinationally.
    """

    ev_swap: Signal
    i: Any
    o: Any

    def __init__(self, *, responses: bool) -> None:
        self._responses = responses
        super().__init__(
            {
                "ev_swap": In(1),
                "i": In(stream.Signature(ARRIVAL)),
                "o": Out(stream.Signature(RX_PACKET)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        parsed = self.i.payload.parsed
        fields = parsed.fields
        packet: Any = Signal(RX_PACKET)
        label, port = fields.label, fields.source_port
        _copy(m, packet, fields, "source_mac", "ipv6", "source_ip", "ce", "udp_length")
        _copy(m, packet, parsed, "trim", "payload_length")
        _copy(m, packet.transport, fields, "opcode", "dest_qp", "psn", "ack_req", "rtx")
        m.d.comb += [
            packet.plane.eq(self.i.payload.plane),
            packet.entropy.eq(Mux(self.ev_swap, Cat(label, port), Cat(port, label))),
        ]
        if self._responses:
            _decode_response(m, packet.transport, fields)
        else:
            stamped = _decode_request(m, packet.transport, fields)
            # A timestamp that a trim cut off is echoed as 0, so no service time may be added.
            cut_off = ~stamped & (fields.ts | (fields.opcode == Opcode.PROBE))
            with m.If(cut_off & parsed.trim.matches(Trim.TRIMMED, Trim.LASTHOP)):
                m.d.comb += packet.transport.tsr.eq(1)

        held = Signal(RX_PACKET, reset_less=True)
        m.d.comb += [self.i.ready.eq(self.o.ready | ~self.o.valid), self.o.payload.eq(held)]
        with m.If(self.i.ready):
            m.d.sync += [self.o.valid.eq(self.i.valid), held.eq(packet)]
        return m


def _copy(m: Module, target: Any, source: Any, *names: str) -> None:
    """Copy the named fields, or else all that the two layouts share."""
    shared = [name for name, _ in target.shape() if name in source.shape().members]
    m.d.comb += [target[name].eq(source[name]) for name in names or shared]


def _decode_request(m: Module, transport: Any, fields: Any) -> Signal:
    """Returns whether it has a timestamp."""
    wire, ext = fields.extension, transport.ext
    tseth = Signal(h.TSETH.size)
    places = (size(h.METH, h.TSETH), size(h.METH))
    rest = named(m, Mux(fields.ts, *(cut(wire, at, size(h.RETH, h.IMMDT)) for at in places)))
    with m.If(h.is_write(fields.opcode)):
        _copy(m, ext.write, view(h.METH, wire))
        _copy(m, ext.write, view(h.RETH, rest))
        with m.If(h.has_immediate(fields.opcode)):
            _copy(m, ext.write, view(h.IMMDT, rest, size(h.RETH)))
        with m.If(fields.ts):
            m.d.comb += tseth.eq(view(h.TSETH, wire, size(h.METH)))
    for opcode, header, target in (
        (Opcode.PROBE, h.PETH, ext.probe),
        (Opcode.ENDPOINT_REQUEST, h.ERTH, ext.endpoint),
    ):
        with m.Elif(fields.opcode == opcode):
            _copy(m, target, view(header, wire))
            m.d.comb += tseth.eq(view(header, wire).tseth)
    stamp = view(h.TSETH, tseth)
    stamped = named(m, stamp.ftype == h.FTYPE_TIMESTAMP)
    with m.If(stamped):
        m.d.comb += transport.ts.eq(1)
        _copy(m, transport, stamp, "tsr", "tx_timestamp")
    return stamped


def _decode_response(m: Module, transport: Any, fields: Any) -> None:
    wire, ext = fields.extension, transport.ext
    with m.Switch(fields.opcode):
        with m.Case(Opcode.ACK):
            _copy(m, ext.ack, view(h.AETH, wire))
        for opcode, header, target in (
            (Opcode.SACK, h.SETH, ext.sack),
            (Opcode.NACK, h.NETH, ext.nack),
            (Opcode.ENDPOINT_RESPONSE, h.EETH, ext.endpoint),
        ):
            with m.Case(opcode):
                _copy(m, target, view(header, wire))
                _copy(m, transport, view(header, wire), "tx_timestamp")
