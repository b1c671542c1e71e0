"""What served programs have sent, as flows for the result and the report."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from mrc_driver import Completion, CompletionOp, Status
from mrc_sim.kernel import US
from mrc_sim.report import Sender
from mrc_sim.result import SUCCESS, FlowResult
from mrc_sim.scenario import Scenario
from mrc_sim.scenario.timing import wire_limit_gbps
from mrc_sim.traffic.meter import FlowMeter, Meters

_MOST_POINTS = 1 << 13
_QPS_KEPT = 16  # the newest of each flow, for the report


@dataclass
class _Flow:
    meter: FlowMeter
    completed: int = 0
    flushed: int = 0
    status: str = SUCCESS


class Ledger:
    """A flow is all that one host writes to another. What it keeps is bounded."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self.meters = Meters(scenario, _QPS_KEPT * scenario.fabric.hosts**2)
        self._flows: defaultdict[tuple[int, int], _Flow] = defaultdict(
            lambda: _Flow(FlowMeter(self.meters, _QPS_KEPT))
        )

    def meter(self, src: int, dst: int) -> FlowMeter:
        return self._flows[src, dst].meter

    def completed(self, src: int, dst: int, completion: Completion) -> None:
        if completion.op is not CompletionOp.WRITE:
            return
        flow = self._flows[src, dst]
        flow.completed += completion.status is Status.SUCCESS
        flow.flushed += completion.status is Status.WR_FLUSH_ERR
        if completion.status not in (Status.SUCCESS, Status.WR_FLUSH_ERR):
            flow.status = completion.status.name
        meter = flow.meter
        if len(meter.times_ps) > _MOST_POINTS:
            # The totals are running sums, so a half of them still gives the rates.
            del meter.times_ps[1:-1:2], meter.totals[1:-1:2]

    def senders(self) -> list[Sender]:
        return [
            Sender(f"{src} > {dst}", flow.meter, min(flow.meter.times_ps, default=0) / US)
            for (src, dst), flow in self._flows.items()
        ]

    def results(self, edges_us: list[float]) -> list[FlowResult]:
        return [
            self._result(*hosts, flow, edges_us)
            for hosts, flow in sorted(self._flows.items())
            if flow.meter.packets or flow.meter.times_ps or flow.status != SUCCESS
        ]

    def _result(self, src: int, dst: int, flow: _Flow, edges_us: list[float]) -> FlowResult:
        meter, times_ps = flow.meter, flow.meter.times_ps or [0]
        return FlowResult(
            src=src,
            dst=dst,
            status=flow.status,
            completed=flow.completed,
            data_ok=None,
            start_us=times_ps[0] / US,
            finish_us=times_ps[-1] / US,
            goodput_gbps=meter.gbps_between(times_ps[0], times_ps[-1]),
            packets=meter.packets,
            retransmits=meter.retransmits,
            steady_gbps=meter.steady_gbps(),
            wire_limit_gbps=wire_limit_gbps(self._scenario),
            plane_packets=list(meter.plane_packets),
            evs_used=len(meter.paths),
            data_lost=meter.lost,
            flushed=flow.flushed,
            gbps_by_bin=meter.gbps_by_bin(edges_us),
        )
