"""The check of a key against the memory regions."""

from amaranth.hdl import Module, Signal, Value

from mrc_driver.commands import Op
from mrc_driver.config import NicConfig
from mrc_rtl.host.contract import Table
from mrc_rtl.lib.block import Struct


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
