"""Measuring flows on the wire, without asking the NICs.

A frame's bytes count evenly over the time that it takes on its link. Counted at its last bit,
frames on several planes could seem to exceed the links' rate over a short time.
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections import deque
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

from mrc_golden.serial import PSN_MASK, psn_diff
from mrc_sim.fabric import Packet
from mrc_sim.kernel import US
from mrc_sim.scenario import Scenario
from mrc_sim.scenario.timing import header_bytes, wire_bytes

T = TypeVar("T")

# Twice the largest PSN window: a PSN is forgotten only when no copy of it can be news.
_REMEMBERED_PSNS = 8192
_MOST_BINS, _FIRST_BIN_US = 256, 10
_POINTS_IN_ALL, _FEWEST_POINTS, _MOST_POINTS = 200_000, 40, 2000


def bin_edges_us(duration_us: float) -> list[float]:
    """Bins of 10 us times a power of two that cover a run."""
    width = float(_FIRST_BIN_US)
    while duration_us > width * _MOST_BINS:
        width *= 2
    return [n * width for n in range(int(duration_us // width) + 2)]


class Thinned(Generic[T]):
    """Keeps every `stride`th item, and doubles the stride whenever it has `most`."""

    __slots__ = ("_most", "items", "seen", "stride")

    def __init__(self, most: int) -> None:
        self.items: list[T] = []
        self.stride, self.seen, self._most = 1, 0, most

    def wants_next(self) -> bool:
        """If not, the next item counts as added, so that nobody need make it."""
        skipped = self.seen % self.stride != 0
        self.seen += skipped
        return not skipped

    def add(self, item: T) -> None:
        if not self.seen % self.stride:
            self.items.append(item)
            if len(self.items) > self._most:
                del self.items[1::2]
                self.stride *= 2
        self.seen += 1


class QpSample(NamedTuple):
    """Of the sender's model."""

    time_us: float
    cwnd: int
    mpr_bytes: int
    rtt_us: float | None
    good: int
    skip: int
    bad: int


