"""Walks over a QP's outstanding packets: to infer losses, and to find the next resend."""

from amaranth.hdl import Cat, Const, Mux, Signal, Value, ValueLike, unsigned
from amaranth.lib import enum

from mrc_driver.commands import QpState
from mrc_driver.config import PAGE
from mrc_rtl.lib.bits import any_by_part, from_bit, index_of, lowest, named, none_set
from mrc_rtl.lib.block import Declared, assign, copy, field, view
from mrc_rtl.lib.contracts import expect
from mrc_rtl.lib.steps import wait
from mrc_rtl.requestor.qp import Qp, wait_ticks
from mrc_rtl.requestor.record_pool import PAGE_BITS, SENT_BITS, Loss, RecordPool, record_layout
from mrc_rtl.requestor.round_trip import RoundTrip
from mrc_rtl.requestor.steps import Step
from mrc_rtl.serial import at_least_zero, before, due, near_before, saturate


class Walk(enum.IntEnum, shape=unsigned(2)):
    """What a walk is for. It gives each packet found, and its end, to the steps of that name."""

    SCAN = 0
    SWEEP = 1
    RESEND = 2


class Found(Declared):
    """The packet whose record is loaded."""

    queued = field(4)  # for a resend. These two hold if any bit is set
    arrived = field(4)
    resent = field()
    exhausted = field()  # 7.4.2: it has no retry left
    expired = field()
    before_timer = field()  # it expires before the QP's timer is due
    before_horizon = field()  # 7.4.5: one sent well after it has arrived
    is_last = field()  # of those queued
    before_first = field()  # it lies outside the span of those queued
    after_last = field()
    lags = field()  # its plane is braked while another is not


