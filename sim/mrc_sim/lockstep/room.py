"""Checks that a lane which drops a frame or a reply was short of room, as the pins show it."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from mrc_driver.config import FIRST_QP
from mrc_driver.verdict import Verdict
from mrc_golden.responder.commit import Kind
from mrc_golden.wire.decode import decode
from mrc_sim.lockstep.bounds import REQUESTS_STORED, Bounds
from mrc_sim.lockstep.inputs import SLACK
from mrc_sim.lockstep.pins import Difference, Pins
from mrc_sim.lockstep.trace_file import Record

_FREEING = 2 * REQUESTS_STORED + 2 * SLACK
"""Cycles that a lane may take to free its buffer of requests that need no write."""
_NEVER = 1 << 63


@dataclass(slots=True)
class _Stored:
    """A request in a lane's buffer."""

    beats: int
    needed_until: int = _NEVER


class _Lane:
    def __init__(self) -> None:
        self.stored: deque[_Stored] = deque(maxlen=4 * REQUESTS_STORED)
        self.waiting: deque[_Stored] = deque()
        self.writing: deque[_Stored] = deque()
        self.slow: deque[_Stored] = deque()
        self.judged = 0
        """The cycle of its latest verdict."""
        self.crowded = -_NEVER
        """The last cycle at which it had no room for a control packet."""

    def held_at(self, cycle: int) -> list[_Stored]:
        """The buffer is a ring, so a request is freed only after all before it."""
        stored = list(self.stored)
        oldest = (n for n, request in enumerate(stored) if request.needed_until + _FREEING > cycle)
        return stored[next(oldest, len(stored)) :]


class _NoLack(Difference):
    def __init__(self, what: str, full: str, found: str, qp: int | None) -> None:
        what = f"the room bound is not met: {what}"
        super().__init__(what, f"a drop only with {full}", f"a drop with {found}", qp)


class Room:
    def __init__(self, pins: Pins) -> None:
        self._pins, self._model, self._config = pins, pins.model, pins.model.config
        self._bounds, self._beat = Bounds(self._config), self._config.data_bytes
        self._lanes = [_Lane() for _ in range(self._config.planes)]
        self._slots_given = -_NEVER

    def slots_given(self, cycle: int) -> None:
        self._slots_given = cycle

    def frame_judged(self, plane: int, frame: Record, verdict: Verdict, cycle: int) -> None:
        """Call after the model has taken the frame."""
        lane, beats = self._lanes[plane], -(-len(frame["data"]) // self._beat)
        if verdict is Verdict.OVERFLOW:
            self._check_overflow(plane, frame, cycle)
        elif verdict is Verdict.NO_SLOT:
            self._check_slot(plane, frame, beats, cycle)
        elif verdict is Verdict.SLOW:
            lane.slow.append(_Stored(beats))
            lane.stored.append(lane.slow[-1])
        elif verdict is Verdict.REQUEST or verdict is Verdict.NO_BUFFER:
            if verdict is Verdict.NO_BUFFER:
                self._check_buffer(plane, frame, beats)
            stored = _Stored(beats if self._model.responder.requests[plane][-1].payload else 0)
            lane.stored.append(stored)
            lane.waiting.append(stored)
        lane.judged = cycle

    def request_taken(self, plane: int, cycle: int) -> None:
        lane = self._lanes[plane]
        stored = lane.waiting.popleft()
        if self._pins.unwritten(plane) > len(lane.writing):
            lane.writing.append(stored)
        else:
            stored.needed_until = cycle

    def burst_written(self, plane: int, cycle: int) -> None:
        lane = self._lanes[plane]
        if self._pins.unwritten(plane) < len(lane.writing):
            lane.writing.popleft().needed_until = cycle
        if self._pins.unwritten_frames(plane) < len(lane.slow):
            lane.slow.popleft().needed_until = cycle

    def frame_leaving(self, plane: int, cycle: int) -> None:
        """Call before the frame is taken from the model's."""
        if self._is_crowded(plane):
            self._lanes[plane].crowded = cycle

    def _is_crowded(self, plane: int) -> bool:
        # The lane counts a probe a cycle before the trace shows it.
        return self._pins.controls(plane) + 1 >= self._bounds.controls

    def roomy_plane(self, ports: int, since: int) -> int | None:
        """A plane that could have taken the oldest entry's packet at any time from `since` on."""
        commit = self._model.commit
        if not commit.queue or commit.queue[0].kind is Kind.WRITE:
            return None
        planes = (row // self._config.rows_per_plane for row in commit.rows_by_merit(ports))
        for plane in planes:
            if not self._is_crowded(plane) and self._lanes[plane].crowded < since - SLACK:
                return plane
        return None

    def needless_drop(self, plane: int, context: int | None) -> Difference:
        return _NoLack(
            f"a reply was dropped, but plane {plane} had room",
            f"{self._bounds.controls} control packets in the lane",
            str(self._pins.controls(plane)),
            None if context is None else context + FIRST_QP,
        )

    def _check_overflow(self, plane: int, frame: Record, cycle: int) -> None:
        model, queued = self._model, self._bounds.queued
        verdict, packet = decode(frame["data"], model.shared.port_settings[plane])
        requests, responses = model.responder.requests[plane], model.requestor.responses[plane]
        if verdict is not Verdict.REQUEST and len(responses) >= queued:
            return
        if verdict is Verdict.RESPONSE:
            full, found = f"{queued} responses queued", str(len(responses))
        else:
            stored = len(self._lanes[plane].held_at(cycle))
            if len(requests) >= queued or stored >= REQUESTS_STORED:
                return
            full = f"{queued} requests queued or {REQUESTS_STORED} stored"
            found = f"{len(requests)} and {stored}"
        what = f"the frame of cycle {frame['cycle']} is an OVERFLOW, but plane {plane} had room"
        raise _NoLack(what, full, found, packet.dest_qp if packet else None)

    def _check_slot(self, plane: int, frame: Record, beats: int, cycle: int) -> None:
        lane, model, half = self._lanes[plane], self._model, self._config.rx_buffer // 2
        held = lane.held_at(lane.judged)
        needed = (sum(request.beats for request in held) + beats + 2) * self._beat
        if (
            model.slow_path.has_slot(plane)
            and cycle > self._slots_given + SLACK
            and needed < half
            and len(held) < REQUESTS_STORED
            and len(model.responder.requests[plane]) < self._bounds.queued - 1
        ):
            what = f"the frame of cycle {frame['cycle']} has NO_SLOT, but plane {plane} had room"
            raise _NoLack(what, f"a full ring or queue, or {half} bytes to hold", str(needed), None)

    def _check_buffer(self, plane: int, frame: Record, beats: int) -> None:
        """The trace has only a frame's end. It may have begun right after the one before."""
        lane, size = self._lanes[plane], self._config.rx_buffer
        held = sum(request.beats for request in lane.held_at(lane.judged))
        if (needed := (held + beats + 2) * self._beat) < size:
            what = f"the frame of cycle {frame['cycle']} has NO_BUFFER, but plane {plane} had room"
            qp = self._model.responder.requests[plane][-1].dest_qp
            raise _NoLack(what, f"{size} bytes to hold", str(needed), qp)
