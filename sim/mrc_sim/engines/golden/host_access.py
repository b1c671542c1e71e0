"""A golden NIC's reads and writes of host memory, and how long they take."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from mrc_driver.config import NicConfig
from mrc_golden.nic import Model
from mrc_sim.hosts.memory import BusError, HostMemory
from mrc_sim.kernel import Kernel

_PIPELINE_CYCLES = 20  # of a lane and an engine, each way


class HostAccess:
    """`settle` is called when an access has ended, since the model may have steps to take."""

    def __init__(
        self,
        config: NicConfig,
        kernel: Kernel,
        memory: HostMemory,
        latency_ps: int,
        model: Model,
        settle: Callable[[], None],
    ) -> None:
        self._kernel, self._memory, self._model, self._settle = kernel, memory, model, settle
        self._cycle, self._beat = int(1e6 // config.clock_mhz), config.data_bytes
        self._latency = latency_ps + _PIPELINE_CYCLES * self._cycle
        self._written_at = [0] * config.planes
        self._ring_writes: deque[tuple[int, int, bytes]] = deque()
        self.pending = 0
        """Calls of `after_access` that have yet to run."""

    def through_lane(self, length: int) -> int:
        """When a payload that starts now has passed a lane and host memory."""
        return self._kernel.now + self._latency + length // self._beat * self._cycle

    def after_access(self, action: Callable[..., None], *args: object) -> None:
        """Call `action` once a request has been to host memory and back."""

        def run() -> None:
            self.pending -= 1
            action(*args)
            self._settle()

        self.pending += 1
        self._kernel.at(self._kernel.now + self._latency, run)

    def place(self, plane: int, address: int, payload: bytes) -> None:
        try:
            self._memory.write(address, payload)
            error = False
        except BusError:
            error = True
        # A lane's writes are answered in order.
        if (done := self.through_lane(len(payload))) > self._written_at[plane]:
            self._written_at[plane] = done
        self._kernel.at2(self._written_at[plane], self._written, plane, error)

    def _written(self, plane: int, error: bool) -> None:
        commit = self._model.commit
        commit.written(plane, error)
        if commit.ready():
            self._settle()

    def write_ring(self, address: int, entry: bytes) -> None:
        due = self._kernel.now + self._latency
        self._ring_writes.append((due, address, entry))
        self.after_access(self.flush_rings, due)

    def flush_rings(self, due_by: int) -> None:
        while self._ring_writes and self._ring_writes[0][0] <= due_by:
            _, address, entry = self._ring_writes.popleft()
            try:
                self._memory.write(address, entry)
            except BusError:
                self._model.shared.counters["ring_write_faults"] += 1
