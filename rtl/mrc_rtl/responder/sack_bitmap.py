"""Which PSNs have arrived, and which 64 of them the next SACK reports."""

from collections.abc import Callable
from enum import auto

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data

from mrc_driver.config import NicConfig
from mrc_rtl.lib.bits import count_ones, index_of, named
from mrc_rtl.lib.block import Declared, Struct, assign, field, view
from mrc_rtl.lib.contracts import expect
from mrc_rtl.lib.pipeline import Pipeline
from mrc_rtl.lib.ram import Ram
from mrc_rtl.lib.steps import Steps
from mrc_rtl.serial import near_before

WORD = 32
SLICE = 64
_BITS = data.StructLayout({"arrived": WORD, "ends_message": WORD})
_SPAN_BITS = 13  # of a difference between two PSNs of one window

Then = Callable[[], None]


class Step(Steps):
    START = auto()
    CLEAR = auto()
    CLEARED = auto()
    NEXT_READ = auto()
    NEXT_WAIT = auto()
    NEXT_SCAN = auto()
    NEXT_PASS = auto()
    SLICE_READ_0 = auto()
    SLICE_READ_1 = auto()
    SLICE_READ_2 = auto()
    SLICE_LOW = auto()
    SLICE_HIGH = auto()


class Window(Declared):
    """7.5: what the responder keeps of a QP's arrivals, beside the bitmap."""

    cack_psn = field(24)  # the last PSN before the first gap
    max_rcv = field(24)  # the highest that has arrived
    low = field(24)  # lowest_unsacked_psn, where the next slice starts
    ooo_count = field(_SPAN_BITS)  # arrivals above cack_psn
    msn = field(24)  # messages wholly at or below cack_psn


class _Run(Declared):
    """The arrived PSNs of one word, from the packet's own up to the first gap."""

    word = field(24 - 5)  # the upper bits of their PSNs
    start = field(5)
    last = field(5)
    moved = field()  # cack_psn is just before them, and so passes them
    bits = field(WORD)  # theirs, but for the packet's own
    alone = field()  # nothing else was held above cack_psn


