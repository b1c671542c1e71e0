"""A stopwatch for each thing that waits. They all stand still while the NIC has an excuse."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from mrc_driver.config import FIRST_QP
from mrc_sim.lockstep.bounds import Overdue


class Kind(NamedTuple):
    """The name of a bound, and what a report says has not happened."""

    bound: str
    what: str


class _Wait(NamedTuple):
    token: object
    start: int
    began: int


class Waits:
    """An audit names all that waits. A wait goes on if the last audit named it with that token."""

    def __init__(self) -> None:
        self.cycle = self.excused = 0
        self._now = self._before = self._cycle_before = 0
        self._earlier: dict[Hashable, _Wait] = {}
        self._named: dict[Hashable, _Wait] = {}

    def begin_audit(self, cycle_before: int, excused_before: int) -> None:
        """The model has not changed since `cycle_before`."""
        self._earlier, self._named = self._named, {}
        self._cycle_before, self._before = cycle_before, cycle_before - excused_before
        self._now = self.cycle - self.excused

    def restart(self, key: Hashable) -> None:
        self._named.pop(key, None)

    def check(
        self,
        kind: Kind,
        key: Hashable,
        token: object,
        most: int,
        context: int | None = None,
        began: int | None = None,
    ) -> None:
        """`began` is the cycle at which the wait began, if that is known."""
        wait = self._earlier.get(key)
        if wait is None or wait.token != token:
            began = self._cycle_before if began is None else began
            wait = _Wait(token, max(self._before, self._now - (self.cycle - began)), began)
        self._named[key] = wait
        if (waited := self._now - wait.start) > most:
            qp = None if context is None else context + FIRST_QP
            raise Overdue(*kind, qp, wait.began, most, waited, "cycles")
