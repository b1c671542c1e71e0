"""The event queue that every simulation runs on. Time is in whole picoseconds."""

from __future__ import annotations

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any, TypeVar

NS = 1_000
US = 1_000_000
NEVER = 1 << 62

A = TypeVar("A")
B = TypeVar("B")
_SPREAD = object()  # in place of an event's second argument: the first is a tuple of them all


class Kernel:
    """Calls functions in time order; those due at the same time, in the order they were added."""

    __slots__ = ("_added", "_queue", "now")

    def __init__(self) -> None:
        self.now = 0
        self._queue: list[tuple[int, int, Callable[..., object], Any, Any]] = []
        self._added = 0

    def at(self, time_ps: int, fn: Callable[..., object], *args: Any) -> None:
        """Call `fn(*args)` at `time_ps`, which may be now but not earlier."""
        self.at2(time_ps, fn, args, _SPREAD)

    def at2(self, time_ps: int, fn: Callable[[A, B], object], first: A, second: B) -> None:
        """`at` for each hop of a packet: Python calls faster with a fixed number of arguments."""
        if time_ps < self.now:
            raise ValueError(f"{time_ps} ps is in the past: it is now {self.now} ps")
        self._added = added = self._added + 1
        heappush(self._queue, (time_ps, added, fn, first, second))

    @property
    def next_time(self) -> int:
        """When the next event is due, or NEVER."""
        return self._queue[0][0] if self._queue else NEVER

    def run_to(self, time_ps: int) -> None:
        """Run every event due up to and including `time_ps`, and move the clock there."""
        queue = self._queue
        while queue and queue[0][0] <= time_ps:
            self.now, _, fn, first, second = heappop(queue)
            if second is _SPREAD:
                fn(*first)
            else:
                fn(first, second)
        if time_ps > self.now:
            self.now = time_ps

    def run_until(self, done: Callable[[], object], limit_ps: int) -> bool:
        """Run until `done()` holds, tested after each event, or the clock reaches `limit_ps`."""
        queue = self._queue
        while not done():
            if not queue or queue[0][0] > limit_ps:
                self.now = max(self.now, limit_ps)
                return False
            self.now, _, fn, first, second = heappop(queue)
            if second is _SPREAD:
                fn(*first)
            else:
                fn(first, second)
        return True
