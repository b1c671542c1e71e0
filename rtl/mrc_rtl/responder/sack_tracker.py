"""The responder's SACK bitmap on its own, for use in another design."""

from enum import auto
from typing import Any

from amaranth.hdl import Module, Signal, unsigned
from amaranth.lib import data, enum, stream
from amaranth.lib.wiring import In, Out

from mrc_driver.config import NicConfig
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Block, assign, copy
from mrc_rtl.lib.pipeline import Pipeline
from mrc_rtl.lib.sequencer import Source
from mrc_rtl.lib.steps import Steps
from mrc_rtl.responder.sack_bitmap import SackBitmap


class Outcome(enum.IntEnum, shape=unsigned(2)):
    NEW = 0
    DUPLICATE = 1
    OUT_OF_WINDOW = 2
    STARTED = 3


class _Step(Steps):
    ADMIT = auto()
    RECORDED = auto()
    SLICE = auto()
    ANSWER = auto()


class SackTracker(Block):
    """Which PSNs of `qps` QPs have arrived, in windows of `mpr` packets.

    Each item of `i` gives one of `o`, in order. With `start` it empties the QP's window and names
    its first PSN; do that before a QP's first packet. Otherwise it is a packet, and with `sack`
    the answer has the next SACK's offset and bitmap.

    An item takes 3 cycles, or more if it asks for a SACK or moves cack_psn into the next 32 PSNs.
    None is taken in the first `qps` cycles after reset. Neither `ready` nor `valid` passes through.
    """

    def __init__(self, qps: int = 16, mpr: int = 128) -> None:
        self._config = NicConfig(qps=qps, mpr=mpr, banks=1)
        qp = range(qps)
        item = {"qp": qp, "psn": 24, "ends_message": 1, "sack": 1, "start": 1}
        state = {"cack_psn": 24, "msn": 24, "ooo_count": 13}
        answer = {"qp": qp, "outcome": Outcome, **state, "sack_offset": 16, "sack_bitmap": 64}
        super().__init__(
            {
                "i": In(stream.Signature(data.StructLayout(item))),
                "o": Out(stream.Signature(data.StructLayout(answer))),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m, config, i, o = Module(), self._config, self.i, self.o
        pipeline = Pipeline(m, config, overlap=True)
        waiting = pipeline.waiting(i.payload, "item")
        item, outcome = pipeline.running(waiting, "item"), o.payload.outcome
        bitmap = SackBitmap(m, config, pipeline, i.payload.psn, waiting.psn)
        beyond = pipeline.running(bitmap.distance >= config.mpr, "beyond")
        old = pipeline.running(bitmap.distance > 1 << 23, "old")

        # The state's RAM is being wiped until then.
        age = Signal(range(config.qps + 1))
        awake = named(m, age == config.qps)
        m.d.sync += age.eq(age + ~awake)
        m.d.comb += [o.payload.qp.eq(pipeline.context), bitmap.ends_message.eq(item.ends_message)]
        m.d.comb += copy(o.payload, bitmap.final, ("cack_psn", "msn", "ooo_count"))
        m.d.comb += copy(o.payload, bitmap, ("sack_offset", "sack_bitmap"))

        def answer() -> None:
            m.next = _Step.ANSWER

        def recorded() -> None:
            with m.If(item.sack):
                m.next = _Step.SLICE
            with m.Else():
                bitmap.note_silent()
                answer()

        with pipeline.steps({0: Source(i.valid & awake, i.payload.qp, i.ready, _Step.ADMIT)}):
            with m.State(_Step.ADMIT):
                answer()
                with m.If(item.sack):
                    m.next = _Step.SLICE
                with m.If(item.start):
                    m.d.sync += [outcome.eq(Outcome.STARTED), *assign(bitmap.s, msn=0, ooo_count=0)]
                    bitmap.start(item.psn)
                with m.Elif(old | ~beyond & bitmap.seen):
                    m.d.sync += outcome.eq(Outcome.DUPLICATE)
                with m.Elif(beyond):
                    m.d.sync += outcome.eq(Outcome.OUT_OF_WINDOW)
                with m.Else():
                    m.d.sync += outcome.eq(Outcome.NEW)
                    bitmap.record(recorded)
            bitmap.start_steps(then=_Step.RECORDED)
            bitmap.next_word_steps(recorded, otherwise=_Step.RECORDED)
            with m.State(_Step.RECORDED):
                answer()
                with m.If(item.sack):
                    m.next = _Step.SLICE
                with m.Elif(~item.start):
                    bitmap.note_silent()
            with m.State(_Step.SLICE):
                bitmap.slice(answer)
            bitmap.slice_steps(answer)
            with m.State(_Step.ANSWER):
                m.d.comb += o.valid.eq(1)
                with m.If(o.ready):
                    pipeline.finish()
        return m
