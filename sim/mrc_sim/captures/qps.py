"""Sorts frames by QP and by the end that they were captured at, and sums each QP up."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, fields
from ipaddress import ip_address

from mrc_golden.wire.packets import WRITES
from mrc_sim.captures.files import INBOUND, OUTBOUND, UNKNOWN
from mrc_sim.captures.follower import Follower, Shared, Tally
from mrc_sim.captures.frames import ACK, NACK, PROBE, SACK, Frame

MAX_QPS = 16_384
_OPPOSITE = {UNKNOWN: UNKNOWN, INBOUND: OUTBOUND, OUTBOUND: INBOUND}
_REPLIES = {SACK: Follower.sack, ACK: Follower.ack, NACK: Follower.nack}


@dataclass(frozen=True)
class QpSummary:
    """One direction of a connection: its writes, and the replies to them."""

    requestor: str
    requestor_qp: int | None
    """None if no SACK or NACK gave it."""
    responder: str
    responder_qp: int
    packets: int
    payload_bytes: int
    resends: int
    duplicates: int
    trimmed: int
    marked: int
    reordered: int
    reorder_depth: int
    probes: int
    sacks: int
    acks: int
    nacks: int
    evs: int
    busiest_ev_share: float


class _Qp:
    def __init__(self, hosts: bytes, number: int) -> None:
        self.hosts, self.number = hosts, number
        self.requestor: int | None = None
        self.followers: dict[int, Follower] = {}
        """By the direction of requests: a capture may hold each frame as sent and as received."""

    def summary(self) -> QpSummary:
        tallies = [follower.tally for follower in self.followers.values()]
        names = [field.name for field in fields(Tally) if field.name != "evs"]
        counts = {name: max(getattr(tally, name) for tally in tallies) for name in names}
        evs = max((tally.evs for tally in tallies), key=lambda evs: sum(evs.values()))
        half = len(self.hosts) // 2
        return QpSummary(
            str(ip_address(self.hosts[:half])),
            self.requestor,
            str(ip_address(self.hosts[half:])),
            self.number,
            **counts,
            evs=len(evs),
            busiest_ev_share=round(max(evs.values()) / sum(evs.values()), 4) if evs else 0.0,
        )


class Qps:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._all: list[_Qp] = []
        self._by_responder: dict[tuple[bytes, int], _Qp] = {}
        self._by_requestor: dict[tuple[bytes, int], _Qp] = {}
        # A SACK names the responder by 16 bits. None: two QPs have those.
        self._by_id: dict[tuple[bytes, int], _Qp | None] = {}
        self.not_followed = 0
        """Frames of QPs beyond the limit."""

    def take(self, frame: Frame) -> None:
        opcode = frame.opcode
        if opcode in WRITES or opcode == PROBE:
            qp = self._by_responder.get((frame.hosts, frame.qp)) or self._first_request(frame)
            if qp:
                direction = frame.direction
                follower = qp.followers.get(direction) or self._follow(qp, direction)
                if opcode == PROBE:
                    follower.probe(frame)
                else:
                    follower.write(frame)
        elif opcode in _REPLIES and frame.header and (qp := self._answered(frame)):
            direction = _OPPOSITE[frame.direction]
            if direction not in qp.followers:
                # As on a mirror port, where both directions count as inbound.
                direction = next(
                    (d for d, other in qp.followers.items() if other.has_requests), direction
                )
            follower = qp.followers.get(direction) or self._follow(qp, direction)
            _REPLIES[opcode](follower, frame)

    def _follow(self, qp: _Qp, direction: int) -> Follower:
        qp.followers[direction] = Follower(self._shared, at_sender=direction == OUTBOUND)
        return qp.followers[direction]

    def _new(self, hosts: bytes, number: int) -> _Qp | None:
        if len(self._all) == MAX_QPS:
            self.not_followed += 1
            return None
        self._all.append(qp := _Qp(hosts, number))
        short = (hosts, number & 0xFFFF)
        self._by_id[short] = None if short in self._by_id else qp
        return qp

    def _first_request(self, frame: Frame) -> _Qp | None:
        qp = self._by_id.get((frame.hosts, frame.qp & 0xFFFF))
        if qp and (frame.hosts, qp.number) not in self._by_responder:
            qp.number = frame.qp
        else:
            qp = self._new(frame.hosts, frame.qp)
        if qp:
            self._by_responder[frame.hosts, frame.qp] = qp
        return qp

    def _answered(self, frame: Frame) -> _Qp | None:
        key = (frame.hosts, frame.qp)
        if frame.opcode == ACK:
            return self._by_requestor.get(key)
        first, second = frame.header[3:5] if frame.opcode == SACK else frame.header[2:4]
        if frame.qp & 0xFFFF not in (first, second):
            return None
        half = len(frame.hosts) // 2
        hosts = frame.hosts[half:] + frame.hosts[:half]
        short = (hosts, second if first == frame.qp & 0xFFFF else first)
        qp = self._by_id[short] if short in self._by_id else self._new(*short)
        if qp and qp.requestor != frame.qp:
            self._by_requestor.pop((frame.hosts, qp.requestor or 0), None)
            qp.requestor = frame.qp
        if qp:
            self._by_requestor[key] = qp
        return qp

    def finish(self) -> tuple[list[QpSummary], int]:
        """The summaries, and how many acknowledged PSNs one point of capture lacks."""
        holes: Counter[int] = Counter()
        for qp in self._all:
            for direction, follower in qp.followers.items():
                follower.finish()
                holes[direction] += follower.holes
        # An end that only receives still probes the paths of its replies.
        summaries = (qp.summary() for qp in self._all)
        shown = [qp for qp in summaries if qp.packets or qp.trimmed or not qp.probes]
        return shown, max(holes.values(), default=0)
