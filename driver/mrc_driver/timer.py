"""The driver's sense of time."""

from __future__ import annotations

from typing import Protocol

from mrc_driver import registers
from mrc_driver.config import TICK_NS
from mrc_driver.device import Control


class Timer(Protocol):
    def now_ns(self) -> int: ...

    def wake_at(self, time_ns: int) -> None:
        """`Nic.tend` has work at that time. Only a simulated host needs telling."""


class RegisterTimer:
    """The NIC's `time` register. A wrap that no read saw only delays what is due."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._ticks = 0

    def now_ns(self) -> int:
        self._ticks += self._control.get(registers.TIME) - self._ticks & 0xFFFFFFFF
        return self._ticks * TICK_NS

    def wake_at(self, time_ns: int) -> None:
        pass
