"""The responder's SACK bitmap on its own, for use in another design."""

from typing import Any

from amaranth.hdl import Module, Signal, unsigned
from amaranth.lib import data, enum, stream
from amaranth.lib.wiring import In, Out

from mrc_driver.config import NicConfig
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Block, assign, copy, view
from mrc_rtl.lib.sequencer import Sequencer, Source
from mrc_rtl.responder import sack_bitmap


class Outcome(enum.IntEnum, shape=unsigned(2)):
    NEW = 0
    DUPLICATE = 1
    OUT_OF_WINDOW = 2
    STARTED = 3


class SackTracker(Block):
    """Which PSNs of `qps` QPs have arrived, in windows of `mpr` packets.

    Each item of `i` gives one of `o`, in order. With `start` it empties the QP's window and names
    its first PSN; do that before a QP's first packet. Otherwise it is a packet, and with `sack`
    the answer has the next SACK's offset and bitmap.

    An item takes 4 cycles, more if it closes a gap or asks for a SACK, and none is taken in the
    first `qps` cycles after reset. `o.ready` reaches `i.ready` combinationally.
    """

    def __init__(self, qps: int = 16, mpr: int = 128) -> None:
        self._config = NicConfig(qps=qps, mpr=mpr, banks=1)
        qp = range(qps)
        item = {"qp": qp, "psn": 24, "ends_message": 1, "sack": 1, "start": 1}
        state = {name: sack_bitmap.STATE[name] for name in ("cack_psn", "msn", "ooo_count")}
        answer = {"qp": qp, "outcome": Outcome, **state, "sack_offset": 16, "sack_bitmap": 64}
        self._item = data.StructLayout(item)
        super().__init__(
            {
                "i": In(stream.Signature(self._item)),
                "o": Out(stream.Signature(data.StructLayout(answer))),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m, config, i, o = Module(), self._config, self.i, self.o
        engine = Sequencer(m, sack_bitmap.STATE, config.qps, may_commit=o.ready)
        bitmap = sack_bitmap.SackBitmap(m, config, engine, i.payload.psn)
        s, item, outcome = engine.s, view(self._item, "item"), o.payload.outcome
        beyond, old, moved = Signal(), Signal(), Signal()

        # The state's RAM is being wiped until then.
        age = Signal(range(config.qps + 1))
        awake = named(m, age == config.qps)
        m.d.sync += age.eq(age + ~awake)
        with m.If(i.ready):
            m.d.sync += item.eq(i.payload)
        m.d.comb += [o.valid.eq(engine.finished), o.payload.qp.eq(engine.context)]
        m.d.comb += copy(o.payload, s, ("cack_psn", "msn", "ooo_count"))
        m.d.comb += copy(o.payload, bitmap, ("sack_offset", "sack_bitmap"))

        def then_answer() -> None:
            m.next = "ANSWER"

        with engine.steps({0: Source(i.valid & awake, i.payload.qp, i.ready, "LOCATE")}):
            with m.State("LOCATE"):
                distance = named(m, item.psn - s.cack_psn - 1, 24)
                m.d.sync += [beyond.eq(distance >= config.mpr), old.eq(distance > 1 << 23)]
                m.d.sync += moved.eq(distance == 0)
                bitmap.locate(item.psn)
                m.next = "ADMIT"
            with m.State("ADMIT"):
                then_answer()
                with m.If(item.start):
                    bitmap.start(item.psn)
                    m.d.sync += [outcome.eq(Outcome.STARTED), *assign(s, msn=0, ooo_count=0)]
                    m.next = "CLEAR"
                with m.Elif(old | ~beyond & bitmap.seen):
                    m.d.sync += outcome.eq(Outcome.DUPLICATE)
                with m.Elif(beyond):
                    m.d.sync += outcome.eq(Outcome.OUT_OF_WINDOW)
                with m.Else():
                    m.d.sync += outcome.eq(Outcome.NEW)
                    bitmap.record(item.psn, item.ends_message)
                    with m.If(moved):
                        m.next = "ADVANCE_CLEAR"
                    with m.Elif(~item.sack):
                        bitmap.note_silent(item.psn, moved)
            bitmap.clear_steps(then="ANSWER")
            bitmap.advance_steps(then=then_answer)
            with m.State("ANSWER"):
                with m.If(item.sack):
                    m.next = "SLICE"
                with m.Else():
                    with m.If(moved & (outcome == Outcome.NEW)):
                        bitmap.note_silent_advance()
                    engine.finish()
            bitmap.slice_steps(then="DONE")
            with m.State("DONE"):
                engine.finish()
        return m
