"""Closed forms for a scenario's fabric: frame sizes, rates and the unloaded round trip."""

from __future__ import annotations

from mrc_driver.config import MIN_FRAME
from mrc_sim.scenario.model import Scenario

WIRE_OVERHEAD = 24
"""Bytes of link time that a frame takes beyond its own: FCS, preamble and gap."""
_ETHERNET, _IPV4, _IPV6, _SRH = 14, 20, 40, 24
_UDP_BTH_ICRC, _METH_TSETH_RETH = 24, 24
# A SACK has 36 bytes after its BTH where a Write has 24.
_SACK_EXTRA_BYTES = 12


def wire_bytes(length: int) -> int:
    """The link time of a frame of that length, in bytes."""
    return (length if length > MIN_FRAME else MIN_FRAME) + WIRE_OVERHEAD


def header_bytes(scenario: Scenario) -> int:
    """The bytes of a Write frame that are not payload; for RC, after a message's first packet."""
    fabric = scenario.fabric
    common = _ETHERNET + (_IPV4 if scenario.nic.ip == 4 else _IPV6) + _UDP_BTH_ICRC
    if scenario.nic.transport == "rc":
        return common
    return common + _METH_TSETH_RETH + _IPV6 * (fabric.routing == "srv6") + _SRH * fabric.srh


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
