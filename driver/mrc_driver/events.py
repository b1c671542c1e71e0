"""What `Nic.poll_events` returns."""

from __future__ import annotations

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address

from mrc_driver.profile import EvState
from mrc_driver.rings import Status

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
