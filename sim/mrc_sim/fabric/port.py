"""A switch's output port: two queues in strict priority, and the link behind them."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from mrc_driver import registers
from mrc_sim.fabric.packet import ECN_CE, Packet
from mrc_sim.kernel import NEVER, US, Kernel
from mrc_sim.scenario import Fault
from mrc_sim.scenario.thresholds import CONTROL_DROP_AT, TRIM_AT, TRIM_RESEND_AT, Thresholds
from mrc_sim.scenario.timing import wire_bytes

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
        link_gbps: int,
        delay_ps: int,
        levels: Thresholds,
        trimming: bool,
        trimmed_dscp: int,
        rng: random.Random,
        lost: Callable[[Packet], None],
    ) -> None:
        self.kernel = kernel
        self.ps_per_byte = 8000 / link_gbps
        self.delay_ps = delay_ps
        self.rng = rng
        self.lost = lost
        self.counts = Counts()
        self.origin_ps = 0
        """The kernel's time at scenario time 0."""
        self.mark_from, self.mark_all = levels.mark_from, levels.mark_all
        self.ramp_end = self.mark_from + (self.mark_all - self.mark_from) / levels.mark_chance
        """Where the chance of a mark would reach 1, if it did not jump there at `mark_all`."""
        self.drop_at, self.control_drop_at = levels.full, CONTROL_DROP_AT * levels.bdp
        self.trimmed_dscp = trimmed_dscp
        self.high_priority = frozenset((_CONTROL, trimmed_dscp, _TRIMMED_LASTHOP))
        trim_at = {_TRIMMABLE: TRIM_AT, _TRIMMABLE_RETX: TRIM_RESEND_AT}
        self.trim_at = {dscp: at * levels.bdp for dscp, at in trim_at.items() if trimming}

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


@cache
def _duration_ps(length: int, ps_per_byte: float) -> int:
    return round(wire_bytes(length) * ps_per_byte)


class Port:
    """Sends each packet whole, then calls `arrive(packet, far_end)` when its last bit is there.

    A packet that finds the port idle costs one event, and one that has to queue costs two.
    """

    __slots__ = (
        "_arrive",
        "_data",
        "_data_bytes",
        "_delay_ps",
        "_far_end",
        "_faults",
        "_free_at",
        "_high",
        "_high_bytes",
        "_marks",
        "_ps_per_byte",
        "_shared",
        "_trim_dscp",
        "_waiting",
    )

    def __init__(
        self,
        shared: Switching,
        arrive: Callable[[Packet, int], None],
        far_end: int,
        faults: Sequence[Fault],
        *,
        last_hop: bool = False,
        marks: bool = True,
        transparent: bool = False,
    ) -> None:
        """A `transparent` port takes no time unless a fault slows it."""
        self._shared = shared
        self._arrive = arrive
        self._far_end = far_end
        self._faults = [(*_timing_ps(fault), fault) for fault in faults]
        self._marks = marks
        self._trim_dscp = _TRIMMED_LASTHOP if last_hop else shared.trimmed_dscp
        self._ps_per_byte = 0 if transparent else shared.ps_per_byte
        self._delay_ps = 0 if transparent else shared.delay_ps
        self._high: deque[Packet] = deque()
        self._data: deque[Packet] = deque()
        self._high_bytes = self._data_bytes = self._free_at = 0
        self._waiting = False

    @property
    def data_bytes(self) -> int:
        return self._data_bytes

    def put(self, packet: Packet) -> None:
        shared = self._shared
        if not self._waiting and shared.kernel.now >= self._free_at:
            self._send(packet)
            return
        dscp = packet.traffic_class >> 2
        if self._data_bytes >= shared.trim_at.get(dscp, NEVER) and packet.kind == "data":
            shared.counts.trimmed += 1
            shared.lost(packet)
            packet.trim(dscp := self._trim_dscp)
        if dscp in shared.high_priority:
            if self._high_bytes >= shared.control_drop_at:
                shared.drop(packet)
                return
            self._high.append(packet)
            self._high_bytes += packet.length
        else:
            if self._data_bytes >= shared.drop_at:
                shared.drop(packet)
                return
            self._data.append(packet)
            self._data_bytes += packet.length
        if not self._waiting:
            self._waiting = True
            shared.kernel.at(self._free_at, self._dequeue)

    def _dequeue(self) -> None:
        shared = self._shared
        if self._high:
            packet = self._high.popleft()
            self._high_bytes -= packet.length
        else:
            packet = self._data.popleft()
            self._data_bytes -= packet.length
            if (
                self._marks
                and self._data_bytes > shared.mark_from
                and self._data_bytes
                > min(shared.rng.uniform(shared.mark_from, shared.ramp_end), shared.mark_all)
                and 0 < packet.traffic_class & 3 < ECN_CE
            ):
                shared.counts.marked += 1
                packet.mark()
        self._send(packet)
        if self._high or self._data:
            shared.kernel.at(self._free_at, self._dequeue)
        else:
            self._waiting = False

    def _send(self, packet: Packet) -> None:
        shared = self._shared
        now, ps_per_byte, lost = shared.kernel.now, self._ps_per_byte, False
        for start, end, period, length, fault in self._faults:
            time_ps = now - shared.origin_ps
            if start <= time_ps < end and (time_ps - start) % period < length:
                if fault.gbps is not None:
                    ps_per_byte = max(ps_per_byte, 8000 / fault.gbps)
                elif fault.loss is None or shared.rng.random() < fault.loss:
                    lost = True
        self._free_at = free_at = now + _duration_ps(packet.length, ps_per_byte)
        if lost:
            shared.drop(packet)
        else:
            shared.kernel.at2(free_at + self._delay_ps, self._arrive, packet, self._far_end)
