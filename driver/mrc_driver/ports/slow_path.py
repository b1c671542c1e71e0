"""Moves frames that are not MRC between the NIC and the driver, with no read of a register."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from mrc_driver import registers
from mrc_driver.commands import Op
from mrc_driver.config import FRAME_SLOT_BYTES, FRAME_SLOTS, MIN_FRAME
from mrc_driver.device import Control
from mrc_driver.pool import MemoryPool
from mrc_driver.rings import CqeKind

QUEUED_FRAMES = 64
"""Per plane, behind the one that the NIC is sending."""


class SlowPath:
    """Making one opens the NIC's slow path, for good."""

    def __init__(self, control: Control, pool: MemoryPool) -> None:
        self._control, planes = control, control.config.planes
        ring_bytes = planes * FRAME_SLOTS * FRAME_SLOT_BYTES
        # The ring must be aligned to its size.
        self._outboxes = pool.take(planes * FRAME_SLOT_BYTES + 2 * ring_bytes)
        after = self._outboxes + planes * FRAME_SLOT_BYTES
        self._ring = after + -after % ring_bytes
        self._consumed = [0] * planes
        self._sending = [False] * planes
        self._queued: list[deque[bytes]] = [deque() for _ in range(planes)]
        self._events: deque[dict[str, int]] = deque()
        control.command(Op.OPEN_FRAME_RING, 0, base=self._ring)

    def send(self, plane: int, frame: bytes, *, urgent: bool = False) -> bool:
        """False if the queue is full. An `urgent` frame goes first, and pushes the last one out."""
        queued = self._queued[plane]
        if len(queued) == QUEUED_FRAMES:
            if not urgent:
                return False
            queued.pop()
        (queued.appendleft if urgent else queued.append)(frame.ljust(MIN_FRAME, b"\0"))
        self._send_next(plane)
        return True

    def note(self, cqe: dict[str, int]) -> None:
        """Keep an event for `received`. No slot is freed yet, so reading the events must end."""
        self._events.append(cqe)

    def received(self) -> Iterator[tuple[int, bytes]]:
        """Act on the events so far, and yield each frame with its plane."""
        while self._events:
            cqe = self._events.popleft()
            plane = cqe["value"]
            if cqe["kind"] == CqeKind.FRAME_SENT:
                self._sending[plane] = False
                self._send_next(plane)
                continue
            slot = plane * FRAME_SLOTS + self._consumed[plane] % FRAME_SLOTS
            frame = self._control.device.read(self._ring + slot * FRAME_SLOT_BYTES, cqe["length"])
            self._consumed[plane] += 1
            self._control.ring(registers.FRAME_DOORBELL, plane, self._consumed[plane])
            if not cqe["status"]:
                yield plane, bytes(frame)

    def _send_next(self, plane: int) -> None:
        if self._queued[plane] and not self._sending[plane]:
            frame, address = (
                self._queued[plane].popleft(),
                self._outboxes + plane * FRAME_SLOT_BYTES,
            )
            self._sending[plane] = True
            self._control.device.write(address, frame)
            self._control.command(Op.SEND_FRAME, plane, address=address, length=len(frame))
