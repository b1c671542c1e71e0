"""The interface that a congestion-control algorithm fills."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from mrc_golden.shared import Entry


class Cause(IntEnum):
    START = 0
    SACK = 1
    NACK = 2
    TIMER = 3


@dataclass(slots=True)
class Feedback:
    """What one event tells about one QP. Sizes are nominal bytes, and times ticks of 128 ns."""

    cause: Cause
    now: int
    inflight: int = 0
    """After `acked` and a NACKed packet have left it, and never below 0."""
    acked: int = 0
    lost: int = 0
    """The NACKed packet, or all that this SACK or timer showed to be lost."""
    rtt: int | None = None
    ecn: bool = False
    trimmed: bool = False
    penalty: int = 0
    restore: bool = False
    short: bool = False
    """The RTT may be of a packet well under the MTU, which crosses switches faster."""


class Controller(Protocol):
    """The state of one QP. It is made at the QP's start, and then given the START feedback."""

    def update(self, profile: Entry, feedback: Feedback) -> int:
        """The congestion window, in bytes, below 2^24. `profile` has the fields of `CC`."""


Algorithm = Callable[[], Controller]
