"""Holds each reply and completion until the writes before it are in memory.

6.3.2: a receive completes only after its data and all earlier data are placed.
Policy: SACKs and ACKs wait too. So nothing is acknowledged that a failed write then loses, and the
wait measures how far the host is behind.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import chain

from mrc_driver.config import FIRST_QP
from mrc_driver.rings import CqeKind, Status
from mrc_golden.completions import Completions
from mrc_golden.requestor.ev_selection import REVERSE_CLASSES, reverse_rank
from mrc_golden.responder.endpoints import Endpoints
from mrc_golden.serial import TIME_MASK
from mrc_golden.shared import Entry, IllegalStep, Shared
from mrc_golden.wire.packets import (
    Ack,
    Nack,
    Opcode,
    Packet,
    Reason,
    Sack,
)

WANDER_STEP = 11
"""Ranks from one duplicate's reply to the next. It is odd, so all ranks of a row are reached."""


class Kind(Enum):
    """What an entry of the commit queue does when its turn comes."""

    WRITE = auto()
    REPLY = auto()
    RECEIVE = auto()
    FLUSH = auto()
    FENCE = auto()
    RESET = auto()
    ENDPOINT_SEND = auto()
    ENDPOINT_ANSWER = auto()


@dataclass(slots=True)
class Pending:
    """An entry of the commit queue. `admitted` is the time at which its request was taken."""

    kind: Kind
    context: int
    admitted: int = 0
    plane: int = 0
    request: Packet | None = None
    psn: int = 0
    reply: Sack | Ack | Nack | None = None
    receive: tuple[int, int, int] = (0, 0, 0)
    """Index, immediate value and length."""
    repeat: bool = False
    """It answers a duplicate, so the usual EVs may be losing replies."""
    options: Entry | None = None
    """The QP's responder settings at admission, or the argument of SEND_ENDPOINT."""


