"""A QP's measured RTT, and the waits that follow it. Times are ticks."""

from __future__ import annotations

from typing import NamedTuple

from mrc_golden.serial import SENT_MASK
from mrc_golden.shared import Entry

LONGEST = 0xFFFF
"""A longer RTT counts as this."""
FIRST_MARGIN = 2048
"""Added to the timeout of a QP that follows its RTT, until it has measured one."""
_MOST_MARGIN = 1 << 20
"""For an RTT that is too long to measure."""


class Sample(NamedTuple):
    rtt: int
    sound: bool
    """It may stand for the base RTT: the peer claims less than half of the time as its own."""


class RoundTrip:
    def __init__(self) -> None:
        self.peak = 0
        """The slowest recent RTT, with 4 fraction bits."""
        self.latest = 0
        self._margin = FIRST_MARGIN

    def sample(self, now: int, echo: int, sent: int | None) -> Sample | None:
        """The RTT of a packet sent at `sent`, unless the echo cannot be of that packet.

        A responder may add its service time to the echo, so it lies between `sent` and `now`.
        One that does not reflect timestamps sends 0.
        """
        if sent is None or not echo:
            return None
        elapsed, service = now - sent & SENT_MASK, echo - sent & 0xFFFF
        if service > elapsed:
            return None
        return Sample(min(elapsed - service, LONGEST), 2 * service < elapsed)

    def note(self, rtt: int) -> None:
        self.peak = max(rtt << 4, self.peak - (self.peak - (rtt << 4) >> 5))
        self.latest = rtt
        self._margin = _MOST_MARGIN if rtt == LONGEST else 2 * (self.peak >> 4)

    def overtaken(self) -> None:
        """A SACK brought no news: it was overtaken, or a late packet was resent for nothing.

        Such packets give no sample, so the peak would never learn of their path.
        """
        if self.peak >> 5 < self.latest:
            self.peak = min(self.peak + (self.peak >> 3), LONGEST << 4)

    def timed_out(self) -> None:
        """The oldest packet did. Once resent it gives no sample, so the next must wait longer."""
        if not self.peak:
            self._margin = min(2 * self._margin, _MOST_MARGIN)

    @property
    def was_long(self) -> bool:
        """Of late it was twice what it is now, so a queue may have overflowed."""
        return self.peak >> 5 > self.latest

    def timeout(self, options: Entry, resends: int) -> int:
        """T for the linear retries, then doubling up to 1.024 us * 2^24."""
        exponent: int = options.timeout
        if resends > options.retry_linear:
            exponent += resends - options.retry_linear
        wait = 8 << exponent if exponent < 24 else 8 << 24
        return wait + self._margin if options.follow_timeout else wait

    def tail_wait(self, options: Entry) -> int:
        least: int = options.tail_probe
        measured = (self.peak >> 4) + (self.peak >> 7)
        return measured if measured > least and options.follow_rtt else least

    def reordering(self, options: Entry, sample: Sample | None, probe: bool, cramped: bool) -> int:
        """The faster a packet was than the slowest of late, the more it may have overtaken."""
        rtt = sample.rtt if sample else self.peak >> 4
        spread, least = max((self.peak >> 4) - rtt, 0), int(options.reorder)
        if not options.follow_rtt:
            return least + spread
        # To wait for a far slower path costs more than a resend, if the QP stalls meanwhile.
        if probe or cramped:
            spread = min(spread, rtt + least)
        # A tail probe comes a whole round trip after the packets that it asks about.
        return spread + (least if probe else max(least, rtt >> 1))

    def probe_wait(self, options: Entry) -> int:
        """A probe counts as lost at the next round, so that must be over an RTT away."""
        least: int = options.probe_interval
        return max(least, (self.peak >> 4) + (self.peak >> 5))
