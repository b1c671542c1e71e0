"""NSCC in fixed point, and the fixed window."""

from __future__ import annotations

from mrc_driver.commands import Algorithm
from mrc_golden.congestion.slot import Cause, Feedback
from mrc_golden.serial import TIME_MASK
from mrc_golden.shared import Entry

_NO_DELAY = 8  # ticks: under 1 us counts as none


def _bytes(count: int) -> int:
    return min(count, (1 << 24) - 1)


class Nscc:
    """NSCC, or a fixed window if the profile asks for one."""

    def __init__(self) -> None:
        self.cwnd = self.max_wnd = self.base = self.saved = 0
        self.avg = 0  # 8 fraction bits
        self.inc = self.rcvd = self.achieved = self.calm = self.ignored = self.to_ignore = 0
        self.t_adj = self.t_dec = 0
        self.qa_start: int | None = None
        self.fast = self.armed = False

    def update(self, profile: Entry, feedback: Feedback) -> int:
        if feedback.cause is Cause.START:
            self.cwnd, self.max_wnd = profile.cwnd, profile.max_wnd
            self.base = profile.base_rtt
            self.t_adj = self.t_dec = feedback.now
        elif profile.algorithm == Algorithm.NSCC:
            if feedback.cause is Cause.NACK:
                self._nack(profile, feedback)
                return self.cwnd
            if feedback.cause is Cause.SACK:
                self._sack(profile, feedback)
            if feedback.lost:
                self.ignored = _bytes(self.ignored + feedback.lost)
                self._lower_to(profile, self.cwnd - feedback.lost)
        return self.cwnd

    def _sack(self, p: Entry, f: Feedback) -> None:
        self.rcvd = _bytes(self.rcvd + f.acked)
        self.achieved = _bytes(self.achieved + f.acked)
        self.ignored = _bytes(self.ignored + f.acked)
        if f.penalty:
            self.saved = self.saved or self.cwnd
            self._lower_to(p, min(self.cwnd, f.inflight) - (f.penalty * f.acked >> 7))
        elif f.restore and self.saved:
            self.cwnd, self.saved = min(self.saved, self.max_wnd), 0
        if f.rtt is None:
            return
        if not f.short:
            self._track_base(p, f.rtt)
        delay = max(f.rtt - self.base, 0)
        # A long delay without a mark is one slow path, which path choice deals with.
        self._average(p, self.base // 4 if delay > p.target_qdelay and not f.ecn else delay)
        if self._quick_adapt(p, f, marked=f.ecn, overdue=delay > p.qa_threshold):
            return
        if f.ecn:
            if delay >= p.target_qdelay:
                self._decrease(p, f.now)
        elif not f.penalty:
            self._increase(p, f.acked, delay)
        self._adjust(p, f.now)

    def _nack(self, p: Entry, f: Feedback) -> None:
        if f.rtt is not None:
            self._track_base(p, f.rtt)
        if f.trimmed:
            self._average(p, p.base_rtt)
            self.ignored, self.armed = _bytes(self.ignored + f.lost), True
            if not self._quick_adapt(p, f, marked=True, overdue=False):
                self._lower_to(p, self.cwnd - f.lost)

    def _lower_to(self, p: Entry, cwnd: int) -> None:
        self.cwnd = max(cwnd, p.mtu)

    def _track_base(self, p: Entry, rtt: int) -> None:
        if rtt < self.base:
            self.base = rtt
            self.max_wnd = max(_bytes(rtt * p.wnd_per_tick), p.mtu)

    def _average(self, p: Entry, sample: int) -> None:
        self.avg += (sample << 8) - self.avg >> p.avg_shift

    def _quick_adapt(self, p: Entry, f: Feedback, *, marked: bool, overdue: bool) -> bool:
        if p.disable_qa:
            return False
        hit = marked and self.ignored < self.to_ignore
        start = self.qa_start
        if not hit and (start is None or f.now - start & TIME_MASK >= self.base + p.target_qdelay):
            starved = self.achieved < self.max_wnd >> p.qa_gate
            hit = start is not None and starved and (self.armed or overdue)
            if hit:
                self._lower_to(p, self.achieved)
                self.to_ignore, self.ignored, self.armed = f.inflight, 0, False
            self.achieved, self.qa_start = 0, f.now
        if hit:
            self.inc = self.rcvd = 0
        return hit

    def _increase(self, p: Entry, acked: int, delay: int) -> None:
        units = min(acked >> 8, 0xFFF)
        gain = p.fi
        if delay < p.target_qdelay:
            if delay < _NO_DELAY:
                self.calm = _bytes(self.calm + acked)
                self.fast |= self.calm > self.cwnd
            else:
                self.calm, self.fast = 0, False
            if self.fast:
                self.cwnd = min(self.cwnd + p.fi_scale * units, self.max_wnd)
                return
            gain = min(p.alpha * (p.target_qdelay - delay), (1 << 20) - 1)
        self.inc = min(self.inc + gain * units, (1 << 32) - 1)

    def _decrease(self, p: Entry, now: int) -> None:
        self.calm, self.fast = 0, False
        avg = self.avg >> 8
        if avg > p.target_qdelay and now - self.t_dec & TIME_MASK > self.base:
            cut = min(p.gamma * (avg - p.target_qdelay) // avg, p.max_cut)
            self._lower_to(p, self.cwnd - (self.cwnd * cut >> 8))
            self.t_dec = now

    def _adjust(self, p: Entry, now: int) -> None:
        period_up = now - self.t_adj & TIME_MASK >= p.adjust_period
        if period_up or self.rcvd > p.adjust_bytes:
            growth = self.inc // max(self.cwnd >> 8, 1) + (p.eta if period_up else 0)
            self.cwnd = min(self.cwnd + growth, self.max_wnd)
            self.inc = self.rcvd = 0
            if period_up:
                self.t_adj = now
