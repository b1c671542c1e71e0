"""Watches a run for the report. What it keeps is bounded, however long or wide the run is."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

from mrc_driver.config import FIRST_QP, TICK_NS
from mrc_golden.requestor.qp import RequestorQp
from mrc_golden.serial import psn_diff
from mrc_sim.fabric import Packet
from mrc_sim.fabric.packet import ANY_WRITES
from mrc_sim.kernel import US
from mrc_sim.traffic.network import Network

T = TypeVar("T")

WATCHED_QPS = 8
_SAMPLES = 400
_POINTS = 6000


class Thinned(Generic[T]):
    """Keeps every `stride`th item, and doubles the stride whenever it has `most`."""

    def __init__(self, most: int) -> None:
        self.items: list[T] = []
        self.stride = 1
        self._most, self._seen = most, 0

    def add(self, item: T) -> None:
        if not self._seen % self.stride:
            self.items.append(item)
            if len(self.items) > self._most:
                del self.items[1::2]
                self.stride *= 2
        self._seen += 1


class QpSample(NamedTuple):
    cwnd: int
    rtt_us: float | None
    good: int
    skip: int
    bad: int


class Sample(NamedTuple):
    time_us: float
    plane_bytes: list[int]
    """Of data frames that have left any NIC so far."""
    queues: tuple[int, int]
    """Bytes in the deepest queue between switches, and in the deepest towards a host."""
    qps: list[QpSample]


class Recorder:
    """Follows the PSNs of the first QP to send, and the state of the first few."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.samples: list[Sample] = []
        self.first_sends: Thinned[tuple[float, int]] = Thinned(_POINTS)
        self.resends: Thinned[tuple[float, int]] = Thinned(_POINTS)
        self.qp_names: list[str] = []
        self._qps: list[RequestorQp] = []
        self._plane_bytes = [0] * network.scenario.nic.config.planes
        self._followed: tuple[int, int, bytes] | None = None
        self._psn = self._number = 0
        self._period_ps = 2 * US
        self._running = False

    def start(self) -> None:
        self._running = True
        self._network.fabric.hooks.append(self._sent)
        self._tick()

    def stop(self) -> None:
        if self._running:
            self._running = False
            self._network.fabric.hooks.remove(self._sent)

    def _sent(self, packet: Packet) -> None:
        if packet.opcode not in ANY_WRITES:
            return
        self._plane_bytes[packet.plane] += packet.length
        qp = packet.src, packet.dest_qp, packet.destination
        if self._followed is None:
            self._followed, self._psn = qp, packet.psn
        if qp == self._followed:
            # Counted from the first PSN, so that a wrap does not show.
            number = self._number + psn_diff(packet.psn, self._psn)
            again = packet.rtx or (
                number < self._number and self._network.scenario.nic.transport == "rc"
            )
            (self.resends if again else self.first_sends).add((packet.time_ps / US, number))
            if number > self._number:
                self._psn, self._number = packet.psn, number

    def _watch_more(self) -> None:
        for host, model in self._network.engine.models.items():
            for context, qp in model.requestor.qps.items():
                if len(self._qps) == WATCHED_QPS:
                    return
                if qp.newest and qp not in self._qps:
                    self._qps.append(qp)
                    self.qp_names.append(f"host {host}, QP {context + FIRST_QP}")

    def _tick(self) -> None:
        if not self._running:
            return
        network = self._network
        self._watch_more()
        qps = [_look_at(qp) for qp in self._qps]
        queues = network.fabric.deepest_queues()
        self.samples.append(Sample(network.now_us, list(self._plane_bytes), queues, qps))
        if len(self.samples) > _SAMPLES:
            del self.samples[1::2]
            self._period_ps *= 2
        network.kernel.at(network.kernel.now + self._period_ps, self._tick)


def _look_at(qp: RequestorQp) -> QpSample:
    good = skip = 0
    for number, row in enumerate(qp.evs.rows):
        present = qp.shared.ev_row(qp.path.profile, number).present
        in_use = present & ~row.bad & (1 << row.active + row.bad.bit_count()) - 1
        good += (in_use & ~row.skip).bit_count()
        skip += (in_use & row.skip).bit_count()
    rtt_us = qp.rtt.peak / 16 * TICK_NS / 1000
    return QpSample(qp.cwnd, rtt_us or None, good, skip, qp.evs.bad_count)
