"""A switch's output port: two queues in strict priority, and the link behind them."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mrc_driver import registers
from mrc_driver.config import MIN_FRAME
from mrc_sim.fabric.hops import Hops
from mrc_sim.fabric.packet import ECN_CE, Packet
from mrc_sim.kernel import NEVER, US, Kernel
from mrc_sim.scenario import Fault
from mrc_sim.scenario.links import LinkName
from mrc_sim.scenario.thresholds import Thresholds
from mrc_sim.scenario.timing import WIRE_OVERHEAD

# The switches are set up for the code points that a NIC has after reset, or that its dialect has.
_TRIMMABLE, _TRIMMABLE_RETX = registers.DSCP_TRIMMABLE.reset, registers.DSCP_TRIMMABLE_RETX.reset
_CONTROL, _TRIMMED_LASTHOP = registers.DSCP_CONTROL.reset, registers.DSCP_TRIMMED_LASTHOP.reset


@dataclass
class Counts:
    dropped: int = 0
    """By `loss`, a full queue, a fault, a hook or the lack of a route."""
    trimmed: int = 0
    marked: int = 0
    corrupted: int = 0
    duplicated: int = 0
    pauses: int = 0
    wrong_mac: int = 0
    """Of the dropped: for a wrong MAC address or VLAN tag."""


class Switching:
    """What all ports share."""

    def __init__(
        self,
        kernel: Kernel,
        *,
        shortest_delay_ps: int,
        levels: Thresholds,
        trimming: bool,
        trimmed_dscp: int,
        seed: int,
        lost: Callable[[Packet], None],
    ) -> None:
        self.kernel = kernel
        self.hops = Hops(kernel, shortest_delay_ps)
        self.seed = seed
        self.lost = lost
        self.counts = Counts()
        self.origin_ps = 0
        """The kernel's time at scenario time 0."""
        self.mark_from, self.mark_all = levels.mark_from, levels.mark_all
        self.ramp = (self.mark_all - self.mark_from) / levels.mark_chance
        """Bytes over which the chance of a mark would rise to 1, did it not jump at `mark_all`."""
        self.drop_at, self.control_drop_at = levels.full, levels.control_full
        self.trimmed_dscp = trimmed_dscp
        self.high_priority = frozenset((_CONTROL, trimmed_dscp, _TRIMMED_LASTHOP))
        trim_at = {_TRIMMABLE: levels.trim, _TRIMMABLE_RETX: levels.trim_resend}
        self.trim_at = trim_at if trimming else {}

    def drop(self, packet: Packet) -> None:
        self.counts.dropped += 1
        if not packet.trimmed:
            self.lost(packet)


def _timing_ps(fault: Fault) -> tuple[int, int, int, int]:
    """A fault's first start and last end in scenario time, its period and its length."""
    start = round(fault.at_us * US)
    if fault.for_us is None:
        return start, NEVER, NEVER, NEVER
    length = round(fault.for_us * US)
    period = round(fault.period_us * US) if fault.period_us else NEVER
    return start, start + (fault.count - 1) * period + length, period, length


