"""The controller's view of a NIC: ports, probes and events."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from typing import TYPE_CHECKING

from mrc_driver import registers
from mrc_driver.commands import EndpointOp, Op
from mrc_driver.config import TICK_NS
from mrc_driver.device import DriverError
from mrc_driver.profile import EvProfile, EvState
from mrc_driver.qp import State
from mrc_driver.qp_options import QpAddress
from mrc_driver.rings import CqeKind, Status

if TYPE_CHECKING:
    from mrc_driver.nic import Nic

Ip = IPv4Address | IPv6Address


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


class Controller:
    """`Nic.controller`. Ports count from 1.

    Endpoint operations belong to the node and not to a QP, so the NIC sends and answers them,
    and this class, which knows each QP's peer, decides whom to tell and whom a report concerns.
    """

    def __init__(self, nic: Nic, port_mask_shift: int) -> None:
        self._nic, self._control = nic, nic.control
        self._all = (1 << nic.config.planes) - 1
        self._shift = port_mask_shift
        self._link = self._control.get(registers.LINK)
        self._enabled = self._all & nic.setting("port_enable")
        self._probe_id = self._status_id = 0
        self._reports: dict[Ip, tuple[int, int]] = {}

    @property
    def enabled_ports(self) -> frozenset[int]:
        """Those that are not denied, whether or not their links are up."""
        return self._ports(self._enabled)

    def deny_port(self, port: int) -> None:
        """Send nothing on this port, and ask the peers not to either."""
        self._set_ports(self._enabled & ~self._bit(port))

    def restore_port(self, port: int) -> None:
        self._set_ports(self._enabled | self._bit(port))

    def probe(self, peer: QpAddress, profile: EvProfile, ev: int, dscp: int | None = None) -> int:
        """Send an EV probe, on a DENIED EV too. Returns the id that its `ProbeAnswered` has.

        There is no retry: no event means that the path, or the way back, lost it.
        """
        self._nic.check_profile(profile)
        profile.check(ev)
        self._nic.ip(peer.ip.version)
        self._probe_id = (self._probe_id + 1) & 0xFFFF
        dscp = self._nic.setting("dscp_no_trim") if dscp is None else dscp
        self._send(peer, profile, ev, dscp=dscp, op=EndpointOp.EV_PROBE, id=self._probe_id)
        return self._probe_id

    def announce_ports(self) -> None:
        """Tell every peer which of our ports work. Done by itself at each change."""
        ports = self._link & self._enabled
        for reporter in self._reports:
            self._update_paths(reporter)
        self._status_id = (self._status_id + 1) & 0xFFFF
        peers = {q.peer.ip: (q.peer, q.profile) for q in self._nic.qps.values() if q.peer}
        for peer, profile in peers.values():
            assert profile
            # There is no retry, so it goes on two EVs of every working port.
            for port in self._ports(ports):
                evs = [n for n, ev in enumerate(profile.evs) if ev.port == port]
                for ev in [n for n in evs if n not in profile.denied][:2]:
                    self._send(
                        peer,
                        profile,
                        ev,
                        dscp=self._nic.setting("dscp_control"),
                        op=EndpointOp.PORT_STATUS,
                        id=self._status_id,
                        port_status_mask=ports << self._shift,
                    )

    def peer_ports(self, peer: Ip) -> int:
        """The planes that a peer last reported, or all if none of those works here."""
        reported = self._reports.get(peer, (0, 0))[1]
        return reported if reported & self._link & self._enabled else self._all

    def forget_peer_ports(self, peer: Ip) -> None:
        """Use all planes to `peer` again, as after its restart or a report that was lost."""
        self._reports.pop(peer, None)
        self._update_paths(peer)

    def disconnected(self, peer: Ip) -> None:
        """A peer reports only to those it is connected to, so its last report would go stale."""
        if not self._connected(peer):
            self._reports.pop(peer, None)

    def _connected(self, peer: Ip) -> bool:
        return any(qp.peer and qp.peer.ip == peer for qp in self._nic.qps.values())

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
            yield from self._peer_report(peer, index, value >> self._shift & self._all)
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

    def _peer_report(self, peer: Ip, report_id: int, mask: int) -> Iterator[Event]:
        if not self._connected(peer):
            return
        last_id, last_mask = self._reports.get(peer, (report_id, self._all))
        # Reports take different paths, so one may overtake the one before it.
        if 0 < (last_id - report_id) & 0xFFFF <= 8:
            return
        self._reports[peer] = (report_id, mask)
        if mask != last_mask:
            self._update_paths(peer)
            yield PortsChanged(peer, self._ports(mask))

    def _update_paths(self, peer: Ip) -> None:
        for qp in self._nic.qps.values():
            if qp.peer and qp.peer.ip == peer:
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
            **fields,
        )

    def _set_ports(self, enabled: int) -> None:
        self._enabled = enabled
        self._control.set(registers.PORT_ENABLE, enabled)
        self.announce_ports()

    def _bit(self, port: int) -> int:
        if not 1 <= port <= self._nic.config.planes:
            raise DriverError(f"port {port} does not exist: ports are 1 to {self._all.bit_count()}")
        return 1 << port - 1

    def _ports(self, mask: int) -> frozenset[int]:
        return frozenset(n + 1 for n in range(self._nic.config.planes) if mask >> n & 1)
