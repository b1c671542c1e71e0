"""Whose turn it is to send."""

from typing import Any

from amaranth.hdl import Module, Signal
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out

from mrc_rtl.lib.block import Block
from mrc_rtl.lib.streams import Fifo

_PATIENCE = 64  # tries, of 3 cycles or more


class Scheduler(Block):
    """Round robin over the QPs that may have something to send.

    A turn lasts `burst` packets, so that one SACK can answer it. Each offer that is taken gets
    exactly one of the four answers before the next is made.
    """

    def __init__(self, qps: int) -> None:
        self._qps = qps
        super().__init__(
            {
                "burst": In(8),
                "wake": In(stream.Signature(range(qps), always_ready=True)),
                "o": Out(stream.Signature(range(qps))),
                "last": Out(1),  # `sent` would end the turn
                "sent": In(1),
                "no_lane": In(1),
                "give_way": In(1),
                "sleep": In(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.waiting = waiting = Fifo(range(self._qps), self._qps, quick=True)
        has_turn = Signal()
        packets = Signal(8)
        tries = Signal(range(_PATIENCE))
        spent = Signal()
        m.d.sync += spent.eq(packets + 1 >= self.burst)
        m.d.comb += self.last.eq(spent & waiting.o.valid)
        m.d.comb += [waiting.i.valid.eq(self.wake.valid), waiting.i.payload.eq(self.wake.payload)]
        # In the step after an answer, in which no QP is woken.
        rejoins = Signal()
        with m.If(rejoins):
            m.d.comb += [waiting.i.valid.eq(1), waiting.i.payload.eq(self.o.payload)]
            m.d.sync += rejoins.eq(0)
        with m.If(~has_turn):
            m.d.comb += waiting.o.ready.eq(1)
            m.d.sync += [has_turn.eq(waiting.o.valid), self.o.valid.eq(waiting.o.valid)]
            m.d.sync += [self.o.payload.eq(waiting.o.payload), packets.eq(0), tries.eq(0)]
        with m.If(self.o.valid & self.o.ready):
            m.d.sync += self.o.valid.eq(0)
        # A QP whose own planes are all stalled must not keep the others from theirs.
        with m.If(self.give_way | self.sent & self.last | self.no_lane & tries.all()):
            m.d.sync += [has_turn.eq(0), rejoins.eq(1)]
        with m.Elif(self.sent):
            m.d.sync += [self.o.valid.eq(1), packets.eq(packets + ~spent), tries.eq(0)]
        with m.Elif(self.no_lane):
            m.d.sync += [self.o.valid.eq(1), tries.eq(tries + 1)]
        with m.Elif(self.sleep):
            m.d.sync += has_turn.eq(0)
        return m