class Meters:
    """What the meters of one run share. `qps` is how many QPs share the report's points."""

    def __init__(self, scenario: Scenario, qps: int) -> None:
        config = scenario.nic.config
        self.planes, self.ps_per_byte = config.planes, 8000 / config.link_gbps
        self.headers = header_bytes(scenario)
        self.points = min(max(_POINTS_IN_ALL // max(qps, 1), _FEWEST_POINTS), _MOST_POINTS)
        self._width_ps = _FIRST_BIN_US * US
        # Twice as many as a result has, since frames are still sent after the run's end.
        self._bins = [[0.0] * 2 * _MOST_BINS for _ in range(config.planes)]

    def sent(self, packet: Packet) -> None:
        while (number := packet.time_ps // self._width_ps) >= 2 * _MOST_BINS:
            self._widen()
        bins, size = self._bins[packet.plane], float(packet.payload_bytes)
        into_ps = packet.time_ps - number * self._width_ps
        duration_ps = wire_bytes(packet.length) * self.ps_per_byte
        while into_ps < duration_ps and number:
            part = size * into_ps / duration_ps
            bins[number] += part
            number, size, duration_ps = number - 1, size - part, duration_ps - into_ps
            into_ps = self._width_ps
        bins[number] += size

    def _widen(self) -> None:
        self._width_ps *= 2
        for bins in self._bins:
            bins[:] = [*map(sum, zip(bins[::2], bins[1::2], strict=True)), *[0.0] * _MOST_BINS]

    def plane_gbps(self, bin_us: float) -> tuple[float, list[list[float]]]:
        """The payload that left all NICs on each plane, in bins at least that wide."""
        while self._width_ps < bin_us * US:
            self._widen()
        scale = 8000 / self._width_ps
        return self._width_ps / US, [[size * scale for size in bins] for bins in self._bins]


class FlowMeter:
    def __init__(self, shared: Meters, most_qps: int | None = None) -> None:
        self.shared = shared
        self.packets = self.retransmits = self.lost = self.arrived_bytes = 0
        self.plane_packets = [0] * shared.planes
        self.paths: set[tuple[int, int]] = set()
        self.qps: deque[QpMeter] = deque(maxlen=most_qps)
        self.times_ps = array("q")
        self.totals = array("q")

    def _bytes_by(self, time_ps: float) -> float:
        """New payload at the receiver's ports by then, with the part of frames still arriving."""
        shared, times_ps, totals = self.shared, self.times_ps, self.totals
        count = bisect_right(times_ps, time_ps)
        total: float = totals[count - 1] if count else 0
        for n in range(count, min(count + 2 * shared.planes, len(totals))):
            size = totals[n] - (totals[n - 1] if n else 0)
            duration_ps = wire_bytes(size + shared.headers) * shared.ps_per_byte
            total += size * max(0, 1 - (times_ps[n] - time_ps) / duration_ps)
        return total

    def gbps_between(self, start_ps: float, end_ps: float) -> float:
        if end_ps <= start_ps:
            return 0.0
        return 8000 * (self._bytes_by(end_ps) - self._bytes_by(start_ps)) / (end_ps - start_ps)

    def steady_gbps(self) -> float:
        """New payload reaching the receiver's ports, over the middle four fifths of the packets."""
        first = len(self.times_ps) // 10
        return (
            self.gbps_between(self.times_ps[first], self.times_ps[~first]) if self.totals else 0.0
        )

    def gbps_by_bin(self, edges_us: list[float]) -> list[float]:
        totals = [self._bytes_by(edge * US) for edge in edges_us]
        return [round(8 * (b - a) / (1000 * edges_us[1]), 2) for a, b in pairwise(totals)]


class QpMeter:
    """One QP's part of a flow: the fabric calls it for each of the QP's data packets."""

    def __init__(self, flow: FlowMeter) -> None:
        self._flow, points = flow, flow.shared.points
        flow.qps.append(self)
        self._seen: dict[int, int] = {}
        self._psn: int | None = None
        self._number = 0
        self.first_sends: Thinned[tuple[int, int]] = Thinned(points)
        """Times, with PSNs counted from the first so that a wrap does not show."""
        self.resends: Thinned[tuple[int, int]] = Thinned(points)
        self.samples: Thinned[QpSample] = Thinned(points // 5)
        self.last_arrival_ps = self.arrived_bytes = 0

    def sent(self, packet: Packet) -> None:
        flow, psn = self._flow, packet.psn
        if self._is_resend(packet):
            flow.retransmits += 1
            number = self._number + psn_diff(psn, psn if self._psn is None else self._psn)
            self.resends.add((packet.time_ps, number))
        else:
            flow.packets += 1
            if self._psn is not None:
                self._number += psn_diff(psn, self._psn)
            self._psn = psn
            self.first_sends.add((packet.time_ps, self._number))
        flow.plane_packets[packet.plane] += 1
        flow.paths.add((packet.plane, packet.ev))
        flow.shared.sent(packet)

    def lost(self, packet: Packet) -> None:
        self._flow.lost += 1

    def arrived(self, packet: Packet, time_ps: int) -> None:
        if self._is_news(packet.psn):
            flow, self.last_arrival_ps = self._flow, time_ps
            self.arrived_bytes += packet.payload_bytes
            flow.arrived_bytes += packet.payload_bytes
            flow.times_ps.append(time_ps)
            flow.totals.append(flow.arrived_bytes)

    def _is_resend(self, packet: Packet) -> bool:
        return packet.rtx

    def _is_news(self, psn: int) -> bool:
        place = psn % _REMEMBERED_PSNS
        news = self._seen.get(place) != psn
        self._seen[place] = psn
        return news


class InOrderMeter(QpMeter):
    """For RC, which has no bit for a resend and no use for a packet after a gap."""

    def __init__(self, flow: FlowMeter, first_psn: int) -> None:
        super().__init__(flow)
        self._unsent = self._expected = first_psn

    def _is_resend(self, packet: Packet) -> bool:
        first = packet.psn == self._unsent
        self._unsent = self._unsent + first & PSN_MASK
        return not first

    def _is_news(self, psn: int) -> bool:
        news = psn == self._expected
        self._expected = self._expected + news & PSN_MASK
        return news
