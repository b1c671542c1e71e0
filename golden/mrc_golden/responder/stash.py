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
    def __init__(self, rqmsn: int = 0) -> None:
        self.rqmsn = rqmsn
        """The next Write with Immediate to complete. It takes receive number rqmsn - 1."""
        self.posted = rqmsn - 1 & 0xFFFF
        self.held: dict[int, Immediate] = {}

    def ahead(self, rqmsn: int) -> int:
        return rqmsn - self.rqmsn & 0xFFFF

    def has_receive(self, rqmsn: int) -> bool:
        return self.ahead(rqmsn) < self.posted - (self.rqmsn - 1) & 0xFFFF

    def put(self, rqmsn: int, immediate: Immediate) -> None:
        self.held[rqmsn] = immediate

    def release(self, cack_psn: int) -> Iterator[tuple[int, Immediate]]:
        """The receives that can complete, by number."""
        while (first := self.held.get(self.rqmsn)) and psn_diff(first.psn, cack_psn) <= 0:
            yield self.rqmsn - 1 & 0xFFFF, self.held.pop(self.rqmsn)
            self.rqmsn = self.rqmsn + 1 & 0xFFFF
