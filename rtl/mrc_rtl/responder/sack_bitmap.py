"""Which PSNs have arrived, and which 64 of them the next SACK reports."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, signed
from amaranth.lib import data

from mrc_driver.config import NicConfig
from mrc_rtl.lib.bits import count_ones, first_set, from_bit, named
from mrc_rtl.lib.block import view
from mrc_rtl.lib.ram import Ram
from mrc_rtl.serial import at_least_zero, near_before

WORD = 32
SLICE = 64
STATE = {"cack_psn": 24, "max_rcv": 24, "low": 24, "ooo_count": 13, "msn": 24}
_BITS = data.StructLayout({"arrived": WORD, "ends_message": WORD})


class SackBitmap:
    """A ring of `mpr` bits per QP, one word at a time. Bits are cleared as cack_psn passes.

    The methods add logic to the step that calls them; those named `*_steps` define steps.
    """

    def __init__(self, m: Module, config: NicConfig, s: Any, context: Signal) -> None:
        self._m, self._s = m, s
        self._index = Signal(range(config.mpr // WORD), name="word_index")
        self._address = Signal.like(self._index, name="word_address")
        self._context = context
        self._ram = Ram(m, "bitmap", _BITS, config.qps * config.mpr // WORD)
        self._stored = self._ram.read(Cat(self._address, context))
        self._word = view(_BITS, "word")
        self._bit = Signal(WORD, name="psn_bit", reset_less=True)
        self._ends = Signal(WORD, name="run_ends")
        self.seen = Signal()
        self.sack_offset = Signal(16)
        self.sack_bitmap = Signal(SLICE)
        m.d.comb += self._address.eq(self._index)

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

    def look_up(self, psn: Any) -> None:
        """Then `test` in the next step, and `seen` is valid in the one after."""
        self._m.d.comb += self._address.eq(psn[5:])
        self._m.d.sync += [self._index.eq(psn[5:]), self._bit.eq(1 << psn[:5])]

    def test(self) -> None:
        stored = self._stored
        self._m.d.sync += [self._word.eq(stored), self.seen.eq((stored.arrived & self._bit).any())]

    def record(self, psn: Any, ends_message: Any) -> None:
        """If `psn` is cack_psn + 1, ADVANCE must follow."""
        m, s = self._m, self._s
        word = named(m, self._word.as_value() | Cat(self._bit, Mux(ends_message, self._bit, 0)))
        self._write(word)
        m.d.sync += [self._word.eq(word), s.ooo_count.eq(s.ooo_count + 1)]
        with m.If(near_before(s.max_rcv, psn)):
            m.d.sync += s.max_rcv.eq(psn)

    def step_over(self, ends_message: Any) -> None:
        """In place of `record`, for cack_psn + 1 when nothing is held above it."""
        s = self._s
        self._m.d.sync += [s.cack_psn.eq(s.cack_psn + 1), s.max_rcv.eq(s.cack_psn + 1)]
        self._m.d.sync += s.msn.eq(s.msn + ends_message)

    def advance_steps(self, then: str) -> None:
        """Move cack_psn over the run of arrived PSNs, a word per lap."""
        m, s, word = self._m, self._s, self._word
        start, stop = Signal(5, name="run_start"), Signal(6, name="run_stop")
        run = Signal(WORD, reset_less=True)
        with m.State("ADVANCE"):
            first = named(m, s.cack_psn[:5] + 1, 5)
            ahead = named(m, from_bit(first, WORD))
            gaps = named(m, ~word.arrived & ahead)
            m.d.sync += [
                start.eq(first),
                stop.eq(Mux(gaps.any(), first_set(m, gaps), WORD)),
                run.eq(ahead & ~gaps & (gaps - 1)),
            ]
            m.next = "ADVANCE_CLEAR"
        with m.State("ADVANCE_CLEAR"):
            length = named(m, stop - start, 6)
            self._write(word.as_value() & ~run.replicate(2))
            m.d.sync += [s.cack_psn.eq(s.cack_psn + length), s.ooo_count.eq(s.ooo_count - length)]
            m.d.sync += self._ends.eq(word.ends_message & run)
            m.next = then
            with m.If(stop == WORD):
                m.d.comb += self._address.eq(self._index + 1)
                m.d.sync += self._index.eq(self._index + 1)
                m.next = "ADVANCE_NEXT"
        with m.State("ADVANCE_NEXT"):
            m.d.sync += word.eq(self._stored)
            self.count_messages()
            m.next = "ADVANCE"

    def count_messages(self) -> None:
        """Add the messages that the last lap passed. Belongs in the step after ADVANCE_CLEAR."""
        ends = self._ends
        self._m.d.sync += [self._s.msn.eq(self._s.msn + count_ones(ends)), ends.eq(0)]

    def note_silent(self, psn: Any, cack_moved: Any) -> None:
        """A packet caused no SACK: make sure that a later one covers it."""
        m, s = self._m, self._s
        with m.If(cack_moved):
            with m.If(near_before(s.low, s.cack_psn)):
                m.d.sync += s.low.eq(s.cack_psn)
        with m.Elif(near_before(psn, s.low)):
            m.d.sync += s.low.eq(psn)

    def slice_steps(self, then: str) -> None:
        """From SLICE on; `sack_offset` and `sack_bitmap` are valid in `then`."""
        m, s, offset = self._m, self._s, self.sack_offset
        latest = Signal(signed(16), name="latest_offset")
        words = Signal(3 * WORD, name="slice_words", reset_less=True)
        shift = Signal(5, name="slice_shift")
        with m.State("SLICE"):
            m.d.sync += offset.eq(at_least_zero((s.low - s.cack_psn)[:16]))
            m.d.sync += latest.eq(s.max_rcv - s.cack_psn - SLICE)
            m.next = "SLICE_CLAMP"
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
