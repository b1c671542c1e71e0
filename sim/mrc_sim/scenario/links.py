"""The rate and the delay of each link: its tier's, unless a `[[link]]` names it."""

from __future__ import annotations

from typing import NamedTuple

from mrc_sim.scenario.model import Link, Scenario


class Wire(NamedTuple):
    gbps: float
    delay_ns: float


class LinkName(NamedTuple):
    """One direction of a link. `end` is the host, or the T1."""

    kind: str
    plane: int
    t0: int
    end: int

    @property
    def target(self) -> str:
        """As a `[[link]]` or a `[[fault]]` names it."""
        if self.kind.endswith("host"):
            return f"port:{self.end}:{self.plane}"
        return f"link:{self.plane}:{self.t0}:{self.end}"

    def __str__(self) -> str:
        ends = f"T0 {self.t0}", f"{'host' if self.kind.endswith('host') else 'T1'} {self.end}"
        return f"plane {self.plane}: " + " > ".join(ends[:: 1 if self.kind[:2] == "to" else -1])


class Wires:
    """Of several `[[link]]` tables that fit, the narrowest target wins, and then the last."""

    def __init__(self, scenario: Scenario) -> None:
        fabric, gbps = scenario.fabric, scenario.nic.config.link_gbps
        delays = fabric.host_link_delay_ns, fabric.t1_link_delay_ns
        host_ns, t1_ns = (fabric.link_delay_ns if ns is None else ns for ns in delays)
        self.host_tier = Wire(gbps, host_ns)
        self.t1_tier = Wire(fabric.t1_link_gbps or gbps, t1_ns)
        self._named: dict[tuple[str, tuple[int, ...]], list[Link]] = {}
        for link in scenario.link:
            self._named.setdefault(link.where, []).append(link)
        delays_ns = (link.delay_ns for link in scenario.link if link.delay_ns is not None)
        self.shortest_delay_ns = min(host_ns, t1_ns, *delays_ns)

    def host(self, host: int, plane: int) -> Wire:
        return self._changed(self.host_tier, ("plane", (plane,)), ("port", (host, plane)))

    def t1(self, plane: int, t0: int, t1: int) -> Wire:
        targets = ("plane", (plane,)), ("t1", (plane, t1)), ("link", (plane, t0, t1))
        return self._changed(self.t1_tier, *targets)

    def longest(self) -> tuple[Wire, Wire]:
        """Each tier's rate, with the longest delay of any of its links."""

        def of(tier: Wire, *kinds: str) -> Wire:
            named = (links for (kind, _), links in self._named.items() if kind in kinds)
            delays = [link.delay_ns or 0 for links in named for link in links]
            return Wire(tier.gbps, max([tier.delay_ns, *delays]))

        return of(self.host_tier, "plane", "port"), of(self.t1_tier, "plane", "t1", "link")

    def _changed(self, wire: Wire, *targets: tuple[str, tuple[int, ...]]) -> Wire:
        for link in (link for target in targets for link in self._named.get(target, ())):
            delay_ns = wire.delay_ns if link.delay_ns is None else link.delay_ns
            wire = Wire(link.gbps or wire.gbps, delay_ns)
        return wire
