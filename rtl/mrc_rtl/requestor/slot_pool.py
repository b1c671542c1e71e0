"""The places on chip for a bank's work requests."""

from typing import Any

from amaranth.hdl import Module, Mux, Signal
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out

from mrc_rtl.lib.block import Block
from mrc_rtl.lib.contracts import expect
from mrc_rtl.lib.ram import Ram


class SlotPool(Block):
    """A ring of the unused numbers below `count`. It needs no filling after reset.

    Slots are reserved and restored several at once, by their count. A reserved one is taken
    later, when its work request has come. `put` writes a slot ahead of the ring's end, where it
    counts only once it is restored; so a batch that is refused needs no undoing.

    Throughput: one `take` per 2 cycles.
    """

    def __init__(self, count: int, batch: int) -> None:
        self._count = count
        super().__init__(
            {
                "free": Out(range(count + 1), init=count),  # neither held nor reserved
                "more": In(range(batch)),  # how many to reserve or restore, less one
                "reserve": In(1),
                "restore": In(1),
                "take": Out(stream.Signature(range(count), always_valid=True)),
                "put": In(stream.Signature(range(count), always_ready=True)),
                "place": In(range(batch)),  # of `put`, in its batch
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        ring = Ram(m, "ring", range(self._count), self._count)
        # With one bit more than an address, to tell full from empty.
        head = Signal(range(2 * self._count))
        tail = Signal(range(2 * self._count), init=self._count)
        lapped = Signal()  # until then each place stands for its own number
        has_read = Signal()
        held = Signal()
        m.d.sync += has_read.eq(head != tail)
        stored = ring.read(head)
        with m.If(~held & has_read):
            m.d.sync += self.take.payload.eq(Mux(lapped | head[-1], stored, head))
            m.d.sync += [
                held.eq(1),
                has_read.eq(0),
                head.eq(head + 1),
                lapped.eq(lapped | head[-1]),
            ]
        with m.If(self.take.ready):
            expect(m, held, "a slot is taken before the ring has been read")
            m.d.sync += held.eq(0)
        with m.If(self.put.valid):
            ring.write(tail + self.place, self.put.payload)
        with m.If(self.reserve):
            expect(m, self.more < self.free, "more slots are reserved than are free")
            m.d.sync += self.free.eq(self.free - self.more - 1)
        with m.If(self.restore):
            m.d.sync += [self.free.eq(self.free + self.more + 1), tail.eq(tail + self.more + 1)]
        return m
