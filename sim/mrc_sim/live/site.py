"""A served NIC's place in a real network: its addresses, gateways and VLANs."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from ipaddress import ip_address
from time import monotonic_ns
from typing import TypeVar

from mrc_driver import Device, DriverError, Nic
from mrc_driver.events import Ip
from mrc_driver.tap import Tap
from mrc_sim.errors import InputError
from mrc_sim.fabric.addressing import host_ip
from mrc_sim.live.interfaces import set_mac
from mrc_sim.live.station import Route
from mrc_sim.scenario import Scenario

T = TypeVar("T")

_LOCAL_MAC = 0x02 << 40
_REPORT_NS = 1e9


class WallTimer:
    """The driver's `Timer`. Routers and other stacks live in real time."""

    def __init__(self) -> None:
        self._due_ns = math.inf

    def now_ns(self) -> int:
        return monotonic_ns()

    def wake_at(self, time_ns: int) -> None:
        self._due_ns = min(self._due_ns, time_ns)

    def sleep_s(self, at_most: float | None) -> float | None:
        """How long the server may sleep before it tends the driver."""
        left_s = (self._due_ns - monotonic_ns()) / 1e9
        if left_s <= 0:
            self._due_ns = math.inf
            return 0
        return (
            at_most if left_s == math.inf else min(left_s, math.inf if at_most is None else at_most)
        )


def by_plane(
    flag: str, given: Sequence[str], planes: int, read: Callable[[str], T]
) -> dict[int, T]:
    found: dict[int, T] = {}
    for text in given:
        plane, _, value = text.partition("=")
        if not value or plane not in map(str, range(planes)):
            raise InputError(f"{flag} takes PLANE=VALUE for planes 0 to {planes - 1}, not {text!r}")
        if int(plane) in found:
            raise InputError(f"{flag} names plane {plane} twice")
        try:
            found[int(plane)] = read(value)
        except ValueError as error:
            raise InputError(f"{flag} {text}: {error}") from None
    return found


def _mac(text: str) -> int:
    if not re.fullmatch(r"([0-9a-f]{2}[:-]){5}[0-9a-f]{2}", text, re.I):
        raise ValueError("a MAC address looks like 02:00:00:00:00:01")
    return int(re.sub("[:-]", "", text), 16)


@dataclass(frozen=True)
class Site:
    address: Ip
    gateways: dict[int, Ip] = field(default_factory=dict)
    macs: dict[int, int] = field(default_factory=dict)
    vlans: dict[int, int] = field(default_factory=dict)
    taps: dict[int, str] = field(default_factory=dict)

    @classmethod
    def read(
        cls,
        scenario: Scenario,
        address: str | None,
        gateways: Sequence[str],
        macs: Sequence[str],
        vlans: Sequence[str],
        taps: Sequence[str],
        planes: int,
    ) -> Site:
        """From the command line's texts."""
        fabric = scenario.fabric
        if scenario.fault or fabric.loss or fabric.corrupt or fabric.duplicate or fabric.jitter_ns:
            raise InputError("a real network has its own loss and faults; leave the scenario's out")
        try:
            ip = ip_address(address) if address else host_ip(0, scenario.nic.ip)
        except ValueError as error:
            raise InputError(f"--address: {error}") from None
        if ip.is_multicast or ip.is_unspecified or ip.is_loopback:
            raise InputError(f"--address: {ip} cannot be the address of one host on a network")
        return cls(
            ip,
            by_plane("--gateway", gateways, planes, ip_address),
            by_plane("--mac", macs, planes, _mac),
            by_plane("--vlan", vlans, planes, int),
            by_plane("--tap", taps, planes, str),
        )

    def open_nic(self, device: Device, scenario: Scenario, timer: WallTimer) -> Nic:
        return Nic(
            device,
            mac=_LOCAL_MAC | zlib.crc32(self.address.packed),
            ipv4=str(self.address) if self.address.version == 4 else None,
            ipv6=str(self.address) if self.address.version == 6 else None,
            host_latency_ns=scenario.nic.host_latency_ns,
            port_report_ns=_REPORT_NS,
            timer=timer,
            dialect=scenario.nic.dialect,
        )

    def configure(
        self, nic: Nic, planes: Collection[int], stack: ExitStack
    ) -> dict[int, Callable[[], None]]:
        """Returns whom to call when each TAP device can be read."""
        taps: dict[int, Tap] = {}
        for plane in planes:
            # A peer on the link knows one MAC address for all planes. A router needs none such.
            own = nic.mac + (plane + 1 << 32) * (plane in self.gateways)
            mac, gateway = self.macs.get(plane, own), self.gateways.get(plane)
            nic.ports.configure(plane, mac=mac, gateway=gateway, vlan=self.vlans.get(plane))
            if plane in self.taps:
                taps[plane] = stack.enter_context(Tap(self.taps[plane]))
                set_mac(taps[plane].name, mac)

        def to_kernel(plane: int, frame: bytes) -> None:
            if plane in taps:
                taps[plane].write(frame)

        def from_kernel(plane: int) -> None:
            if frame := taps[plane].read():
                with suppress(DriverError):  # too long for the NIC
                    nic.ports.send(plane, frame)

        if taps:
            nic.ports.on_frame = to_kernel
        return {tap.fileno(): partial(from_kernel, plane) for plane, tap in taps.items()}

    def route(self, nic: Nic, planes: Collection[int], peer: Ip) -> Route | None:
        if peer.version != self.address.version:
            raise DriverError(f"{peer} is not of the IP version of this NIC's {self.address}")
        if all(plane in self.gateways for plane in planes):
            mac = next(filter(None, map(nic.ports.next_hop, planes)), None)
        else:
            mac = nic.ports.neighbour(peer)
        return Route(mac) if mac else None
