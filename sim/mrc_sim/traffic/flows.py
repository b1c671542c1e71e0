"""A scenario's flows and jobs: setting them up, and what became of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from mrc_sim.kernel import US
from mrc_sim.result import UNFINISHED, FlowResult, JobResult
from mrc_sim.scenario import transfers
from mrc_sim.scenario.places import places_per_qp, stride
from mrc_sim.traffic.buffers import Pattern
from mrc_sim.traffic.network import Network
from mrc_sim.traffic.stream import Stream
from mrc_sim.traffic.tally import FlowTally, Tally
from mrc_sim.traffic.triggers import Triggers


class Traffic:
    """All flows. A host has one source and one target region, which its flows share."""

    def __init__(self, network: Network) -> None:
        self._network, wanted = network, transfers(network.scenario)
        self._specs = [transfer.flow for transfer in wanted]
        self.tally = Tally(network, sum(flow.qps for flow in self._specs))
        self.flows = [FlowTally(self.tally, transfer) for transfer in wanted]
        """The `[[flow]]` tables in order, and then the jobs' flows."""
        self._streams: list[list[Stream]] = [[] for _ in wanted]
        self._total_bytes = sum(f.qps * f.count * f.bytes for f in self._specs)

    def set_up(self) -> None:
        arena, scenario = self._network.arena, self._network.scenario
        pattern, counts = Pattern(scenario.seed), places_per_qp(scenario)
        qps: Counter[int] = Counter()
        source_bytes: Counter[int] = Counter()
        target_bytes: Counter[int] = Counter()
        for spec, count in zip(self._specs, counts, strict=True):
            qps.update({spec.src: spec.qps, spec.dst: spec.qps})
            source_bytes[spec.src] += spec.qps * count * stride(spec.bytes, spec.src_offset)
            target_bytes[spec.dst] += spec.qps * count * stride(spec.bytes, spec.dst_offset)
        sources = {h: arena(h, size, target=False) for h, size in source_bytes.items()}
        targets = {h: arena(h, size, target=True) for h, size in target_bytes.items()}
        for flow, streams, count in zip(self.flows, self._streams, counts, strict=True):
            src, dst = flow.spec.src, flow.spec.dst
            for _ in range(flow.spec.qps):
                sharers = max(qps[src], qps[dst])
                streams.append(Stream(flow, pattern, sources[src], targets[dst], count, sharers))
        for flow, streams in zip(self.flows, self._streams, strict=True):
            if (follows := flow.transfer.follows) is not None:
                for ours, theirs in zip(streams, self._streams[follows], strict=True):
                    ours.follow(theirs)

    def start(self) -> None:
        self.tally.fire = Triggers(self._network.scenario, self._triggered).fire
        for number, spec in enumerate(self._specs):
            if not spec.trigger:
                self._post(number, spec.start_us)

    def _triggered(self, number: int) -> None:
        self.flows[number].start_us = self._network.now_us
        self._post(number, 0)

    def _post(self, number: int, after_us: float) -> None:
        kernel = self._network.kernel
        self.tally.running += len(self._streams[number])
        for stream in self._streams[number]:
            kernel.at(kernel.now + round(after_us * US), stream.post)

    def share_done(self) -> float:
        if self._total_bytes:
            return sum(flow.meter.arrived_bytes for flow in self.flows) / self._total_bytes
        messages = sum(flow.spec.qps * flow.spec.count for flow in self.flows)
        return sum(flow.completed for flow in self.flows) / messages

    def stop(self, now_us: float) -> None:
        """Post nothing more, and count no later completion."""
        self.tally.stopped = True
        for flow in self.flows:
            if flow.finish_us is None:
                flow.finish_us = float(max(flow.spec.start_us, now_us))
                flow.failure = flow.failure or UNFINISHED

    def check_memory(self) -> None:
        """Once more at the end: a late duplicate may have written after the completion."""
        for streams in self._streams:
            for stream in streams:
                stream.check_places()

    def results(
        self, edges_us: list[float], explain: Callable[[FlowTally, FlowResult], str]
    ) -> tuple[list[FlowResult], list[JobResult]]:
        jobs = self._network.scenario.job
        by_job: dict[int | None, list[FlowResult]] = {n: [] for n in (None, *range(len(jobs)))}
        for flow in self.flows:
            result = flow.result(edges_us)
            by_job[flow.transfer.job].append(replace(result, why=explain(flow, result)))
        return by_job[None], [JobResult.of(j.name, j.kind, by_job[n]) for n, j in enumerate(jobs)]
