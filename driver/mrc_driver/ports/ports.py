"""Each plane's MAC address, next hop and VLAN, and the driver's work on its link."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address

from mrc_driver.commands import Op
from mrc_driver.config import MAX_FRAME
from mrc_driver.controller import Controller
from mrc_driver.device import DriverError
from mrc_driver.events import Ip
from mrc_driver.ports.link import GROUP, Link
from mrc_driver.ports.neighbours import Gateway, Peers
from mrc_driver.ports.slow_path import SlowPath
from mrc_driver.resources import Resources
from mrc_driver.rings import CqeKind
from mrc_driver.scalars import plain_arguments

PORT_EVENTS = (CqeKind.LINK, CqeKind.FRAME_RECEIVED, CqeKind.FRAME_SENT)
"""The kinds of event that `Ports.decode` takes."""

OnFrame = Callable[[int, bytes], object]

_SINCE_REVISION = 3
_ETHERNET_BYTES = 14


@dataclass
class _Port:
    link: Link
    mac: int = 0
    next_hop: int = 0
    vlan: int = 0
    addresses: dict[int, Ip] = field(default_factory=dict)
    """By IP version."""
    gateway: Gateway | None = None


class Ports:
    """`Nic.ports`. Planes count from 0. No call waits, and the work is done in `Nic.tend`.

    The slow path opens at its first use, or at `configure`. Until then the NIC answers nothing.
    """

    def __init__(self, resources: Resources, controller: Controller) -> None:
        self._control, self._settings = resources.control, resources.settings
        self._timer, self._pool, self._controller = resources.timer, resources.pool, controller
        link = Link(self._settings.mac, self._settings.ips)
        self._ports = [_Port(link) for _ in range(self._control.config.planes)]
        self._up = controller.link
        self._slow: SlowPath | None = None
        self._peers = Peers()
        self._on_frame: OnFrame | None = None
        self.retry_ns: float = 250e6
        """The wait between two solicitations, in the NIC's time."""
        self.refresh_ns: float = 30e9
        """How long an answer holds before it is asked for again."""

    def open(self) -> None:
        """From now on, answer ARP, neighbour discovery and ping."""
        self._opened()

    @property
    def on_frame(self) -> OnFrame | None:
        """Called with the plane and the bytes of each frame that the driver does not answer."""
        return self._on_frame

    @on_frame.setter
    def on_frame(self, take: OnFrame | None) -> None:
        if take:
            self._opened()
        self._on_frame = take

    @plain_arguments
    def configure(
        self,
        plane: int,
        *,
        mac: int | None = None,
        next_hop: int | None = None,
        gateway: Ip | str | None = None,
        address: Ip | str | None = None,
        vlan: int | None = None,
    ) -> None:
        """Change what is given, and keep the rest. 0 takes away `mac`, `next_hop` or `vlan`.

        `gateway` is resolved into the next hop, and the plane is not sent on until then. `address`
        is ours on this link besides the NIC's; a plane can have one of each IP version.
        """
        port = self._port(plane)
        self._check_revision("settings for each plane")
        _check_mac("mac", mac)
        _check_mac("next_hop", next_hop)
        if vlan is not None and (type(vlan) is not int or not 0 <= vlan <= 4094):
            raise DriverError(f"vlan must be from 1 to 4094, or 0 for none, not {vlan!r}")
        if gateway is not None and next_hop is not None:
            raise DriverError("give next_hop or gateway, not both")
        router = None if gateway is None else _host_address("gateway", gateway)
        own = [] if address is None else [_host_address("address", address)]
        addresses = port.addresses | {ip.version: ip for ip in own}
        mac, vlan = port.mac if mac is None else mac, port.vlan if vlan is None else vlan
        ours = [*addresses.values(), *self._settings.ips]
        link = Link(mac or self._settings.mac, ours, vlan)
        if router and not link.source(router.version):
            raise DriverError(f"gateway {router} needs an IPv4 address of ours; give `address`")
        if router or own or self._control.config.slow_path:
            self._opened()

        moved = (mac, vlan) != (port.mac, port.vlan)
        if next_hop is not None:
            port.gateway, port.next_hop = None, next_hop
        elif router:
            port.gateway, port.next_hop = Gateway(router), 0
        elif port.gateway and vlan != port.vlan:
            port.gateway, port.next_hop = Gateway(port.gateway.ip), 0
        port.link, port.mac, port.vlan, port.addresses = link, mac, vlan, addresses
        self._write(plane)
        if self._slow:
            for ip in ours if moved else ():
                self._slow.send(plane, link.announce(ip))
            self._solicit()

    @plain_arguments
    def next_hop(self, plane: int) -> int | None:
        """None if the plane has none, or its gateway is yet to be resolved."""
        return self._port(plane).next_hop or None

    @plain_arguments
    def neighbour(self, ip: Ip | str, plane: int | None = None) -> int | None:
        """The MAC address of a peer on the link of that plane, or else of the lowest that has it.

        None while it is being asked for. After five tries it is given up, until the next call.
        """
        ip = _host_address("a neighbour", ip)
        planes = range(len(self._ports)) if plane is None else [plane]
        if not any(self._port(n).link.source(ip.version) for n in planes):
            raise DriverError(f"asking for {ip} needs an IPv4 address of ours")
        self._opened()
        macs = self._peers.look_up(ip, self._timer.now_ns())
        self._solicit()
        return next((macs[n] for n in planes if n in macs), None)

    @plain_arguments
    def send(self, plane: int, frame: bytes) -> bool:
        """Send a frame as it is, padded to 60 bytes. False if it was dropped, as 64 are waiting."""
        self._port(plane)
        frame = memoryview(frame).tobytes()
        if not _ETHERNET_BYTES <= len(frame) <= MAX_FRAME:
            raise DriverError(
                f"a frame has {_ETHERNET_BYTES} to {MAX_FRAME} bytes, not {len(frame)}"
            )
        return self._opened().send(plane, frame)

    def decode(self, cqe: dict[str, int]) -> None:
        """Take an entry of the event ring whose kind is in `PORT_EVENTS`."""
        if cqe["kind"] == CqeKind.LINK:
            self._link_changed(cqe["value"])
        elif self._slow:
            self._slow.note(cqe)
        if self._slow:
            self._timer.wake_at(0)

    def tend(self) -> None:
        """Answer or pass on the frames that have come, and solicit what is due."""
        if not self._slow:
            return
        for plane, frame in self._slow.received():
            answer, neighbour = self._ports[plane].link.hear(frame)
            if neighbour:
                self._learn(plane, *neighbour)
            if answer:
                # Without our answer to its solicitation, a router could not reach the QPs.
                self._slow.send(plane, answer, urgent=bool(neighbour))
            elif self._on_frame:
                self._on_frame(plane, frame)
        self._solicit()

    def _learn(self, plane: int, ip: Ip, mac: int) -> None:
        port, until = self._ports[plane], self._timer.now_ns() + round(self.refresh_ns)
        self._peers.heard(ip, plane, mac, until)
        if port.gateway and port.gateway.ip == ip and self._up >> plane & 1:
            port.gateway = Gateway(ip, due_ns=until)
            if port.next_hop != mac:
                port.next_hop = mac
                self._write(plane)

    def _link_changed(self, up: int) -> None:
        changed, self._up = up ^ self._up, up
        for plane, port in enumerate(self._ports):
            # The cable may come back in another router.
            if port.gateway and changed >> plane & 1:
                port.gateway, port.next_hop = Gateway(port.gateway.ip), 0
        self._hold_back()

    def _solicit(self) -> None:
        assert self._slow
        up = [(n, port) for n, port in enumerate(self._ports) if self._up >> n & 1]
        gateways = [(n, port, port.gateway) for n, port in up if port.gateway]
        if not gateways and self._peers.due_ns is None:
            return
        now, retry_ns = self._timer.now_ns(), max(round(self.retry_ns), 1)
        for plane, port, gateway in gateways:
            if gateway.due_ns <= now:
                gateway.asked(now, retry_ns)
                self._slow.send(plane, port.link.solicit(gateway.ip), urgent=True)
            self._timer.wake_at(gateway.due_ns)
        for ip in self._peers.to_ask(now, retry_ns):
            for plane, port in up:
                if port.link.source(ip.version):
                    self._slow.send(plane, port.link.solicit(ip))
        if (due_ns := self._peers.due_ns) is not None:
            self._timer.wake_at(due_ns)

    def _write(self, plane: int) -> None:
        """In an order in which no packet takes the plane without its next hop."""
        port = self._ports[plane]
        if not port.next_hop and port.gateway:
            self._hold_back()
        self._control.command(
            Op.SET_PORT, plane, mac=port.mac, next_hop=port.next_hop, vlan=port.vlan
        )
        self._hold_back()

    def _hold_back(self) -> None:
        ports = enumerate(self._ports)
        self._controller.hold_back(sum(1 << n for n, p in ports if p.gateway and not p.next_hop))

    def _port(self, plane: int) -> _Port:
        if not isinstance(plane, int) or not 0 <= plane < len(self._ports):
            raise DriverError(f"plane must be from 0 to {len(self._ports) - 1}, not {plane!r}")
        return self._ports[plane]

    def _check_revision(self, feature: str) -> None:
        if (revision := self._control.revision) < _SINCE_REVISION:
            raise DriverError(f"this NIC is of revision {revision}, which has no {feature}")

    def _opened(self) -> SlowPath:
        if not self._slow:
            self._check_revision("slow path")
            if not self._control.config.slow_path:
                raise DriverError("this NIC was built with slow_path=false, so it passes only MRC")
            self._slow = SlowPath(self._control, self._pool)
        return self._slow


def _check_mac(name: str, mac: int | None) -> None:
    if mac is not None and (type(mac) is not int or not 0 <= mac < 1 << 48 or mac & GROUP):
        shown = hex(mac) if isinstance(mac, int) else repr(mac)
        raise DriverError(f"{name} must be a unicast MAC address as a 48-bit number, not {shown}")


def _host_address(name: str, given: Ip | str) -> Ip:
    try:
        if not isinstance(given, str | IPv4Address | IPv6Address):
            raise ValueError
        # Without the scope of one such as fe80::1%eth0, which no frame carries.
        ip = ip_address(ip_address(given).packed)
    except ValueError:
        raise DriverError(f"{name} must be an IP address, not {given!r}") from None
    if ip.is_multicast or ip.is_unspecified:
        raise DriverError(f"{name} must be the address of one host, not {ip}")
    return ip
