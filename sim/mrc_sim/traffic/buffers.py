"""Where messages lie in host memory, what they hold, and whether they arrived intact."""

from __future__ import annotations

import random
from dataclasses import dataclass

from mrc_driver.device import PAGE_BYTES
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.scenario.places import GUARD_BYTES, stride

GUARD = b"\xa5"
_CHUNK_BYTES = 1 << 16
_ZEROS = bytes(_CHUNK_BYTES)
_NO_ZEROS = bytes([1, *range(1, 256)])


class Pattern:
    """Seeded data. It has no zero byte, so a byte that was never written always shows."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(f"data {seed}")
        self._pool = memoryview(self._random.randbytes(16 * _CHUNK_BYTES).translate(_NO_ZEROS))

    def fill(self, memory: HostMemory, address: int, length: int) -> None:
        for done in range(0, length, _CHUNK_BYTES):
            start = self._random.randrange(len(self._pool) - _CHUNK_BYTES)
            size = min(_CHUNK_BYTES, length - done)
            memory.lend(address + done, self._pool[start : start + size])


@dataclass(frozen=True)
class Buffer:
    """The place of one message: `length` bytes at `address`, and guard bytes around them."""

    memory: HostMemory
    address: int
    length: int

    def read(self) -> bytes:
        return self.memory.read(self.address, self.length)

    def clear(self) -> None:
        """Make this a target: zeros inside, guard bytes around."""
        for done in range(0, self.length, _CHUNK_BYTES):
            self.memory.write(self.address + done, _ZEROS[: self.length - done])
        for address, length in self._guards():
            self.memory.write(address, GUARD * length)

    def damaged_guard(self) -> str | None:
        """The first guard byte that has changed since `clear`, in words."""
        for address, length in self._guards():
            found = self.memory.read(address, length)
            if found != GUARD * length:
                at = address + length - len(found.lstrip(GUARD))
                return f"the guard byte at offset {at - self.address} was overwritten"
        return None

    def difference_from(self, source: Buffer) -> str | None:
        """The first byte in which this target is wrong, in words."""
        for done in range(0, self.length, _CHUNK_BYTES):
            size = min(_CHUNK_BYTES, self.length - done)
            found = self.memory.read(self.address + done, size)
            wanted = source.memory.read(source.address + done, size)
            if found != wanted:
                at = next(i for i in range(size) if found[i] != wanted[i])
                return f"byte {done + at} is {found[at]:#04x}, and the source has {wanted[at]:#04x}"
        return self.damaged_guard()

    def _guards(self) -> tuple[tuple[int, int], tuple[int, int]]:
        # The previous place ends in guard bytes too, so the two may overlap.
        offset, end = self.address % PAGE_BYTES, self.address + self.length
        before = offset + GUARD_BYTES
        after = stride(self.length, offset) - offset - self.length
        return (self.address - before, before), (end, after)


class Arena:
    """One allocation, cut into places."""

    def __init__(self, memory: HostMemory, strides: int) -> None:
        self.memory = memory
        # A leading page holds the guard bytes of the first place.
        self.length = PAGE_BYTES + strides
        self.address = memory.alloc(self.length)
        self._next = self.address + PAGE_BYTES

    def take(self, length: int, offset: int) -> Buffer:
        buffer = Buffer(self.memory, self._next + offset, length)
        self._next += stride(length, offset)
        return buffer
