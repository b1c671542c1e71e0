"""The controller's view of a NIC: ports, probes and events."""

from __future__ import annotations

import random
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from ipaddress import IPv4Address, IPv6Address
from itertools import count

from mrc_driver import registers
from mrc_driver.commands import EndpointOp, Op
from mrc_driver.config import TICK_NS
from mrc_driver.connection import Connection
from mrc_driver.device import DriverError
from mrc_driver.events import Event, Ip, PortsChanged, ProbeAnswered
from mrc_driver.profile import EvProfile
from mrc_driver.qp_options import QpAddress
from mrc_driver.resources import Resources
from mrc_driver.rings import CqeKind
from mrc_driver.scalars import plain_arguments

NODE_EVENTS = (CqeKind.LINK, CqeKind.PEER_PORTS, CqeKind.ENDPOINT_REPLY)
"""The kinds of event that concern no single QP, and that `Controller.decode` takes."""

_FIRST_REPEAT = 16  # the first repeat comes this much sooner than those of the steady state
_LIFETIME = 4  # of a report, in repeats


@dataclass(eq=False)
class _Peer:
    connections: OrderedDict[Connection, None] = field(default_factory=OrderedDict)
    repeat_ns: int | None = None
    """When it is next told of our ports."""
    gap_ns: int = 0
    turn: int = 0


