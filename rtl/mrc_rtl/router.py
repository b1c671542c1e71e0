"""Gives each outgoing packet its addresses and its EV's value."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from mrc_driver.commands import Op
from mrc_driver.config import FIRST_QP, NicConfig
from mrc_rtl.datapath.words import NARROW, choose
from mrc_rtl.descriptors import RAW, ROUTED, TX_PACKET, Encapsulation, Opcode
from mrc_rtl.host.contract import COMMAND_BUS, Table, low
from mrc_rtl.host.port_table import PORT
from mrc_rtl.lib.bits import named, round_robin
from mrc_rtl.lib.block import Block, assign, copy, view

PEER_SID = ("has_peer_sid", "peer_sid")
OUTGOING = data.StructLayout(
    {
        "packet": TX_PACKET,
        "has_qp": 1,  # addresses and QP numbers come from `context`, and not from the packet
        "has_peer_sid": 1,  # without a QP: the packet's `outer_dest` holds the peer's SID
        "context": 14,
        "has_ev": 1,  # entropy and encapsulation come from `ev` of `profile`
        "profile": 12,
        "ev": 8,
    }
)
_PICKED = data.StructLayout({**OUTGOING.members, "packet": ROUTED})
# Only the requestor sends payload, and only an endpoint packet brings its own addresses.
_ONLY_OF_COMMIT = ("dest_ip", "dest_mac", "entropy", "outer_dest")
_OF_SRV6 = ("outer_dest", "srh_segment", "encapsulation")
_ADDRESSES = ("dest_ip", "dest_mac", "ipv6")


def _staged(m: Module, value: Any, enable: Value, name: str) -> Any:
    register = view(value.shape(), name)
    with m.If(enable):
        m.d.sync += register.eq(value)
    return register


class Router(Block):
    """`i` is from the requestor and from the commit stage, in turn. A `raw` frame goes before both.

    On a narrow bus an offer waits at its source while the tables are read, which saves a register.

    Latency: 2 cycles, or 3 on a narrow bus. Throughput: 1 per cycle, and then `o.ready` reaches
    `i[n].ready`; on a narrow bus 1 per 3 cycles.
    """

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(
            {
                "bus": In(COMMAND_BUS),
                "i": In(stream.Signature(OUTGOING)).array(2),
                "raw": In(stream.Signature(RAW)),
                "ports": In(data.ArrayLayout(PORT, config.planes)),
                "o": Out(stream.Signature(ROUTED)),
                "idle": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        sources = [*self.i, self.raw]
        offers = named(m, Cat(source.valid for source in sources))
        chosen = Signal(len(sources))
        taken = Signal()
        m.d.comb += [source.ready.eq(taken & chosen[n]) for n, source in enumerate(sources)]
        last = Signal(len(self.i))
        with m.If(taken & chosen[:-1].any()):
            m.d.sync += last.eq(chosen)
        picked = self._pick(m, chosen)

        choice = Mux(offers[-1], 1 << len(last), round_robin(m, offers[:-1], last))
        if self._config.data_width == NARROW:
            looked_up = Signal()
            m.d.comb += [taken.eq(looked_up & ~self.o.valid), self.idle.eq(~chosen.any())]
            m.d.sync += looked_up.eq(chosen.any() & ~taken)
            m.d.sync += self.o.valid.eq(Mux(self.o.valid, ~self.o.ready, taken))
            with m.If(taken | ~chosen.any()):
                m.d.sync += chosen.eq(Mux(taken, 0, choice))
            entries = self._look_up(m, picked, Const(1))
            packet = self._combine(m, picked, *entries, self._port(m, picked))
            m.d.comb += self.o.payload.eq(_staged(m, packet, ~self.o.valid, "held"))
            return m

        loaded = Signal()
        m.d.comb += [chosen.eq(choice), taken.eq(self.o.ready)]
        m.d.comb += self.idle.eq(~loaded)
        first = _staged(m, picked, taken, "first")
        path, ev = self._look_up(m, picked, taken)
        with m.If(taken):
            m.d.sync += [loaded.eq(offers.any()), self.o.valid.eq(loaded)]
        # The tables are block RAM, so their entries are registered before any logic.
        parts = {"second": first, "path": path, "ev": ev, "port": self._port(m, first)}
        staged = (_staged(m, part, taken, name) for name, part in parts.items())
        m.d.comb += self.o.payload.eq(self._combine(m, *staged))
        return m

    def _pick(self, m: Module, chosen: Value) -> Any:
        """The chosen offer. A field that only one source uses needs no multiplexer."""
        request, reply = (source.payload for source in self.i)
        either, picked = view(OUTGOING, "either"), view(_PICKED, "picked")
        packet, frame, raw = picked.packet, self.raw.payload, chosen[-1]
        m.d.comb += [
            either.eq(Mux(chosen[1], reply, request)),
            *copy(picked, either, (name for name in OUTGOING.members if name != "packet")),
            *copy(packet, either.packet, TX_PACKET.members),
            *copy(packet, reply.packet, _ONLY_OF_COMMIT),
            *copy(packet, request.packet, ("payload_length", "segments")),
            *assign(packet, raw=raw, write=request.packet.transport.ext.write),
            packet.transport.ext.eq(reply.packet.transport.ext),
            packet.transport.ext.probe.eq(either.packet.transport.ext.probe),
        ]
        with m.If(raw):
            m.d.comb += assign(packet, plane=frame.plane, payload_length=frame.length)
            m.d.comb += [segment.length.eq(0) for segment in packet.segments]
            m.d.comb += copy(packet.segments[0], frame, ("address", "length"))
        return picked

    def _look_up(self, m: Module, picked: Any, enable: Value) -> tuple[Any, Any]:
        """The entries of its QP and of its EV, a cycle later."""
        config = self._config
        of_path, of_ev = (PEER_SID, _OF_SRV6) if config.srv6 else ((), ())
        paths = Table(m, config, self.bus, Op.SET_PATH, *_ADDRESSES, "dest_qp", *of_path)
        evs = Table(m, config, self.bus, Op.SET_EV, "entropy", *of_ev)
        return (
            paths.read(low(picked.context, config.qps), enable=enable),
            evs.read(low(picked.ev, config.evs), picked.profile, enable=enable),
        )

    def _port(self, m: Module, picked: Any) -> Any:
        port = view(PORT, "link")
        m.d.comb += port.eq(choose(picked.packet.plane, [Value.cast(p) for p in self.ports]))
        return port

    def _combine(self, m: Module, picked: Any, path: Any, ev: Any, port: Any) -> Any:
        packet = view(ROUTED, "packet")
        m.d.comb += packet.eq(picked.packet)
        with m.If(picked.has_qp):
            m.d.comb += copy(packet, path, _ADDRESSES)
            with m.If(picked.packet.transport.opcode != Opcode.ENDPOINT_RESPONSE):
                m.d.comb += packet.transport.dest_qp.eq(path.dest_qp)
        with m.If(picked.has_ev):
            m.d.comb += packet.entropy.eq(ev.entropy)
        with m.If(port.has_next_hop):
            m.d.comb += packet.dest_mac.eq(port.next_hop)
        m.d.comb += assign(packet, source_mac=port.mac, vlan=port.vlan)
        # It is not sent without a QP, nor the addresses of SRv6 without an EV.
        m.d.comb += packet.source_qp.eq(low(picked.context, self._config.qps) + FIRST_QP)
        if self._config.srv6:
            has_sid = Mux(picked.has_qp, path.has_peer_sid, picked.has_peer_sid)
            given = Mux(picked.has_qp, path.peer_sid, picked.packet.outer_dest)
            sid = named(m, Mux(has_sid, given, 0))
            further = ev.encapsulation == Encapsulation.SRH_FURTHER
            m.d.comb += assign(
                packet,
                encapsulation=Mux(picked.has_ev, ev.encapsulation, Encapsulation.PLAIN),
                outer_dest=ev.outer_dest | Mux(further, 0, sid),
                srh_segment=ev.srh_segment | sid,
            )
        return packet
