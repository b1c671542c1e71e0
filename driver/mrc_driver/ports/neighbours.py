"""The MAC addresses of gateways and of peers on a link, and when to ask for them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from mrc_driver.events import Ip

TRIES = 5
"""Solicitations, one wait apart, before a peer is given up or a gateway is asked less often."""
MOST_PEERS = 4096
_SLOWEST = 8  # waits between two solicitations of a silent gateway


@dataclass
class Gateway:
    """Silence never takes its MAC address away: a flood could hide the answers, and MRC's own
    probes find a dead path far sooner."""

    ip: Ip
    due_ns: int = 0
    """When it is next asked."""
    tries: int = 0

    def asked(self, now: int, retry_ns: int) -> None:
        self.tries += 1
        self.due_ns = now + retry_ns * (1 if self.tries < TRIES else _SLOWEST)


@dataclass
class _Peer:
    macs: dict[int, int] = field(default_factory=dict)
    """By plane."""
    fresh_until: int = 0
    due_ns: int = 0
    tries: int = 0


class Peers:
    """Only addresses that the host asked for are kept, so no sender can fill the table."""

    def __init__(self) -> None:
        self._peers: dict[Ip, _Peer] = {}
        self._asking: dict[Ip, _Peer] = {}

    @property
    def due_ns(self) -> int | None:
        return min((peer.due_ns for peer in self._asking.values()), default=None)

    def look_up(self, ip: Ip, now: int) -> dict[int, int]:
        """Its MAC addresses by plane. If those are old, they serve while it is asked again."""
        peer = self._peers.pop(ip, _Peer())
        self._peers[ip] = peer  # the last to be forgotten
        if len(self._peers) > MOST_PEERS:
            self._forget(next(iter(self._peers)))
        if now >= peer.fresh_until and ip not in self._asking:
            peer.due_ns, peer.tries = now, 0
            self._asking[ip] = peer
        return peer.macs

    def heard(self, ip: Ip, plane: int, mac: int, fresh_until: int) -> None:
        if peer := self._peers.get(ip):
            peer.macs[plane], peer.fresh_until = mac, fresh_until
            self._asking.pop(ip, None)

    def to_ask(self, now: int, retry_ns: int) -> Iterator[Ip]:
        for ip, peer in list(self._asking.items()):
            if peer.due_ns <= now and peer.tries == TRIES:
                self._forget(ip)
            elif peer.due_ns <= now:
                peer.due_ns, peer.tries = now + retry_ns, peer.tries + 1
                yield ip

    def _forget(self, ip: Ip) -> None:
        del self._peers[ip]
        self._asking.pop(ip, None)
