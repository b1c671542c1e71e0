"""Pacing, for a window below one packet: the QP sends one packet in several round trips.

Policy: the specification has no pacing. Without it, hundreds of senders that each have one packet
in flight overfill a port.
"""

from __future__ import annotations

from mrc_golden.serial import TIME_MASK

_LONGEST = (1 << 24) - 1


class Pacer:
    """Holds the time before which a QP may send no write."""

    def __init__(self) -> None:
        self.interval = 0
        """Ticks between packets, on average. 0 while the window holds a whole packet."""
        self.until: int | None = None
        """No write goes before this time."""
        self._random = 0

    def wrote(self, now: int, mac: int) -> None:
        self.hold_from(now)
        # The clock alone could fall into a short cycle with the waits that it draws. The MAC
        # address picks the sequence, or senders that start together would stay together.
        step = mac ^ mac >> 7 ^ mac >> 14
        self._random = 5 * self._random + 2 * step + 1 & 0xFF

    def set_window(self, cwnd: int, mtu: int, rtt: int) -> None:
        self.interval = min(rtt * mtu // max(cwnd, 1), _LONGEST) if cwnd < mtu else 0

    def hold_from(self, sent_at: int) -> None:
        """Start a wait of 0.5 to 1.5 intervals. It is random, so that senders fall out of step."""
        if self.interval:
            dice = (self._random >> 3) + sent_at & 0x1F
            jitter = self.interval & dice * 0x108421  # the five bits, five times over
            self.until = sent_at + self.interval // 2 + jitter & TIME_MASK
        else:
            self.until = None
