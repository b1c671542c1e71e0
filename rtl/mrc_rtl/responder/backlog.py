"""The commit stage's queue, and the write responses that its entries wait for."""

from amaranth.hdl import Cat, Module, Signal, Value
from amaranth.lib import stream

from mrc_driver.config import NicConfig
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Struct, view
from mrc_rtl.lib.contracts import expect
from mrc_rtl.lib.pipeline import overlaps
from mrc_rtl.lib.streams import Fifo
from mrc_rtl.responder.pending import MOST_PER_EVENT, PENDING

DEPTH = 256
_UNDER_WAY = 3 * MOST_PER_EVENT + 6
"""Entries that may come after `room` falls: from the responder's stages, and while it learns."""


class Backlog:
    """`entry` is the oldest, if one is `held`.

    Throughput: 1 entry per cycle with `overlaps`, and otherwise 1 per 2.
    """

    def __init__(
        self, m: Module, config: NicConfig, pending: stream.Interface, seal: Value
    ) -> None:
        self._m = m
        m.submodules.entries = entries = Fifo(PENDING, DEPTH)
        m.d.comb += [entries.i.valid.eq(pending.valid), entries.i.payload.eq(pending.payload)]
        self.room = named(m, entries.level < DEPTH - _UNDER_WAY)
        self.held = Signal()
        self.release = Signal()
        """Drive it: the entry is done with."""
        self.coming: Struct = entries.o.payload
        self.loading = Signal()
        """`coming` is the entry from the next cycle on, if there is one."""
        self.entry = self.coming

        take = named(m, self.loading & entries.o.valid)
        m.d.sync += self.held.eq(take | self.held & ~self.release)
        with m.If(pending.valid):
            expect(m, entries.i.ready, "the commit stage's queue overflows")

        pushed = Signal(range(2 * DEPTH))
        sealed = Signal.like(pushed)
        done = Signal.like(pushed)
        released = Signal()
        self.sealed = Signal(name="entry_sealed")
        """From the entry's third cycle: the event that made it has been written back."""
        m.d.sync += [pushed.eq(pushed + pending.valid), released.eq(self.release)]
        m.d.sync += [done.eq(done + released), self.sealed.eq(done != sealed)]
        with m.If(seal):
            m.d.sync += sealed.eq(pushed + pending.valid)

        if overlaps(config):
            self.entry = view(PENDING, "entry")
            m.d.comb += [self.loading.eq(~self.held | self.release), entries.o.ready.eq(take)]
            with m.If(self.loading):
                m.d.sync += self.entry.eq(self.coming)
        else:
            m.d.comb += [self.loading.eq(~self.held), entries.o.ready.eq(self.release)]

    def answers(self, written: Struct, plane: Value) -> stream.Interface:
        """Whether the oldest write on a plane failed, once that is known. `plane` is one-hot."""
        m, answers = self._m, stream.Signature(1).create(path=("answers",))
        queues = [Fifo(1, DEPTH) for _ in range(len(plane))]
        for n, queue in enumerate(queues):
            m.submodules[f"written{n}"] = queue
            m.d.comb += [queue.i.valid.eq(written[n].valid), queue.i.payload.eq(written[n].error)]
            m.d.comb += queue.o.ready.eq(answers.ready & plane[n])
        m.d.comb += [
            answers.valid.eq((Cat(queue.o.valid for queue in queues) & plane).any()),
            answers.payload.eq((Cat(queue.o.payload for queue in queues) & plane).any()),
        ]
        return answers