class Controller:
    """`Nic.controller`. Ports count from 1.

    Endpoint operations belong to the node and not to a QP, so the NIC sends and answers them,
    and this class, which knows each QP's peer, decides whom to tell and whom a report concerns.
    Reports may be lost or reordered, and their ids are private (7.3, 7.4.8). So the last to arrive
    counts, ours are repeated, and a peer's expires.
    """

    def __init__(self, resources: Resources, port_mask_shift: int, report_ns: int) -> None:
        self._control, self._settings = resources.control, resources.settings
        self._timer, self._profiles = resources.timer, resources.profiles
        self._all = (1 << self._control.config.planes) - 1
        self._shift = port_mask_shift
        # A stand-in that only records writes may read as anything. That is no news for a peer.
        self._link = min(self._control.get(registers.LINK), self._all)
        self._enabled = self._all & self._settings["port_enable"]
        self._unresolved = 0
        self._probe_id = self._status_id = 0
        self._report_ns = report_ns
        self._peers: dict[Ip, _Peer] = {}
        self._reports: OrderedDict[Ip, tuple[int, int]] = OrderedDict()
        """Expiry and mask, for each peer with a port down. The first expires first."""
        self._repeats: list[tuple[int, int, _Peer]] = []
        self._tie_break = count()
        self._rng = random.Random(self._settings.mac)

    @property
    def enabled_ports(self) -> frozenset[int]:
        """Those that are not denied, whether or not their links are up."""
        return self._ports(self._enabled)

    def deny_port(self, port: int) -> None:
        """Send nothing on this port, and ask the peers not to either."""
        self._set_ports(self._enabled & ~self._bit(port))

    def restore_port(self, port: int) -> None:
        self._set_ports(self._enabled | self._bit(port))

    @property
    def link(self) -> int:
        """`link_up`, as of the last event."""
        return self._link

    def hold_back(self, planes: int) -> None:
        """Treat the planes of this mask, which lack a next hop, as denied."""
        if planes != self._unresolved:
            self._unresolved = planes
            self._set_ports(self._enabled)

    @plain_arguments
    def probe(self, peer: QpAddress, profile: EvProfile, ev: int, dscp: int | None = None) -> int:
        """Send an EV probe, on a DENIED EV too. Returns the id that its `ProbeAnswered` has.

        There is no retry: no event means that the path, or the way back, lost it.
        """
        self._profiles.check(profile)
        profile.check_online()
        profile.check(ev)
        self._settings.ip(peer.ip.version)
        self._control.refuse_on_revision_1(peer_sid=peer.peer_sid)
        self._probe_id = (self._probe_id + 1) & 0xFFFF
        dscp = self._settings["dscp_no_trim"] if dscp is None else dscp
        self._send(peer, profile, ev, dscp=dscp, op=EndpointOp.EV_PROBE, id=self._probe_id)
        return self._probe_id

    def announce_ports(self) -> None:
        """Tell every peer which of our ports work. Done by itself at each change."""
        for reporter in self._reports:
            self._update_paths(reporter)
        self._status_id = (self._status_id + 1) & 0xFFFF
        now = self._timer.now_ns() if self._peers else 0
        for peer in self._peers.values():
            # Traffic is waiting for this one, so it goes on two EVs of every working port.
            self._tell(peer, 2 * self._working.bit_count())
            self._plan_repeat(peer, now, self._report_ns // _FIRST_REPEAT)

    def tend(self) -> list[Event]:
        """Repeat our reports that are due, and expire those of peers. Returns what that changed."""
        events: list[Event] = []
        if not (self._repeats or self._reports):
            return events
        now = self._timer.now_ns()
        while self._repeats and self._repeats[0][0] <= now:
            due, _, peer = heappop(self._repeats)
            if peer.connections and peer.repeat_ns == due:
                peer.repeat_ns = None
                self._tell(peer, 2)
                # With all ports up the repeats may end: expiry leads to the same state.
                if self._working != self._all or peer.gap_ns < self._report_ns:
                    self._plan_repeat(peer, now, min(2 * peer.gap_ns, self._report_ns))
        if self._repeats:
            self._timer.wake_at(self._repeats[0][0])
        while self._reports:
            ip, (expiry, _) = next(iter(self._reports.items()))
            if expiry > now:
                self._timer.wake_at(expiry)
                break
            events += self._peer_report(ip, self._all)
        return events

    @property
    def _working(self) -> int:
        return self._link & self._enabled & ~self._unresolved

    def _plan_repeat(self, peer: _Peer, now: int, gap_ns: int) -> None:
        peer.gap_ns = gap_ns
        # Spread out, since a lane queues only a few control packets.
        due = now + self._rng.randint(gap_ns * 3 // 4, gap_ns)
        if peer.repeat_ns is None or due < peer.repeat_ns:
            peer.repeat_ns = due
            heappush(self._repeats, (due, next(self._tie_break), peer))
            self._timer.wake_at(due)

    def _tell(self, peer: _Peer, copies: int) -> None:
        """Copies take the working ports in turn, and each port's EVs, so no path can lose all."""
        newest = next(reversed(peer.connections))
        by_port: dict[int, list[int]] = {port: [] for port in sorted(self._ports(self._working))}
        for n, ev in enumerate(newest.profile.evs):
            if ev.port in by_port and n not in newest.profile.denied:
                by_port[ev.port].append(n)
        usable = [evs for evs in by_port.values() if evs]
        for _ in range(min(copies, sum(map(len, usable)))):
            lap, port = divmod(peer.turn, len(usable))
            peer.turn += 1
            self._send(
                newest.peer,
                newest.profile,
                usable[port][lap % len(usable[port])],
                dscp=self._settings["dscp_control"],
                op=EndpointOp.PORT_STATUS,
                id=self._status_id,
                port_status_mask=self._working << self._shift,
            )

    def peer_ports(self, peer: Ip) -> int:
        """The planes that a peer last reported, or all if none of those works here."""
        reported = self._reports.get(peer, (0, 0))[1]
        return reported if reported & self._working else self._all

    def forget_peer_ports(self, peer: Ip) -> None:
        """Use all planes to `peer` again, until it next reports a port down."""
        self._reports.pop(peer, None)
        self._update_paths(peer)

    def connected(self, connection: Connection) -> None:
        peer = self._peers.setdefault(connection.peer.ip, _Peer())
        peer.connections[connection] = None
        if self._working != self._all:
            self._tell(peer, 2)
            self._plan_repeat(peer, self._timer.now_ns(), self._report_ns // _FIRST_REPEAT)

    def disconnected(self, connection: Connection) -> None:
        """A peer reports only to those it is connected to, so its last report would go stale."""
        ip = connection.peer.ip
        del self._peers[ip].connections[connection]
        if not self._peers[ip].connections:
            del self._peers[ip]
            self._reports.pop(ip, None)

    def decode(self, cqe: dict[str, int]) -> Iterator[Event]:
        """Act on an entry of the event ring whose kind is in `NODE_EVENTS`."""
        kind, index, value = cqe["kind"], cqe["index"], cqe["value"]
        peer = IPv6Address(cqe["address"]) if cqe["status"] else IPv4Address(cqe["address"])
        if kind == CqeKind.LINK:
            if value != self._link:
                self._link = value
                self.announce_ports()
                yield PortsChanged(None, self._ports(value))
        elif kind == CqeKind.PEER_PORTS:
            yield from self._peer_report(peer, value >> self._shift & self._all)
        elif cqe["length"] == EndpointOp.EV_PROBE:
            yield ProbeAnswered(index, peer, value * TICK_NS)

    def _peer_report(self, peer: Ip, mask: int) -> Iterator[Event]:
        if peer not in self._peers:
            return
        _, last_mask = self._reports.pop(peer, (0, self._all))
        if mask != self._all:
            expiry = self._timer.now_ns() + _LIFETIME * self._report_ns
            self._reports[peer] = (expiry, mask)
            self._timer.wake_at(expiry)
        if mask != last_mask:
            self._update_paths(peer)
            yield PortsChanged(peer, self._ports(mask))

    def _update_paths(self, peer: Ip) -> None:
        for connection in self._peers[peer].connections if peer in self._peers else ():
            connection.set_path(self.peer_ports(peer))

    def _send(self, peer: QpAddress, profile: EvProfile, ev: int, **fields: int) -> None:
        self._control.command(
            Op.SEND_ENDPOINT,
            0,
            dest_ip=int(peer.ip),
            dest_mac=peer.mac,
            ipv6=peer.ip.version == 6,
            profile=profile.number,
            ev=profile.slots[ev],
            has_peer_sid=bool(peer.peer_sid),
            peer_sid=peer.peer_sid,
            **fields,
        )

    def _set_ports(self, enabled: int) -> None:
        self._enabled = enabled
        self._control.set(registers.PORT_ENABLE, enabled & ~self._unresolved)
        self.announce_ports()

    @plain_arguments
    def _bit(self, port: int) -> int:
        if not 1 <= port <= self._control.config.planes:
            raise DriverError(f"port {port} does not exist: ports are 1 to {self._all.bit_count()}")
        return 1 << port - 1

    def _ports(self, mask: int) -> frozenset[int]:
        return frozenset(n + 1 for n in range(self._control.config.planes) if mask >> n & 1)