class Port:
    """Sends each packet whole, then calls `arrive(packet, far_end)` when its last bit is there.

    It costs no event to leave a queue: the port works out who has left whenever it is next asked.
    """

    __slots__ = (
        "_arrive",
        "_data",
        "_far_end",
        "_faults",
        "_forward",
        "_free_at",
        "_high",
        "_high_bytes",
        "_hops",
        "_marks",
        "_name",
        "_paused",
        "_rng",
        "_shared",
        "_trim_dscp",
        "_wake_at",
        "busy_ps",
        "data_bytes",
        "delay_ps",
        "drops",
        "marks",
        "peak_bytes",
        "ps_per_byte",
        "trims",
    )

    def __init__(
        self,
        shared: Switching,
        name: LinkName,
        arrive: Callable[[Packet, int], None],
        far_end: int,
        faults: Sequence[Fault],
        ps_per_byte: float,
        delay_ps: int,
        *,
        last_hop: bool = False,
        marks: bool = True,
    ) -> None:
        """With a `ps_per_byte` of 0, sending takes no time unless a fault slows it."""
        self._shared, self._hops = shared, shared.hops
        self._forward = shared.kernel.at2 if last_hop else shared.hops.at2
        self._arrive, self._far_end = arrive, far_end
        self._faults = [(*_timing_ps(fault), fault) for fault in faults]
        self._marks = marks
        self._trim_dscp = _TRIMMED_LASTHOP if last_hop else shared.trimmed_dscp
        self.ps_per_byte, self.delay_ps = ps_per_byte, delay_ps
        self._high: deque[Packet] = deque()
        self._data: deque[Packet] = deque()
        self._high_bytes = self.data_bytes = self._free_at = self._wake_at = 0
        self._name, self._paused = name, False
        self._rng: random.Random | None = None
        self.busy_ps = self.peak_bytes = self.marks = self.trims = self.drops = 0

    def put(self, packet: Packet, _: object = None) -> None:
        now = self._hops.now
        if self._free_at <= now:
            if self._data or self._high:
                self._drain(now)
            if self._free_at <= now:
                return self._send(packet, now)
        shared, dscp = self._shared, packet.traffic_class >> 2
        if self.data_bytes >= shared.trim_at.get(dscp, NEVER) and packet.kind == "data":
            shared.counts.trimmed += 1
            self.trims += 1
            shared.lost(packet)
            packet.trim(dscp := self._trim_dscp)
        if dscp in shared.high_priority:
            if self._high_bytes >= shared.control_drop_at:
                return self._drop(packet)
            self._high.append(packet)
            self._high_bytes += packet.length
        elif self.data_bytes >= shared.drop_at:
            return self._drop(packet)
        else:
            self._queue_data(packet)
        self._hops.backlogged[self] = None
        return None

    def _queue_data(self, packet: Packet) -> None:
        self._data.append(packet)
        self.data_bytes += packet.length
        if self.data_bytes > self.peak_bytes:
            self.peak_bytes = self.data_bytes

    def catch_up(self) -> None:
        self._drain(self._hops.now)
        if (self._high or (self._data and not self._paused)) and self._wake_at != self._free_at:
            self._wake_at = self._free_at
            self._hops.at2(self._free_at, self._wake, None, None)

    def _wake(self, *_: object) -> None:
        self._hops.backlogged[self] = None

    def _drain(self, now: int) -> None:
        """Send the queued packets whose turn has come by now."""
        while self._free_at <= now:
            if self._high:
                packet = self._high.popleft()
                self._high_bytes -= packet.length
            elif self._data and not self._paused:
                packet = self._take_data()
            else:
                return
            self._send(packet, self._free_at)

    def _take_data(self) -> Packet:
        shared, packet = self._shared, self._data.popleft()
        self.data_bytes = left = self.data_bytes - packet.length
        if (
            left > shared.mark_from
            and self._marks
            and left > min(shared.mark_from + self._draw() * shared.ramp, shared.mark_all)
            and 0 < packet.traffic_class & 3 < ECN_CE
        ):
            shared.counts.marked += 1
            self.marks += 1
            packet.mark()
        return packet

    def _send(self, packet: Packet, now: int) -> None:
        ps_per_byte, lost, length = self.ps_per_byte, False, packet.length
        for start, end, period, lasts, fault in self._faults:
            time_ps = now - self._shared.origin_ps
            if start <= time_ps < end and (time_ps - start) % period < lasts:
                if fault.gbps is not None:
                    ps_per_byte = max(ps_per_byte, 8000 / fault.gbps)
                elif fault.loss is None or self._draw() < fault.loss:
                    lost = True
        duration = round(
            ((length if length > MIN_FRAME else MIN_FRAME) + WIRE_OVERHEAD) * ps_per_byte
        )
        self._free_at = now + duration
        self.busy_ps += duration
        if lost:
            self._drop(packet)
        else:
            self._forward(now + duration + self.delay_ps, self._arrive, packet, self._far_end)

    def _draw(self) -> float:
        """From a sequence of its own, so that the order in which ports catch up changes nothing."""
        if not self._rng:
            self._rng = random.Random(f"{self._name} {self._shared.seed}")
        return self._rng.random()

    def _drop(self, packet: Packet) -> None:
        self.drops += 1
        self._shared.drop(packet)
