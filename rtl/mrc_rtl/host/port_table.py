"""Each plane's MAC address, next hop and VLAN tag."""

from typing import Any

from amaranth.hdl import Module, Mux, Signal
from amaranth.lib import data
from amaranth.lib.wiring import In, Out

from mrc_driver.commands import Op
from mrc_driver.config import NicConfig
from mrc_rtl.host.contract import COMMAND_BUS, argument, low
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Block, assign, copy

PORT = data.StructLayout({"mac": 48, "has_next_hop": 1, "next_hop": 48, "vlan": 16})


class PortTable(Block):
    """In registers, since every lane needs its own address all the time.

    Latency: 1 cycle from SET_PORT, and from `mac`, which a plane without its own follows.
    """

    def __init__(self, config: NicConfig) -> None:
        super().__init__(
            {
                "bus": In(COMMAND_BUS),
                "mac": In(48),
                "ports": Out(data.ArrayLayout(PORT, config.planes)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus, planes = self.bus, len(self.ports)
        given, setting = argument(bus, Op.SET_PORT), bus.write[Op.SET_PORT]
        # The argument stands for some cycles before the write.
        has_mac = Signal(reset_less=True)
        has_next_hop = Signal(reset_less=True)
        m.d.sync += [has_mac.eq(given.mac != 0), has_next_hop.eq(given.next_hop != 0)]
        # One multiplexer serves all planes: the others skip the cycle of a write.
        mac = named(m, Mux(setting & has_mac, given.mac, self.mac))
        own = Signal(planes)
        for plane, port in enumerate(self.ports):
            ours = named(m, setting & (low(bus.index, planes) == plane))
            with m.If(ours):
                m.d.sync += [own[plane].eq(has_mac), *assign(port, has_next_hop=has_next_hop)]
                m.d.sync += copy(port, given, ("next_hop", "vlan"))
            with m.If(ours | ~own[plane] & ~setting):
                m.d.sync += port.mac.eq(mac)
        return m
