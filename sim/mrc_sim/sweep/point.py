"""One point of a sweep: its run, boiled down to a row."""

from __future__ import annotations

import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from mrc_sim.result import SUCCESS
from mrc_sim.runner import simulate
from mrc_sim.scenario import Scenario

Row = dict[str, Any]

ERROR = "ERROR"
"""The status of a point that gave no result."""
MISSED = "MISSED"
"""That of one whose flows all ended well, but not as `[expect]` asks."""
COLUMNS = (
    *("status", "goodput_gbps", "slowest_gbps", "steady_gbps", "sim_time_us"),
    *("packets", "retransmits", "dropped", "trimmed", "marked", "wall_s", "error"),
)


def error_row(reason: object) -> Row:
    text = f"{type(reason).__name__}: {reason}" if isinstance(reason, BaseException) else reason
    return {"status": ERROR, "error": text}


def run_point(scenario: Scenario) -> Row:
    try:
        # A scratch folder, for a Dask worker may not see the user's.
        with tempfile.TemporaryDirectory(prefix="mrc-") as out:
            result = simulate(scenario, Path(out))
    except Exception as error:
        return error_row(error)
    flows = result.all_flows
    failures = [flow.status for flow in flows if flow.status != SUCCESS]
    return {
        "status": SUCCESS if result.ok else [*failures, "FAILED" if result.errors else MISSED][0],
        "goodput_gbps": round(fmean(flow.goodput_gbps for flow in flows), 4),
        "slowest_gbps": round(min(flow.goodput_gbps for flow in flows), 4),
        "steady_gbps": round(fmean(flow.steady_gbps for flow in flows), 4),
        "sim_time_us": result.sim_time_us,
        "packets": sum(flow.packets for flow in flows),
        "retransmits": sum(flow.retransmits for flow in flows),
        **{name: result.fabric[name] for name in ("dropped", "trimmed", "marked")},
        "wall_s": result.wall_s,
        "error": "" if result.ok else [*result.errors, *result.findings(), ""][0],
    }
