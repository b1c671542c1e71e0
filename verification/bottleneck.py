"""How long traffic may take, from the topology and the bytes alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from mrc_sim.scenario import Scenario, timing
from mrc_sim.scenario.timing import wire_bytes

FACTOR = 1.5
ROUND_TRIPS = 300
"""The constant term: a crowd's first burst is lost, and its last packets are paced."""


class Load(NamedTuple):
    """One message."""

    src: int
    dst: int
    length: int


def bottleneck_us(scenario: Scenario, loads: Iterable[Load]) -> float:
    """The wire time at the busiest place: a host's ports or a T0's uplinks, in one direction."""
    fabric, config, mtu = scenario.fabric, scenario.nic.config, scenario.nic.mtu
    headers = timing.header_bytes(scenario)
    per_link: Counter[tuple[str, int]] = Counter()
    uplinks: Counter[tuple[str, int]] = Counter()
    for src, dst, length in loads:
        size = length + max(1, -(-length // mtu)) * wire_bytes(headers)
        per_link.update({("from", src): size, ("to", dst): size})
        first, last = src // fabric.hosts_per_t0, dst // fabric.hosts_per_t0
        if first != last:
            uplinks.update({("from", first): size, ("to", last): size})
    shared = max(uplinks.values(), default=0) / fabric.t1_per_plane
    most = max(shared, max(per_link.values(), default=0))
    return 8 * most / (config.planes * config.link_gbps) / 1000


def round_trip_us(scenario: Scenario) -> float:
    """Unloaded, with the hosts' part."""
    delays_ns = 2 * (scenario.nic.host_latency_ns + scenario.fabric.jitter_ns)
    return (timing.network_rtt_ns(scenario) + delays_ns) / 1000


def allowed_us(scenario: Scenario, least_us: float) -> float:
    return FACTOR * least_us + ROUND_TRIPS * round_trip_us(scenario)


def too_slow(scenario: Scenario, least_us: float) -> AssertionError:
    return AssertionError(
        f"traffic has not ended after {allowed_us(scenario, least_us):.0f} us: that is {FACTOR:g}"
        f" times its bottleneck's {least_us:.0f} us, and {ROUND_TRIPS} round trips"
    )
