"""Whether a responder answers when it must.

The specification sets no time limit, and lets SACKs be merged. So a SACK is missed only if none
names the request, and none at all comes for much longer than this capture's slowest one took.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

from mrc_sim.captures.frames import NAMES, Frame
from mrc_sim.captures.rules import Finding, Needs

LEAST_PATIENCE_NS = 5_000
LEAST_ACK_PATIENCE_NS = 20_000
"""An ACK, unlike a SACK, may wait for host memory."""
MUTE_NS = 100_000
OFTEN = 3
"""From this many missed SACKs on, a few frames that the capture lacks do not explain them."""
_REMEMBERED = 64
_MOST_FINDINGS = 64


class Why(Enum):
    """7.5.2: what makes a SACK due."""

    ACK_REQ = "has AckReq"
    MARK = "has an ECN mark"
    RESEND = "is a resend"
    GAP = "closes the last gap below an AckReq"
    PROBE = "is a probe"


@dataclass(slots=True)
class _Request:
    why: Why
    number: int
    opcode: int
    time_ns: int
    psn: int
    waited_ns: int = 0
    """Until the next SACK of the QP, if it was among the first to wait for that."""
    acked_ns: int | None = None


@dataclass
class Pace:
    """What one point of capture has seen, over all its QPs."""

    slowest_ns: int = 0
    slowest_ack_ns: int = 0
    """Counted from the SACK that showed it to be owed."""

    @property
    def patience_ns(self) -> int:
        return 4 * self.slowest_ns + LEAST_PATIENCE_NS

    @property
    def ack_patience_ns(self) -> int:
        return 4 * max(self.slowest_ns, self.slowest_ack_ns) + LEAST_ACK_PATIENCE_NS


@dataclass(slots=True)
class Replies:
    """The requests of one QP that wait for a SACK. A probe has a `psn` of its own."""

    pace: Pace
    replied_ns: int | None = None
    _asked: dict[tuple[int, bool], _Request] = field(default_factory=dict)
    _waiting: list[_Request] = field(default_factory=list)
    """The first few since the last SACK."""
    _unnamed: list[_Request] = field(default_factory=list)
    _named: Counter[Why] = field(default_factory=Counter)
    _unanswered: _Request | None = None
    """The first write since the last reply of any kind."""
    _asked_again: bool = False
    _reached: int = 0
    """When the latest request came that a reply has named. Later ones may still be in line."""

    def due(self, frame: Frame, psn: int, why: Why, news: bool = False) -> None:
        """`news` is for a write that is not known to be acknowledged."""
        request = _Request(why, frame.number, frame.opcode, frame.time_ns, psn)
        asked, key = self._asked, (psn, frame.rtx)
        if why is Why.PROBE:
            asked.pop(key, None)  # its id is in use again
        # A SACK may be for either of two copies, so it counts for the first.
        asked.setdefault(key, request)
        if len(asked) > _REMEMBERED:
            oldest = asked.pop(next(iter(asked)))
            if oldest.waited_ns > self.pace.patience_ns and len(self._unnamed) < _MOST_FINDINGS:
                self._unnamed.append(oldest)
        if why is Why.PROBE or why is Why.RESEND:
            self._asked_again = True
        if why is not Why.PROBE and len(self._waiting) < OFTEN:
            self._waiting.append(request)
        if news and not self._unanswered:
            self._unanswered = request

    def _replied(self, time_ns: int) -> None:
        if self.replied_ns is None and self._asked_again:
            # The first requests may have come before the QP was ready to receive.
            self._waiting.clear()
            self._asked = dict(list(self._asked.items())[-1:])
        self.replied_ns, self._unanswered = time_ns, None

    def answered(self, frame: Frame, psn: int, sack: bool) -> None:
        """A SACK or a NACK names this PSN as its cause."""
        if request := self._asked.pop((psn, frame.rtx), None):
            self._named[request.why] += 1
            self._reached = max(self._reached, request.time_ns)
            self.pace.slowest_ns = max(self.pace.slowest_ns, frame.time_ns - request.time_ns)
        self._replied(frame.time_ns)
        if sack:
            for waiting in self._waiting:
                waiting.waited_ns = frame.time_ns - waiting.time_ns
            self._waiting.clear()

    def acked(self, time_ns: int, psn: int) -> None:
        self._replied(time_ns)
        for request in self._waiting:
            if request.psn <= psn and request.acked_ns is None:
                request.acked_ns = time_ns

    def ended(self) -> None:
        """The QP has failed or is connected anew, so it owes nothing."""
        self._asked.clear()
        self._waiting.clear()
        self._unanswered = None

    def silent_ns(self, end_ns: int) -> int:
        """For how long a write has had no reply of any kind, if that is too long."""
        waited = end_ns - self._unanswered.time_ns if self._unanswered else 0
        return waited if waited > self.pace.patience_ns else 0

    def mute(self, qp: int, end_ns: int) -> Finding:
        assert self._unanswered
        request, us = self._unanswered, self.silent_ns(end_ns) / 1000
        text = f"{NAMES[request.opcode]} to QP {qp}: it {request.why.value}, and the QP has"
        text += f" answered nothing {us:,.1f} us later"
        return Finding(request.number, "reply", text, Needs.EVERY_PACKET)

    def missed(self, qp: int, end_ns: int) -> Iterator[tuple[Finding, bool]]:
        """Each missed SACK, and whether it is the QP's habit to miss those."""
        # Without an ACK, the QP may have been destroyed.
        acked = [request for request in self._waiting if request.acked_ns is not None]
        for request in acked:
            request.waited_ns = end_ns - (request.acked_ns or 0)
        for request in self._asked.values():
            if request.why is Why.PROBE:
                request.waited_ns = (self.replied_ns or 0) - request.time_ns
        patience = self.pace.patience_ns
        late = [
            r
            for r in (*self._unnamed, *self._asked.values())
            if r.waited_ns > patience and (r.time_ns < self._reached or r in acked)
        ]
        counts = Counter(request.why for request in late)
        for request in late[:_MOST_FINDINGS]:
            why, us = request.why, request.waited_ns / 1000
            text = f"{NAMES[request.opcode]} to QP {qp}: it {why.value},"
            text += f" and has no SACK {us:,.1f} us later"
            habit = counts[why] >= OFTEN and counts[why] > self._named[why]
            yield Finding(request.number, "sack-due", text, Needs.EVERY_PACKET), habit