class RetransmissionQueue:
    """The queue is the `queued` marks of the pages, between resend_from and resend_to.

    A walk takes 5 cycles per page, and 5 more for each packet that it stops at: RESEND at
    the missing ones that are queued, and the others at those that are not.
    """

    def __init__(self, qp: Qp, rtt: RoundTrip, laggards: Signal) -> None:
        self._qp, self._rtt, m, s = qp, rtt, qp.m, qp.s
        m.submodules.records = self.pool = pool = RecordPool(qp.config)
        self._declared = Signal(name="any_declared")
        self.psn = Signal(24, name="walk_psn", reset_less=True)
        """The pool's outputs are of this PSN from the fourth step after it was set."""
        self.record = view(record_layout(qp.config), "record")
        self.found = Found("found", qp.whole)
        self._then_scan = Signal(name="then_scan")
        self.any_missing = Signal()
        """This event's walk has met a missing packet, even if it did not stop there."""
        self._walk = Signal(2, name="walk")
        self._bit = Signal(PAGE, name="walk_bit", reset_less=True)
        m.d.comb += copy(pool, s, ("first_page", "pages", "next_psn", "open_page"))
        m.d.comb += assign(pool, context=qp.context, psn=self.psn)
        m.d.comb += assign(pool, new_marks=pool.marks, new_record=self.record)
        qp.follow(self._bit, 1 << self.psn[:PAGE_BITS])
        self._judge_record(laggards)

        self.resends = Signal(5, name="wait_resends", reset_less=True)
        self.wait = Signal(28, reset_less=True)
        """7.4.2: the timer's wait after that many resends."""
        self._exponent = Signal(6, name="wait_exponent", reset_less=True)
        o = qp.options
        qp.follow(self._exponent, o.timeout + at_least_zero(self.resends - o.retry_linear))
        qp.follow(self.wait, wait_ticks(self._exponent) + qp.margin)
        self._first_page_spent = Signal(name="first_page_spent")
        self._more_spent = Signal(name="more_pages_spent")
        all_arrived = named(m, qp.oldest == s.next_psn)
        behind = named(m, qp.oldest[PAGE_BITS:] - s.first_page, len(s.pages))
        qp.follow(self._first_page_spent, (s.pages != 0) & (all_arrived | (behind != 0)))
        qp.follow(self._more_spent, (s.pages > 1) & (all_arrived | (behind > 1)))
        with m.If(qp.engine.load):
            m.d.sync += [self._then_scan.eq(0), self.any_missing.eq(0), self._declared.eq(0)]
            # Only a response has a use for this, and it is a step sooner so.
            m.d.sync += self.psn.eq(qp.io.response.payload.cause)

    def _judge_record(self, laggards: Signal) -> None:
        qp, s, x, marks, record = self._qp, self._qp.s, self.found, self.pool.marks, self.record
        plane = record.ev[(qp.config.evs_per_plane - 1).bit_length() :]
        qp.follow(x.queued, any_by_part(marks.queued & self._bit, 4))
        qp.follow(x.arrived, any_by_part(marks.arrived & self._bit, 4))
        qp.follow(x.resent, record.resends != 0)
        qp.follow(x.exhausted, qp.exhausted(record.resends))
        qp.follow(x.expired, due(record.expires, qp.now))
        qp.follow(x.before_timer, before(record.expires, s.timer_at, 32))
        qp.follow(x.before_horizon, before(record.sent, self._rtt.horizon, SENT_BITS))
        qp.follow(x.is_last, self.psn == s.resend_to)
        qp.follow(x.before_first, near_before(self.psn, s.resend_from))
        qp.follow(x.after_last, near_before(s.resend_to, self.psn))
        qp.follow(x.lags, laggards.bit_select(plane, 1))

    def rely_on_wait(self) -> None:
        self._qp.rely_on(self._exponent, self.wait)

    def _rely_on_pool(self, psn: Value) -> None:
        expect(self._qp.m, self.pool.about == psn, "the record pool is still at another PSN")

    def load(self, psn: Value) -> None:
        """Take the record that the pool gives, which must be that of `psn`."""
        self._rely_on_pool(psn)
        self._qp.m.d.sync += self.record.eq(self.pool.record)

    def mark_arrived(self, bits: Value) -> None:
        pool = self.pool
        self._qp.m.d.comb += pool.write_marks.eq(pool.sent.any())
        self._qp.m.d.comb += pool.new_marks.arrived.eq(pool.marks.arrived | bits & pool.sent)

    def walk(self, kind: Walk, start: Value) -> None:
        self._qp.m.d.sync += self._walk.eq(kind)
        self.walk_from(start)

    def walk_from(self, psn: Value) -> None:
        self._qp.m.d.sync += self.psn.eq(psn)
        self._qp.m.next = Step.WALK_TABLE

    def declare_lost(self, loss: ValueLike) -> None:
        """Queue a resend of `psn`. A walk then goes on; a NACK goes to NACK_TAKEN."""
        self._qp.m.d.sync += self.record.loss.eq(loss)
        self._qp.m.next = Step.DECLARE

    def resent(self) -> None:
        m, s, pool, size = self._qp.m, self._qp.s, self.pool, self.record.size
        self._qp.rely_on(self._bit, self.found.is_last)
        m.d.comb += [
            pool.write_marks.eq(1),
            pool.new_marks.queued.eq(pool.marks.queued & ~self._bit),
        ]
        m.d.sync += assign(s, inflight=s.inflight + size, written_off=s.written_off - size)
        m.d.sync += s.resend_from.eq(self.psn)
        with m.If(self.found.is_last):
            self.emptied()

    def emptied(self) -> None:
        """What is left was written off and then arrived, so it has left `inflight` twice."""
        s = self._qp.s
        self._qp.m.d.sync += assign(
            s, resend_pending=0, written_off=0, inflight=s.inflight + s.written_off
        )

    def steps(self) -> None:
        self._walk_steps()
        self._declare_step()
        self._scan_steps()
        self._release_steps()

    def _go_by_walk(self, suffix: str) -> None:
        m = self._qp.m
        with m.Switch(self._walk):
            for walk in Walk:
                with m.Case(walk):
                    m.next = Step[f"{walk.name}_{suffix}"]

    def _walk_steps(self) -> None:
        m, pool, psn = self._qp.m, self.pool, self.psn
        candidates = Signal(PAGE, name="walk_candidates", reset_less=True)
        met = Signal(4, name="walk_met", reset_less=True)
        wait(m, Step.WALK_TABLE, Step.WALK_PAGE, Step.WALK_READ, Step.WALK_MASK)
        with m.State(Step.WALK_MASK):
            self._rely_on_pool(psn)
            wanted = Mux(self._walk == Walk.RESEND, pool.marks.queued, ~pool.marks.queued)
            missing = pool.sent & ~pool.marks.arrived & from_bit(psn[:PAGE_BITS], PAGE)
            m.d.sync += candidates.eq(missing & wanted)
            m.d.sync += met.eq(any_by_part(missing, len(met)))
            m.next = Step.WALK_FIND
        with m.State(Step.WALK_FIND):
            m.d.sync += self.any_missing.eq(self.any_missing | met.any())
            m.d.sync += candidates.eq(lowest(m, candidates))
            with m.If(~none_set(m, candidates)):
                m.next = Step.FOUND_PSN
            with m.Elif(pool.last_page):
                self._go_by_walk("END")
            with m.Else():
                self.walk_from(Cat(Const(0, PAGE_BITS), psn[PAGE_BITS:] + 1))
        with m.State(Step.FOUND_PSN):
            place = named(m, index_of(candidates))
            m.d.sync += psn[:PAGE_BITS].eq(place)
            m.d.comb += pool.seek.eq(1)
            self._qp.drive(pool, place=place)
            m.next = Step.FOUND_READ
        wait(m, Step.FOUND_READ, Step.FOUND_LOAD)
        with m.State(Step.FOUND_LOAD):
            self.load(psn)
            m.next = Step.FOUND_JUDGE
        with m.State(Step.FOUND_JUDGE):
            self._go_by_walk("FOUND")

    def _declare_step(self) -> None:
        qp, m, s, pool, found = self._qp, self._qp.m, self._qp.s, self.pool, self.found
        with m.State(Step.DECLARE):
            qp.rely_on(self._bit, found.before_first, found.after_last)
            size = self.record.size
            m.d.comb += assign(pool, write_marks=1, write_record=1)
            m.d.comb += [
                pool.new_marks.queued.eq(pool.marks.queued | self._bit),
                qp.wake.send.eq(1),
            ]
            m.d.sync += assign(s, inflight=s.inflight - size, written_off=s.written_off + size)
            m.d.sync += [self._declared.eq(1), s.resend_pending.eq(1)]
            # What a slow plane loses, or only delays, is for its brake and not for the window.
            with m.If(~(found.lags & self.record.loss.matches(Loss.INFERRED, Loss.EXCUSED))):
                m.d.sync += qp.lost.eq(qp.lost + size)
            with m.If(~s.resend_pending | found.before_first):
                m.d.sync += s.resend_from.eq(self.psn)
            with m.If(~s.resend_pending | found.after_last):
                m.d.sync += s.resend_to.eq(self.psn)
            with m.If(self.record.loss == Loss.NACKED):
                m.next = Step.NACK_TAKEN
            with m.Else():
                self.walk_from(self.psn + 1)

    def _scan_steps(self) -> None:
        """First transmissions from before `horizon` are lost. Each is judged once only."""
        m, s = self._qp.m, self._qp.s
        with m.State(Step.SCAN_FOUND):
            self._rtt.rely_on_horizon()
            self._qp.rely_on(self.found.resent, self.found.before_horizon)
            with m.If(self.found.resent):  # 7.4.5: at most one fast resend
                self.walk_from(self.psn + 1)
            with m.Elif(self.found.before_horizon):
                self.declare_lost(Mux(self._rtt.strained, Loss.EXCUSED, Loss.INFERRED))
            with m.Else():
                self._end_scan(self.psn)
        with m.State(Step.SCAN_END):
            self._end_scan(s.next_psn)

    def _end_scan(self, psn: Value) -> None:
        qp = self._qp
        qp.m.d.sync += [
            qp.s.scan_psn.eq(psn),
            qp.feedback.lost.eq(saturate(qp.lost, 24)),
        ]
        qp.m.d.comb += qp.counts.fast_losses.eq(self._declared)
        qp.finish()

    def look_at_first_page(self) -> None:
        self._qp.m.d.sync += self.psn.eq(self._qp.s.first_page << PAGE_BITS)

    def _free_first_page(self) -> None:
        m, s = self._qp.m, self._qp.s
        self._rely_on_pool(s.first_page << PAGE_BITS)
        m.d.comb += self.pool.release.eq(1)
        m.d.sync += assign(s, first_page=s.first_page + 1, pages=s.pages - 1)

    def release_and_scan(self, scans: Value) -> None:
        """A short cut through RELEASE, for a step at which the pool is at the first page.

        It must be at scan_psn in the next.
        """
        qp, m = self._qp, self._qp.m
        qp.rely_on(qp.oldest, self._first_page_spent, self._more_spent)
        m.d.sync += [self._then_scan.eq(scans), self._walk.eq(Walk.SCAN)]
        with m.If(self._first_page_spent):
            self._free_first_page()
        m.next = Step.RELEASE_NEXT
        with m.If(scans & ~self._more_spent):
            m.next = Step.WALK_MASK

    def _release_steps(self) -> None:
        """Free the pages that cack_psn has passed, or all if the QP has stopped."""
        qp, m, s = self._qp, self._qp.m, self._qp.s
        wait(m, Step.RELEASE_SOON, Step.RELEASE_NEXT, Step.RELEASE)
        with m.State(Step.RELEASE):
            with m.If(qp.running):
                qp.rely_on(qp.oldest, self._first_page_spent)
            with m.If(Mux(qp.running, self._first_page_spent, s.pages != 0)):
                self.look_at_first_page()
                m.next = Step.RELEASE_TABLE
            with m.Elif(self._then_scan):
                self.walk(Walk.SCAN, s.scan_psn)
            with m.Elif(s.state == QpState.RESET):
                m.next = Step.DISCARD
            with m.Else():
                qp.finish()
        wait(m, Step.RELEASE_TABLE, Step.RELEASE_PAGE, Step.RELEASE_READ, Step.RELEASE_FREE)
        with m.State(Step.RELEASE_FREE):
            self._free_first_page()
            m.next = Step.RELEASE_NEXT
