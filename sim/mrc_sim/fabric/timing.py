"""Closed forms for a scenario's fabric: frame sizes, rates and the unloaded round trip."""

from __future__ import annotations

from mrc_sim.fabric.packet import rc_overhead, wire_bytes, write_overhead
from mrc_sim.scenario import Scenario

# A SACK has 36 bytes after its BTH where a Write has 24.
_SACK_EXTRA_BYTES = 12


def header_bytes(scenario: Scenario) -> int:
    fabric = scenario.fabric
    if scenario.nic.transport == "rc":
        return rc_overhead(scenario.nic.ip)
    return write_overhead(scenario.nic.ip, fabric.routing == "srv6", fabric.srh)


def wire_limit_gbps(scenario: Scenario) -> float:
    """The payload rate of all of a NIC's ports, full of MTU-sized packets."""
    config, mtu = scenario.nic.config, scenario.nic.mtu
    return config.planes * config.link_gbps * mtu / wire_bytes(mtu + header_bytes(scenario))


def links_on_longest_path(scenario: Scenario) -> int:
    return 4 if scenario.fabric.t0_per_plane > 1 else 2


def network_rtt_ns(scenario: Scenario) -> float:
    """An MTU-sized packet out and its SACK back on the longest path, port to port."""
    headers = header_bytes(scenario)
    sizes = wire_bytes(scenario.nic.mtu + headers) + wire_bytes(headers + _SACK_EXTRA_BYTES)
    per_link = 2 * scenario.fabric.link_delay_ns + sizes * 8 / scenario.nic.config.link_gbps
    return links_on_longest_path(scenario) * per_link


def plane_bdp_bytes(scenario: Scenario) -> int:
    """The unit of the switches' queue thresholds.

    Jitter counts as path delay, so that the bursts it makes do not look like congestion.
    """
    rtt_ns = network_rtt_ns(scenario) + scenario.nic.host_latency_ns + scenario.fabric.jitter_ns
    return round(rtt_ns * scenario.nic.config.link_gbps / 8)
