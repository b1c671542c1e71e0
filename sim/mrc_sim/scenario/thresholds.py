"""The queue lengths at which switches act. They are set up to suit the transport."""

from __future__ import annotations

from typing import NamedTuple

from mrc_sim.scenario.model import Scenario
from mrc_sim.scenario.timing import plane_bdp_bytes

# In bandwidth-delay products of one plane.
MARK_FROM, MARK_ALL = 0.2, 0.8
TRIM_AT, TRIM_RESEND_AT = 1.0, 1.5
DROP_AT, CONTROL_DROP_AT = 5.0, 1.0

DCQCN_GBPS = 40
"""The link rate for which DCQCN's parameters were published."""
_K_MIN, _K_MAX, _P_MAX = 5_000, 200_000, 0.01


class Thresholds(NamedTuple):
    """In bytes."""

    mark_from: float
    mark_all: float
    mark_chance: float
    """Just below `mark_all`."""
    full: float
    """Where a port drops data or, with PFC, an input pauses its sender."""
    control_full: float
    trim: float

    @property
    def trim_resend(self) -> float:
        return min(self.trim * TRIM_RESEND_AT, self.full)


def thresholds(scenario: Scenario) -> Thresholds:
    """What the scenario leaves out follows from the BDP, but keeps in order with what it gives."""
    fabric, bdp = scenario.fabric, plane_bdp_bytes(scenario)
    first, last, chance, full = MARK_FROM * bdp, MARK_ALL * bdp, 1.0, DROP_AT * bdp
    if scenario.nic.transport == "rc":
        scale = scenario.nic.config.link_gbps / DCQCN_GBPS
        first, last, chance = _K_MIN * scale, _K_MAX * scale, _P_MAX
        # DCQCN needs marking to act well before the buffer is full.
        full = max(full, 2 * last)
    full = fabric.buffer_bytes or max(full, TRIM_RESEND_AT * (fabric.trim_bytes or 0))
    trim = fabric.trim_bytes or min(TRIM_AT * bdp, full / TRIM_RESEND_AT)
    ratio = first / last
    room = MARK_ALL * (trim if fabric.trimming and scenario.nic.transport == "mrc" else full)
    last = fabric.ecn_max_bytes or max(min(last, room), fabric.ecn_min_bytes or 0)
    first = ratio * last if fabric.ecn_min_bytes is None else fabric.ecn_min_bytes
    control_full = fabric.control_buffer_bytes or CONTROL_DROP_AT * bdp
    return Thresholds(first, last, chance, full, control_full, trim)
