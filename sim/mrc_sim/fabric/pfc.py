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

    def __init__(
        self,
        shared: Switching,
        ps_per_byte: float,
        delay_ps: int,
        pause: Callable[[int, bool], None],
    ) -> None:
        """`pause(time_ps, paused)` is told when the news will reach the sender."""
        self._shared, self._pause = shared, pause
        self._travel_ps = delay_ps + round(wire_bytes(MIN_FRAME) * ps_per_byte)
        self._held = self._told_at = 0
        self._paused = False

    def add(self, length: int, now: int) -> None:
        """Negative when a frame leaves."""
        shared = self._shared
        self._held += length
        paused = self._held > shared.drop_at - 2 * MAX_FRAME * self._paused
        if paused != self._paused:
            self._paused = paused
            shared.counts.pauses += paused
            # Ports catch up one by one, so a later change may be counted first.
            self._told_at = max(self._told_at, now + self._travel_ps)
            self._pause(self._told_at, paused)


class LosslessPort(Port):
    """Never drops data, and holds it while the far end asks. Control frames still pass."""

    @cached_property
    def _far_ingress(self) -> Ingress:
        def pause(time_ps: int, paused: bool) -> None:
            self._hops.at2(time_ps, self._pause, paused, None)

        return Ingress(self._shared, self.ps_per_byte, self.delay_ps, pause)

    def put(self, packet: Packet, _: object = None) -> None:
        if packet.traffic_class >> 2 in self._shared.high_priority:
            super().put(packet)
            return
        self._resume()
        if packet.held:
            packet.held(packet.length, self._hops.now)
        self._queue_data(packet)
        self._drain(self._hops.now)

    def _pause(self, paused: bool, _: object) -> None:
        self._resume()
        self._paused = paused

    def _resume(self) -> None:
        """Bring the port to the present, since what comes next must not leave any sooner."""
        self._drain(self._hops.now)
        self._free_at = max(self._free_at, self._hops.now)
        self._wake()

    def _take_data(self) -> Packet:
        packet = self._data[0]
        if packet.held:
            packet.held(-packet.length, self._free_at)
        packet.held = self._far_ingress.add
        return super()._take_data()