class SackBitmap:
    """A ring of `mpr` bits per QP, one word at a time. Bits are cleared as cack_psn passes.

    The word of an event's PSN is read and scanned before the event's first step. So `record`
    takes no cycle of its own, even if it closes a gap, unless cack_psn goes on into the next word.

    The methods add logic to the step that calls them; those named `*_steps` define steps.
    """

    def __init__(
        self, m: Module, config: NicConfig, pipeline: Pipeline, offered: Value, waiting: Value
    ) -> None:
        """`offered` and `waiting` are the PSNs of the events in those stages."""
        self._m, self._pipeline = m, pipeline
        self.s, self.loading, self.final = pipeline.keep(Window)
        self._run = run = _Run("run", config)
        self._bits = bits = (config.mpr // WORD - 1).bit_length()
        self._cursor = Signal(bits, name="word_cursor", reset_less=True)
        self._walking = Signal(name="walking")
        self._ram = Ram(m, "bitmap", _BITS, config.qps * config.mpr // WORD)
        fetched = pipeline.fetching(offered[5:][:bits], waiting[5:][:bits])
        self._stored = self._ram.read_registered(
            Mux(
                self._walking,
                Cat(self._cursor, pipeline.context),
                Cat(fetched, pipeline.fetch_context),
            )
        )
        self.distance = named(m, waiting + ~self.loading.cack_psn, 24)
        """At `load`: how far the PSN is ahead of the expected one, the ePSN of 6.3.1."""
        self.seen = Signal(reset_less=True)
        """The event's PSN has its bit set. That means nothing for a PSN outside the window."""
        self.ends_message = Signal()
        """Drive it: the event's packet is the last of its message."""
        self.sack_bitmap = Signal(SLICE, reset_less=True)
        self.sack_offset = named(m, self.s.low - self.s.cack_psn - SLICE, 16)
        """These two are valid at the end of an event that has taken a slice."""
        self._reach = named(m, Cat(Mux(run.moved, run.last, run.start), run.word))
        self.moved = run.moved
        highest = Cat(run.last, run.word)[:_SPAN_BITS] == self.s.max_rcv[:_SPAN_BITS]
        self.whole = named(m, run.moved & (run.alone | highest))
        """With `record` and after it: no gap is left."""
        self._scanning, self._recording, self._passing = (
            Signal(name=name) for name in ("scanning", "recording", "passing")
        )
        self._earlier = Signal(WORD, name="earlier_word", reset_less=True)
        m.d.sync += self._earlier.eq(self._stored.arrived)
        self._word = self._find_run(waiting)
        self._update()

    def _find_run(self, psn: Value) -> Struct:
        """Returns the word that the run is in."""
        m, pipeline, run = self._m, self._pipeline, self._run
        word, found = view(_BITS, "held_word"), self._stored
        if pipeline.overlap:
            # The event before may have changed this word since it was read.
            found, same_word = view(_BITS, "found"), Signal()
            index = psn[5:][: self._bits] == run.word[: self._bits]
            context = pipeline.waiting_context == pipeline.context
            m.d.sync += same_word.eq(index & context & ~self._walking)
            m.d.comb += found.eq(Mux(same_word, word, self._stored))

        # Adding 1 at the start of a run of ones clears them, and sets the bit of the gap.
        first = named(m, Mux(pipeline.between, 2 << psn[:5], 1), WORD + 1)
        carried = named(m, found.arrived + first, WORD + 1)
        gap = named(m, carried & ~Cat(found.arrived, 0))
        with m.If(pipeline.load | self._scanning):
            m.d.sync += word.eq(found)
            m.d.sync += assign(
                run,
                start=Mux(pipeline.between, psn[:5], 0),
                last=index_of(gap[1:]),
                moved=~pipeline.between | (self.distance == 0),
                bits=found.arrived & ~carried,
            )
        walked = Signal(2)
        m.d.sync += walked.eq(Cat(self._walking, walked))
        with m.If(pipeline.load):
            m.d.sync += assign(run, word=psn[5:], alone=self.loading.ooo_count == 0)
            m.d.sync += self.seen.eq(found.arrived.bit_select(psn[:5], 1))
            expect(m, walked == 0, "a word is loaded before it has been read again")
        return word

    def _update(self) -> None:
        """What `_recording` and `_passing` do."""
        m, s, run, word = self._m, self.s, self._run, self._word
        own = named(m, 1 << run.start, WORD)
        arrived = word.as_value() | Cat(own, Mux(self.ends_message, own, 0))
        changed = named(m, Mux(run.moved, word.as_value() & ~run.bits.replicate(2), arrived))
        self._store = Signal(name="store_word")
        with m.If(self._store):
            self._ram.write(Cat(run.word[: self._bits], self._pipeline.context), changed)
            if self._pipeline.overlap:
                m.d.sync += word.eq(changed)

        # Counting takes a cycle, so `msn` gains its share on the way out.
        ends = named(m, word.ends_message & run.bits)
        own_end = self.ends_message & ~self._passing
        counts = Signal(10, name="messages_ended")
        m.d.comb += self.final.msn.eq(s.msn + counts[:5] + counts[5:])
        m.d.sync += [s.msn.eq(self.final.msn), counts.eq(0)]
        with m.If(self._recording | self._passing):
            m.d.comb += self._store.eq(1)
            gone = named(m, run.start - run.last - self._passing)
            m.d.sync += s.ooo_count.eq(s.ooo_count + Mux(run.moved, gone, 1))
            m.d.sync += self._cursor.eq(run.word + 1)
            with m.If(run.moved):
                m.d.sync += s.cack_psn.eq(self._reach)
                m.d.sync += counts[:5].eq(count_ones(Cat(ends[:16], own_end)))
                m.d.sync += counts[5:].eq(count_ones(ends[16:]))
            with m.If(near_before(s.max_rcv, self._reach)):
                m.d.sync += s.max_rcv.eq(self._reach)

    def start(self, psn: Value) -> None:
        """Empty the window, and go on to `start_steps`."""
        m, run, before = self._m, self._run, named(self._m, psn - 1, 24)
        m.d.sync += assign(run, word=before[5:], last=before, moved=1, bits=-1)
        m.next = Step.START

    def start_steps(self, then: Steps) -> None:
        m, s, run = self._m, self.s, self._run
        with m.State(Step.START):
            # 7.5: cack_psn and max_rcv_psn start one before the first PSN.
            m.d.sync += assign(s, cack_psn=self._reach, max_rcv=self._reach, low=self._reach)
            m.d.sync += run.word.eq(run.word + 1)
            m.next = Step.CLEAR
        with m.State(Step.CLEAR):
            m.d.comb += [self._store.eq(1), self._walking.eq(1)]
            m.d.sync += run.word.eq(run.word + 1)
            with m.If(run.word[: self._bits] == s.cack_psn[5:][: self._bits]):
                m.next = Step.CLEARED
        with m.State(Step.CLEARED):
            m.next = then

    def record(self, then: Then) -> None:
        """Note the event's PSN, which is new and in the window. `then` follows in a later step
        if cack_psn may go on into the next word, and otherwise in this one."""
        self._m.d.comb += self._recording.eq(1)
        self._go_on(then)

    def _go_on(self, then: Then) -> None:
        with self._m.If(self._run.moved & self._run.last.all() & ~self.whole):
            self._m.next = Step.NEXT_READ
        with self._m.Else():
            then()

    def next_word_steps(self, then: Then, otherwise: Steps) -> None:
        """4 cycles for each word. `then` is as for `record`, and `otherwise` a step that does the
        same, for when the word begins with a gap."""
        m, run = self._m, self._run
        with m.State(Step.NEXT_READ):
            m.d.comb += self._walking.eq(1)
            m.next = Step.NEXT_WAIT
        with m.State(Step.NEXT_WAIT):
            m.d.comb += self._walking.eq(1)
            m.next = Step.NEXT_SCAN
        with m.State(Step.NEXT_SCAN):
            m.next = otherwise
            with m.If(self._stored.arrived[0]):
                m.d.comb += self._scanning.eq(1)
                m.d.sync += run.word.eq(run.word + 1)
                m.next = Step.NEXT_PASS
        with m.State(Step.NEXT_PASS):
            m.d.comb += self._passing.eq(1)
            self._go_on(then)

    def note_silent(self) -> None:
        """7.5.2.2: a packet caused no SACK, so `low` moves until a later one covers it."""
        with self._m.If(near_before(self.s.low, self._reach) == self._run.moved):
            self._m.d.sync += self.s.low.eq(self._reach)

    def slice(self, then: Then) -> None:
        """In a step after `record`. `then` follows here if there is no gap, and otherwise in the
        last of `slice_steps`.

        7.5.2.2: the slice starts at `low`, or lower if it then still reaches max_rcv. It never
        starts below cack_psn. The next one starts where it ends.
        """
        m, s = self._m, self.s
        span = named(m, s.max_rcv - s.cack_psn, _SPAN_BITS)
        short = named(m, s.low - s.max_rcv, 16)
        with m.If(near_before(s.low, s.cack_psn) | (span < SLICE)):
            m.d.sync += [s.low.eq(s.cack_psn + SLICE), self._cursor.eq(s.cack_psn[5:])]
        with m.Elif(~short[-1] | short[6:].all()):
            m.d.sync += [s.low.eq(s.max_rcv), self._cursor.eq(s.max_rcv[5:] - SLICE // WORD)]
        with m.Else():
            m.d.sync += [s.low.eq(s.low + SLICE), self._cursor.eq(s.low[5:])]
        m.d.sync += self.sack_bitmap.eq(1)
        with m.If(s.ooo_count == 0):
            then()
        with m.Else():
            m.next = Step.SLICE_READ_0

    def slice_steps(self, then: Then) -> None:
        """5 cycles. The slice lies in three words, and each two of them give a half."""
        m, bitmap, shift = self._m, self.sack_bitmap, self.s.low[:5]
        at_cack = Signal(name="slice_at_cack", reset_less=True)
        reads = (Step.SLICE_READ_0, Step.SLICE_READ_1, Step.SLICE_READ_2)
        for step, following in zip(reads, (*reads[1:], Step.SLICE_LOW), strict=True):
            with m.State(step):
                m.d.comb += self._walking.eq(1)
                m.d.sync += [self._cursor.eq(self._cursor + 1), at_cack.eq(self.sack_offset == 0)]
                m.next = following
        half = self._aligned(shift)
        with m.State(Step.SLICE_LOW):
            # The ring has no bit for cack_psn itself.
            m.d.sync += bitmap[:WORD].eq(half | at_cack)
            m.next = Step.SLICE_HIGH
        with m.State(Step.SLICE_HIGH):
            m.d.sync += bitmap[WORD:].eq(half)
            then()

    def _aligned(self, shift: Value) -> Value:
        """32 bits of the last two words that were read. Long shifts first take fewest gates."""
        m = self._m
        words: Value = Cat(self._earlier, self._stored.arrived)
        for low, high in ((4, 5), (2, 4), (0, 2)):
            by = Cat(Const(0, low), shift[low:high])
            words = named(m, words >> by, WORD + (1 << low) - 1)
        return words
