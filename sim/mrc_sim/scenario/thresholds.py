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

    bdp: int
    mark_from: float
    mark_all: float
    mark_chance: float
    """Just below `mark_all`."""
    full: float
    """Where a port drops data or, with PFC, an input pauses its sender."""


def thresholds(scenario: Scenario) -> Thresholds:
    bdp = plane_bdp_bytes(scenario)
    if scenario.nic.transport == "mrc":
        return Thresholds(bdp, MARK_FROM * bdp, MARK_ALL * bdp, 1, DROP_AT * bdp)
    scale = scenario.nic.config.link_gbps / DCQCN_GBPS
    # DCQCN needs marking to act well before the buffer is full.
    full = max(DROP_AT * bdp, 2 * _K_MAX * scale)
    return Thresholds(bdp, _K_MIN * scale, _K_MAX * scale, _P_MAX, full)
