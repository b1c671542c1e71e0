"""Immediate values, held until their message and all before it have arrived."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mrc_golden.serial import psn_diff, stamp_diff


class Immediate(NamedTuple):
    psn: int
    value: int
    length: int


class Stash:
    """One QP's immediate values, by RQMSN. 6.3.3: each is kept until its receive completes.

    6.2.2.4 gives the RQMSN no first value, so only the differences between those held matter.
    """

    def __init__(self, first_msn: int = 0) -> None:
        self.rqmsn = first_msn
        """The oldest that is known to be unfinished. An older one may yet arrive."""
        self.posted = self.taken = first_msn - 1 & 0xFFFF
        """Receives, counted from the same number as the host's doorbells."""
        self.held: dict[int, Immediate] = {}
        self._span = 0

    def span_with(self, rqmsn: int) -> int:
        """How many Writes with Immediate are in flight at least, if this one is."""
        if not self._span:
            return 1
        ahead = stamp_diff(rqmsn, self.rqmsn)
        return self._span - ahead if ahead < 0 else max(self._span, ahead + 1)

    def has_receive(self, rqmsn: int) -> bool:
        return self.span_with(rqmsn) <= self.posted - self.taken & 0xFFFF

    def put(self, rqmsn: int, immediate: Immediate) -> None:
        oldest = not self._span or stamp_diff(rqmsn, self.rqmsn) < 0
        self._span, self.held[rqmsn] = self.span_with(rqmsn), immediate
        if oldest:
            self.rqmsn = rqmsn

    def release(self, cack_psn: int) -> Iterator[tuple[int, Immediate]]:
        """Take the receives that can complete, with their numbers.

        6.3.2: they complete in the order of sending, each after all earlier packets. Once those
        have arrived, no older RQMSN can come.
        """
        while (first := self.held.get(self.rqmsn)) and psn_diff(first.psn, cack_psn) <= 0:
            yield self.taken, self.held.pop(self.rqmsn)
            self.rqmsn, self.taken = self.rqmsn + 1 & 0xFFFF, self.taken + 1 & 0xFFFF
            self._span -= 1
