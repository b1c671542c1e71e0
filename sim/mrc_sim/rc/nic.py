"""An RC NIC's ports: which frame goes next, and which QP gets one that arrives."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import Protocol

from mrc_driver.config import FIRST_QP
from mrc_sim.fabric.packet import Packet
from mrc_sim.fabric.unencoded import Transmit
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.kernel import NEVER, Kernel
from mrc_sim.rc import frames
from mrc_sim.scenario.timing import wire_bytes

_COUNTERS = "tx_packets rx_admitted rx_out_of_order rx_duplicates rx_bad_icrc naks cnps timeouts"


@dataclass(frozen=True)
class Settings:
    planes: int
    link_gbps: int
    mtu: int
    first_psn: int
    latency_ps: int
    """Of host memory."""
    timeout_ps: int
    retries: int
    dcqcn: bool


class Sender(Protocol):
    ready_ps: int
    """When its next packet may start, or NEVER."""
    queued: bool

    def next_frame(self) -> bytes: ...


class RcPort:
    """Control frames first; then the QP that has waited longest, which makes a round robin."""

    def __init__(self, kernel: Kernel, gbps: int, plane: int, transmit: Transmit) -> None:
        self._kernel, self._gbps, self._plane, self._transmit = kernel, gbps, plane, transmit
        self._control: deque[bytes] = deque()
        self._senders: list[tuple[int, int, Sender]] = []
        self._order = count()
        self._wake_ps = NEVER
        self.sending = self.paused = False
        self.up = True

    def send_control(self, frame: bytes) -> None:
        if self.up:
            self._control.append(frame)
            self.pump()

    def offer(self, sender: Sender) -> None:
        """Call this when a sender has something new to send."""
        self._queue(sender)
        self.pump()

    def pump(self) -> None:
        if self.sending or not self.up:
            return
        if frame := self._control.popleft() if self._control else self._next_data():
            self.sending = True
            duration = wire_bytes(len(frame)) * 8000 // self._gbps
            self._kernel.at(self._kernel.now + duration, self._sent, frame)

    def _queue(self, sender: Sender) -> None:
        if not sender.queued and sender.ready_ps != NEVER:
            sender.queued = True
            turn = max(sender.ready_ps, self._kernel.now)
            heappush(self._senders, (turn, next(self._order), sender))

    def _next_data(self) -> bytes | None:
        now = self._kernel.now
        while self._senders and not self.paused:
            turn, _, sender = self._senders[0]
            if turn > now:
                if not now < self._wake_ps <= turn:
                    self._wake_ps = turn
                    self._kernel.at(turn, self.pump)
                break
            heappop(self._senders)
            sender.queued = False
            # Since it joined the queue, it may have gone back or failed.
            frame = sender.next_frame() if sender.ready_ps <= now else None
            self._queue(sender)
            if frame:
                return frame
        return None

    def _sent(self, frame: bytes) -> None:
        self.sending = False
        self._transmit(self._plane, frame)
        self.pump()


class RcNic:
    def __init__(self, settings: Settings, kernel: Kernel, transmit: Transmit) -> None:
        self.settings, self.kernel = settings, kernel
        self.memory = HostMemory()
        self.counters = dict.fromkeys(_COUNTERS.split(), 0)
        gbps = settings.link_gbps
        self.ports = [RcPort(kernel, gbps, plane, transmit) for plane in range(settings.planes)]
        self.qps: dict[int, Callable[[Packet, bytes], None]] = {}
        """Who takes each QP's frames and their bodies."""

    @property
    def next_qp(self) -> int:
        return FIRST_QP + len(self.qps)

    def receive(self, plane: int, frame: bytes) -> None:
        packet = Packet(0, plane, frame, self.kernel.now)
        body = frames.checked_body(packet)
        if body is None:
            self.counters["rx_bad_icrc"] += 1
        else:
            self.qps[packet.dest_qp](packet, body)

    def set_link(self, plane: int, up: bool) -> None:
        self.ports[plane].up = up
        self.ports[plane].pump()

    def pause(self, plane: int, paused: bool) -> None:
        self.ports[plane].paused = paused
        self.ports[plane].pump()
