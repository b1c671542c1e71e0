"""Which PSNs have arrived, and which 64 of them the next SACK reports."""

from collections.abc import Callable
from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, signed
from amaranth.lib import data

from mrc_driver.config import NicConfig
from mrc_rtl.lib.bits import count_ones, first_set, from_bit, named
from mrc_rtl.lib.block import Fields, assign, view
from mrc_rtl.lib.ram import Ram
from mrc_rtl.lib.sequencer import Sequencer
from mrc_rtl.serial import at_least_zero, near_before

WORD = 32
SLICE = 64
STATE = {"cack_psn": 24, "max_rcv": 24, "low": 24, "ooo_count": 13, "msn": 24}
_BITS = data.StructLayout({"arrived": WORD, "ends_message": WORD})


class SackBitmap:
    """A ring of `mpr` bits per QP, one word at a time. Bits are cleared as cack_psn passes.

    The methods add logic to the step that calls them; those named `*_steps` define steps.
    """

    def __init__(self, m: Module, config: NicConfig, engine: Sequencer, next_psn: Any) -> None:
        """`next_psn` is that of the request about to be loaded."""
        self._m, self._s, self._context = m, engine.s, engine.context
        self._index = Signal(range(config.mpr // WORD), name="word_index")
        self._address = Signal.like(self._index, name="word_address")
        self._ram = Ram(m, "bitmap", _BITS, config.qps * config.mpr // WORD)
        first = next_psn[5:][: len(self._index)]
        self._stored = self._ram.read(
            Mux(engine.between, Cat(first, engine.next_context), Cat(self._address, engine.context))
        )
        self._word = view(_BITS, "word")
        words = dict.fromkeys(("bit", "ahead", "gaps", "run"), WORD)
        flags = dict.fromkeys(("above_max", "above_low", "below_low"), 1)
        self._x = x = Fields("run", {**words, **flags, "start": 5, "stop": 6, "ends": 10})
        self._counting = Signal(name="run_counting")
        self.seen = Signal()
        self.sack_offset = Signal(16, reset_less=True)
        self.sack_bitmap = Signal(SLICE, reset_less=True)
        m.d.comb += self._address.eq(self._index)
        with m.If(engine.load):
            m.d.sync += assign(
                x, bit=1 << next_psn[:5], ahead=from_bit(next_psn[:5], WORD), start=next_psn
            )
            m.d.sync += self._index.eq(first)

        # The run of arrived PSNs from `start` on, a cycle after `gaps`.
        m.d.sync += assign(
            x,
            run=x.ahead & ~x.gaps & (x.gaps - 1),
            stop=Cat(first_set(m, x.gaps), x.gaps == 0),
        )
        m.d.sync += self._counting.eq(0)
        with m.If(self._counting):
            m.d.sync += self._s.msn.eq(self._s.msn + x.ends[:5] + x.ends[5:])

    def _write(self, value: Any) -> None:
        self._ram.write(Cat(self._index, self._context), value)

    def start(self, psn: Any) -> None:
        s = self._s
        self._m.d.sync += [s.cack_psn.eq(psn - 1), s.max_rcv.eq(psn - 1), s.low.eq(psn - 1)]
        self._m.d.sync += self._index.eq(0)

    def clear_steps(self, then: str) -> None:
        m = self._m
        with m.State("CLEAR"):
            self._write(0)
            m.d.sync += self._index.eq(self._index + 1)
            with m.If(self._index.all()):
                m.next = then

    def locate(self, psn: Any) -> None:
        """In a request's first step. `seen` is valid from the next."""
        m, s, x, stored = self._m, self._s, self._x, self._stored
        m.d.sync += [self._word.eq(stored), self.seen.eq((stored.arrived & x.bit).any())]
        m.d.sync += assign(
            x,
            gaps=~stored.arrived & ~x.bit & x.ahead,
            above_max=near_before(s.max_rcv, psn),
            above_low=near_before(s.low, psn),
            below_low=near_before(psn, s.low),
        )

    def record(self, psn: Any, ends_message: Any) -> None:
        """If `psn` is cack_psn + 1, ADVANCE_CLEAR must follow."""
        m, s, bit = self._m, self._s, self._x.bit
        word = named(m, self._word.as_value() | Cat(bit, Mux(ends_message, bit, 0)))
        self._write(word)
        m.d.sync += [self._word.eq(word), s.ooo_count.eq(s.ooo_count + 1)]
        with m.If(self._x.above_max):
            m.d.sync += s.max_rcv.eq(psn)

    def step_over(self, psn: Any, ends_message: Any) -> None:
        """In place of `record`, for cack_psn + 1 when nothing is held above it."""
        s = self._s
        self._m.d.sync += assign(s, cack_psn=psn, max_rcv=psn, msn=s.msn + ends_message)

    def advance_steps(self, then: Callable[[], None]) -> None:
        """Move cack_psn over the run, a word per lap. `msn` follows one step later."""
        m, s, x, word = self._m, self._s, self._x, self._word
        with m.State("ADVANCE_CLEAR"):
            self._write(word.as_value() & ~x.run.replicate(2))
            length = named(m, x.stop - x.start, 6)
            m.d.sync += assign(s, cack_psn=s.cack_psn + length, ooo_count=s.ooo_count - length)
            ends = named(m, word.ends_message & x.run)
            counts = (named(m, count_ones(ends.word_select(n, 16)), 5) for n in range(2))
            m.d.sync += [x.ends.eq(Cat(counts)), self._counting.eq(1)]
            with m.If(x.stop[-1]):
                m.d.comb += self._address.eq(self._index + 1)
                m.d.sync += self._index.eq(self._index + 1)
                m.next = "ADVANCE_NEXT"
            with m.Else():
                then()
        with m.State("ADVANCE_NEXT"):
            m.d.sync += word.eq(self._stored)
            m.d.sync += assign(x, gaps=~self._stored.arrived, ahead=-1, start=0)
            m.next = "ADVANCE_RUN"
        with m.State("ADVANCE_RUN"):
            m.next = "ADVANCE_CLEAR"

    def note_silent(self, psn: Any, in_order: Any) -> None:
        """A packet caused no SACK: make sure that a later one covers it."""
        with self._m.If(Mux(in_order, self._x.above_low, self._x.below_low)):
            self._m.d.sync += self._s.low.eq(psn)

    def note_silent_advance(self) -> None:
        """The same, some steps after the packet moved cack_psn."""
        m, s = self._m, self._s
        with m.If(near_before(s.low, s.cack_psn)):
            m.d.sync += s.low.eq(s.cack_psn)

    def slice_steps(self, then: str) -> None:
        """From SLICE on; `sack_offset` and `sack_bitmap` are valid in `then`."""
        m, s, offset = self._m, self._s, self.sack_offset
        latest = Signal(signed(16), name="latest_offset", reset_less=True)
        words = Signal(3 * WORD, name="slice_words", reset_less=True)
        shift = Signal(5, name="slice_shift", reset_less=True)
        with m.State("SLICE"):
            m.d.sync += offset.eq(at_least_zero((s.low - s.cack_psn)[:16]))
            m.d.sync += latest.eq(s.max_rcv - s.cack_psn - SLICE)
            m.next = "SLICE_CLAMP"
            with m.If(s.ooo_count == 0):  # the ring is empty
                m.d.sync += [offset.eq(0), self.sack_bitmap.eq(1), s.low.eq(s.cack_psn + SLICE)]
                m.next = then
        with m.State("SLICE_CLAMP"):
            with m.If(offset >= latest):
                m.d.sync += offset.eq(at_least_zero(latest))
            m.next = "SLICE_BASE"
        with m.State("SLICE_BASE"):
            base = named(m, s.cack_psn + offset, 24)
            m.d.comb += self._address.eq(base[5:])
            m.d.sync += [self._index.eq(base[5:] + 1), shift.eq(base), s.low.eq(base + SLICE)]
            m.next = "SLICE_0"
        for n, following in enumerate(("SLICE_1", "SLICE_2", "SLICE_ALIGN")):
            with m.State(f"SLICE_{n}"):
                m.d.sync += words.eq(Cat(words[WORD:], self._stored.arrived))
                m.d.sync += self._index.eq(self._index + 1)
                m.next = following
        with m.State("SLICE_ALIGN"):
            # The ring has no bit for cack_psn itself.
            aligned = words >> shift
            m.d.sync += self.sack_bitmap.eq(Cat(aligned[0] | (offset == 0), aligned[1:]))
            m.next = then
