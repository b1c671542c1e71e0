"""What has become of a run's messages so far. Streams add to it, and results come from it."""

from __future__ import annotations

from array import array

from mrc_sim.result import SUCCESS, FlowResult
from mrc_sim.scenario import Transfer
from mrc_sim.scenario.timing import wire_limit_gbps
from mrc_sim.traffic.meter import FlowMeter
from mrc_sim.traffic.network import Network


class Tally:
    def __init__(self, network: Network, qps: int) -> None:
        self.network = network
        self.running = qps
        """How many QPs still wait for a completion."""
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
        self.meter = FlowMeter(run.network.scenario.nic.config.planes)
        self.completed = self.flushed = 0
        self.running = spec.qps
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
            wire_limit_gbps=wire_limit_gbps(self.run.network.scenario),
            plane_packets=list(meter.plane_packets),
            evs_used=len(meter.paths),
            data_lost=meter.lost,
            flushed=self.flushed,
            gbps_by_bin=meter.gbps_by_bin(edges_us),
        )
