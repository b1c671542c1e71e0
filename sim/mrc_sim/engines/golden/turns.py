"""Whose turn it is to send on a golden NIC, and how fast it may ask for replies."""

from __future__ import annotations

from collections import deque

from mrc_driver.config import MAX_MTU, NicConfig
from mrc_golden.requestor.qp import RequestorQp
from mrc_sim.scenario.timing import REPLY_CYCLES

_MOST_AHEAD = 7  # first turns in a row while a busy QP waits
_UNANSWERED_SHARE = 64  # packet times of the NIC between two turns of such QPs
_REPLIES_AT_ONCE = 16


class Turns:
    """Round robin. QPs that have just woken go first, for a short turn, and those whose peer
    has stopped answering get a turn only now and then while others wait."""

    def __init__(self, config: NicConfig) -> None:
        self._busy: deque[RequestorQp] = deque()
        self._woken: deque[RequestorQp] = deque()
        self._unanswered: deque[RequestorQp] = deque()
        self._unanswered_every = (
            _UNANSWERED_SHARE * MAX_MTU * 8000 // config.planes // config.link_gbps
        )
        self._unanswered_at = 0
        self.waiting: set[RequestorQp] = set()
        """All that want to send, the holder too."""
        self._holder: RequestorQp | None = None
        self._ahead = 0
        self._line = self._busy
        self._yields_early = False
        """The holder is a busy QP that got its turn only because no other had just woken."""
        self._packets = 0

    def join(self, qp: RequestorQp, woken: bool) -> None:
        self.waiting.add(qp)
        if qp.unanswered and qp.unblocked:
            self._unanswered.append(qp)
        else:
            (self._woken if woken else self._busy).append(qp)

    def is_last(self, burst: int, now: int) -> bool:
        """Count a packet of the holder, and tell whether its turn ends with that one."""
        self._packets += 1
        if self._packets < (burst >> 2 if self._line is self._woken else burst):
            return bool(self._woken) and self._yields_early
        due = self._unanswered and now >= self._unanswered_at
        return bool(self._busy or self._woken or due)

    def holder(self, now: int) -> RequestorQp:
        if self._holder is None:
            queue = self._busy
            if self._unanswered and (now >= self._unanswered_at or not (queue or self._woken)):
                queue, self._unanswered_at = self._unanswered, now + self._unanswered_every
            elif self._woken and not (self._ahead == _MOST_AHEAD and queue):
                queue, self._ahead = self._woken, min(self._ahead + 1, _MOST_AHEAD)
            else:
                self._ahead = 0
            self._yields_early = queue is self._busy and not self._woken
            self._holder, self._line, self._packets = queue.popleft(), queue, 0
        return self._holder

    def pass_on(self) -> None:
        assert self._holder
        self._busy.append(self._holder)
        self._holder = None

    def leave(self) -> None:
        assert self._holder
        self.waiting.remove(self._holder)
        self._holder = None


class ReplyBudget:
    """Beyond a burst, one packet that asks for a reply in so many cycles."""

    def __init__(self, cycle_ps: int) -> None:
        self._cost = REPLY_CYCLES * cycle_ps
        self.open_at = -_REPLIES_AT_ONCE * self._cost
        """Nothing is sent before this time."""

    def ask(self, now: int) -> None:
        self.open_at = max(self.open_at, now - _REPLIES_AT_ONCE * self._cost) + self._cost
