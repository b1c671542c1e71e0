"""Walks over a QP's outstanding packets: to infer losses, and to find the next resend."""

from itertools import pairwise
from typing import Any

from amaranth.hdl import Cat, Const, Mux, Signal, unsigned
from amaranth.lib import enum

from mrc_driver.commands import QpState
from mrc_driver.config import PAGE
from mrc_rtl.lib.bits import any_by_part, first_set, from_bit
from mrc_rtl.lib.block import Fields, assign, copy, view
from mrc_rtl.requestor.qp import Qp, wait_ticks
from mrc_rtl.requestor.record_pool import PAGE_BITS, SENT_BITS, Loss, RecordPool, record_layout
from mrc_rtl.requestor.round_trip import RoundTrip
from mrc_rtl.serial import at_least_zero, before, due, near_before, saturate


class Walk(enum.IntEnum, shape=unsigned(2)):
    """What a walk is for. It gives each packet found, and its end, to the steps of that name."""

    SCAN = 0
    SWEEP = 1
    RESEND = 2


class RetransmissionQueue:
    """The queue is the `queued` marks of the pages, between resend_from and resend_to.

    A walk takes 4 cycles per page, and 4 more for each packet that it stops at: RESEND at
    the missing ones that are queued, and the others at those that are not.
    """

    def __init__(self, qp: Qp, rtt: RoundTrip, laggards: Signal) -> None:
        self._qp, self._rtt, m, s = qp, rtt, qp.m, qp.s
        m.submodules.records = self.pool = pool = RecordPool(qp.config)
        self._laggards = laggards
        self._declared = Signal(name="any_declared")
        self.psn = Signal(24, name="walk_psn", reset_less=True)
        """The pool's outputs are of this PSN from the third step after it was set."""
        self.record = view(record_layout(qp.config), "record")
        flags = "queued arrived resent exhausted expired before_timer before_horizon"
        self.found = Fields("found", dict.fromkeys(flags.split(), 1))
        """Of `record`, once it is loaded."""
        self.then_scan = Signal()
        self.any_missing = Signal()
        """This event's walk has met a missing packet, even if it did not stop there."""
        self._walk = Signal(2, name="walk")
        self._bit = Signal(PAGE, name="walk_bit", reset_less=True)
        m.d.comb += copy(pool, s, ("first_page", "pages", "next_psn", "open_page"))
        m.d.comb += assign(pool, context=qp.context, psn=self.psn)
        m.d.comb += assign(pool, new_marks=pool.marks, new_record=self.record)
        m.d.sync += self._bit.eq(1 << self.psn[:PAGE_BITS])

        self.resends = Signal(5, name="wait_resends", reset_less=True)
        self.wait = Signal(28, reset_less=True)
        """The timer's wait after that many resends, from the third step after they were set."""
        exponent = Signal(6, reset_less=True)
        o = qp.options
        m.d.sync += exponent.eq(o.timeout + at_least_zero(self.resends - o.retry_linear))
        m.d.sync += self.wait.eq(wait_ticks(exponent) + qp.margin)
        self._is_last = Signal(name="last_resend")
        m.d.sync += self._is_last.eq(self.psn == s.resend_to)
        self._first_page_spent = Signal(name="first_page_spent")
        m.d.sync += self._first_page_spent.eq(
            (qp.oldest == s.next_psn) | (qp.oldest[PAGE_BITS:] != s.first_page)
        )
        with m.If(qp.engine.load):
            m.d.sync += [self.then_scan.eq(0), self.any_missing.eq(0), self._declared.eq(0)]

    def load(self) -> None:
        """Take the record and marks of `psn`."""
        qp, marks, record = self._qp, self.pool.marks, self.pool.record
        qp.m.d.sync += self.record.eq(record)
        qp.m.d.sync += assign(
            self.found,
            queued=(marks.queued & self._bit).any(),
            arrived=(marks.arrived & self._bit).any(),
            resent=record.resends != 0,
            exhausted=qp.exhausted(record.resends),
            expired=due(record.expires, qp.now),
            before_timer=before(record.expires, qp.s.timer_at, 32),
            before_horizon=before(record.sent, self._rtt.horizon, SENT_BITS),
        )

    def mark_arrived(self, bits: Any) -> None:
        pool = self.pool
        self._qp.m.d.comb += pool.write_marks.eq(pool.sent.any())
        self._qp.m.d.comb += pool.new_marks.arrived.eq(pool.marks.arrived | bits & pool.sent)

    def walk(self, kind: Walk, start: Any) -> None:
        self._qp.m.d.sync += self._walk.eq(kind)
        self.walk_from(start)

    def walk_from(self, psn: Any) -> None:
        self._qp.m.d.sync += self.psn.eq(psn)
        self._qp.m.next = "WALK_TABLE"

    def declare_lost(self, loss: Any) -> None:
        """Queue a resend of `psn`. A walk then goes on; a NACK goes to NACK_TAKEN."""
        self._qp.m.d.sync += self.record.loss.eq(loss)
        self._qp.m.next = "DECLARE"

    def resent(self) -> None:
        m, s, pool, size = self._qp.m, self._qp.s, self.pool, self.record.size
        m.d.comb += [
            pool.write_marks.eq(1),
            pool.new_marks.queued.eq(pool.marks.queued & ~self._bit),
        ]
        m.d.sync += assign(s, inflight=s.inflight + size, written_off=s.written_off - size)
        m.d.sync += s.resend_from.eq(self.psn)
        with m.If(self._is_last):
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

    def _wait_steps(self, *names: str) -> None:
        m = self._qp.m
        for name, following in pairwise(names):
            with m.State(name):
                m.next = following

    def _go_by_walk(self, suffix: str) -> None:
        m = self._qp.m
        with m.Switch(self._walk):
            for walk in Walk:
                with m.Case(walk):
                    m.next = f"{walk.name}_{suffix}"

    def _walk_steps(self) -> None:
        m, pool, psn = self._qp.m, self.pool, self.psn
        candidates = Signal(PAGE, name="walk_candidates", reset_less=True)
        met = Signal(4, name="walk_met", reset_less=True)
        self._wait_steps("WALK_TABLE", "WALK_PAGE", "WALK_MASK")
        with m.State("WALK_MASK"):
            wanted = Mux(self._walk == Walk.RESEND, pool.marks.queued, ~pool.marks.queued)
            missing = pool.sent & ~pool.marks.arrived & from_bit(psn[:PAGE_BITS], PAGE)
            m.d.sync += candidates.eq(missing & wanted)
            m.d.sync += met.eq(any_by_part(missing, len(met)))
            m.next = "WALK_FIND"
        with m.State("WALK_FIND"):
            m.d.sync += self.any_missing.eq(self.any_missing | met.any())
            with m.If(candidates.any()):
                m.d.sync += psn[:PAGE_BITS].eq(first_set(m, candidates))
                m.next = "FOUND_TABLE"
            with m.Elif(pool.last_page):
                self._go_by_walk("END")
            with m.Else():
                self.walk_from(Cat(Const(0, PAGE_BITS), psn[PAGE_BITS:] + 1))
        self._wait_steps("FOUND_TABLE", "FOUND_PAGE", "FOUND_LOAD")
        with m.State("FOUND_LOAD"):
            self.load()
            self._go_by_walk("FOUND")

    def _declare_step(self) -> None:
        qp, m, s, pool = self._qp, self._qp.m, self._qp.s, self.pool
        lags = Signal(name="record_lags")
        plane = self.record.ev[(qp.config.evs_per_plane - 1).bit_length() :]
        m.d.sync += lags.eq(self._laggards.bit_select(plane, 1))
        before_first = Signal()
        after_last = Signal()
        m.d.sync += before_first.eq(near_before(self.psn, s.resend_from))
        m.d.sync += after_last.eq(near_before(s.resend_to, self.psn))
        with m.State("DECLARE"):
            size = self.record.size
            m.d.comb += assign(pool, write_marks=1, write_record=1)
            m.d.comb += [
                pool.new_marks.queued.eq(pool.marks.queued | self._bit),
                qp.wake.send.eq(1),
            ]
            m.d.sync += assign(s, inflight=s.inflight - size, written_off=s.written_off + size)
            m.d.sync += [self._declared.eq(1), s.resend_pending.eq(1)]
            # What a slow plane loses, or only delays, is for its brake and not for the window.
            with m.If(~(lags & self.record.loss.matches(Loss.INFERRED, Loss.EXCUSED))):
                m.d.sync += qp.lost.eq(qp.lost + size)
            with m.If(~s.resend_pending | before_first):
                m.d.sync += s.resend_from.eq(self.psn)
            with m.If(~s.resend_pending | after_last):
                m.d.sync += s.resend_to.eq(self.psn)
            with m.If(self.record.loss == Loss.NACKED):
                m.next = "NACK_TAKEN"
            with m.Else():
                self.walk_from(self.psn + 1)

    def _scan_steps(self) -> None:
        """First transmissions from before `horizon` are lost. Each is judged once only."""
        m, s = self._qp.m, self._qp.s
        with m.State("SCAN_FOUND"):
            with m.If(self.found.resent):
                self.walk_from(self.psn + 1)
            with m.Elif(self.found.before_horizon):
                self.declare_lost(Mux(self._rtt.strained, Loss.EXCUSED, Loss.INFERRED))
            with m.Else():
                self._end_scan(self.psn)
        with m.State("SCAN_END"):
            self._end_scan(s.next_psn)

    def _end_scan(self, psn: Any) -> None:
        qp = self._qp
        qp.m.d.sync += [
            qp.s.scan_psn.eq(psn),
            qp.feedback.lost.eq(saturate(qp.lost, 24)),
        ]
        qp.m.d.comb += qp.counts.fast_losses.eq(self._declared)
        qp.finish()

    def _release_steps(self) -> None:
        """Free the pages that cack_psn has passed, or all if the QP has stopped.

        Two steps must lie between a change of cack_psn and RELEASE, as from RELEASE_SOON.
        """
        qp, m, s = self._qp, self._qp.m, self._qp.s
        self._wait_steps("RELEASE_SOON", "RELEASE_NEXT", "RELEASE")
        with m.State("RELEASE"):
            with m.If((s.pages != 0) & (~qp.running | self._first_page_spent)):
                m.d.sync += self.psn.eq(s.first_page << PAGE_BITS)
                m.next = "RELEASE_TABLE"
            with m.Elif(self.then_scan):
                self.walk(Walk.SCAN, s.scan_psn)
            with m.Elif(s.state == QpState.RESET):
                m.next = "DISCARD"
            with m.Else():
                qp.finish()
        self._wait_steps("RELEASE_TABLE", "RELEASE_PAGE", "RELEASE_FREE")
        with m.State("RELEASE_FREE"):
            m.d.comb += self.pool.release.eq(1)
            m.d.sync += assign(s, first_page=s.first_page + 1, pages=s.pages - 1)
            m.next = "RELEASE_NEXT"
