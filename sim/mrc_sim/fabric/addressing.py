"""The address plan: host addresses, switch uSIDs, and how an EV spells a path."""

from __future__ import annotations

from ipaddress import IPv4Address, IPv6Address

from mrc_driver import Ev, EvField, EvMode, NicConfig, auto_evs, generated_evs
from mrc_sim.scenario import FabricSpec, Scenario
from mrc_sim.scenario.model import MAX_HOSTS

USID_BLOCK = 0xFCBB_BB00
T0_USID, T1_USID, PORT_USID = 0x1000, 0x2000, 0x3000
"""A uSID is one of these plus the number of the switch in its plane, or of the T0's host port."""
T1_FIELD_BITS = 9
"""A structured EV names the T1 in its lowest bits, which IPv4 carries too."""


def host_ip(host: int, version: int) -> IPv4Address | IPv6Address:
    """A host has the same address on every plane."""
    first = IPv4Address("10.0.0.1") if version == 4 else IPv6Address("fd00::1")
    return first + host


def host_mac(host: int) -> int:
    return 0x02_00_00_00_00_01 + host


def port_mac(host: int, plane: int) -> int:
    """A host's MAC address on one plane of a routed fabric."""
    return host_mac(host) + (plane + 1 << 32)


def gateway_mac(t0: int, plane: int) -> int:
    return 0x06_00_00_00_00_01 + (plane + 1 << 32) + t0


def gateway_ip(version: int) -> IPv4Address | IPv6Address:
    """Every T0 of a routed fabric has it, on each link to a host."""
    return IPv4Address("169.254.0.1") if version == 4 else IPv6Address("fe80::1")


def usids(fabric: FabricSpec, src: int, dst: int, t1: int) -> tuple[int, ...]:
    """The path from `src` to `dst` through that T1, first hop first."""
    first = src // fabric.hosts_per_t0
    last, port = divmod(dst, fabric.hosts_per_t0)
    if first == last:
        return T0_USID + first, PORT_USID + port
    return T0_USID + first, T1_USID + t1, T0_USID + last, PORT_USID + port


def peer_sid(fabric: FabricSpec, src: int, dst: int) -> int:
    """The bits of an SRv6 EV that name `dst`: its port, and its T0 unless that is ours too."""
    if fabric.routing != "srv6":
        return 0
    hops = usids(fabric, src, dst, 0)
    return sum(usid << 80 - 16 * n for n, usid in enumerate(hops) if n >= len(hops) // 2)


def ev_format(fabric: FabricSpec, src: int, dst: int) -> tuple[EvMode, list[EvField]]:
    """What the EVs from `src` to `dst` look like. Only under SRv6 does it depend on the two."""
    last_t1 = fabric.t1_per_plane - 1
    t1_mask = (1 << last_t1.bit_length()) - 1
    if fabric.routing == "ecmp":
        return EvMode.UDP, [EvField(16, 0xC000, 0x3FFF)]
    if fabric.routing == "structured":
        # The bits above the T1's keep the port ephemeral, and tell apart EVs that share a T1.
        spread = EvField(16 - T1_FIELD_BITS, 0x60, 0x1F)
        t1 = EvField(T1_FIELD_BITS, 0, t1_mask, max=last_t1)
        return EvMode.STRUCTURED, [EvField(16), spread, t1]
    hops = [
        EvField(16, usid, t1_mask, max=last_t1) if usid == T1_USID else EvField(16, usid)
        for usid in usids(fabric, src, dst, 0)
    ]
    return EvMode.SRV6, [EvField(32, USID_BLOCK), *hops]


def _in_sending_order(drawn: list[Ev], config: NicConfig) -> list[Ev]:
    """Undo the driver's dealing of a port's EVs over its rows, which the NIC takes one by one.

    They are drawn so that neighbours cover the T1s evenly. Dealt out, a row would be a random
    sample, and its bursts towards one T1 would build queues on a full fabric.
    """
    per_port = len(drawn) // config.planes
    rows, active = -(-per_port // config.row_size), per_port - per_port // 4
    turns = sorted(range(per_port), key=lambda turn: (turn >= active, turn % rows))
    source = sorted(range(per_port), key=turns.__getitem__)
    return [drawn[first + n] for first in range(0, len(drawn), per_port) for n in source]


def evs(scenario: Scenario, src: int, dst: int, left_out: int = 0) -> tuple[EvMode, list[Ev]]:
    """The contents of an EV profile for QPs from `src` to `dst`, without the bits `left_out`."""
    config = scenario.nic.config
    ports, count = range(1, config.planes + 1), scenario.nic.evs or config.evs
    seed = scenario.seed * MAX_HOSTS + src
    mode, fields = ev_format(scenario.fabric, src, dst)
    if mode is EvMode.UDP:
        return mode, auto_evs(ports, count, seed)
    drawn = _in_sending_order(generated_evs(mode, fields, ports, count, seed), config)
    drawn = [Ev(ev.value & ~left_out, ev.port) for ev in drawn]
    if scenario.fabric.srh:
        return EvMode.SRV6_SRH, [Ev(ev.value << 128 | ev.value, ev.port) for ev in drawn]
    return mode, drawn
