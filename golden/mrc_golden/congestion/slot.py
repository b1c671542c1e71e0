"""The interface that a congestion-control algorithm fills."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from mrc_golden.shared import Entry


class Cause(IntEnum):
    """The kind of event. 8.3: SACKs, NACKs and losses drive congestion control."""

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
    """Bytes in flight, less `acked` and any NACKed packet. Never below 0."""
    acked: int = 0
    lost: int = 0
    """Bytes of the NACKed packet, or of all that this SACK or timer showed to be lost."""
    rtt: int | None = None
    ecn: bool = False
    trimmed: bool = False
    penalty: int = 0
    """7.5.1: the responder's rcv_cwnd_pen, from 0 to 127. `restore` is its restore_cwnd."""
    restore: bool = False
    short: bool = False
    """The RTT may be of a packet well under the MTU, which crosses switches faster."""


class Controller(Protocol):
    """The congestion control of one QP. It is made at the QP's start, and then given START.

    Policy: 8.3 lets QPs to one peer share a controller. Ours do not, so no QP cuts another's
    window.
    """

    def update(self, profile: Entry, feedback: Feedback) -> int:
        """The congestion window, in bytes, below 2^24. `profile` has the fields of `CC`."""


Algorithm = Callable[[], Controller]
