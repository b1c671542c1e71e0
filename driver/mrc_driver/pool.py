"""Device memory for rings and for the verbs layer's regions."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable

from mrc_driver.device import PAGE_BYTES, Device, DriverError
from mrc_driver.timer import Timer


class MemoryPool:
    """Gives memory back through the device's `free`, or keeps it for reuse if there is none.

    Before revision 3 no register tells when the accesses of a QP that was reset have ended. So on
    such a NIC, memory that they may touch is held for `hold_ns` first.
    """

    def __init__(self, device: Device, timer: Timer, hold_ns: int) -> None:
        self._device, self._timer, self._hold_ns = device, timer, hold_ns
        free = getattr(device, "free", None)
        self._free: Callable[[int], object] | None = free if callable(free) else None
        self._sizes: dict[int, int] = {}
        self._held: deque[tuple[int, int]] = deque()  # until when, and the address
        self._spare: dict[int, list[int]] = {}
        self._spare_sizes: list[int] = []

    def take(self, size: int) -> int:
        """The address of zeroed memory."""
        size = -(-size // PAGE_BYTES) * PAGE_BYTES
        self.tend()
        while (address := self._reuse(size, most=2 * size)) is None:
            try:
                address = int(self._device.alloc(size))
            except DriverError:
                if (address := self._reuse(size, most=1 << 64)) is not None:
                    break
                if not self._wait_for_held():
                    raise
            else:
                self._sizes[address] = size
                break
        return address

    def give_back(self, address: int, *, in_use: bool) -> None:
        """`in_use`: an access by the NIC may have been under way before the last fence."""
        if in_use and self._hold_ns:
            self._held.append((self._timer.now_ns() + self._hold_ns, address))
            self._timer.wake_at(self._held[0][0])
        else:
            self._release(address)

    def tend(self) -> None:
        """Release what has been held for long enough."""
        if self._held:
            now = self._timer.now_ns()
            while self._held and self._held[0][0] <= now:
                self._release(self._held.popleft()[1])
            if self._held:
                self._timer.wake_at(self._held[0][0])

    def _wait_for_held(self) -> bool:
        """False if nothing is held, or if time stands still, as it does in a simulation."""
        count, before = len(self._held), None
        while count and len(self._held) == count and (now := self._timer.now_ns()) != before:
            before = now
            self.tend()
        return len(self._held) < count

    def _release(self, address: int) -> None:
        if self._free:
            del self._sizes[address]
            self._free(address)
            return
        size = self._sizes[address]
        if size not in self._spare:
            insort(self._spare_sizes, size)
        self._spare.setdefault(size, []).append(address)

    def _reuse(self, size: int, most: int) -> int | None:
        at = bisect_left(self._spare_sizes, size)
        if at == len(self._spare_sizes) or (found := self._spare_sizes[at]) > most:
            return None
        address = self._spare[found].pop()
        if not self._spare[found]:
            del self._spare[found], self._spare_sizes[at]
        self._device.write(address, bytes(size))
        return address
