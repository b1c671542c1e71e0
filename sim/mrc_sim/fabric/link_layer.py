"""What a plane makes of MAC addresses, and of the frames that are not UDP."""

from __future__ import annotations

from collections import defaultdict

from mrc_driver.config import MIN_FRAME
from mrc_driver.ports.link import GROUP, Link
from mrc_sim.fabric.addressing import gateway_ip, gateway_mac, host_mac, port_mac
from mrc_sim.fabric.packet import Packet
from mrc_sim.scenario import FabricSpec

_ETHERNET = 14

Deliveries = list[tuple[int, bytes]]
"""Hosts, each with the frame that goes to it."""


class Bridges:
    """Each plane is one link, for any VLAN.

    A host has the MAC address of the plan, and those from which it has sent a frame that is not
    plain MRC, such as the announcement of a new one. No frame is flooded to find another.
    """

    def __init__(self) -> None:
        self._hosts: dict[int, int] = {}
        self._learnt: defaultdict[int, dict[int, int]] = defaultdict(dict)
        """By plane and MAC address."""

    def attach(self, host: int) -> None:
        self._hosts[host_mac(host)] = host

    def admits(self, packet: Packet, addressee: int | None) -> bool:
        """`addressee` is the host that has its destination IP address, if any has."""
        if packet.length < _ETHERNET:
            return False
        self._learnt[packet.plane][int.from_bytes(packet.frame[6:12])] = packet.src
        if packet.opcode is not None:
            return addressee in (None, self._owner(packet))
        return bool(packet.dest_mac & GROUP) or self._owner(packet) is not None

    def carry(self, packet: Packet) -> Deliveries:
        if (owner := self._owner(packet)) is not None and not packet.dest_mac & GROUP:
            return [(owner, packet.frame)]
        return [(host, packet.frame) for host in self._hosts.values() if host != packet.src]

    def _owner(self, packet: Packet) -> int | None:
        return self._hosts.get(packet.dest_mac, self._learnt[packet.plane].get(packet.dest_mac))


class Routers:
    """Each T0 is the gateway of its hosts. It takes only their planned source addresses.

    It answers ARP, neighbour discovery and ping, and forwards nothing but UDP.
    """

    def __init__(self, spec: FabricSpec) -> None:
        self._hosts_per_t0, self._vlan = spec.hosts_per_t0, spec.vlan or 0

    def admits(self, packet: Packet, addressee: int | None) -> bool:
        frame = packet.frame
        vlan = int.from_bytes(frame[14:16]) & 0xFFF if packet.outer != _ETHERNET else 0
        to_group = packet.opcode is None and packet.dest_mac & GROUP
        return (
            vlan == self._vlan
            and int.from_bytes(frame[6:12]) == port_mac(packet.src, packet.plane)
            and bool(to_group or packet.dest_mac == self._mac(packet))
        )

    def carry(self, packet: Packet) -> Deliveries:
        gateway = Link(self._mac(packet), map(gateway_ip, (4, 6)), self._vlan)
        answer = gateway.hear(packet.frame).answer
        return [(packet.src, answer.ljust(MIN_FRAME, b"\0"))] if answer else []

    def _mac(self, packet: Packet) -> int:
        return gateway_mac(packet.src // self._hosts_per_t0, packet.plane)
