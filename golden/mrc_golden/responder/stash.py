"""Immediate values, held until their message and all before it have arrived."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mrc_golden.serial import psn_diff


class Immediate(NamedTuple):
    psn: int
    value: int
    length: int


class Stash:
    """One QP's immediate values, by RQMSN. 6.3.3: each is kept until its receive completes."""

    def __init__(self, rqmsn: int = 0) -> None:
        self.rqmsn = rqmsn
        """The next Write with Immediate to complete. It takes receive number rqmsn - 1."""
        self.posted = rqmsn - 1 & 0xFFFF
        self.held: dict[int, Immediate] = {}

    def ahead(self, rqmsn: int) -> int:
        """How many Writes with Immediate must complete before this one."""
        return rqmsn - self.rqmsn & 0xFFFF

    def has_receive(self, rqmsn: int) -> bool:
        return self.ahead(rqmsn) < self.posted - (self.rqmsn - 1) & 0xFFFF

    def put(self, rqmsn: int, immediate: Immediate) -> None:
        self.held[rqmsn] = immediate

    def release(self, cack_psn: int) -> Iterator[tuple[int, Immediate]]:
        """Take the receives that can complete, with their numbers.

        6.3.2: they complete in the order of sending, each after all earlier packets.
        """
        while (first := self.held.get(self.rqmsn)) and psn_diff(first.psn, cack_psn) <= 0:
            yield self.rqmsn - 1 & 0xFFFF, self.held.pop(self.rqmsn)
            self.rqmsn = self.rqmsn + 1 & 0xFFFF
