"""Gives each outgoing packet its addresses and its EV's value."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from mrc_driver.commands import Op
from mrc_driver.config import FIRST_QP, NicConfig
from mrc_rtl.datapath.words import choose
from mrc_rtl.descriptors import RAW, TX_PACKET, Encapsulation, Opcode
from mrc_rtl.host.contract import COMMAND_BUS, Table, low
from mrc_rtl.host.port_table import PORT
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Block, assign, copy, held, view
from mrc_rtl.lib.streams import Merge

PEER_SID = ("has_peer_sid", "peer_sid")
OUTGOING = data.StructLayout(
    {
        "packet": TX_PACKET,
        "has_qp": 1,  # addresses and QP numbers come from `context`; or else the packet's
        # `outer_dest` holds the peer's SID
        "context": 14,
        "has_ev": 1,  # entropy and encapsulation come from `ev` of `profile`
        "profile": 12,
        "ev": 8,
    }
)
# Only the requestor sends payload, and only an endpoint packet brings its own addresses.
_USED_ONLY_BY = (("segments",), ("dest_ip", "dest_mac", "entropy", "outer_dest", "srh_segment"))


class Router(Block):
    """`i` is from the requestor and from the commit stage. A `raw` frame goes before both.

    Latency: 2 cycles. Throughput: 1 per 2 cycles.
    """

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(
            {
                "bus": In(COMMAND_BUS),
                "i": In(stream.Signature(OUTGOING)).array(2),
                "raw": In(stream.Signature(RAW)),
                "ports": In(data.ArrayLayout(PORT, config.planes)),
                "o": Out(stream.Signature(TX_PACKET)),
                "idle": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config = self._config
        m.submodules.merge = merge = Merge(OUTGOING, 2)
        coming, taken, empty = merge.coming, self._taken(m, merge), ~merge.o.valid
        m.d.comb += [merge.o.ready.eq(~self.o.valid & ~self.raw.valid), self.idle.eq(empty)]
        m.d.comb += self.raw.ready.eq(~self.o.valid)

        # Read as the merge takes the packet, which saves a register of its whole width.
        addresses = ("dest_ip", "dest_mac", "ipv6")
        paths = Table(m, config, self.bus, Op.SET_PATH, *addresses, "dest_qp", *PEER_SID)
        path = paths.read(low(coming.context, config.qps), enable=empty)
        evs = Table(m, config, self.bus, Op.SET_EV)
        ev = evs.read(Cat(low(coming.ev, config.evs), coming.profile), enable=empty)
        packet = held(m, self.o.payload, "packet")
        with m.If(self.o.ready):
            m.d.sync += self.o.valid.eq(0)
        with m.If(~self.o.valid):
            m.d.sync += [self.o.valid.eq(merge.o.valid | self.raw.valid), packet.eq(taken.packet)]
            with m.If(taken.has_qp):
                m.d.sync += copy(packet, path, addresses)
                m.d.sync += assign(packet, source_qp=taken.context + FIRST_QP)
                with m.If(taken.packet.transport.opcode != Opcode.ENDPOINT_RESPONSE):
                    m.d.sync += packet.transport.dest_qp.eq(path.dest_qp)
            with m.If(taken.has_ev):
                m.d.sync += copy(packet, ev, ("entropy", "encapsulation"))
            # These two are not sent without an EV, so they need no condition.
            own = Mux(path.has_peer_sid, path.peer_sid, 0)
            sid = named(m, Mux(taken.has_qp, own, taken.packet.outer_dest))
            further = ev.encapsulation == Encapsulation.SRH_FURTHER
            m.d.sync += assign(
                packet,
                outer_dest=ev.outer_dest | Mux(further, 0, sid),
                srh_segment=ev.srh_segment | sid,
            )
            self._address(m, packet, taken.packet.plane)
            m.d.sync += packet.raw.eq(self.raw.valid)
            with m.If(self.raw.valid):
                frame = self.raw.payload
                m.d.sync += assign(packet, plane=frame.plane, payload_length=frame.length)
                m.d.sync += [segment.length.eq(0) for segment in packet.segments]
                m.d.sync += copy(packet.segments[0], frame, ("address", "length"))
        return m

    def _address(self, m: Module, packet: Any, plane: Value) -> None:
        """Add what belongs to the plane's link."""
        entries = [Value.cast(port) for port in self.ports]
        port: Any = PORT(named(m, choose(plane, entries)))
        m.d.sync += assign(packet, source_mac=port.mac, vlan=port.vlan)
        with m.If(port.has_next_hop):
            m.d.sync += packet.dest_mac.eq(port.next_hop)

    def _taken(self, m: Module, merge: Merge) -> Any:
        """The packet in the merge. A field that only one source uses needs no multiplexer."""
        taken = view(OUTGOING, "taken")
        m.d.comb += taken.eq(merge.o.payload)
        for ours, theirs in zip(self.i, merge.i, strict=True):
            wiring.connect(m, wiring.flipped(ours), theirs)
        for source, names in zip(self.i, _USED_ONLY_BY, strict=True):
            for name in names:
                field = Value.cast(source.payload.packet[name])
                kept = Signal(len(field), name=f"taken_{name}", reset_less=True)
                with m.If(~merge.o.valid):
                    m.d.sync += kept.eq(field)
                m.d.comb += Value.cast(taken.packet[name]).eq(kept)
                m.d.comb += [Value.cast(port.payload.packet[name]).eq(0) for port in merge.i]
        return taken
