"""What a run reports: progress on the way, and `result.json` at the end."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from mrc_sim.outputs import atomic

VERSION = 1
SUCCESS = "SUCCESS"
UNFINISHED = "UNFINISHED"
SHORT = "so short that"
"""How the `why` of a flow of under two round trips begins."""
_MOST_FAILURES = 3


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
    limited_by: dict[str, float] | None = None
    """None without a model of the sender."""
    why: str = ""

    @property
    def ok(self) -> bool:
        return self.status == SUCCESS and self.data_ok is not False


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
class LinkResult:
    """One direction of a link, and the port that feeds it."""

    name: str
    target: str
    plane: int
    gbps: float
    load: float
    peak_queue_bytes: int
    marks: int
    trims: int
    drops: int


@dataclass(frozen=True)
class Expectation:
    key: str
    limit: float
    measured: float
    """Of the worst flow, or of all together."""
    met: bool
    where: str

    def __str__(self) -> str:
        verdict = "met" if self.met else "missed"
        found = f"{self.measured:,.7g} for {self.where}"
        return f"expect.{self.key} = {self.limit:,.10g} was {verdict}: {found}."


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
    links: list[LinkResult] = field(default_factory=list)
    """The hottest first."""
    expect: list[Expectation] = field(default_factory=list)

    @property
    def all_flows(self) -> list[FlowResult]:
        """The `[[flow]]` tables in order, and then the jobs' flows."""
        return [*self.flows, *(flow for job in self.jobs for flow in job.flows)]

    def worst_first(self) -> list[tuple[str, FlowResult]]:
        """Every flow with its name: those that failed, and then the slowest."""
        named = [(f"{f.src} > {f.dst}", f) for f in self.flows]
        named += [(f"{job.name}: {f.src} > {f.dst}", f) for job in self.jobs for f in job.flows]
        # One that failed by itself says more than those that it left unfinished.
        return sorted(
            named,
            key=lambda pair: (pair[1].ok, pair[1].status == UNFINISHED, pair[1].goodput_gbps),
        )

    def findings(self) -> list[str]:
        """What to read first: the expectations that were missed, and the worst flows' reasons."""
        found = [str(expected) for expected in self.expect if not expected.met]
        flows = self.worst_first()
        failed = [(name, flow) for name, flow in flows if not flow.ok and flow.why]
        for name, flow in failed[:_MOST_FAILURES]:
            found.append(f"Flow {name} ended with {flow.status}: {flow.why}.")
        finished = [pair for pair in flows if pair[1].ok and pair[1].why]
        # A short flow always has a low rate, and would hide a long one that was held back.
        long = [pair for pair in finished if not pair[1].why.startswith(SHORT)]
        for name, flow in (long or finished)[:1]:
            kind = "long flow" if long and long[0] is not finished[0] else "flow"
            slowest = f"The slowest {kind}{' to finish' * bool(failed)}, {name},"
            which = slowest if flows[1:] else f"Flow {name}"
            rates = f"{flow.goodput_gbps:,.1f} of {flow.wire_limit_gbps:,.0f} Gb/s"
            found.append(f"{which} got {rates}. It was {flow.why}.")
        return found

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2)

    def write(self, path: Path) -> None:
        with atomic(path) as file:
            file.write(self.to_json().encode() + b"\n")
