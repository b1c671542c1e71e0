"""NSCC in fixed point, and the fixed window."""

from __future__ import annotations

from mrc_driver.commands import Algorithm
from mrc_golden.congestion.slot import Cause, Feedback
from mrc_golden.serial import TIME_MASK
from mrc_golden.shared import Entry

_NO_DELAY = 8  # ticks: under 1 us counts as none
_CROWD_PACKETS = 2  # a window of this many leaves the rules for crowds


def _bytes(count: int) -> int:
    return min(count, (1 << 24) - 1)


class Nscc:
    """NSCC, or a fixed window if the profile asks for one.

    The specification's window stops at one packet, which hundreds of senders still overfill a
    port with. If the profile allows, ours goes on below that, under the gentler rules of `_crowd`.
    """

    def __init__(self) -> None:
        self.cwnd = self.max_wnd = self.base = self.target = self.saved = 0
        self.avg = 0  # 8 fraction bits
        self.inc = self.rcvd = self.achieved = self.calm = self.ignored = self.to_ignore = 0
        self.t_adj = self.t_dec = 0
        self.qa_start: int | None = None
        self.fast = self.armed = self.crowded = self.measured = False

    def update(self, profile: Entry, feedback: Feedback) -> int:
        if feedback.cause is Cause.START:
            self.cwnd, self.max_wnd = profile.cwnd, profile.max_wnd
            self.base, self.target = profile.base_rtt, profile.target_qdelay
            self.t_adj = self.t_dec = feedback.now
        elif profile.algorithm == Algorithm.NSCC:
            if feedback.cause is Cause.NACK:
                self._nack(profile, feedback)
                return self.cwnd
            if feedback.cause is Cause.SACK:
                self._sack(profile, feedback)
            if feedback.lost:
                self._lose(profile, feedback)
        return self.cwnd

    def _sack(self, p: Entry, f: Feedback) -> None:
        self.rcvd = _bytes(self.rcvd + f.acked)
        self.achieved = _bytes(self.achieved + f.acked)
        self.ignored = _bytes(self.ignored + f.acked)
        if f.penalty:
            # A host may be slow whatever its load, so its penalty stops at one packet.
            if not self.crowded:
                self.saved = self.saved or self.cwnd
                cwnd = min(self.cwnd, f.inflight) - (f.penalty * f.acked >> 7)
                self.cwnd = max(cwnd, p.mtu)
        elif f.restore and self.saved:
            self.cwnd, self.saved = min(self.saved, self.max_wnd), 0
        if f.rtt is None:
            return
        if p.measure_base and not self.measured and not f.ecn:
            self._raise_base(p, f.rtt)
        if not f.short:
            self._track_base(p, f.rtt)
        delay = max(f.rtt - self.base, 0)
        if self.crowded:
            self._crowd(p, f, delay)
            return
        # A long delay without a mark is one slow path, which path choice deals with.
        self._average(p, self.base // 4 if delay > self.target and not f.ecn else delay)
        overdue = delay > p.qa_threshold and not (self.measured and delay >> 2 < self.target)
        if self._quick_adapt(p, f, marked=f.ecn, overdue=overdue):
            return
        if f.ecn:
            if delay >= self.target:
                self._decrease(p, f)
        elif not f.penalty:
            self._increase(p, f.acked, delay)
        self._adjust(p, f.now)

    def _nack(self, p: Entry, f: Feedback) -> None:
        if f.rtt is not None and not f.short:
            self._track_base(p, f.rtt)
        if f.trimmed and self.crowded:
            self._lose(p, f)
        elif f.trimmed:
            self._average(p, p.base_rtt)
            self.ignored, self.armed = _bytes(self.ignored + f.lost), True
            if not self._quick_adapt(p, f, marked=True, overdue=False):
                # What is left of the window would only be trimmed too.
                cwnd = self.cwnd - f.lost
                self._lower_to(p, f, min(cwnd, f.inflight) if p.least_cwnd else cwnd)

    def _lose(self, p: Entry, f: Feedback) -> None:
        if (self.cwnd > p.mtu and not self.crowded) or not p.least_cwnd:
            self._lower_to(p, f, self.cwnd - f.lost)
        # So small a window is cut once per packet sent, not for each one of a larger window.
        elif f.now - self.t_dec & TIME_MASK > 2 * self.base:
            self._lower_to(p, f, self.cwnd - (self.cwnd >> 2))
            self.t_dec = f.now
        self.ignored = _bytes(self.ignored + f.lost)

    def _lower_to(self, p: Entry, f: Feedback, cwnd: int) -> None:
        if self.crowded or cwnd >= p.mtu or not p.least_cwnd:
            self.cwnd = max(cwnd, p.least_cwnd or p.mtu)
            return
        # A few senders overflow a queue too, so without trimming one packet is tried first.
        self.crowded = f.trimmed or self.cwnd <= p.mtu
        self.cwnd = p.mtu >> self.crowded
        self.t_dec, self.to_ignore, self.ignored = f.now, f.inflight, 0
        self.saved = 0

    def _crowd(self, p: Entry, f: Feedback, delay: int) -> None:
        """Equal steps up and proportional steps down, so that the crowd's windows converge."""
        if f.ecn and delay >= self.target:
            self._lower_to(p, f, self.cwnd - (self.cwnd >> 4))
            return
        if delay < _NO_DELAY and not f.ecn:
            step = (min(self.cwnd, p.mtu) >> 1) + (p.mtu >> 4)
        else:
            step = min(self.cwnd, p.mtu >> 5)
        self.cwnd = min(self.cwnd + step, self.max_wnd)
        self.crowded = self.cwnd < _CROWD_PACKETS * p.mtu

    def _raise_base(self, p: Entry, rtt: int) -> None:
        """The profile's base RTT was a guess. The window follows, unless it has been cut."""
        self.measured = True
        if rtt > self.base:
            whole = self.cwnd >= self.max_wnd
            self._set_base(p, rtt)
            self.target = max(self.target, rtt - (rtt >> 2))
            self.cwnd = self.max_wnd if whole else self.cwnd

    def _track_base(self, p: Entry, rtt: int) -> None:
        if rtt < self.base:
            self._set_base(p, rtt)

    def _set_base(self, p: Entry, rtt: int) -> None:
        self.base, self.max_wnd = rtt, max(_bytes(rtt * p.wnd_per_tick), p.mtu)

    def _average(self, p: Entry, sample: int) -> None:
        self.avg += (sample << 8) - self.avg >> p.avg_shift

    def _quick_adapt(self, p: Entry, f: Feedback, *, marked: bool, overdue: bool) -> bool:
        if p.disable_qa:
            return False
        hit = marked and self.ignored < self.to_ignore
        start = self.qa_start
        if not hit and (start is None or f.now - start & TIME_MASK >= self.base + self.target):
            starved = self.achieved < self.max_wnd >> p.qa_gate
            hit = start is not None and starved and (self.armed or overdue)
            if hit:
                self._lower_to(p, f, self.achieved)
                self.to_ignore, self.ignored, self.armed = f.inflight, 0, False
            self.achieved, self.qa_start = 0, f.now
        if hit:
            self.inc = self.rcvd = 0
        return hit

    def _increase(self, p: Entry, acked: int, delay: int) -> None:
        units = min(acked >> 8, 0xFFF)
        gain = p.fi
        if delay < self.target:
            if delay < _NO_DELAY:
                self.calm = _bytes(self.calm + acked)
                self.fast |= self.calm > self.cwnd
            else:
                self.calm, self.fast = 0, False
            if self.fast:
                self.cwnd = min(self.cwnd + p.fi_scale * units, self.max_wnd)
                return
            gain = min(p.alpha * (self.target - delay), (1 << 20) - 1)
        self.inc = min(self.inc + gain * units, (1 << 32) - 1)

    def _decrease(self, p: Entry, f: Feedback) -> None:
        self.calm, self.fast = 0, False
        avg = self.avg >> 8
        if avg > self.target and f.now - self.t_dec & TIME_MASK > self.base:
            cut = min(p.gamma * (avg - self.target) // avg, p.max_cut)
            self._lower_to(p, f, self.cwnd - (self.cwnd * cut >> 8))
            self.t_dec = f.now

    def _adjust(self, p: Entry, now: int) -> None:
        period_up = now - self.t_adj & TIME_MASK >= p.adjust_period
        if period_up or self.rcvd > p.adjust_bytes:
            growth = self.inc // max(self.cwnd >> 8, 1) + (p.eta if period_up else 0)
            self.cwnd = min(self.cwnd + growth, self.max_wnd)
            self.inc = self.rcvd = 0
            if period_up:
                self.t_adj = now
