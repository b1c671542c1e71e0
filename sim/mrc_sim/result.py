"""What a run reports: progress on the way, and `result.json` at the end."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from mrc_sim.outputs import atomic

VERSION = 1
SUCCESS = "SUCCESS"
UNFINISHED = "UNFINISHED"


@dataclass(frozen=True)
class Progress:
    sim_time_us: float
    done: float
    """The share of the traffic that has arrived, from 0 to 1."""


OnProgress = Callable[[Progress], object]


@dataclass(frozen=True)
class FlowResult:
    src: int
    dst: int
    status: str
    completed: int
    data_ok: bool
    start_us: float
    finish_us: float
    goodput_gbps: float
    packets: int
    retransmits: int
    steady_gbps: float
    wire_limit_gbps: float
    plane_packets: list[int]
    evs_used: int
    data_lost: int
    flushed: int
    gbps_by_bin: list[float]
    """New payload reaching the receiver's ports."""


@dataclass(frozen=True)
class HostResult:
    host: int
    counters: dict[str, int]


@dataclass(frozen=True)
class Result:
    ok: bool
    sim_time_us: float
    wall_s: float
    events_checked: int
    mismatches: int
    fabric: dict[str, int]
    flows: list[FlowResult]
    hosts: list[HostResult]
    errors: list[str]
    """A mismatch's report, a broken bus rule, or where data was wrong."""
    bin_us: float
    t1_packets: dict[str, list[int]]
    """For each T1 that a fault names: the data packets sent towards it, by bin."""

    def write(self, path: Path) -> None:
        with atomic(path) as file:
            file.write(json.dumps({"version": VERSION, **asdict(self)}, indent=2).encode() + b"\n")
