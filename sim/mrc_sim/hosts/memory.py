"""A host's memory: a sparse 64-bit address space that the driver and the NIC share."""

from __future__ import annotations

import mmap
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import suppress

from mrc_driver.device import PAGE_BYTES, DriverError

# Just below a multiple of 4 GiB, so that upper address bits and the carry into them matter.
FIRST_ADDRESS = 0x0012_34AB_FFF0_0000
# Larger allocations are mapped, so that pages never written cost nothing.
_MAP_FROM_BYTES = 1 << 18
# Only message buffers are this large. They are written densely, and page faults would dominate.
_HUGE_PAGES_FROM_BYTES = 1 << 24

OKAY, SLVERR, DECERR = 0, 2, 3
FILLER = b"\xee"
"""For AXI lanes that hold nothing. It is not 0, so that a NIC which uses them is found out."""

Watcher = Callable[[int, int], object]


class BusError(Exception):
    """An access that no memory answers."""

    def __init__(self, address: int, length: int, *, mapped: bool) -> None:
        reason = "is marked as failing" if mapped else "is outside every allocation"
        super().__init__(f"the access of {length} bytes at {address:#x} {reason}")
        self.response = SLVERR if mapped else DECERR


def _map(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= _HUGE_PAGES_FROM_BYTES:
        with suppress(AttributeError, OSError):  # not every system has them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


class _Allocation:
    __slots__ = ("base", "data", "failing", "loan_starts", "loans", "size", "watchers")

    def __init__(self, base: int, size: int) -> None:
        self.base = base
        self.size = size
        self.data: bytearray | mmap.mmap = bytearray(size) if size < _MAP_FROM_BYTES else _map(size)
        self.failing: list[tuple[int, int]] = []
        self.watchers: list[tuple[int, int, Watcher]] = []
        # What `lend` was given and `data` does not hold yet, by offset. No two overlap.
        self.loan_starts: list[int] = []
        self.loans: list[memoryview] = []

    def copy_loans(self, offset: int, length: int) -> int:
        """End the loans that touch the range. Returns where in the lists they were."""
        starts, loans = self.loan_starts, self.loans
        first, last = bisect_right(starts, offset), bisect_left(starts, offset + length)
        if first and starts[first - 1] + len(loans[first - 1]) > offset:
            first -= 1
        for start, loan in zip(starts[first:last], loans[first:last], strict=True):
            self.data[start : start + len(loan)] = loan
        del starts[first:last], loans[first:last]
        return first

    def check(self, address: int, length: int) -> None:
        for start, end in self.failing:
            if address < end and start < address + length:
                raise BusError(address, length, mapped=True)


class HostMemory:
    """Zero-filled allocations of whole pages, with an unmapped page after each."""

    def __init__(self) -> None:
        self._bases: list[int] = []
        self._allocations: list[_Allocation] = []
        self._next = FIRST_ADDRESS
        self._freed: dict[int, list[int]] = {}  # places in the lists, by size

    def alloc(self, size: int) -> int:
        """The address of `size` new bytes, 4 KiB aligned."""
        base, size = self._next, max(1, -(-int(size) // PAGE_BYTES)) * PAGE_BYTES
        if freed := self._freed.get(size):
            index = freed.pop()
            self._allocations[index] = _Allocation(self._bases[index], size)
            return self._bases[index]
        self._bases.append(base)
        self._allocations.append(_Allocation(base, size))
        self._next += size + PAGE_BYTES
        return base

    def free(self, address: int) -> None:
        """Unmap one allocation. The next of its size gets its address."""
        index = bisect_left(self._bases, address := int(address))
        if self._bases[index : index + 1] != [address] or not self._allocations[index].size:
            raise DriverError(f"{address:#x} is not the address of an allocation")
        self._freed.setdefault(self._allocations[index].size, []).append(index)
        self._allocations[index] = _Allocation(address, 0)

    def read(self, address: int, length: int) -> bytes:
        if not length:
            return b""
        allocation = self._find(address, length)
        if allocation.failing:
            allocation.check(address, length)
        offset = address - allocation.base
        if allocation.loans:
            index = bisect_right(allocation.loan_starts, offset) - 1
            loan, within = allocation.loans[index], offset - allocation.loan_starts[index]
            if 0 <= within <= len(loan) - length:
                return loan[within : within + length].tobytes()
            allocation.copy_loans(offset, length)
        return bytes(allocation.data[offset : offset + length])

    def write(self, address: int, data: bytes) -> None:
        length = len(data)
        if not length:
            return
        allocation = self._find(address, length)
        if allocation.failing:
            allocation.check(address, length)
        offset = address - allocation.base
        if allocation.loans:
            allocation.copy_loans(offset, length)
        allocation.data[offset : offset + length] = data
        for start, end, watcher in allocation.watchers:
            if address < end and start < address + length:
                watcher(address, length)

    def axi_read(self, address: int, length: int) -> tuple[bytes, int]:
        """`read` for an RTL NIC's bus: the data and RRESP."""
        try:
            return self.read(address, length), OKAY
        except BusError as error:
            return FILLER * length, error.response

    def axi_write(self, address: int, data: bytes) -> int:
        """`write` for an RTL NIC's bus: BRESP."""
        try:
            self.write(address, data)
        except BusError as error:
            return error.response
        return OKAY

    def lend(self, address: int, data: memoryview) -> None:
        """`write`, of bytes that never change. They are copied, and take pages, only if need be."""
        allocation = self._find(address, len(data))
        if allocation.failing or allocation.watchers or not data:
            return self.write(address, data.tobytes())
        offset = address - allocation.base
        index = allocation.copy_loans(offset, len(data))
        allocation.loan_starts.insert(index, offset)
        return allocation.loans.insert(index, data)

    def watch(self, address: int, length: int, watcher: Watcher) -> None:
        """Call `watcher(address, length)` after each write that touches the range."""
        self._find(address, length).watchers.append((address, address + length, watcher))

    def fail(self, address: int, length: int) -> None:
        """Make every access that touches the range raise BusError, until `heal`."""
        self._find(address, length).failing.append((address, address + length))

    def heal(self, address: int, length: int) -> None:
        """Undo the `fail` of the same range."""
        self._find(address, length).failing.remove((address, address + length))

    def _find(self, address: int, length: int) -> _Allocation:
        index = bisect_right(self._bases, address)
        if index:
            allocation = self._allocations[index - 1]
            if address + length <= allocation.base + allocation.size:
                return allocation
        raise BusError(address, length, mapped=False)
