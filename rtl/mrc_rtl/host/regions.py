"""The check of a key against the memory regions."""

from typing import Any

from amaranth.hdl import Module, Signal, Value
from amaranth.lib.wiring import In, Out

from mrc_driver.commands import Op
from mrc_driver.config import NicConfig
from mrc_rtl.host.contract import COMMAND_BUS, Table
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Block, Struct


class Regions:
    """A copy of the table of regions, for one kind of access."""

    def __init__(self, m: Module, config: NicConfig, bus: Struct, right: str) -> None:
        self._m, self._right, self._bits = m, right, (config.mrs - 1).bit_length()
        fields = ("start", "last", "offset", "key", "pd", right)
        self.table = Table(m, config, bus, Op.SET_MR, *fields, wipe=[right])

    def row(self, key: Value) -> Value:
        return key[: self._bits]

    def check(
        self, region: Struct, key: Value, pd: Value, first: Value, last: Value
    ) -> tuple[Value, Value]:
        """A cycle later: whether the range may be used, and its bus address.

        `last` has 65 bits, so that a range which wraps is refused.
        """
        bus_address = Signal(64, name="translated", reset_less=True)
        passed = Signal(4, reset_less=True)
        self._m.d.sync += [
            passed[0].eq(region.key[: len(key)] == key),
            passed[1].eq((region.pd == pd) & region[self._right]),
            passed[2].eq(first >= region.start),
            passed[3].eq(last <= region.last),
            bus_address.eq(first + region.offset),
        ]
        return passed.all(), bus_address


class RegionCheck(Block):
    """Key, protection domain, right and bounds of a non-empty range, and its bus address.

    `pd` comes one cycle after the other inputs. Latency: 2 cycles. Throughput: 1 per cycle.
    """

    def __init__(self, config: NicConfig, *, remote: bool) -> None:
        self._config = config
        self._right = "remote_write" if remote else "local_read"
        super().__init__(
            {
                "bus": In(COMMAND_BUS),
                "key": In(32 if remote else 24),
                "pd": In(16),
                "address": In(64),
                "length": In(13 if remote else 32),
                "allowed": Out(1),
                "bus_address": Out(64),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        regions = Regions(m, self._config, self.bus, self._right)
        region = regions.table.read(regions.row(self.key))
        key = Signal(len(self.key), reset_less=True)
        first = Signal(64, reset_less=True)
        last = Signal(65, reset_less=True)
        m.d.sync += [
            key.eq(self.key),
            first.eq(self.address),
            last.eq(self.address + named(m, self.length - 1, len(self.length))),
        ]
        allowed, bus_address = regions.check(region, key, self.pd, first, last)
        m.d.comb += [self.allowed.eq(allowed), self.bus_address.eq(bus_address)]
        return m
