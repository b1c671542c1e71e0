"""A scenario's flows and jobs: setting them up, and what became of them."""

from __future__ import annotations

from array import array
from collections import Counter

from mrc_sim.buffers import MEMORY_LIMIT, OWN_PLACE_LIMIT, Arena, Pattern, place_bytes, stride
from mrc_sim.fabric.timing import wire_limit_gbps
from mrc_sim.kernel import US
from mrc_sim.meter import FlowMeter
from mrc_sim.network import Network
from mrc_sim.result import SUCCESS, UNFINISHED, FlowResult, JobResult
from mrc_sim.scenario import Scenario, Transfer, transfers
from mrc_sim.stream import DEEPEST_RING, Stream


def places_per_qp(scenario: Scenario) -> list[int]:
    """For each flow, how many of a QP's messages have separate places in memory."""
    flows = [transfer.flow for transfer in transfers(scenario)]
    sizes = [f.qps * place_bytes(f.bytes, f.src_offset, f.dst_offset) for f in flows]

    def total(most: int) -> int:
        return sum(size * min(flow.count, most) for flow, size in zip(flows, sizes, strict=True))

    most = max((flow.count for flow in flows), default=1)
    if total(most) > OWN_PLACE_LIMIT:
        most = DEEPEST_RING
        # With two places, one message can be on its way while the other is acknowledged.
        while total(most) > (OWN_PLACE_LIMIT if most > 2 else MEMORY_LIMIT):
            most //= 2
    return [min(flow.count, most) for flow in flows]


class Traffic:
    """All flows. A host has one source and one target region, which its flows share."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.pattern = Pattern(network.scenario.seed)
        self.flows = [RunningFlow(self, transfer) for transfer in transfers(network.scenario)]
        """The `[[flow]]` tables in order, and then the jobs' flows."""
        self._specs = [flow.spec for flow in self.flows]
        self.running = sum(flow.qps for flow in self._specs)
        """How many QPs still wait for a completion."""
        self.stopped = False
        self.errors: list[str] = []
        self.durations_us = array("f")
        """From posting to successful completion, of every message."""
        self.host_qps: Counter[int] = Counter()
        self.sources: dict[int, Arena] = {}
        self.targets: dict[int, Arena] = {}
        self._total_bytes = sum(f.qps * f.count * f.bytes for f in self._specs)

    def set_up(self) -> None:
        arena = self.network.arena
        places = places_per_qp(self.network.scenario)
        source_bytes: Counter[int] = Counter()
        target_bytes: Counter[int] = Counter()
        for flow, count in zip(self._specs, places, strict=True):
            self.host_qps.update({flow.src: flow.qps, flow.dst: flow.qps})
            source_bytes[flow.src] += flow.qps * count * stride(flow.bytes, flow.src_offset)
            target_bytes[flow.dst] += flow.qps * count * stride(flow.bytes, flow.dst_offset)
        self.sources = {h: arena(h, size, target=False) for h, size in source_bytes.items()}
        self.targets = {h: arena(h, size, target=True) for h, size in target_bytes.items()}
        for running, count in zip(self.flows, places, strict=True):
            running.streams += [Stream(running, count) for _ in range(running.spec.qps)]
        for running in self.flows:
            if (follows := running.transfer.follows) is not None:
                for ours, theirs in zip(running.streams, self.flows[follows].streams, strict=True):
                    ours.follow(theirs)

    def start(self) -> None:
        kernel = self.network.kernel
        for flow in self.flows:
            for stream in flow.streams:
                kernel.at(kernel.now + round(flow.spec.start_us * US), stream.post)

    def share_done(self) -> float:
        if self._total_bytes:
            return sum(flow.meter.arrived_bytes for flow in self.flows) / self._total_bytes
        messages = sum(flow.spec.qps * flow.spec.count for flow in self.flows)
        return sum(flow.completed for flow in self.flows) / messages

    def stop(self, now_us: float) -> None:
        """Post nothing more, and count no later completion."""
        self.stopped = True
        for flow in self.flows:
            if flow.finish_us is None:
                flow.finish_us = float(max(flow.spec.start_us, now_us))
                flow.failure = flow.failure or UNFINISHED

    def check_memory(self) -> None:
        """Once more at the end: a late duplicate may have written after the completion."""
        for flow in self.flows:
            for stream in flow.streams:
                stream.check_places()

    def results(self, edges_us: list[float]) -> tuple[list[FlowResult], list[JobResult]]:
        jobs = self.network.scenario.job
        by_job: dict[int | None, list[FlowResult]] = {n: [] for n in (None, *range(len(jobs)))}
        for flow in self.flows:
            by_job[flow.transfer.job].append(flow.result(edges_us))
        return by_job[None], [JobResult.of(j.name, j.kind, by_job[n]) for n, j in enumerate(jobs)]


class RunningFlow:
    def __init__(self, traffic: Traffic, transfer: Transfer) -> None:
        self.traffic, self.transfer = traffic, transfer
        self.spec = spec = transfer.flow
        self.label = transfer.table
        if transfer.job is not None:
            self.label += f", host {spec.src} to {spec.dst}"
        self.meter = FlowMeter(traffic.network.scenario.nic.config.planes)
        self.streams: list[Stream] = []
        self.completed = self.flushed = 0
        self.running = spec.qps
        self.failure: str | None = None
        self.finish_us: float | None = None
        self.data_ok = True

    def wrong_data(self, what: str) -> None:
        if self.data_ok:
            self.traffic.errors.append(f"{self.label}: wrong data: {what}")
        self.data_ok = False

    def stream_ended(self) -> None:
        self.running -= 1
        self.traffic.running -= 1
        if not self.running:
            self.finish_us = self.traffic.network.now_us

    def result(self, edges_us: list[float]) -> FlowResult:
        spec, meter = self.spec, self.meter
        assert self.finish_us is not None
        elapsed_ns = 1000 * (self.finish_us - spec.start_us)
        return FlowResult(
            src=spec.src,
            dst=spec.dst,
            status=self.failure or SUCCESS,
            completed=self.completed,
            data_ok=self.data_ok,
            start_us=float(spec.start_us),
            finish_us=self.finish_us,
            goodput_gbps=8 * spec.bytes * self.completed / elapsed_ns if elapsed_ns > 0 else 0.0,
            packets=meter.packets,
            retransmits=meter.retransmits,
            steady_gbps=meter.steady_gbps(),
            wire_limit_gbps=wire_limit_gbps(self.traffic.network.scenario),
            plane_packets=list(meter.plane_packets),
            evs_used=len(meter.paths),
            data_lost=meter.lost,
            flushed=self.flushed,
            gbps_by_bin=meter.gbps_by_bin(edges_us),
        )
