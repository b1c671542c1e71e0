"""The events inside the fabric. They run in batches, which costs far less than the kernel's queue.

Nothing that a switch does shows anywhere else sooner than the shortest link's delay. So the
switches may fall behind the kernel by that long, and then catch up in order.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any, Protocol

from mrc_sim.kernel import Kernel

_TIME = itemgetter(0)


class Backlogged(Protocol):
    def catch_up(self) -> None: ...


class Hops:
    __slots__ = ("_batches", "_kernel", "_span_ps", "backlogged", "now")

    def __init__(self, kernel: Kernel, shortest_delay_ps: int) -> None:
        self._kernel, self._span_ps = kernel, max(shortest_delay_ps, 1)
        self._batches: dict[int, list[tuple[int, Callable[[Any, Any], object], Any, Any]]] = {}
        self.now = 0
        """The switches' time."""
        self.backlogged: dict[Backlogged, None] = {}
        """Ports that must send what they can before this batch ends."""

    def at2(self, time_ps: int, fn: Callable[[Any, Any], object], first: Any, second: Any) -> None:
        """As the kernel's."""
        number = time_ps // self._span_ps
        if (batch := self._batches.get(number)) is None:
            batch = self._batches[number] = []
            self._kernel.at((number + 1) * self._span_ps - 1, self._run, number)
        batch.append((time_ps, fn, first, second))

    def _run(self, number: int) -> None:
        batch = self._batches.pop(number)
        batch.sort(key=_TIME)
        for self.now, fn, first, second in batch:
            fn(first, second)
        self.now, ports, self.backlogged = self._kernel.now, self.backlogged, {}
        for port in ports:
            port.catch_up()
