"""NSCC in fixed point, and the fixed window.

8.2: congestion control should be NSCC, as UEC 3.6.13.3 to 3.6.13.7 define it. Names in parentheses
below are those of its functions.
"""

from __future__ import annotations

from mrc_driver.commands import Algorithm
from mrc_golden.congestion.slot import Cause, Feedback
from mrc_golden.serial import TIME_MASK
from mrc_golden.shared import Entry

_NO_DELAY = 8  # ticks. Policy: under 1 us is the "about 0" of fast_increase
_CROWD_PACKETS = 2  # a window of this many packets ends the rules for crowds


def _bytes(count: int) -> int:
    return min(count, (1 << 24) - 1)


class Nscc:
    """NSCC for one QP, or a fixed window if the profile asks for one.

    Policy, against UEC 3.6.13.6: the window may fall below one packet, since hundreds of one-packet
    windows still overfill a port. The QP is then `crowded`, and follows the gentler rules of
    `_crowd`. A profile with `least_cwnd` = 0 keeps to the floor of one packet.
    """

    def __init__(self) -> None:
        # UEC 3.6.13.4: the state, under shorter names. `calm` is its fi_count, `fast` its
        # increase_mode and `armed` its trigger_qa. `crowded` and `measured` are ours.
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
        """UEC 3.6.13.5 (OnACK)."""
        self.rcvd = _bytes(self.rcvd + f.acked)
        self.achieved = _bytes(self.achieved + f.acked)
        self.ignored = _bytes(self.ignored + f.acked)
        # 7.5.1, UEC 3.6.13.6 (apply_cwnd_penalty): cut in proportion, and restore afterwards.
        if f.penalty:
            # Policy: a penalty never makes a crowd, as a host may be slow whatever its load.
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
        # Policy: a short packet does not lower the base RTT, as it crosses each switch faster.
        if not f.short:
            self._track_base(p, f.rtt)
        delay = max(f.rtt - self.base, 0)
        if self.crowded:
            self._crowd(p, f, delay)
            return
        # Policy: a long delay without a mark is one slow path, which path choice deals with.
        self._average(p, self.base // 4 if delay > self.target and not f.ecn else delay)
        # Policy: the threshold was set for the assumed RTT, so a measured one may raise it.
        overdue = delay > p.qa_threshold and not (self.measured and delay >> 2 < self.target)
        if self._quick_adapt(p, f, marked=f.ecn, overdue=overdue):
            return
        # 8.2: a mark cuts the window if the delay is long too. Without a mark it grows.
        if f.ecn:
            if delay >= self.target:
                self._decrease(p, f)
        elif not f.penalty:
            self._increase(p, f.acked, delay)
        self._adjust(p, f.now)

    def _nack(self, p: Entry, f: Feedback) -> None:
        """UEC 3.6.13.5 (OnNACK): a trim arms quick adapt, and otherwise costs the packet's size."""
        if f.rtt is not None and not f.short:
            self._track_base(p, f.rtt)
        # Policy: so small a window heeds any NACK, or a crowd would overrun the responder for good.
        if self.crowded or (p.least_cwnd and not f.trimmed and self.cwnd <= p.mtu):
            self._lose(p, f)
        elif f.trimmed:
            self._average(p, p.base_rtt)
            self.ignored, self.armed = _bytes(self.ignored + f.lost), True
            if not self._quick_adapt(p, f, marked=True, overdue=False):
                # Policy, against UEC 3.6.13.5: also cut to what is in flight, since the rest of the
                # window would only be trimmed too.
                cwnd = self.cwnd - f.lost
                self._lower_to(p, f, min(cwnd, f.inflight) if p.least_cwnd else cwnd)

    def _lose(self, p: Entry, f: Feedback) -> None:
        """UEC 3.6.13.5 (OnInferredLoss): the window loses the bytes that were lost."""
        if (self.cwnd > p.mtu and not self.crowded) or not p.least_cwnd:
            self._lower_to(p, f, self.cwnd - f.lost)
        # Policy: a window of a packet or less loses a quarter, at most once in two base RTTs.
        # Otherwise the losses from an earlier, larger window would wipe it out.
        elif f.now - self.t_dec & TIME_MASK > 2 * self.base:
            self._lower_to(p, f, self.cwnd - (self.cwnd >> 2))
            self.t_dec = f.now
        self.ignored = _bytes(self.ignored + f.lost)

    def _lower_to(self, p: Entry, f: Feedback, cwnd: int) -> None:
        """Lower the window, and enter the rules for crowds if it would fall below one packet."""
        if self.crowded or cwnd >= p.mtu or not p.least_cwnd:
            self.cwnd = max(cwnd, p.least_cwnd or p.mtu)
            return
        # Policy: a few senders overflow a queue too, so without a trim one packet is tried first.
        self.crowded = f.trimmed or self.cwnd <= p.mtu
        self.cwnd = p.mtu >> self.crowded
        self.t_dec, self.to_ignore, self.ignored = f.now, f.inflight, 0
        self.saved = 0

    def _crowd(self, p: Entry, f: Feedback, delay: int) -> None:
        """Adjust a window that has fallen below one packet, until it is back at two.

        Policy: equal steps up and proportional steps down, so that the senders' windows converge.
        """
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
        """Replace an assumed base RTT with the first unmarked sample, if that is longer.

        Policy, against UEC 3.6.13.7: no probe seeds it, so that a QP needs no setting and no extra
        packet. The window grows with it, unless it has been cut.
        """
        self.measured = True
        if rtt > self.base:
            whole = self.cwnd >= self.max_wnd
            self._set_base(p, rtt)
            self.target = max(self.target, rtt - (rtt >> 2))
            self.cwnd = self.max_wnd if whole else self.cwnd

    def _track_base(self, p: Entry, rtt: int) -> None:
        """UEC 3.6.13.6 (update_base_rtt): the least RTT is the base, and sets max_wnd."""
        if rtt < self.base:
            self._set_base(p, rtt)

    def _set_base(self, p: Entry, rtt: int) -> None:
        self.base, self.max_wnd = rtt, max(_bytes(rtt * p.wnd_per_tick), p.mtu)

    def _average(self, p: Entry, sample: int) -> None:
        """Average the delay. Policy: UEC 3.6.13.6 leaves the method open, and a shift is cheap."""
        self.avg += (sample << 8) - self.avg >> p.avg_shift

    def _quick_adapt(self, p: Entry, f: Feedback, *, marked: bool, overdue: bool) -> bool:
        """UEC 3.6.13.6 (quick_adapt): a starved QP's window becomes what it last delivered.

        Returns True if it did so now, or if the mark is on a packet that was in flight when it last
        did. The caller then makes no other change.
        """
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
        """UEC 3.6.13.6 (fair_increase, proportional_increase and fast_increase)."""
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
        """UEC 3.6.13.6 (multiplicative_decrease): by the excess delay, once per base RTT."""
        self.calm, self.fast = 0, False
        avg = self.avg >> 8
        if avg > self.target and f.now - self.t_dec & TIME_MASK > self.base:
            cut = min(p.gamma * (avg - self.target) // avg, p.max_cut)
            self._lower_to(p, f, self.cwnd - (self.cwnd * cut >> 8))
            self.t_dec = f.now

    def _adjust(self, p: Entry, now: int) -> None:
        """UEC 3.6.13.6 (fulfill_adjustment): apply the increase that has been saved up."""
        period_up = now - self.t_adj & TIME_MASK >= p.adjust_period
        if period_up or self.rcvd > p.adjust_bytes:
            growth = self.inc // max(self.cwnd >> 8, 1) + (p.eta if period_up else 0)
            self.cwnd = min(self.cwnd + growth, self.max_wnd)
            self.inc = self.rcvd = 0
            if period_up:
                self.t_adj = now