class Commit:
    """The queue, in the responder's order, of writes and of all that must follow them."""

    new_endpoints = Endpoints

    def __init__(
        self, shared: Shared, completions: Completions, bad_evs: Callable[[int, int], int]
    ) -> None:
        self._shared, self._completions, self._bad_evs = shared, completions, bad_evs
        self._endpoints = self.new_endpoints(shared, completions, bad_evs)
        self.queue: deque[Pending] = deque()
        self.errors: deque[int] = deque()
        """QPs whose responder has yet to learn that a commit failed."""
        self._written: list[deque[bool]] = [deque() for _ in range(shared.config.planes)]
        self._poisoned: set[int] = set()
        """QPs for which a commit has failed. Until their reset they acknowledge nothing more."""
        self._rows, self._rows_per_plane = shared.config.rows, shared.config.rows_per_plane
        self._row_size = shared.config.row_size
        self._wander = 0
        self._turns = [0] * shared.config.planes

    def written(self, plane: int, error: bool) -> None:
        """Take the AXI response to this plane's oldest unanswered `place`."""
        self._written[plane].append(error)

    def ready(self) -> bool:
        """Whether `step` may run."""
        if not self.queue:
            return False
        entry = self.queue[0]
        return bool(self._written[entry.plane]) or entry.kind is not Kind.WRITE

    def step(self, now: int, ports: int, row: int | None) -> None:
        """Commit the oldest entry. A reply takes an EV of `row`, and is dropped if that is None."""
        if not self.ready():
            what = "its payload has no AXI write response yet" if self.queue else "there is none"
            raise IllegalStep(f"a packet was committed, but {what}")
        if self.step_write():
            return
        entry = self.queue.popleft()
        kind, context = entry.kind, entry.context
        if kind is Kind.REPLY:
            fatal = isinstance(entry.reply, Nack) and entry.reply.reason == Reason.UNEXP_EVENT
            if fatal or context not in self._poisoned:
                self._reply(entry, now, ports, row)
        elif kind is Kind.RECEIVE:
            assert entry.options
            index, value, length = entry.receive
            # 6.3.5: a completion queue that overflows is an error, as in RC.
            if context not in self._poisoned and not self._completions.post(
                entry.options.cq, CqeKind.RECEIVE, context, index=index, value=value, length=length
            ):
                self._fail(entry, "drop_receive_completion")
        elif kind is Kind.FLUSH:
            assert entry.options
            flushed = CqeKind.RECEIVES_FLUSHED
            if not self._completions.post(
                entry.options.cq, flushed, context, status=Status.WR_FLUSH_ERR
            ):
                self._shared.counters["drop_receive_completion"] += 1
        elif kind is Kind.RESET:
            self._poisoned.discard(context)
        elif kind is not Kind.FENCE:
            self._endpoint(entry, now, ports, row is not None)

    def step_write(self) -> bool:
        """Commit the oldest entry if it is a write, and return whether it was. Needs `ready`."""
        if self.queue[0].kind is not Kind.WRITE:
            return False
        entry = self.queue.popleft()
        if self._written[entry.plane].popleft():
            self._fail(entry, "write_faults")
        return True

    def rows_by_merit(self, ports: int) -> Iterator[int]:
        """The rows of EVs that the oldest entry may use, best first.

        9.3.2: a reply may take any plane. Policy: the request's comes first, as it is known to
        work.
        """
        shared, entry = self._shared, self.queue[0]
        first = entry.plane * self._rows_per_plane
        if entry.kind is Kind.REPLY:
            profile = shared.paths[entry.context].profile
            for row in chain(range(first, self._rows), range(first)):
                if ports >> row // self._rows_per_plane & 1 and shared.ev_row(profile, row).present:
                    yield row
        elif ports >> entry.plane & 1:
            yield first

    def _fail(self, entry: Pending, counter: str) -> None:
        """Fail a QP whose write or completion was lost. 7.4.4: UNEXP_EVENT fails its peer too.

        Replies that are already queued would acknowledge what was lost, so they are dropped.
        """
        self._shared.counters[counter] += 1
        if entry.context not in self._poisoned:
            assert entry.request
            self._poisoned.add(entry.context)
            self.errors.append(entry.context)
            nack = Nack(Reason.UNEXP_EVENT, entry.request.route.entropy, entry.psn)
            self.queue.appendleft(replace(entry, kind=Kind.REPLY, reply=nack))

    def _reply(self, entry: Pending, now: int, ports: int, row: int | None) -> None:
        """Send a SACK, a NACK or a transport ACK, on an EV of `row`."""
        shared, request, reply, options = self._shared, entry.request, entry.reply, entry.options
        assert request and reply and options
        if row is None:
            shared.counters["drop_reply"] += 1
            return
        path, plane = shared.paths[entry.context], row // self._rows_per_plane
        present = shared.ev_row(path.profile, row).present
        if not present or not ports >> plane & 1:
            raise IllegalStep(f"a reply took row {row}, which has no link or no EV")
        # Policy: an ACK or NAK takes the EV of the reply before it, so that they stay in order.
        if not isinstance(reply, Ack):
            self._turns[plane] = (self._turns[plane] + 1) % REVERSE_CLASSES
        start = self._wander if entry.repeat else None
        self._wander = (self._wander + WANDER_STEP * entry.repeat) % self._row_size
        rank = reverse_rank(present, self._bad_evs(entry.context, row), self._turns[plane], start)
        ev = row * self._row_size + rank
        # 7.5.5.1: replies go in the control class.
        route = shared.route(path, ev, shared.settings["dscp_control"], 0)
        packet = Packet(route, Opcode.ACK, path.dest_qp, entry.psn, reply, entry.context + FIRST_QP)
        if isinstance(reply, Ack):
            shared.counters["tx_acks"] += 1
        else:
            delay = _delay(entry, now)
            # 7.5.5.8: add the service time, unless the timestamp's unit is the requestor's own.
            serviced = delay if options.service_time and not request.tsr else 0
            packet.tx_timestamp = (request.tx_timestamp or 0) + serviced & 0xFFFF
            packet.rtx = request.rtx  # 7.5.2.3, 7.5.3
            if isinstance(reply, Sack):
                shared.counters["tx_sacks"] += 1
                packet.opcode = Opcode.SACK
                if reply.pr:
                    packet.psn = 0  # 7.4.6: reserved in a probe's answer
                # 7.5.1: a penalty is from 0 to 127, and each QP can turn it off. Policy: it grows
                # with the wait for memory, and the window is restored when that is short again.
                if options.penalty:
                    late = max(delay - shared.settings["penalty_start"], 0)
                    penalty = min(late << shared.settings["penalty_gain"], 127)
                    packet.header = reply.with_penalty(penalty)
            else:
                shared.counters["tx_nacks"] += 1
                packet.opcode = Opcode.NACK
                if reply.reason in (Reason.TRIMMED, Reason.TRIMMED_LASTHOP):
                    packet.udp_length = request.udp_length  # 7.5.5.6: the untrimmed length
        shared.out.send(plane, packet, ())

    def _endpoint(self, entry: Pending, now: int, ports: int, routed: bool) -> None:
        """Send an endpoint request, or answer one, on the entry's plane."""
        shared = self._shared
        if entry.kind is Kind.ENDPOINT_SEND:
            assert entry.options
            packet = self._endpoints.request(entry.options, now)
        else:
            assert entry.request
            packet = self._endpoints.answer(entry.request, entry.plane, _delay(entry, now))
        if not routed:
            shared.counters["drop_reply"] += 1
        elif ports >> entry.plane & 1:
            shared.out.send(entry.plane, packet, ())
        else:
            raise IllegalStep(f"an endpoint packet took plane {entry.plane}, which has no link")


def _delay(entry: Pending, now: int) -> int:
    """The service time so far, in ticks."""
    return min(now - entry.admitted & TIME_MASK, 0xFFFF)
