"""The controller's view of a NIC: ports, probes and events."""

from __future__ import annotations

import random
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from ipaddress import IPv4Address, IPv6Address
from itertools import count
from typing import TYPE_CHECKING

from mrc_driver import registers
from mrc_driver.commands import EndpointOp, Op
from mrc_driver.config import TICK_NS
from mrc_driver.device import DriverError
from mrc_driver.profile import EvProfile, EvState
from mrc_driver.qp import QueuePair, State
from mrc_driver.qp_options import QpAddress
from mrc_driver.rings import CqeKind, Status
from mrc_driver.scalars import plain_arguments

if TYPE_CHECKING:
    from mrc_driver.nic import Nic

Ip = IPv4Address | IPv6Address

_FIRST_REPEAT = 16  # the first repeat comes this much sooner than those of the steady state
_LIFETIME = 4  # of a report, in repeats


@dataclass(frozen=True)
class QpFailed:
    qp: int
    status: Status


@dataclass(frozen=True)
class EvChanged:
    qp: int
    ev: int
    state: EvState


@dataclass(frozen=True)
class PortsChanged:
    """The ports, from 1, that are up: ours if `peer` is None."""

    peer: Ip | None
    ports: frozenset[int]


@dataclass(frozen=True)
class ProbeAnswered:
    id: int
    peer: Ip
    rtt_ns: int


Event = QpFailed | EvChanged | PortsChanged | ProbeAnswered


