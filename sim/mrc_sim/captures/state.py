"""What outlasts a QP's connection: its counts, and what it shares with the other QPs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from mrc_sim.captures.recent import Recent
from mrc_sim.captures.rules import Finding, Readings

REMEMBERED = 1 << 16
"""Over all QPs, at least this many of the latest PSNs keep their EVs."""

Copy = tuple[bool, int, int]
"""One transmission: rtx, EV and timestamp. A trimmed one has timestamp -1."""


@dataclass(slots=True)
class Tally:
    packets: int = 0
    """Distinct PSNs."""
    payload_bytes: int = 0
    resends: int = 0
    duplicates: int = 0
    trimmed: int = 0
    marked: int = 0
    reordered: int = 0
    reorder_depth: int = 0
    probes: int = 0
    sacks: int = 0
    acks: int = 0
    nacks: int = 0
    evs: dict[int, int] = field(default_factory=dict)


class Shared:
    """What all followers of one capture have in common."""

    def __init__(self, readings: Readings, report: Callable[[Finding], None]) -> None:
        self.readings, self.report = readings, report
        self.copies: Recent[int, tuple[Copy, ...]] = Recent(REMEMBERED)
        self.mid_flow = False
        """Some QP was under way when the capture began."""
        self.keys = count(1 << 47, 1 << 48)
