"""One NIC of the compiled loop, between its host and the fabric."""

from __future__ import annotations

import sys
from collections.abc import Callable

from mrc_sim.engines.verilated import library
from mrc_sim.engines.verilated.library import Loop
from mrc_sim.errors import Violation
from mrc_sim.fabric.unencoded import Transmit
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.kernel import NEVER

# Far longer than any block works on an input without a sign at the pins or the trace ports.
_QUIET_CYCLES = 256
_CHANNELS = ("ar", "r", "aw", "w", "b", "tx", "rx")


class VerilatedNic:
    def __init__(
        self,
        loop: Loop,
        index: int,
        host: int,
        planes: int,
        memory: HostMemory,
        transmit: Transmit,
        wait: Callable[[Callable[[], object], int], bool],
    ) -> None:
        self._loop, self._calls, self._handle = loop, loop.calls, loop.handle
        self._index, self._host = index, host
        self._memory, self._transmit, self._wait = memory, transmit, wait
        self._links = (1 << planes) - 1
        self._read_value = 0
        self.accesses = 0
        """Register accesses not yet answered."""
        self.actions_due = self.frames_received = 0
        self._calls.mrc_add_nic(self._handle)

    def write32(self, offset: int, value: int) -> None:
        self.accesses += 1
        self._calls.mrc_access(self._handle, self._index, True, offset, value)

    def read32(self, offset: int) -> int:
        self.accesses += 1
        self._calls.mrc_access(self._handle, self._index, False, offset, 0)
        self._wait(lambda: not self.accesses, NEVER)
        return self._read_value

    @property
    def writes_pending(self) -> bool:
        return bool(self.accesses)

    def receive(self, plane: int, frame: bytes, bad: bool = False) -> None:
        if frame:
            self.frames_received += 1
            self._calls.mrc_receive(self._handle, self._index, plane, frame, len(frame), bad)

    def set_link(self, plane: int, up: bool) -> None:
        self._links = self._links & ~(1 << plane) | up << plane
        self._calls.mrc_set_links(self._handle, self._index, self._links)

    @property
    def irq(self) -> bool:
        return bool(self._calls.mrc_irq(self._handle, self._index))

    def set_stalls(self, share: float, seed: int) -> None:
        """From now on, each channel pauses in this share of the cycles in which it could run."""
        self._calls.mrc_set_stalls(self._handle, self._index, round(share * 2**32), seed)

    def stall(self, channel: str, cycles: int) -> None:
        """Let no beat pass for that long on a channel such as `tx0`, `data1_w` or `ring_ar`."""
        bus, _, part = channel.partition("_")
        kind = bus.rstrip("0123456789")
        plane = -1 if bus == "ring" else int(bus[len(kind) :])
        self._calls.mrc_hold(
            self._handle, self._index, plane, _CHANNELS.index(part or kind), cycles
        )

    def idle(self) -> bool:
        if self.accesses or self.actions_due:
            return False
        return bool(self._calls.mrc_quiet_cycles(self._handle, self._index) >= _QUIET_CYCLES)

    def act(self, kind: int, plane: int, value: int, data: bytes) -> None:
        """Do what the loop asked for, now that it is due."""
        self.actions_due -= 1
        if kind == library.FRAME:
            self._transmit(plane, data)
        elif kind == library.READ:
            self._read(plane, value, int.from_bytes(data, sys.byteorder))
        elif kind == library.WRITE:
            self._write(plane, value, data)
        elif kind == library.ANSWER:
            self.accesses -= 1
            self._read_value = value
        else:
            raise Violation(f"host {self._host}, cycle {self._loop.cycle}: {data.decode()}")

    def _read(self, plane: int, address: int, length: int) -> None:
        data, response = self._memory.axi_read(address, length)
        self._calls.mrc_serve_read(self._handle, self._index, plane, data, length, response)

    def _write(self, plane: int, address: int, data: bytes) -> None:
        response = self._memory.axi_write(address, data)
        self._calls.mrc_serve_write(self._handle, self._index, plane, response)
