"""A lane's account of its slots in the slow path's ring."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Signal
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from mrc_driver.config import FRAME_SLOT_BYTES, FRAME_SLOTS
from mrc_rtl.descriptors import FRAME_NEWS, WRITTEN
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Block, assign
from mrc_rtl.lib.streams import Fifo


class FrameSlots(Block):
    """A slot is claimed when its frame is judged, taken when its write begins, and then written.

    Latency: 2 cycles from `written` to `received`. Throughput: 1 per cycle.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "open": In(1),
                "base": In(64),
                "consumed": In(range(2 * FRAME_SLOTS)),
                "room": Out(1),
                "claim": In(1),
                "length": In(13),  # with `claim`
                "address": Out(64),  # of the slot that is taken next
                "taken": In(1),
                "written": In(WRITTEN),
                "received": Out(stream.Signature(FRAME_NEWS)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.lengths = lengths = Fifo(13, FRAME_SLOTS)
        m.submodules.errors = errors = Fifo(1, FRAME_SLOTS)
        claimed = Signal.like(self.consumed)
        slot = Signal(range(FRAME_SLOTS))
        used = named(m, claimed - self.consumed, len(claimed))
        m.d.sync += [claimed.eq(claimed + self.claim), slot.eq(slot + self.taken)]
        low = exact_log2(FRAME_SLOT_BYTES)
        m.d.comb += [
            # The queue's own room matters only if the host gives back slots that it has not had.
            self.room.eq(self.open & ~used[-1] & ~lengths.level[-1]),
            self.address.eq(Cat(Const(0, low), slot, self.base[low + len(slot) :])),
            *assign(lengths.i, valid=self.claim, payload=self.length),
            *assign(errors.i, valid=self.written.valid, payload=self.written.error),
            self.received.valid.eq(errors.o.valid),
            *assign(self.received.payload, error=errors.o.payload, length=lengths.o.payload),
            errors.o.ready.eq(self.received.ready),
            lengths.o.ready.eq(self.received.ready & errors.o.valid),
        ]
        return m
