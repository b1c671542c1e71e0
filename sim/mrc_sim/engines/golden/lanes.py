"""A golden NIC's transmit lanes: frames wait for their payload, and leave at the link rate."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sized

from mrc_driver.config import NicConfig
from mrc_sim.fabric.unencoded import Transmit, Unencoded
from mrc_sim.kernel import Kernel
from mrc_sim.scenario.timing import LANE_PACKETS, WIRE_OVERHEAD

_RAW = -1  # in place of a length: a frame of the slow path, which is no part of the backlog
_BYTES_PER_BANK = 2 * 4096 // 3  # four busy banks of the RTL keep two packets more in a lane


class _Lane:
    __slots__ = ("backlog", "control", "data", "packets", "payload", "sending")

    def __init__(self) -> None:
        self.data: deque[tuple[int, bytes | Unencoded, int]] = deque()
        """Ready at, frame, payload bytes or `_RAW`."""
        self.control: deque[bytes | Unencoded] = deque()
        self.backlog = self.packets = 0
        self.sending = False
        self.payload: int | None = None
        """Bytes in the frame being sent, if that is a Write."""


class Lanes:
    """One for each plane. `senders` are the QPs that want to send."""

    def __init__(
        self, config: NicConfig, kernel: Kernel, transmit: Transmit, senders: Sized, backlog: int
    ) -> None:
        self._kernel, self._transmit, self._senders = kernel, transmit, senders
        self._banks, self._link_gbps = config.bank_count, config.link_gbps
        self._lanes = [_Lane() for _ in range(config.planes)]
        self.backlog = backlog
        """The `tx_backlog` register: a lane is idle while it holds fewer bytes of payload."""
        self.idle = (1 << config.planes) - 1
        """A bit for each lane that takes another write."""
        self.on_room: Callable[[], None] = lambda: None
        """Called when a write has left."""
        self.on_frame_sent: Callable[[int], None] = lambda _: None
        """Called with the plane when a frame of the slow path has left."""

    @property
    def empty(self) -> bool:
        return not any(lane.sending or lane.data for lane in self._lanes)

    def set_backlog(self, backlog: int) -> None:
        self.backlog, self.idle = backlog, self.below(backlog)

    def below(self, backlog: int) -> int:
        mask = 0
        for plane, lane in enumerate(self._lanes):
            if lane.backlog < backlog and lane.packets < LANE_PACKETS:
                mask |= 1 << plane
        return mask

    def add_control(self, plane: int, frame: bytes | Unencoded) -> None:
        self._lanes[plane].control.append(frame)
        self._pump(plane)

    def add_frame(self, plane: int, frame: bytes, read_at: int) -> None:
        self._lanes[plane].data.append((read_at, frame, _RAW))
        self._pump(plane)

    def add_write(self, plane: int, frame: bytes | Unencoded, length: int, read_at: int) -> None:
        lane = self._lanes[plane]
        lane.backlog += length
        lane.packets += 1
        if self._is_busy(lane):
            self.idle &= ~(1 << plane)
        lane.data.append((read_at, frame, length))
        if not lane.sending:
            self._pump(plane)

    def _is_busy(self, lane: _Lane) -> bool:
        """Banks that send side by side all see a lane as idle, and so fill it further."""
        banks = min(self._banks, len(self._senders) or 1)
        most = self.backlog + (banks - 1) * _BYTES_PER_BANK
        return lane.backlog >= most or lane.packets >= LANE_PACKETS

    def _pump(self, plane: int) -> None:
        """Start the port's next frame, or come back when one has been read."""
        lane, kernel = self._lanes[plane], self._kernel
        if lane.sending:
            return
        if lane.control:
            frame, lane.payload = lane.control.popleft(), None
        elif not lane.data:
            return
        elif lane.data[0][0] > kernel.now:
            return kernel.at(lane.data[0][0], self._pump, plane)
        else:
            _, frame, lane.payload = lane.data.popleft()
        lane.sending = True
        size = frame.length if isinstance(frame, Unencoded) else len(frame)
        duration = (size + WIRE_OVERHEAD) * 8000 // self._link_gbps
        return kernel.at2(kernel.now + duration, self._sent, plane, frame)

    def _sent(self, plane: int, frame: bytes | Unencoded) -> None:
        lane = self._lanes[plane]
        length = lane.payload
        lane.sending = False
        self._transmit(plane, frame)
        if lane.data or lane.control:
            self._pump(plane)
        if length == _RAW:
            self.on_frame_sent(plane)
        elif length is not None:
            lane.backlog -= length
            lane.packets -= 1
            if not self._is_busy(lane):
                self.idle |= 1 << plane
            self.on_room()
