"""Queues and merges for streams of structs."""

from typing import Any

from amaranth.hdl import Module, Mux, ShapeLike, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from mrc_rtl.lib.bits import named, round_robin, select
from mrc_rtl.lib.block import Block


class Fifo(Block):
    """A queue of `depth` rows of RAM, a power of two, and a registered output.

    Amaranth's own keeps an exact count, which puts four levels of logic behind `o.ready`. Here
    `level` counts an entry for one cycle after it has left.

    Latency: 2 cycles, or 1 if it is `quick`, which costs a register and a multiplexer per bit.
    Throughput: 1 per cycle. Neither `ready` nor `valid` passes through.
    """

    def __init__(self, shape: ShapeLike, depth: int, *, quick: bool = False) -> None:
        self._bits, self._quick = exact_log2(depth), quick
        super().__init__(
            {
                "i": In(stream.Signature(shape)),
                "o": Out(stream.Signature(shape)),
                "level": Out(range(depth + 4)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bits, payload = self._bits, Value.cast(self.o.payload)
        storage: Any = Memory(shape=len(payload), depth=1 << bits, init=[])
        m.submodules.storage = storage
        write, read = storage.write_port(), storage.read_port()
        # With one bit more than an address, to tell full from empty.
        head = Signal(bits + 1)
        tail = Signal(bits + 1)
        has_read = Signal()
        stored = named(m, head != tail)
        taken = Signal()
        m.d.comb += [
            self.i.ready.eq((head ^ tail) != 1 << bits),
            write.en.eq(self.i.valid & self.i.ready),
            write.addr.eq(tail),
            write.data.eq(self.i.payload),
            read.en.eq(stored & (taken | ~has_read)),
            read.addr.eq(head),
            self.o.valid.eq(has_read),
            payload.eq(read.data),
            taken.eq(self.o.ready),
        ]
        pushed = named(m, self.i.valid & self.i.ready)
        left = Signal()
        bypassed = Signal()
        with m.If(pushed & ~bypassed):
            m.d.sync += tail.eq(tail + 1)
        with m.If(read.en):
            m.d.sync += head.eq(head + 1)
        m.d.sync += [has_read.eq(stored | has_read & ~taken), left.eq(self.o.valid & self.o.ready)]
        with m.If(pushed != left):
            m.d.sync += self.level.eq(self.level + Mux(left, -1, 1))

        if self._quick:
            first = Signal.like(read.data, name="first", reset_less=True)
            has_first = Signal()
            m.d.comb += bypassed.eq(~stored & ~has_read & ~has_first)
            with m.If(self.o.ready):
                m.d.sync += has_first.eq(0)
            with m.If(bypassed):
                m.d.sync += [first.eq(self.i.payload), has_first.eq(self.i.valid)]
            with m.If(has_first):
                m.d.comb += [self.o.valid.eq(1), payload.eq(first), taken.eq(0)]
        return m


class Stage(Block):
    """One register. Latency: 1 cycle. Throughput: 1 per 2 cycles. Nothing passes through."""

    def __init__(self, shape: ShapeLike) -> None:
        super().__init__({"i": In(stream.Signature(shape)), "o": Out(stream.Signature(shape))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        held = Signal(len(Value.cast(self.i.payload)), reset_less=True)
        m.d.comb += [self.i.ready.eq(~self.o.valid), Value.cast(self.o.payload).eq(held)]
        m.d.sync += self.o.valid.eq(Mux(self.o.valid, ~self.o.ready, self.i.valid))
        with m.If(self.i.ready):
            m.d.sync += held.eq(self.i.payload)
        return m


class Merge(Block):
    """Take from several streams in turn.

    Latency: 1 cycle, or 2 from more than two streams. Throughput: 1 per 2 cycles.
    `o.ready` does not reach `i[n].ready`.
    """

    def __init__(self, shape: ShapeLike, count: int) -> None:
        super().__init__(
            {
                "i": In(stream.Signature(shape)).array(count),
                "o": Out(stream.Signature(shape)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.stage = stage = Stage(self.o.payload.shape())
        wiring.connect(m, stage.o, wiring.flipped(self.o))
        offers = Signal(len(self.i))
        last = Signal.like(offers)
        m.d.comb += [offers[n].eq(source.valid) for n, source in enumerate(self.i)]
        grant = round_robin(m, offers, last)
        if len(offers) > 2:
            # The choice and the wide multiplexer that it steers each get a cycle.
            held = Signal.like(offers, name="grant_held")
            m.d.sync += held.eq(Mux(held.any(), Mux(stage.i.ready, 0, held), grant))
            grant = offers = held
        chosen = select(grant, [source.payload for source in self.i])
        m.d.comb += [stage.i.valid.eq(offers.any()), Value.cast(stage.i.payload).eq(chosen)]
        with m.If(stage.i.ready & offers.any()):
            m.d.comb += [source.ready.eq(grant[n]) for n, source in enumerate(self.i)]
            m.d.sync += last.eq(grant)
        return m
