"""RAMs with one write port, and a pool of their rows."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Shape, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from mrc_rtl.lib.bits import drive
from mrc_rtl.lib.block import Block
from mrc_rtl.lib.streams import Fifo

LUT_RAM_ROWS = 32
"""A RAM that is no deeper than this is taken to be of LUTs, and may be read without a clock."""


def apart(read: Any, write: Any) -> Any:
    """A read enable for a RAM whose reader has no use for a row while it is being written.

    Some block RAMs cannot give the old row then. Synthesis would build that from two registers
    and a multiplexer per bit.
    """
    return ~(write.en & (write.addr == read.addr))


class Ram:
    """A RAM that is added to `m`."""

    def __init__(
        self, m: Module, name: str, shape: Any, depth: int, *, block: bool = False
    ) -> None:
        """With `block` it asks for block RAM, however narrow it is."""
        self._m, self._name, self._shape = m, name, shape
        attrs = {"ram_style": "block"} if block else {}
        self._memory: Any = Memory(shape=Shape.cast(shape).width, depth=depth, init=[], attrs=attrs)
        m.submodules[name] = self._memory
        self._port = port = self._memory.write_port()
        # The first writer stays on the port between writes: zeros would take a gate per bit.
        self._resting = [Signal.like(port.addr, name=f"{name}_row")]
        self._resting += [Signal.like(port.data, name=f"{name}_entry")]
        m.d.comb += Cat(port.addr, port.data).eq(Cat(self._resting))

    def wipe(self, zero: Any = 0) -> None:
        """Write `zero` to every row, in the first `depth` cycles after reset."""
        m, depth = self._m, self._memory.depth
        row = Signal(range(depth + 1), name=f"{self._name}_wipe")
        with m.If(row != depth):
            m.d.sync += row.eq(row + 1)
            self.write(row, zero)

    def write(self, address: Any, value: Any) -> None:
        """Write at the end of this cycle, under the enclosing conditions."""
        m, port = self._m, self._port
        m.d.comb += port.en.eq(1)
        if self._resting:
            drive(m, self._resting.pop(), value)
            drive(m, self._resting.pop(), address)
        else:
            m.d.comb += [port.addr.eq(address), port.data.eq(value)]

    def share_address(self, address: Any) -> Any:
        """A read port that writes go through too, at `address`: one side of a dual-port RAM."""
        self._m.d.comb += self._port.addr.eq(address)
        return self.read(self._port.addr)

    def write_shared(self, value: Any) -> None:
        self._m.d.comb += [self._port.en.eq(1), self._port.data.eq(value)]

    def read(
        self, address: Any, *, enable: Any = 1, transparent: bool = False, old_row: bool = True
    ) -> Any:
        """A new read port: the row that `address` named one cycle ago.

        Without `old_row`, a read of the row that is being written is skipped: see `apart`.
        """
        port = self._memory.read_port(transparent_for=[self._port] if transparent else [])
        enable = enable if old_row else enable & apart(port, self._port)
        self._m.d.comb += [port.addr.eq(address), port.en.eq(enable)]
        return self._entry(port.data)

    def read_now(self, address: Value) -> Any:
        """A new read port with no register, which only LUT RAM has."""
        port = self._memory.read_port(domain="comb")
        drive(self._m, port.addr, address)
        return self._entry(port.data)

    def read_registered(self, address: Value, *, enable: Any = 1, old_row: bool = True) -> Any:
        """A new read port: the row that `address` named two cycles ago. `enable` is for the second.

        Block RAM gives its output late in the cycle, so that is registered. LUT RAM has its address
        delayed instead, which takes fewer registers; it may then show writes of those two cycles.
        """
        m, depth = self._m, self._memory.depth

        def delayed(value: Any, name: str, enable: Any = 1) -> Any:
            later = Signal.like(value, name=f"{self._name}_{name}", reset_less=True)
            with m.If(enable):
                m.d.sync += later.eq(value)
            return later

        if depth > LUT_RAM_ROWS:
            return delayed(self.read(address, old_row=old_row), "registered", enable)
        row = address[: (depth - 1).bit_length()]
        return self.read_now(delayed(delayed(row, "asked"), "shown", enable))

    def _entry(self, row: Value) -> Any:
        if not isinstance(self._shape, data.Layout):
            return row
        entry = Signal(self._shape, name=f"{self._name}_read")  # so that its fields have names
        drive(self._m, Value.cast(entry), row)
        return entry


class FreeList(Block):
    """The unused numbers below `count`. It needs no filling after reset.

    A number that is given back can be taken 2 cycles later.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        super().__init__(
            {
                "take": Out(stream.Signature(range(count))),
                "give": In(stream.Signature(range(count), always_ready=True)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.used = used = Fifo(range(self._count), self._count)
        fresh = Signal(range(self._count + 1))
        any_fresh = ~fresh[-1]
        m.d.comb += [
            used.i.valid.eq(self.give.valid),
            used.i.payload.eq(self.give.payload),
            self.take.valid.eq(any_fresh | used.o.valid),
            self.take.payload.eq(Mux(any_fresh, fresh, used.o.payload)),
            used.o.ready.eq(self.take.ready & ~any_fresh),
        ]
        with m.If(self.take.ready & any_fresh):
            m.d.sync += fresh.eq(fresh + 1)
        return m
