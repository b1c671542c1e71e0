"""Frames that are not MRC, to and from the host. 11.5: a port carries other traffic too.

Policy: they are bounded by the slots that the host has given, so a flood costs the QPs nothing.
"""

from __future__ import annotations

from collections import deque

from mrc_driver.config import FRAME_SLOT_BYTES, FRAME_SLOTS, MAX_FRAME, MIN_FRAME
from mrc_driver.rings import EVENT_CQ, CqeKind
from mrc_driver.verdict import Verdict
from mrc_golden.completions import Completions
from mrc_golden.shared import IllegalStep, Segment, Shared


class _Plane:
    def __init__(self) -> None:
        self.claimed = self.consumed = 0
        self.lengths: deque[int] = deque()
        """Of the frames received that the host has yet to be told of."""
        self.sending = False
        self.errors: tuple[deque[bool], deque[bool]] = deque(), deque()
        """One for each event that is due: of frames received, and of frames sent."""


class SlowPath:
    def __init__(self, shared: Shared, completions: Completions) -> None:
        self._shared, self._completions = shared, completions
        self._planes = [_Plane() for _ in range(shared.config.planes)]
        self._base: int | None = None
        self.unreported = 0

    def open(self, base: int) -> None:
        self._base = base - base % (len(self._planes) * FRAME_SLOTS * FRAME_SLOT_BYTES)

    def consumed(self, plane: int, index: int) -> None:
        self._planes[plane].consumed = index

    def has_slot(self, plane: int) -> bool:
        state = self._planes[plane]
        used = (state.claimed - state.consumed) % (2 * FRAME_SLOTS)
        return max(used, len(state.lengths)) < FRAME_SLOTS

    def receive(self, plane: int, frame: bytes, *, lane_full: bool) -> Verdict:
        """Judge a frame that is not MRC for this NIC."""
        to_group, mac = frame[0] & 1, self._shared.port_settings[plane]["mac"]
        if self._base is None or not (to_group or int.from_bytes(frame[:6]) == mac):
            return Verdict.FOREIGN
        if lane_full or not self.has_slot(plane):
            return Verdict.NO_SLOT
        state = self._planes[plane]
        slot = plane * FRAME_SLOTS + state.claimed % FRAME_SLOTS
        state.claimed += 1
        state.lengths.append(len(frame))
        self._shared.out.place_frame(plane, self._base + slot * FRAME_SLOT_BYTES, frame)
        return Verdict.SLOW

    def send(self, plane: int, address: int, length: int) -> None:
        state = self._planes[plane]
        if not state.sending and MIN_FRAME <= length <= MAX_FRAME:
            state.sending = True
            self._shared.counters["tx_slow"] += 1
            self._shared.out.send_frame(plane, Segment(address, length))

    def written(self, plane: int, error: bool) -> None:
        """Take the AXI response to this plane's oldest unanswered `place_frame`."""
        self._planes[plane].errors[False].append(error)
        self.unreported += 1

    def sent(self, plane: int, error: bool) -> None:
        """The plane's frame has left, or with `error` could not be read."""
        self._planes[plane].errors[True].append(error)
        self.unreported += 1

    def reportable(self) -> list[tuple[int, bool]]:
        """The arguments with which `report` may run. These events wait for room in the ring."""
        if not self.unreported or not self._completions.has_room(EVENT_CQ):
            return []
        planes = enumerate(self._planes)
        return [(n, sent) for n, state in planes for sent in (False, True) if state.errors[sent]]

    def report(self, plane: int, *, sent: bool) -> None:
        """Tell the host of the plane's oldest frame received, or of the one sent."""
        if (plane, sent) not in self.reportable():
            what = "has not left" if sent else "is not in memory"
            raise IllegalStep(f"it told of a frame on plane {plane} that {what}, or in a full ring")
        state = self._planes[plane]
        self.unreported -= 1
        state.sending &= not sent
        self._completions.event(
            CqeKind.FRAME_SENT if sent else CqeKind.FRAME_RECEIVED,
            status=state.errors[sent].popleft(),
            value=plane,
            length=0 if sent else state.lengths.popleft(),
        )
