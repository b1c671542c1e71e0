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
    """One QP's estimate of its RTT.

    Policy: the waits follow the slowest recent RTT and not the mean, since packets are sprayed over
    paths of unequal delay.
    """

    def __init__(self) -> None:
        self.peak = 0
        """The slowest recent RTT, with 4 fraction bits."""
        self.latest = 0
        self._margin = FIRST_MARGIN

    def sample(self, now: int, echo: int, sent: int | None) -> Sample | None:
        """The RTT of a packet sent at `sent`, unless the echo cannot be of that packet.

        8.4: it is the time now, less the echoed timestamp. 7.5.5.8: a responder may add its service
        time to the echo, which therefore lies between `sent` and `now`.
        Policy, against 8.4: any other echo gives no sample, and neither does 0, which a responder
        sends if it does not reflect timestamps. One false sample would stay as the base RTT.
        """
        if sent is None or not echo:
            return None
        elapsed, service = now - sent & SENT_MASK, echo - sent & 0xFFFF
        if service > elapsed:
            return None
        return Sample(min(elapsed - service, LONGEST), 2 * service < elapsed)

    def note(self, rtt: int) -> None:
        """Take a sample. The peak rises to it at once, and falls by 1/32 of the difference."""
        self.peak = max(rtt << 4, self.peak - (self.peak - (rtt << 4) >> 5))
        self.latest = rtt
        self._margin = _MOST_MARGIN if rtt == LONGEST else 2 * (self.peak >> 4)

    def overtaken(self) -> None:
        """Raise the peak after a SACK with no news, up to about twice the latest RTT.

        Such a SACK was overtaken, or answers a late packet that was resent for nothing. It gives no
        sample, so the peak would otherwise never learn of that slow path.
        """
        if self.peak >> 5 < self.latest:
            self.peak = min(self.peak + (self.peak >> 3), LONGEST << 4)

    def timed_out(self) -> None:
        """Double the margin after the oldest packet's timeout, while no RTT is known.

        A resent packet may give no sample, so a timeout that is too short would never be corrected.
        """
        if not self.peak:
            self._margin = min(2 * self._margin, _MOST_MARGIN)

    @property
    def was_long(self) -> bool:
        """Whether the RTT was lately twice what it is now, so that a queue may have overflowed."""
        return self.peak >> 5 > self.latest

    def timeout(self, options: Entry, resends: int) -> int:
        """The wait for a packet that has been resent that many times.

        7.4.2: 1.024 us * 2^timeout for the linear retries, then doubling up to 1.024 us * 2^24.
        Policy: where the user has set no timeout, 7.4.1 allows a default. Ours adds a margin that
        follows the RTT, so that a long path needs no setting.
        """
        exponent: int = options.timeout
        if resends > options.retry_linear:
            exponent += resends - options.retry_linear
        wait = 8 << exponent if exponent < 24 else 8 << 24
        return wait + self._margin if options.follow_timeout else wait

    def tail_wait(self, options: Entry) -> int:
        """The idle time before a tail probe: 1.125 times the peak, or the setting if longer."""
        least: int = options.tail_probe
        measured = (self.peak >> 4) + (self.peak >> 7)
        return measured if measured > least and options.follow_rtt else least

    def reordering(self, options: Entry, sample: Sample | None, probe: bool, cramped: bool) -> int:
        """The reordering window: how much earlier than an arrived packet a lost one was sent.

        7.4.5: a packet that is only queued must not pass for lost. Policy: the window grows by the
        arrived packet's lead over the slowest of late, as it may have overtaken that much.
        `cramped` says that half the MPR window is in use.
        """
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
        """The time between rounds of probes. It exceeds the RTT, as a later answer is too late."""
        least: int = options.probe_interval
        return max(least, (self.peak >> 4) + (self.peak >> 5))
