"""Watches a run for the report. What it keeps is bounded, however long or wide the run is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from heapq import nsmallest
from typing import NamedTuple

from mrc_driver.config import MPR_UNIT, TICK_NS
from mrc_golden.requestor.qp import RequestorQp
from mrc_golden.shared import mtu_of
from mrc_sim.kernel import US
from mrc_sim.result import LinkResult
from mrc_sim.scenario.links import LinkName
from mrc_sim.traffic.meter import FlowMeter, Meters, QpMeter, QpSample
from mrc_sim.traffic.network import Network

SHOWN_QPS = 32
_SAMPLES = 400


class Sample(NamedTuple):
    time_us: float
    queues: tuple[int, int]
    """Bytes in the deepest queue between switches, and in the deepest towards a host."""


class Recorder:
    """Samples the queues, and every QP that is sending, since any may turn out the slowest."""

    def __init__(self, network: Network, meters: Meters) -> None:
        self._network, self.meters = network, meters
        self.samples: list[Sample] = []
        self._period_ps = 2 * US
        self._running = False

    def start(self) -> None:
        self._running = True
        self._tick()

    def stop(self) -> None:
        self._running = False

    def _tick(self) -> None:
        if not self._running:
            return
        network = self._network
        now_us, meter_to = network.now_us, network.fabric.meter_to
        for model in network.engine.models.values():
            for qp in model.requestor.qps.values():
                if qp.work.sent or qp.work.unsent:
                    peer = qp.path.dest_ip.to_bytes(16 if qp.path.ipv6 else 4)
                    meter = meter_to(peer, qp.path.dest_qp)
                    if isinstance(meter, QpMeter) and meter.samples.wants_next():
                        meter.samples.add(_look_at(qp, now_us))
        self.samples.append(Sample(now_us, network.fabric.deepest_queues()))
        if len(self.samples) > _SAMPLES:
            del self.samples[1::2]
            self._period_ps *= 2
        network.kernel.at(network.kernel.now + self._period_ps, self._tick)


def _look_at(qp: RequestorQp, now_us: float) -> QpSample:
    good = skip = 0
    for number, row in enumerate(qp.evs.rows):
        present = qp.shared.ev_row(qp.path.profile, number).present
        in_use = present & ~row.bad & (1 << row.active + row.bad.bit_count()) - 1
        good += (in_use & ~row.skip).bit_count()
        skip += (in_use & row.skip).bit_count()
    rtt_us = qp.rtt.peak / 16 * TICK_NS / 1000
    mpr_bytes = qp.window.mpr * MPR_UNIT * mtu_of(qp.path)
    return QpSample(now_us, qp.cwnd, mpr_bytes, rtt_us or None, good, skip, qp.evs.bad_count)


class Sender(NamedTuple):
    """A flow, as the report needs it."""

    name: str
    meter: FlowMeter
    start_us: float
    failed: bool = False


def slowest_qps(senders: Iterable[Sender]) -> dict[str, QpMeter]:
    """By name. Those of failed flows come first."""

    def rated(sender: Sender) -> Iterable[tuple[tuple[bool, float], str, QpMeter]]:
        for number, qp in enumerate(sender.meter.qps):
            elapsed_ps = max(1, qp.last_arrival_ps - sender.start_us * US)
            gbps = 8000 * qp.arrived_bytes / elapsed_ps
            which = f", QP {number + 1} of {len(sender.meter.qps)}" * (len(sender.meter.qps) > 1)
            ended = f"last data at {qp.last_arrival_ps / US:,.1f} us" if gbps else "no data arrived"
            if qp.first_sends.seen:
                yield (not sender.failed, gbps), f"{sender.name}{which}: {ended}", qp

    everyone = (entry for sender in senders for entry in rated(sender))
    chosen = nsmallest(SHOWN_QPS, everyone, key=lambda entry: entry[0])
    return {f"{rank}. {name}": qp for rank, (_, name, qp) in enumerate(chosen, 1)}


class Details(NamedTuple):
    """What the report shows beyond the result."""

    recorder: Recorder
    qps: Mapping[str, QpMeter]
    links: Mapping[LinkName, LinkResult]
    durations_us: Sequence[float] = ()
