"""ACKs to a QP that no SACK has tied to its writes: an ACK does not name its responder.

Such an ACK is held against every QP of its two hosts that has no known requestor. It is wrong only
if it fits none, and if the end of the capture leaves no QP unseen that it could belong to.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from mrc_golden.serial import psn_diff
from mrc_golden.wire.packets import Syndrome
from mrc_sim.captures.follower import Follower
from mrc_sim.captures.frames import Frame
from mrc_sim.captures.rules import Finding

MOST_CANDIDATES = 64
_MOST_REQUESTORS = 16_384
_MOST_FINDINGS = 8

Requestor = tuple[bytes, int]
"""The two hosts of a reply, and its QP."""


@dataclass
class _Orphan:
    candidates: set[int] = field(default_factory=set)
    """The responders that its ACKs were held against."""
    findings: list[Finding] = field(default_factory=list)
    lacked: set[int] = field(default_factory=set)
    highest: dict[int, Frame] = field(default_factory=dict)
    """By direction, its ACK with the highest PSN."""


class Orphans:
    def __init__(self) -> None:
        self._all: dict[Requestor, _Orphan] = {}
        self._hosts: set[bytes] = set()

    def came_between(self, hosts: bytes) -> bool:
        return hosts in self._hosts

    def highest_acks(self, key: Requestor) -> list[Frame]:
        return list(self._all[key].highest.values()) if key in self._all else []

    def take(self, frame: Frame, candidates: Mapping[int, Follower] | None) -> None:
        """`candidates` is by the responder's QP; None if they are too many to try."""
        key = frame.hosts, frame.qp
        if key not in self._all and len(self._all) == _MOST_REQUESTORS:
            return
        orphan = self._all.setdefault(key, _Orphan())
        self._hosts.add(frame.hosts)
        if psn_diff(frame.psn, orphan.highest.get(frame.direction, frame).psn) >= 0:
            orphan.highest[frame.direction] = frame
        if not candidates:
            return
        if frame.header[0] >> 24 > Syndrome.ACK:
            for follower in candidates.values():
                follower.may_have_failed()
            return
        lacks = {follower: follower.lacks(frame) for follower in candidates.values()}
        fitting = [follower for follower, lack in lacks.items() if lack is None]
        if len(sole := fitting or list(lacks)) == 1:
            sole[0].guessed_ack(frame)
        if fitting or len(orphan.findings) == _MOST_FINDINGS:
            return
        psn, finding = max(filter(None, lacks.values()), key=lambda lack: lack[1].needs)
        if psn not in orphan.lacked:
            orphan.lacked.add(psn)
            orphan.candidates.update(candidates)
            orphan.findings.append(finding)

    def findings(self, tied: Mapping[Requestor, int], untied: Counter[bytes]) -> Iterator[Finding]:
        """`tied` has the responders that SACKs have named, and `untied` counts the others."""
        unknown = Counter(key[0] for key in self._all if key not in tied)
        for key, orphan in self._all.items():
            fits = unknown[key[0]] <= untied[key[0]]
            if tied[key] in orphan.candidates if key in tied else fits:
                yield from orphan.findings
