"""Priority flow control: a switch that holds too much from one link pauses all data on it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from mrc_driver.config import MAX_FRAME, MIN_FRAME
from mrc_sim.fabric.packet import Packet
from mrc_sim.fabric.port import Port, Switching
from mrc_sim.scenario.timing import wire_bytes


class Ingress:
    """Counts the data that came in by one link and still waits at any port of the switch.

    What is in flight when it pauses is kept too: the headroom is taken to be enough.
    """

    def __init__(self, shared: Switching, pause: Callable[[bool], None]) -> None:
        self._shared, self._pause = shared, pause
        self._held = 0
        self._paused = False

    def add(self, length: int) -> None:
        """Negative when a frame leaves."""
        shared = self._shared
        self._held += length
        paused = self._held > shared.drop_at - 2 * MAX_FRAME * self._paused
        if paused != self._paused:
            self._paused = paused
            shared.counts.pauses += paused
            travel_ps = shared.delay_ps + round(wire_bytes(MIN_FRAME) * shared.ps_per_byte)
            shared.kernel.at(shared.kernel.now + travel_ps, self._pause, paused)


class LosslessPort(Port):
    """Never drops data, and holds it while the far end asks. Control frames still pass."""

    _paused = False

    @cached_property
    def _far_ingress(self) -> Ingress:
        return Ingress(self._shared, self._pause)

    def put(self, packet: Packet) -> None:
        if packet.traffic_class >> 2 in self._shared.high_priority:
            super().put(packet)
            return
        if packet.held:
            packet.held(packet.length)
        self._data.append(packet)
        self._data_bytes += packet.length
        self._wake()

    def _pause(self, paused: bool) -> None:
        self._paused = paused
        self._wake()

    def _wake(self) -> None:
        if self._data and not self._paused and not self._waiting:
            self._waiting = True
            kernel = self._shared.kernel
            kernel.at(max(kernel.now, self._free_at), self._dequeue)

    def _dequeue(self) -> None:
        if not self._high:
            if self._paused:
                self._waiting = False
                return
            packet = self._data[0]
            if packet.held:
                packet.held(-packet.length)
            packet.held = self._far_ingress.add
        super()._dequeue()
