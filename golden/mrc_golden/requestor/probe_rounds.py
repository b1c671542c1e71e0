"""When a QP probes its paths.

9.3.1: bad EVs should be probed, at times that are left open. Policy: probes go in rounds, and one
that is unanswered at the next round is lost, so that a probe needs no timer of its own.
"""

from __future__ import annotations

from mrc_golden.requestor.ev_selection import REVERSE_CLASSES
from mrc_golden.serial import TIME_MASK

_MOST_FRUITLESS = 5


class ProbeRounds:
    """The schedule of one QP's rounds, and its place in the current one."""

    def __init__(self) -> None:
        self.at: int | None = None
        """When the next round begins."""
        self.serial = 0
        self.next_ev: int | None = None
        """The next EV to look at, while a round is under way."""
        self.receiving = False
        """The QP has received writes since the last round began, so its reply paths matter."""
        self.check_reverse = False
        self.fruitless = 0
        """Rounds since an EV last went bad, or a bad one answered."""

    @property
    def turn(self) -> int:
        """The class of EVs that this round checks, where it checks a good one."""
        return self.serial % REVERSE_CLASSES

    def plan(self, now: int, wait: int) -> None:
        if self.at is None and self.next_ev is None:
            self.at = now + wait & TIME_MASK

    def begin(self) -> None:
        self.next_ev, self.serial = 0, (self.serial + 1) % 128
        self.check_reverse, self.receiving = self.receiving, False

    def end(self, now: int, wait: int, again: bool) -> None:
        """End a round, and plan another if `again`.

        The wait doubles with every second round that brings no news, up to four times its length.
        """
        self.next_ev = None
        if again:
            self.plan(now, wait << self.fruitless // 2)
        self.fruitless = min(self.fruitless + 1, _MOST_FRUITLESS) if again else 0
