"""Sorts frames by QP and by the end that they were captured at, and sums each QP up."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, fields
from ipaddress import ip_address

from mrc_golden.wire.packets import WRITES
from mrc_sim.captures.files import INBOUND, OUTBOUND, UNKNOWN
from mrc_sim.captures.follower import Follower
from mrc_sim.captures.frames import ACK, NACK, PROBE, SACK, Frame
from mrc_sim.captures.orphans import MOST_CANDIDATES, Orphans
from mrc_sim.captures.replies import MUTE_NS, Pace
from mrc_sim.captures.rules import Finding
from mrc_sim.captures.state import Shared, Tally

MAX_QPS = 16_384
_FIRST_PACKETS = 64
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


@dataclass
class Ending:
    """What can be said only when the capture has ended."""

    summaries: list[QpSummary]
    holes: int
    """Acknowledged PSNs that one point of capture lacks."""
    findings: list[Finding]
    unproven: int = 0
    """Missed SACKs that a few missing frames would explain."""
    silent: int = 0
    """QPs whose last writes have had no reply for long."""
    unacked: int = 0
    """QPs that owe an ACK, and have owed it for long or have sent none."""
    checked: int = 0
    """QPs whose SACKs were held against their writes."""


def _reverse(hosts: bytes) -> bytes:
    half = len(hosts) // 2
    return hosts[half:] + hosts[:half]


class _Qp:
    def __init__(self, hosts: bytes, number: int) -> None:
        self.hosts, self.number = hosts, number
        self.requestor: int | None = None
        self.followers: dict[int, Follower] = {}
        """By the direction of requests: a capture may hold each frame as sent and as received."""
        self.on_the_way = False
        """Its inbound requests were captured at a router or a mirror port, not at their end."""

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
        self._untied: defaultdict[bytes, dict[int, _Qp]] = defaultdict(dict)
        """By the hosts of their replies, the QPs with requests and no known requestor."""
        self._orphans = Orphans()
        self._paces = {direction: Pace() for direction in _OPPOSITE}
        self._any_outbound = False
        self.not_followed = 0
        """Frames of QPs beyond the limit."""

    def take(self, frame: Frame) -> None:
        opcode = frame.opcode
        self._any_outbound |= frame.direction == OUTBOUND
        if opcode in WRITES or opcode == PROBE:
            qp = self._by_responder.get((frame.hosts, frame.qp)) or self._first_request(frame)
            if qp:
                direction = frame.direction
                follower = qp.followers.get(direction) or self._follow(qp, direction)
                if opcode == PROBE:
                    follower.probe(frame)
                    return
                if direction == OUTBOUND and follower.tally.packets < _FIRST_PACKETS:
                    inbound = None if frame.rtx else qp.followers.get(INBOUND)
                    qp.on_the_way |= bool(inbound and inbound.has_seen(frame.psn))
                follower.write(frame)
        elif opcode in _REPLIES and frame.header:
            if qp := self._answered(frame):
                _REPLIES[opcode](self._follower_of_reply(qp, frame), frame)
            elif opcode == ACK:
                self._orphans.take(frame, self._candidates(frame))

    def _follower_of_reply(self, qp: _Qp, frame: Frame) -> Follower:
        direction = _OPPOSITE[frame.direction]
        if direction not in qp.followers:
            # As on a mirror port, where both directions count as inbound.
            others = (d for d, other in qp.followers.items() if other.has_requests)
            direction = next(others, direction)
            qp.on_the_way |= direction == frame.direction == INBOUND
        return qp.followers.get(direction) or self._follow(qp, direction)

    def _candidates(self, ack: Frame) -> dict[int, Follower] | None:
        untied = self._untied.get(ack.hosts, {})
        if len(untied) > MOST_CANDIDATES:
            return None
        followers = {n: self._follower_of_reply(qp, ack) for n, qp in untied.items()}
        found = {n: follower for n, follower in followers.items() if follower.has_requests}
        self._shared.mid_flow |= not found
        return found

    def _follow(self, qp: _Qp, direction: int) -> Follower:
        pace = self._paces[direction]
        qp.followers[direction] = Follower(self._shared, pace, at_sender=direction == OUTBOUND)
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
            if qp.requestor is None:
                self._untied[_reverse(frame.hosts)][frame.qp] = qp
        return qp

    def _answered(self, frame: Frame) -> _Qp | None:
        key = (frame.hosts, frame.qp)
        if frame.opcode == ACK:
            return self._by_requestor.get(key)
        first, second = frame.header[3:5] if frame.opcode == SACK else frame.header[2:4]
        if frame.qp & 0xFFFF not in (first, second):
            return None
        short = (_reverse(frame.hosts), second if first == frame.qp & 0xFFFF else first)
        qp = self._by_id[short] if short in self._by_id else self._new(*short)
        if qp and qp.requestor != frame.qp:
            self._by_requestor.pop((frame.hosts, qp.requestor or 0), None)
            self._untied[frame.hosts].pop(qp.number, None)
            qp.requestor = frame.qp
            for ack in self._orphans.highest_acks(key):
                self._follower_of_reply(qp, ack).earlier_ack(ack)
        if qp:
            self._by_requestor[key] = qp
        return qp

    def finish(self, end_ns: int) -> Ending:
        holes: Counter[int] = Counter()
        for qp in self._all:
            for direction, follower in qp.followers.items():
                follower.finish()
                holes[direction] += follower.holes
        # An end that only receives still probes the paths of its replies.
        summaries = (qp.summary() for qp in self._all)
        shown = [qp for qp in summaries if qp.packets or qp.trimmed or not qp.probes]
        tied = {key: qp.number for key, qp in self._by_requestor.items()}
        untied = Counter(_reverse(qp.hosts) for qp in self._all if _writes_untied(qp))
        ending = Ending(shown, max(holes.values(), default=0), [])
        ending.findings += self._orphans.findings(tied, untied)
        for qp in self._all:
            followers = qp.followers.values()
            ending.checked += any(f.claims_checked and f.tally.sacks for f in followers)
            ending.silent += any(f.replies.silent_ns(end_ns) for f in followers)
            if INBOUND in qp.followers and not qp.on_the_way:
                self._judge_responder(qp, end_ns, ending)
                ending.unacked += qp.followers[INBOUND].acks.in_doubt(end_ns)
            else:
                ending.unacked += any(f.acks.in_doubt(end_ns) for f in followers)
        ending.findings.sort()
        return ending

    def _judge_responder(self, qp: _Qp, end_ns: int, ending: Ending) -> None:
        """Only here can no loss lie between a request and its reply."""
        follower, complete = qp.followers[INBOUND], self._shared.readings.complete
        for finding, habit in follower.replies.missed(qp.number, end_ns):
            if habit or complete:
                ending.findings.append(finding)
            else:
                ending.unproven += 1
        ending.findings += follower.acks.missed(qp.number, bool(complete))
        silent_ns = follower.replies.silent_ns(end_ns)
        if not silent_ns or qp.requestor or self._orphans.came_between(_reverse(qp.hosts)):
            return
        # A capture of one direction has no replies either, but there the requestor moves on.
        stuck = follower.repeats >= 2
        if (stuck or silent_ns > MUTE_NS) if complete else (stuck and self._any_outbound):
            ending.findings.append(follower.replies.mute(qp.number, end_ns))


def _writes_untied(qp: _Qp) -> bool:
    return qp.requestor is None and any(f.has_requests for f in qp.followers.values())
