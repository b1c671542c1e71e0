"""Measuring a flow on the wire, without asking the NICs."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from itertools import pairwise

from mrc_golden.serial import PSN_MASK
from mrc_sim.fabric import Packet
from mrc_sim.kernel import US

# Twice the largest PSN window: a PSN is forgotten only when no copy of it can be news.
_REMEMBERED_PSNS = 8192
_MOST_BINS = 256


def bin_edges_us(duration_us: float) -> list[float]:
    """Bins of 10 us times a power of two that cover a run."""
    width = 10.0
    while duration_us > width * _MOST_BINS:
        width *= 2
    return [n * width for n in range(int(duration_us // width) + 2)]


class FlowMeter:
    def __init__(self, planes: int) -> None:
        self.packets = self.retransmits = self.lost = self.arrived_bytes = 0
        self.plane_packets = [0] * planes
        self.paths: set[tuple[int, int]] = set()
        self.times_ps = array("q")
        self.totals = array("q")

    def steady_gbps(self) -> float:
        """New payload reaching the receiver's ports, over the middle four fifths of the packets."""
        first = len(self.times_ps) // 10
        last = len(self.times_ps) - 1 - first
        if last <= first or self.times_ps[last] == self.times_ps[first]:
            return 0.0
        bits = 8 * (self.totals[last] - self.totals[first])
        return 1000 * bits / (self.times_ps[last] - self.times_ps[first])

    def gbps_by_bin(self, edges_us: list[float]) -> list[float]:
        counts = (bisect_left(self.times_ps, edge * US) for edge in edges_us)
        totals = [self.totals[count - 1] if count else 0 for count in counts]
        return [round(8 * (b - a) / (1000 * edges_us[1]), 2) for a, b in pairwise(totals)]


class QpMeter:
    """One QP's part of a flow: the fabric calls it for each of the QP's data packets."""

    def __init__(self, flow: FlowMeter) -> None:
        self._flow = flow
        self._seen: dict[int, int] = {}

    def sent(self, packet: Packet) -> None:
        flow = self._flow
        if self._is_resend(packet):
            flow.retransmits += 1
        else:
            flow.packets += 1
        flow.plane_packets[packet.plane] += 1
        flow.paths.add((packet.plane, packet.ev))

    def lost(self, packet: Packet) -> None:
        self._flow.lost += 1

    def arrived(self, packet: Packet, time_ps: int) -> None:
        if self._is_news(packet.psn):
            flow = self._flow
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
