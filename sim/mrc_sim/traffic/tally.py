"""What has become of a run's messages so far. Streams add to it, and results come from it."""

from __future__ import annotations

from array import array
from collections.abc import Callable

from mrc_driver.config import FIRST_QP
from mrc_sim.limits import CAUSES
from mrc_sim.result import SUCCESS, FlowResult
from mrc_sim.scenario import Transfer
from mrc_sim.scenario.timing import lanes_wait_for_host, wire_limit_gbps
from mrc_sim.traffic.meter import FlowMeter, Meters
from mrc_sim.traffic.network import Network


class Tally:
    def __init__(self, network: Network, qps: int) -> None:
        self.network = network
        self.meters = Meters(network.scenario, qps)
        self.running = 0
        """How many QPs of the flows that have begun, or will by themselves, have yet to end."""
        self.fire: Callable[[int | None], None] = lambda trigger: None
        self.stopped = False
        """Nothing more is posted or counted."""
        self.errors: list[str] = []
        self.durations_us = array("f")
        """From posting to successful completion, of every message."""


class FlowTally:
    """One flow's part, summed over its QPs."""

    def __init__(self, run: Tally, transfer: Transfer) -> None:
        self.run, self.transfer = run, transfer
        self.spec = spec = transfer.flow
        self.label = transfer.table
        if transfer.job is not None:
            self.label += f", host {spec.src} to {spec.dst}"
        self.meter = FlowMeter(run.meters)
        self.completed = self.flushed = 0
        self.running = self._receiving = spec.qps
        self.start_us: float | None = None if spec.trigger else float(spec.start_us)
        """None until its trigger starts it."""
        self.qp_numbers: list[int] = []
        """At the sender."""
        self.failure: str | None = None
        self.finish_us: float | None = None
        self.data_ok = True

    def wrong_data(self, what: str) -> None:
        if self.data_ok:
            self.run.errors.append(f"{self.label}: wrong data: {what}")
        self.data_ok = False

    def stream_ended(self) -> None:
        self.running -= 1
        self.run.running -= 1
        if not self.running:
            self.finish_us = self.run.network.now_us
            if not self.failure:
                self.run.fire(self.spec.send_done_trigger)

    def stream_received(self) -> None:
        self._receiving -= 1
        if not self._receiving:
            self.run.fire(self.spec.recv_done_trigger)

    @property
    def lanes_wait(self) -> bool:
        network = self.run.network
        return lanes_wait_for_host(
            network.scenario, network.engine.limits[self.spec.src].lane_bytes
        )

    def _limited_by(self) -> dict[str, float] | None:
        network = self.run.network
        if (limits := network.engine.limits.get(self.spec.src)) is None:
            return None
        each = [limits.times(number - FIRST_QP) for number in self.qp_numbers]
        times = {cause: sum(qp[n] for qp in each) for n, cause in enumerate(CAUSES)}
        # A lane that waits for host memory looks to its QPs like one that waits for its port.
        if self.lanes_wait:
            times["port"], times["host"] = 0, times["host"] + times["port"]
        if not (total := sum(times.values())):
            return dict.fromkeys(CAUSES, 0.0) | {"host": 1.0}  # nothing was ever posted
        return {cause: time / total for cause, time in times.items()}

    def result(self, edges_us: list[float]) -> FlowResult:
        spec, meter = self.spec, self.meter
        assert self.finish_us is not None
        start_us = self.finish_us if self.start_us is None else self.start_us
        elapsed_ns = 1000 * (self.finish_us - start_us)
        return FlowResult(
            src=spec.src,
            dst=spec.dst,
            status=self.failure or SUCCESS,
            completed=self.completed,
            data_ok=self.data_ok,
            start_us=start_us,
            finish_us=self.finish_us,
            goodput_gbps=8 * spec.bytes * self.completed / elapsed_ns if elapsed_ns > 0 else 0.0,
            packets=meter.packets,
            retransmits=meter.retransmits,
            steady_gbps=meter.steady_gbps(),
            wire_limit_gbps=wire_limit_gbps(self.run.network.scenario),
            plane_packets=list(meter.plane_packets),
            evs_used=len(meter.paths),
            data_lost=meter.lost,
            flushed=self.flushed,
            gbps_by_bin=meter.gbps_by_bin(edges_us),
            limited_by=self._limited_by(),
        )
