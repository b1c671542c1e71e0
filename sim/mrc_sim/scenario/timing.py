"""Closed forms for a scenario's fabric: frame sizes, rates and the unloaded round trip."""

from __future__ import annotations

from collections.abc import Sequence

from mrc_driver.config import MIN_FRAME
from mrc_sim.scenario.links import Wire, Wires
from mrc_sim.scenario.model import Scenario

WIRE_OVERHEAD = 24
"""Bytes of link time that a frame takes beyond its own: FCS, preamble and gap."""
LANE_PACKETS = 32
REPLY_CYCLES = 40
"""Beyond a burst, a NIC asks for one reply in so many cycles."""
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


def lanes_wait_for_host(scenario: Scenario, lane_bytes: int) -> bool:
    """Whether a lane holds too little to keep its port busy while it reads host memory."""
    nic, config = scenario.nic, scenario.nic.config
    held = min(lane_bytes, LANE_PACKETS * nic.mtu)
    frame_ns = wire_bytes(nic.mtu + header_bytes(scenario)) * 8 / config.link_gbps
    return nic.host_latency_ns > held // nic.mtu * frame_ns


def round_trip_ns(scenario: Scenario, size: float, wires: Sequence[Wire] = ()) -> float:
    """Out and back over `wires` or the longest path. `size` is a frame's bytes and its answer's."""
    if not wires:
        host, t1 = Wires(scenario).longest()
        wires = [host, t1, t1, host] if scenario.fabric.t0_per_plane > 1 else [host, host]
    switches_ns = 2 * (len(wires) - 1) * scenario.fabric.switch_latency_ns
    return switches_ns + sum(2 * wire.delay_ns + size * 8 / wire.gbps for wire in wires)


def network_rtt_ns(scenario: Scenario, wires: Sequence[Wire] = ()) -> float:
    """An MTU-sized packet out and its SACK back, port to port."""
    headers = header_bytes(scenario)
    sizes = wire_bytes(scenario.nic.mtu + headers) + wire_bytes(headers + _SACK_EXTRA_BYTES)
    return round_trip_ns(scenario, sizes, wires)


def plane_bdp_bytes(scenario: Scenario) -> int:
    """The unit of the switches' queue thresholds.

    Jitter counts as path delay, so that the bursts it makes do not look like congestion.
    """
    rtt_ns = network_rtt_ns(scenario) + scenario.nic.host_latency_ns + scenario.fabric.jitter_ns
    return round(rtt_ns * scenario.nic.config.link_gbps / 8)
