"""What lies on a flow's way: its round trip, faults, slow links, and the flows beside it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from math import inf

from mrc_sim.result import FlowResult
from mrc_sim.scenario import Fault, Scenario
from mrc_sim.scenario.links import Wire, Wires
from mrc_sim.scenario.model import Link
from mrc_sim.scenario.timing import network_rtt_ns

_Place = tuple[str, int]
_WAS = {"down": "was down", "gray": "lost frames", "slow": "was slow"}


class Ways:
    def __init__(self, scenario: Scenario, base_rtt_ns: float) -> None:
        self._scenario, self._wires = scenario, Wires(scenario)
        self._in_hosts_ns = max(0, base_rtt_ns - network_rtt_ns(scenario))
        self._faults: defaultdict[_Place, list[Fault]] = defaultdict(list)
        self._links: defaultdict[_Place, list[Link]] = defaultdict(list)
        for fault in scenario.fault:
            self._faults[_place(*fault.where)].append(fault)
        for link in scenario.link:
            self._links[_place(*link.where)].append(link)

    def _places(self, flow: FlowResult) -> list[_Place]:
        first, last = (host // self._scenario.fabric.hosts_per_t0 for host in (flow.src, flow.dst))
        above = [("link", first), ("link", last), ("t1", 0)] if first != last else []
        return [("port", flow.src), ("port", flow.dst), *above, ("plane", 0)]

    def round_trip_ns(self, flow: FlowResult) -> float:
        """Over its longest path, with no queue."""

        def longest(tier: Wire, *places: _Place) -> Wire:
            delays = (link.delay_ns or 0 for place in places for link in self._links.get(place, ()))
            return Wire(tier.gbps, max([tier.delay_ns, *delays]))

        source, target, *above, plane = self._places(flow)
        wires = [longest(self._wires.host_tier, end, plane) for end in (source, target)]
        wires += [longest(self._wires.t1_tier, t0, above[2], plane) for t0 in above[:2]]
        return self._in_hosts_ns + network_rtt_ns(self._scenario, wires)

    def faults(self, flow: FlowResult) -> str:
        """Those that it met while it ran, as a clause; or nothing."""
        found = [
            f"{fault.target} {_WAS[fault.kind]}"
            for place in self._places(flow)
            for fault in self._faults.get(place, ())
            if fault.at_us < flow.finish_us and _end_us(fault) > flow.start_us
        ]
        return _first_of(found, "[[fault]]")

    def weak_spots(self, flow: FlowResult) -> str:
        """Its faults, or else its links that are slower than their tier."""
        slow = [
            f"{link.target} has only {link.gbps:g} Gb/s"
            for place in self._places(flow)
            for link in self._links.get(place, ())
            if (link.gbps or inf) < self._tier(place).gbps
        ]
        return self.faults(flow) or _first_of(slow, "[[link]]")

    def _tier(self, place: _Place) -> Wire:
        return self._wires.t1_tier if place[0] in ("link", "t1") else self._wires.host_tier


class Company:
    """Which flows share a host at some time. Each is given as its host, start and finish."""

    def __init__(self, flows: Iterable[tuple[int, float, float]]) -> None:
        self._times: defaultdict[int, tuple[list[float], list[float]]]
        self._times = defaultdict(lambda: ([], []))
        for host, start_us, finish_us in flows:
            if start_us < finish_us:
                self._times[host][0].append(start_us)
                self._times[host][1].append(finish_us)
        for starts, finishes in self._times.values():
            starts.sort()
            finishes.sort()

    def others(self, host: int, flow: FlowResult) -> int:
        starts, finishes = self._times[host]
        return bisect_left(starts, flow.finish_us) - bisect_right(finishes, flow.start_us) - 1


def _place(kind: str, numbers: tuple[int, ...]) -> _Place:
    """A target without its plane and T1, since a flow uses all of those."""
    return kind, numbers[0] if kind == "port" else numbers[1] if kind == "link" else 0


def _end_us(fault: Fault) -> float:
    return fault.at_us + (fault.count - 1) * (fault.period_us or 0) + (fault.for_us or inf)


def _first_of(found: list[str], table: str) -> str:
    more = f", and {len(found) - 1:,} more" * (len(found) > 1)
    return f"{found[0]}{more}: see {table}" if found else ""
