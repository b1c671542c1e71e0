"""Queues and merges for streams of structs."""

from typing import Any

from amaranth.hdl import Module, Shape, ShapeLike, Signal, Value
from amaranth.lib import stream
from amaranth.lib.fifo import SyncFIFOBuffered
from amaranth.lib.wiring import In, Out

from mrc_rtl.lib.bits import round_robin, select
from mrc_rtl.lib.block import Block


class Fifo(Block):
    """A queue in RAM with a registered output.

    Latency: 2 cycles. Throughput: 1 per cycle. Neither `ready` nor `valid` passes through.
    """

    def __init__(self, shape: ShapeLike, depth: int) -> None:
        # The buffered FIFO counts its output register, so this keeps the RAM at `depth` rows.
        self._fifo: Any = SyncFIFOBuffered(width=Shape.cast(shape).width, depth=depth + 1)
        super().__init__(
            {
                "i": In(stream.Signature(shape)),
                "o": Out(stream.Signature(shape)),
                "level": Out(range(depth + 2)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.fifo = fifo = self._fifo
        m.d.comb += [
            fifo.w_en.eq(self.i.valid),
            fifo.w_data.eq(self.i.payload),
            self.i.ready.eq(fifo.w_rdy),
            self.o.valid.eq(fifo.r_rdy),
            Value.cast(self.o.payload).eq(fifo.r_data),
            fifo.r_en.eq(self.o.ready),
            self.level.eq(fifo.level),
        ]
        return m


class Merge(Block):
    """Take from several streams in turn.

    Latency: 1 cycle. Throughput: 1 per cycle. `o.ready` reaches `i[n].ready` combinationally.
    """

    def __init__(self, shape: ShapeLike, count: int) -> None:
        super().__init__(
            {"i": In(stream.Signature(shape)).array(count), "o": Out(stream.Signature(shape))}
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        offers = Signal(len(self.i))
        last = Signal.like(offers)
        m.d.comb += [offers[n].eq(source.valid) for n, source in enumerate(self.i)]
        grant = round_robin(m, offers, last)
        with m.If(self.o.ready | ~self.o.valid):
            m.d.comb += [source.ready.eq(grant[n]) for n, source in enumerate(self.i)]
            m.d.sync += self.o.valid.eq(offers.any())
            with m.If(offers.any()):
                m.d.sync += last.eq(grant)
                chosen = select(grant, [source.payload for source in self.i])
                m.d.sync += Value.cast(self.o.payload).eq(chosen)
        return m
