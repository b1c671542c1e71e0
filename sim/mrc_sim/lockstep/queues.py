"""Bounds the wait of the oldest entry in each of the model's queues."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from mrc_driver.config import FIRST_QP
from mrc_golden.responder.commit import Kind as Entry
from mrc_golden.wire.packets import Packet
from mrc_sim.lockstep.pins import Pins
from mrc_sim.lockstep.trace_file import Record
from mrc_sim.lockstep.waits import Kind, Waits

_COMMIT_NEARLY_FULL = 192
"""Entries of the commit queue from which on the responder may be waiting for host memory."""

_DOORBELL = Kind("doorbell", "a doorbell has not been taken")
_REQUEST = Kind("reply", "a request has not been taken")
_REPLY = Kind("reply", "a reply has not been sent")
_RECEIVE = Kind("completion", "a receive has not been completed")
_COMMIT = Kind("reply", "a packet that is in memory has not been committed")
_RESPONSE = Kind("input", "a response has not been taken")
_FRAME = Kind("input", "a frame has no verdict")
_COMMAND = Kind("input", "a command has not been run")
_WINDOW = Kind("input", "a new congestion window has not been taken")
_WQE = Kind("input", "a work request that was read has not been taken")
_NOTE = Kind("input", "one engine has not taken the other's news")
_READ_FAULT = Kind("input", "a read fault has not been taken")
_LINK = Kind("input", "a change of link_up has not been reported")
_SLOW = Kind("input", "the host has not been told of a frame of the slow path")
_ENTRIES = {Entry.REPLY: _REPLY, Entry.RECEIVE: _RECEIVE, Entry.FLUSH: _RECEIVE}

_Watched = tuple[Kind, deque[Any], Callable[[Any], int | None]]


def _nobody(_: object) -> None:
    return None


def _rung_for(doorbell: dict[str, int]) -> int:
    return doorbell["queue"]


def _addressee(packet: Packet) -> int | None:
    return packet.dest_qp - FIRST_QP if packet.dest_qp >= FIRST_QP else None


class _Same:
    """Equal to another only if both hold the very same object."""

    def __init__(self, held: object) -> None:
        self.held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.held is self.held


class Queues:
    def __init__(
        self, pins: Pins, frames: Sequence[deque[Record]], waits: Waits, most_cycles: int
    ) -> None:
        self._pins, self._waits, self._most = pins, waits, most_cycles
        self._model = model = pins.model
        requestor, responder = model.requestor, model.responder
        self._doorbells = (requestor.doorbells, responder.doorbells)
        self._rung: dict[int, int] = {}
        self._always: list[_Watched] = [
            (_DOORBELL, requestor.doorbells, _rung_for),
            (_COMMAND, model.commands, _nobody),
            (_COMMAND, requestor.commands, lambda command: command.context),
            (_WINDOW, requestor.windows, lambda window: window[0]),
            (_NOTE, model.shared.notes, lambda note: note[0]),
            *((_RESPONSE, queue, _addressee) for queue in requestor.responses),
            *((_FRAME, queue, _nobody) for queue in frames),
        ]
        self._responder: list[_Watched] = [
            (_DOORBELL, responder.doorbells, _rung_for),
            (_COMMAND, responder.commands, _nobody),
            (_NOTE, model.shared.requestor_errors, int),
            (_NOTE, model.commit.errors, int),
            *((_REQUEST, queue, _addressee) for queue in responder.requests),
        ]

    def register_written(self) -> None:
        """Note the cycle of a doorbell, for the report."""
        for queue in self._doorbells:
            if queue:
                self._rung.setdefault(id(queue), self._waits.cycle)
            else:
                self._rung.pop(id(queue), None)

    def doorbell_taken(self) -> None:
        self._rung.clear()

    def audit(self, ring_events: int, wqes_taken: int) -> None:
        """The counts of events stand in for entries that cannot be told apart."""
        model, check, most = self._model, self._waits.check, self._most
        requestor, commit = model.requestor, model.commit
        held_up = len(commit.queue) >= _COMMIT_NEARLY_FULL
        for kind, queue, owner in self._always if held_up else self._always + self._responder:
            if queue:
                key = id(queue)
                check(kind, key, _Same(queue[0]), most, owner(queue[0]), self._rung.get(key))
        if commit.ready():
            entry = commit.queue[0]
            context = entry.context if entry.kind in (*_ENTRIES, Entry.WRITE) else None
            check(_ENTRIES.get(entry.kind, _COMMIT), _COMMIT, _Same(entry), most, context)
        if model.completions.doorbells:
            check(_DOORBELL, _DOORBELL, ring_events, most)
        if model.link != model.link_reported:
            check(_LINK, _LINK, (ring_events, model.link), most)
        if model.slow_path.reportable():
            check(_SLOW, _SLOW, ring_events, most)
        if requestor.ring_data:
            check(_WQE, _WQE, wqes_taken, most, requestor.fetches[0].context)
        for plane, faults in enumerate(requestor.read_faults):
            # A lane reports a fault only when the packet's turn to be sent comes.
            if faults and self._pins.empty_lanes() >> plane & 1:
                context = faults[0].source_qp - FIRST_QP
                check(_READ_FAULT, id(faults), _Same(faults[0]), most, context)
