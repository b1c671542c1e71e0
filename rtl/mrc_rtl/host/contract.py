"""The host contract's layouts as Amaranth's, and the tables that commands fill."""

from collections.abc import Sequence
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from mrc_driver import registers, rings
from mrc_driver.commands import ARGUMENTS, Op, index_limit
from mrc_driver.config import FIRST_QP, NicConfig
from mrc_driver.layout import Layout
from mrc_rtl.lib.block import assign, copy, view
from mrc_rtl.lib.ram import LUT_RAM_ROWS, Ram

# Left to itself, synthesis would spend hundreds of LUTs on a table of these bits and rows.
_WIDE, _SHALLOW = 128, 128


def struct(layout: Layout, *names: str) -> data.StructLayout:
    """The whole layout, or only the named fields."""
    return data.StructLayout({name: layout.fields[name].bits for name in names or layout.fields})


def pulse(layout: data.Layout) -> data.StructLayout:
    return data.StructLayout({"valid": 1, "payload": layout})


SETTINGS = data.StructLayout({register.name: register.bits for register in registers.SETTINGS})
COUNTS = data.StructLayout(dict.fromkeys(registers.COUNTERS, 1))
"""A pulse for each counter."""
DOORBELL = struct(registers.DOORBELL)
WQE = struct(rings.WQE)
CQE = struct(rings.CQE)

COMMAND_BUS = data.StructLayout(
    {
        "op": max(Op) + 1,  # one-hot
        "index": 24,
        "argument": registers.MAILBOX.bits,  # all three hold until the command has ended
        "write": max(Op) + 1,  # the same: fill the table entry now; every reader is idle
        "hold": 1,  # start nothing new
    }
)

POST = wiring.Signature(
    {
        "valid": Out(1),  # holds until `done`
        "cq": Out(14),
        "cqe": Out(CQE),
        "more": Out(3),  # further entries, each with the next index; all are taken or none
        "done": In(1),
        "accepted": In(1),
        "unsettled": Out(1),
    }
)
"""A request to write one completion. The trace must have events in the order of their entries,
so the client finishes its event in the cycle of `done`, and is `unsettled` until it commits."""


def argument(bus: Any, op: Op) -> Any:
    layout = struct(ARGUMENTS[op])
    return layout(bus.argument[: layout.size])


class Table:
    """A reader's own copy of the table that `op` fills, with just the fields that it needs.

    The fields in `wipe` are zero after reset. Each of their bits costs a gate.
    """

    def __init__(
        self,
        m: Module,
        config: NicConfig,
        bus: Any,
        op: Op,
        *names: str,
        wipe: Sequence[str] = (),
        name: str = "",
    ) -> None:
        self._m, self._name = m, name or op.name.removeprefix("SET_").lower()
        # A field that is an index keeps only the bits that this NIC's tables need.
        counts = {"profile": config.profiles, "cc": config.profiles, "cq": config.cqs}
        widths = {name: (count - 1).bit_length() for name, count in counts.items()}
        widths |= dict.fromkeys(("first", "next"), config.qps.bit_length())
        whole = struct(ARGUMENTS[op], *names)
        self._layout = data.StructLayout({n: widths.get(str(n), f.width) for n, f in whole})
        self._rows = index_limit(config, op)
        if not self._rows:
            return
        block = LUT_RAM_ROWS < self._rows <= _SHALLOW and self._layout.size >= _WIDE
        self._ram = Ram(m, f"{self._name}_table", self._layout, self._rows, block=block)
        entry = view(self._layout, f"new_{self._name}")
        m.d.comb += copy(entry, argument(bus, op), self._layout.members)
        if wipe:
            blank = view(self._layout, f"blank_{self._name}")
            m.d.comb += [blank.eq(entry), *assign(blank, **dict.fromkeys(wipe, 0))]
            self._ram.wipe(blank)
        with m.If(bus.write[op]):
            self._ram.write(bus.index, entry)

    def read(self, *address: Any, enable: Any = 1) -> Any:
        """The entry one cycle later. The parts of the address come lowest first."""
        if not self._rows:  # the build leaves this table out
            return self._layout(Const(0, self._layout.size))
        if self._rows > LUT_RAM_ROWS:
            return self._ram.read(Cat(*address), enable=enable, old_row=False)  # readers pause
        # LUT RAM needs no clock to be read, so the register can hold the address, not the entry.
        row = Signal(range(self._rows), name=f"{self._name}_row", reset_less=True)
        with self._m.If(enable):
            self._m.d.sync += row.eq(Cat(*address))
        return self._ram.read_now(row)

    def read_registered(self, address: Any, *, enable: Any = 1) -> Any:
        """The entry two cycles later: see `Ram.read_registered`."""
        return self._ram.read_registered(address, enable=enable, old_row=False)

    def held(self, address: Any, load: Signal) -> Any:
        """The entry as of the last `load`. The address must be there a cycle before that."""
        if self._rows <= LUT_RAM_ROWS:
            return self.read(address, enable=load)
        entry, stored = view(self._layout, self._name), self.read(address)
        with self._m.If(load):
            self._m.d.sync += entry.eq(stored)
        return entry


def context_of(qp_number: Any, config: NicConfig) -> Any:
    return low(qp_number - FIRST_QP, config.qps)


def qp_exists(qp_number: Any, config: NicConfig) -> Any:
    return (qp_number >= FIRST_QP) & (qp_number < FIRST_QP + config.qps)


def mtu_bits(log_mtu: Any) -> Any:
    """log2 of the MTU, less 8. Values that no MTU has count as 4096."""
    return Mux(log_mtu[2], 4, log_mtu)


def low(value: Any, count: int) -> Any:
    """The bits of `value` that index `count` things."""
    return value[: (count - 1).bit_length()]