@dataclass(eq=False)
class _Peer:
    qps: OrderedDict[QueuePair, None] = field(default_factory=OrderedDict)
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

    def __init__(self, nic: Nic, port_mask_shift: int, report_ns: int) -> None:
        self._nic, self._control = nic, nic.control
        self._all = (1 << nic.config.planes) - 1
        self._shift = port_mask_shift
        # A stand-in that only records writes may read as anything. That is no news for a peer.
        self._link = min(self._control.get(registers.LINK), self._all)
        self._enabled = self._all & nic.setting("port_enable")
        self._probe_id = self._status_id = 0
        self._report_ns = report_ns
        self._peers: dict[Ip, _Peer] = {}
        self._reports: OrderedDict[Ip, tuple[int, int]] = OrderedDict()
        """Expiry and mask, for each peer with a port down. The first expires first."""
        self._repeats: list[tuple[int, int, _Peer]] = []
        self._tie_break = count()
        self._rng = random.Random(nic.mac)

    @property
    def enabled_ports(self) -> frozenset[int]:
        """Those that are not denied, whether or not their links are up."""
        return self._ports(self._enabled)

    def deny_port(self, port: int) -> None:
        """Send nothing on this port, and ask the peers not to either."""
        self._set_ports(self._enabled & ~self._bit(port))

    def restore_port(self, port: int) -> None:
        self._set_ports(self._enabled | self._bit(port))

    @plain_arguments
    def probe(self, peer: QpAddress, profile: EvProfile, ev: int, dscp: int | None = None) -> int:
        """Send an EV probe, on a DENIED EV too. Returns the id that its `ProbeAnswered` has.

        There is no retry: no event means that the path, or the way back, lost it.
        """
        self._nic.check_profile(profile)
        profile.check(ev)
        self._nic.ip(peer.ip.version)
        self._control.check_peer_sid(peer.peer_sid)
        self._probe_id = (self._probe_id + 1) & 0xFFFF
        dscp = self._nic.setting("dscp_no_trim") if dscp is None else dscp
        self._send(peer, profile, ev, dscp=dscp, op=EndpointOp.EV_PROBE, id=self._probe_id)
        return self._probe_id

    def announce_ports(self) -> None:
        """Tell every peer which of our ports work. Done by itself at each change."""
        for reporter in self._reports:
            self._update_paths(reporter)
        self._status_id = (self._status_id + 1) & 0xFFFF
        now = self._nic.timer.now_ns() if self._peers else 0
        for peer in self._peers.values():
            # Traffic is waiting for this one, so it goes on two EVs of every working port.
            self._tell(peer, 2 * self._working.bit_count())
            self._plan_repeat(peer, now, self._report_ns // _FIRST_REPEAT)

    def tend(self) -> None:
        """Repeat our reports, and expire those of peers, as far as is due."""
        if not (self._repeats or self._reports):
            return
        now = self._nic.timer.now_ns()
        while self._repeats and self._repeats[0][0] <= now:
            due, _, peer = heappop(self._repeats)
            if peer.qps and peer.repeat_ns == due:
                peer.repeat_ns = None
                self._tell(peer, 2)
                # With all ports up the repeats may end: expiry leads to the same state.
                if self._working != self._all or peer.gap_ns < self._report_ns:
                    self._plan_repeat(peer, now, min(2 * peer.gap_ns, self._report_ns))
        if self._repeats:
            self._nic.timer.wake_at(self._repeats[0][0])
        while self._reports:
            ip, (expiry, _) = next(iter(self._reports.items()))
            if expiry > now:
                self._nic.timer.wake_at(expiry)
                break
            self._nic.events.ready.extend(self._peer_report(ip, self._all))

    @property
    def _working(self) -> int:
        return self._link & self._enabled

    def _plan_repeat(self, peer: _Peer, now: int, gap_ns: int) -> None:
        peer.gap_ns = gap_ns
        # Spread out, since a lane queues only a few control packets.
        due = now + self._rng.randint(gap_ns * 3 // 4, gap_ns)
        if peer.repeat_ns is None or due < peer.repeat_ns:
            peer.repeat_ns = due
            heappush(self._repeats, (due, next(self._tie_break), peer))
            self._nic.timer.wake_at(due)

    def _tell(self, peer: _Peer, copies: int) -> None:
        """Copies take the working ports in turn, and each port's EVs, so no path can lose all."""
        qp = next(reversed(peer.qps))
        assert qp.peer and qp.profile
        by_port: dict[int, list[int]] = {port: [] for port in sorted(self._ports(self._working))}
        for n, ev in enumerate(qp.profile.evs):
            if ev.port in by_port and n not in qp.profile.denied:
                by_port[ev.port].append(n)
        usable = [evs for evs in by_port.values() if evs]
        for _ in range(min(copies, sum(map(len, usable)))):
            lap, port = divmod(peer.turn, len(usable))
            peer.turn += 1
            self._send(
                qp.peer,
                qp.profile,
                usable[port][lap % len(usable[port])],
                dscp=self._nic.setting("dscp_control"),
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

    def connected(self, qp: QueuePair, ip: Ip) -> None:
        peer = self._peers.setdefault(ip, _Peer())
        peer.qps[qp] = None
        if self._working != self._all:
            self._tell(peer, 2)
            self._plan_repeat(peer, self._nic.timer.now_ns(), self._report_ns // _FIRST_REPEAT)

    def disconnected(self, qp: QueuePair, ip: Ip) -> None:
        """A peer reports only to those it is connected to, so its last report would go stale."""
        del self._peers[ip].qps[qp]
        if not self._peers[ip].qps:
            del self._peers[ip]
            self._reports.pop(ip, None)

    def decode(self, cqe: dict[str, int]) -> Iterator[Event]:
        """Act on one entry of the event ring."""
        kind, index, value = cqe["kind"], cqe["index"], cqe["value"]
        peer = IPv6Address(cqe["address"]) if cqe["status"] else IPv4Address(cqe["address"])
        if kind == CqeKind.LINK:
            if value != self._link:
                self._link = value
                self.announce_ports()
                yield PortsChanged(None, self._ports(value))
        elif kind == CqeKind.PEER_PORTS:
            yield from self._peer_report(peer, value >> self._shift & self._all)
        elif kind == CqeKind.ENDPOINT_REPLY:
            if cqe["length"] == EndpointOp.EV_PROBE:
                yield ProbeAnswered(index, peer, value * TICK_NS)
        elif (qp := self._nic.owner(cqe)) and qp.profile:
            if kind == CqeKind.QP_ERROR:
                qp.state = State.ERROR
                yield QpFailed(qp.number, Status(cqe["status"]))
            else:
                ev, state = qp.profile.slots.index(index), EvState(value)
                (qp.bad_evs.discard if state is EvState.GOOD else qp.bad_evs.add)(ev)
                yield EvChanged(qp.number, ev, state)

    def _peer_report(self, peer: Ip, mask: int) -> Iterator[Event]:
        if peer not in self._peers:
            return
        _, last_mask = self._reports.pop(peer, (0, self._all))
        if mask != self._all:
            expiry = self._nic.timer.now_ns() + _LIFETIME * self._report_ns
            self._reports[peer] = (expiry, mask)
            self._nic.timer.wake_at(expiry)
        if mask != last_mask:
            self._update_paths(peer)
            yield PortsChanged(peer, self._ports(mask))

    def _update_paths(self, peer: Ip) -> None:
        for qp in self._peers[peer].qps if peer in self._peers else ():
            qp.update_path()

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
        self._control.set(registers.PORT_ENABLE, enabled)
        self.announce_ports()

    @plain_arguments
    def _bit(self, port: int) -> int:
        if not 1 <= port <= self._nic.config.planes:
            raise DriverError(f"port {port} does not exist: ports are 1 to {self._all.bit_count()}")
        return 1 << port - 1

    def _ports(self, mask: int) -> frozenset[int]:
        return frozenset(n + 1 for n in range(self._nic.config.planes) if mask >> n & 1)
