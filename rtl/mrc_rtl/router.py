"""Gives each outgoing packet its addresses and its EV's value."""

from typing import Any

from amaranth.hdl import Cat, Module, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from mrc_driver.commands import Op
from mrc_driver.config import FIRST_QP, NicConfig
from mrc_rtl.descriptors import TX_PACKET
from mrc_rtl.host.contract import COMMAND_BUS, Table, low
from mrc_rtl.lib.block import Block, assign, copy, view
from mrc_rtl.lib.streams import Merge

OUTGOING = data.StructLayout(
    {
        "packet": TX_PACKET,
        "has_qp": 1,  # addresses and QP numbers come from `context`
        "context": 14,
        "has_ev": 1,  # entropy and encapsulation come from `ev` of `profile`
        "profile": 12,
        "ev": 8,
    }
)


class Router(Block):
    """Latency: 3 cycles. Throughput: 1 per 2 cycles."""

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(
            {
                "bus": In(COMMAND_BUS),
                "i": In(stream.Signature(OUTGOING)).array(2),
                "o": Out(stream.Signature(TX_PACKET)),
                "idle": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config = self._config
        m.submodules.merge = merge = Merge(OUTGOING, 2)
        for ours, theirs in zip(self.i, merge.i, strict=True):
            wiring.connect(m, wiring.flipped(ours), theirs)
        first = merge.o.payload
        second = view(OUTGOING, "second")
        valid = Signal()
        advance = merge.o.ready
        m.d.comb += advance.eq(~self.o.valid)
        m.d.comb += self.idle.eq(~merge.o.valid & ~valid)

        addresses = ("dest_ip", "dest_mac", "ipv6")
        paths = Table(m, config, self.bus, Op.SET_PATH, *addresses, "dest_qp")
        path = paths.read(low(first.context, config.qps), enable=advance)
        evs = Table(m, config, self.bus, Op.SET_EV)
        ev = evs.read(Cat(low(first.ev, config.evs), first.profile), enable=advance)
        packet = view(TX_PACKET, "packet")
        m.d.comb += self.o.payload.eq(packet)
        with m.If(self.o.ready):
            m.d.sync += self.o.valid.eq(0)
        with m.If(advance):
            m.d.sync += [valid.eq(merge.o.valid), second.eq(first)]
            m.d.sync += [self.o.valid.eq(valid), packet.eq(second.packet)]
            with m.If(second.has_qp):
                m.d.sync += copy(packet, path, addresses)
                m.d.sync += assign(packet, source_qp=second.context + FIRST_QP)
                m.d.sync += packet.transport.dest_qp.eq(path.dest_qp)
            with m.If(second.has_ev):
                m.d.sync += copy(packet, ev, ev.shape().members)
        return m
