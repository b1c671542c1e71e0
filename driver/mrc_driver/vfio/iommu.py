"""A VFIO container's type 1 IOMMU. The numbers are those of <linux/vfio.h>."""

from __future__ import annotations

import errno
import fcntl
import struct
from bisect import bisect_left, insort
from typing import NamedTuple

from mrc_driver.device import PAGE_BYTES, DriverError

VFIO = ord(";") << 8 | 100
"""The first of VFIO's ioctls."""

_MAP_DMA, _UNMAP_DMA = VFIO + 13, VFIO + 14
_MAP, _UNMAP = struct.Struct("=IIQQQ"), struct.Struct("=IIQQ")
_READ, _WRITE = 1, 2
# Above the window of MSIs, and within the 39 bits that the smallest IOMMUs translate.
_FIRST, _END = 1 << 32, 1 << 39


class Pin(NamedTuple):
    """Whole pages of one process, and where the device is to find them."""

    container: int
    address: int
    length: int
    bus: int

    def make(self, *, writable: bool) -> None:
        """Only the process that owns the pages can."""
        request = _MAP.pack(
            _MAP.size, _READ | _WRITE * writable, self.address, self.bus, self.length
        )
        try:
            fcntl.ioctl(self.container, _MAP_DMA, request)
        except OSError as error:
            hint = "; raise `ulimit -l`" if error.errno == errno.ENOMEM else ""
            raise DriverError(f"cannot pin {self.length} bytes: {error.strerror}{hint}") from None


class Iommu:
    """Hands out bus addresses in turn, with a gap after each, so that a stray access faults."""

    def __init__(self, container: int) -> None:
        self._container, self._next = container, _FIRST
        self._taken: list[tuple[int, int]] = []  # start and end, in order

    def reserve(self, address: int, length: int) -> tuple[int, Pin]:
        """The bus address of these bytes, once the pin is made."""
        within = address % PAGE_BYTES
        size = -(-(within + length) // PAGE_BYTES) * PAGE_BYTES
        bus = self._find(self._next, size) or self._find(_FIRST, size)
        if not bus:
            raise DriverError(
                f"the IOMMU's {_END - _FIRST >> 30} GiB have no room for {size} bytes"
            )
        insort(self._taken, (bus, bus + size))
        self._next = bus + size + PAGE_BYTES
        return bus + within, Pin(self._container, address - within, size, bus)

    def release(self, bus: int) -> None:
        """Unpin the pages of one `reserve`, whichever process has pinned them."""
        index = bisect_left(self._taken, (bus - bus % PAGE_BYTES,))
        start, end = self._taken[index]
        fcntl.ioctl(self._container, _UNMAP_DMA, _UNMAP.pack(_UNMAP.size, 0, start, end - start))
        del self._taken[index]

    def _find(self, bus: int, size: int) -> int:
        for start, end in self._taken[max(0, bisect_left(self._taken, (bus,)) - 1) :]:
            if bus + size < start:
                break
            bus = max(bus, end + PAGE_BYTES)
        return bus if bus + size <= _END else 0
