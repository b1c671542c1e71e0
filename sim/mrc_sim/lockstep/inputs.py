"""Inputs that an engine samples by itself, and that the trace port therefore reports.

The report is used only after it has been checked against the pins.
"""

from __future__ import annotations

from collections import deque

from mrc_driver.config import NicConfig
from mrc_golden.serial import TIME_MASK, time_diff
from mrc_sim.lockstep.pins import Difference

SLACK = 16
"""Cycles that a pin or a register write may take to reach an engine."""


class Clock:
    """The NIC's time in ticks, from the cycle count."""

    def __init__(self, config: NicConfig) -> None:
        self._period = config.cycles_per_1000_ticks
        self._origin = (0, 0)

    def set(self, cycle: int, value: int) -> None:
        self._origin = (cycle, value)

    def at(self, cycle: int) -> int:
        since, value = self._origin
        return value + (cycle - since) * 1000 // self._period & TIME_MASK

    def cycles_since(self, time: int, cycle: int) -> int:
        """From when the time was `time` until `cycle`; negative if it is yet to come."""
        ticks = time_diff(self.at(cycle), time)
        into_tick = (cycle - self._origin[0]) * 1000 % self._period
        return (ticks * self._period + into_tick) // 1000

    def check(self, now: int, first_cycle: int, last_cycle: int) -> None:
        """`now` must have been the time at some cycle in the span."""
        if first_cycle <= self._origin[0] + SLACK and self._origin != (0, 0):
            first_cycle = self._origin[0]
        low, high = self.at(first_cycle - SLACK) - 1, self.at(last_cycle) + 1
        if time_diff(now, low) < 0 or time_diff(now, high) > 0:
            raise Difference("time of the event, in ticks", f"{max(low, 0)} to {high}", now)


class History:
    """The recent values of a mask."""

    def __init__(self, name: str, value: int) -> None:
        self._name = name
        self._values: deque[tuple[int, int]] = deque([(0, value)], maxlen=1024)

    def set(self, cycle: int, value: int) -> None:
        if value != self._values[-1][1]:
            self._values.append((cycle, value))

    def check(self, value: int, first_cycle: int) -> None:
        """`value` must have been the mask at some time since `first_cycle`."""
        for since, held in reversed(self._values):
            if held == value:
                return
            if since < first_cycle - SLACK:
                break
        raise Difference(self._name, hex(self._values[-1][1]), hex(value))
