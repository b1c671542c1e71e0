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
    data_ok: bool | None
    """None for served NICs, where only the programs know what should have arrived."""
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
class JobResult:
    name: str
    kind: str
    status: str
    data_ok: bool
    start_us: float
    finish_us: float
    completion_us: float
    flows: list[FlowResult]

    @classmethod
    def of(cls, name: str, kind: str, flows: list[FlowResult]) -> JobResult:
        # A failed completion says more than the flows that it left unfinished.
        first = min(flows, key=lambda f: (f.status == SUCCESS, f.status == UNFINISHED, f.finish_us))
        start, finish = flows[0].start_us, max(flow.finish_us for flow in flows)
        data_ok = all(flow.data_ok for flow in flows)
        return cls(name, kind, first.status, data_ok, start, finish, finish - start, flows)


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
    jobs: list[JobResult]
    hosts: list[HostResult]
    errors: list[str]
    """A mismatch's report, a broken bus rule, or where data was wrong."""
    bin_us: float
    t1_packets: dict[str, list[int]]
    """For each T1 that a fault names: the data packets sent towards it, by bin."""

    @property
    def all_flows(self) -> list[FlowResult]:
        """The `[[flow]]` tables in order, and then the jobs' flows."""
        return [*self.flows, *(flow for job in self.jobs for flow in job.flows)]

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2)

    def write(self, path: Path) -> None:
        with atomic(path) as file:
            file.write(self.to_json().encode() + b"\n")
