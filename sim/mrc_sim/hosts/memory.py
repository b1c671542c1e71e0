"""A host's memory: a sparse 64-bit address space that the driver and the NIC share."""

from __future__ import annotations

import mmap
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from mrc_driver.device import PAGE_BYTES, DriverError
from mrc_driver.memory import Bytes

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


def _whole_pages(size: int) -> int:
    return max(1, -(-int(size) // PAGE_BYTES)) * PAGE_BYTES


def _map(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= _HUGE_PAGES_FROM_BYTES:
        with suppress(AttributeError, OSError):  # not every system has them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


class Store(Protocol):
    """The bytes of one allocation."""

    def __getitem__(self, span: slice, /) -> bytes | bytearray: ...

    def __setitem__(self, span: slice, data: bytes | memoryview, /) -> None: ...


class Foreign:
    """A program's own bytes, at their place in a page. The rest of those pages reads as filler.

    `read(offset, length)` and `write(offset, data)` raise OSError if the bytes cannot be reached.
    """

    def __init__(
        self,
        address: int,
        length: int,
        read: Callable[[int, int], bytes],
        write: Callable[[int, bytes | memoryview], object] | None,
    ) -> None:
        self.start, self.length = address % PAGE_BYTES, length
        self._read, self._write = read, write

    def __getitem__(self, span: slice) -> bytes:
        first, end = int(span.start) - self.start, int(span.stop) - self.start
        low, high = max(first, 0), min(end, self.length)
        if low >= high:
            return FILLER * (end - first)
        try:
            return FILLER * (low - first) + self._read(low, high - low) + FILLER * (end - high)
        except OSError:
            raise BusError(span.start, end - first, mapped=True) from None

    def __setitem__(self, span: slice, data: bytes | memoryview) -> None:
        first = span.start - self.start
        with suppress(OSError):
            if self._write and 0 <= first <= self.length - len(data):
                self._write(first, data)
                return
        raise BusError(span.start, len(data), mapped=True)


class _Allocation:
    __slots__ = ("base", "data", "failing", "loan_starts", "loans", "size", "watchers")

    def __init__(self, base: int, size: int, data: Store) -> None:
        self.base = base
        self.size = size
        self.data = data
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
        self._freed: dict[int, list[int]] = {}  # addresses, by size

    def alloc(self, size: int) -> int:
        """The address of `size` new bytes, 4 KiB aligned."""
        size = _whole_pages(size)
        data, freed = self._new_store(size), self._freed.get(size)
        return self._add(freed.pop() if freed else self._next, size, data)

    def free(self, address: int) -> None:
        """Unmap one allocation. The next of its size gets its address."""
        removed = self._remove(int(address))
        self._freed.setdefault(removed.size, []).append(removed.base)

    def map(self, data: Bytes, writable: bool) -> int:
        """The address at which the NIC reaches the caller's own bytes."""
        view = data.data

        def write(offset: int, new: bytes | memoryview) -> None:
            view[offset : offset + len(new)] = new

        def read(offset: int, length: int) -> bytes:
            return view[offset : offset + length].tobytes()

        return self._add_foreign(
            Foreign(data.ctypes.data, data.size, read, write if writable else None)
        )

    def unmap(self, address: int) -> None:
        """Undo a `map`. The address is never used again, so that a late access fails."""
        self._remove(address - address % PAGE_BYTES)

    def _new_store(self, size: int) -> Store:
        return bytearray(size) if size < _MAP_FROM_BYTES else _map(size)

    def _add_foreign(self, data: Foreign) -> int:
        return self._add(self._next, _whole_pages(data.start + data.length), data) + data.start

    def _add(self, base: int, size: int, data: Store) -> int:
        index = bisect_left(self._bases, base)
        self._bases.insert(index, base)
        self._allocations.insert(index, _Allocation(base, size, data))
        self._next = max(self._next, base + size + PAGE_BYTES)
        return base

    def _remove(self, base: int) -> _Allocation:
        index = bisect_left(self._bases, base)
        if self._bases[index : index + 1] != [base]:
            raise DriverError(f"{base:#x} is not the address of an allocation")
        del self._bases[index]
        return self._allocations.pop(index)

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
