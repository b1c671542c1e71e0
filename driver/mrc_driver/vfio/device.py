"""The `Device` of a card that is bound to vfio-pci."""

from __future__ import annotations

import fcntl
import mmap
import os
import re
import struct
from bisect import bisect_right, insort
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import numpy as np

from mrc_driver.device import PAGE_BYTES, DriverError
from mrc_driver.memfd import SharedPages
from mrc_driver.memory import Bytes
from mrc_driver.registers import ADDRESS_BITS
from mrc_driver.vfio.iommu import VFIO, Iommu, Pin

_SET_IOMMU, _GROUP_STATUS, _SET_CONTAINER, _DEVICE_FILE = VFIO + 2, VFIO + 3, VFIO + 4, VFIO + 6
_REGION_INFO, _SET_IRQS, _RESET = VFIO + 8, VFIO + 10, VFIO + 11
_TYPE1_V2, _VIABLE, _BAR0, _CONFIG, _MSI = 3, 1, 0, 7, 1
_TRIGGER_EVENTFD = 1 << 5 | 1 << 2
_REGION = struct.Struct("=IIIIQQ")
_COMMAND, _MEMORY_AND_MASTER = 4, 0b110  # in PCI configuration space
_PCI = Path("/sys/bus/pci/devices")


class VfioDevice:
    """Opening it resets the card. `address` is as `lspci` shows it, such as 0000:3b:00.0."""

    def __init__(self, address: str) -> None:
        name = address.strip().lower()
        if not re.fullmatch(r"([0-9a-f]{4,5}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", name):
            raise DriverError(f"a PCI address looks like 0000:3b:00.0, not {address!r}")
        self.name = name if name.count(":") == 2 else f"0000:{name}"
        self._rings: dict[int, SharedPages] = {}
        self._bases: list[int] = []
        with ExitStack() as opening:
            self._open = opening
            try:
                self._attach(self._group())
            except OSError as error:
                where = f"{error.filename}: " if error.filename else ""
                raise DriverError(f"cannot open {self.name}: {where}{error.strerror}") from None
            self._open = opening.pop_all()

    def _group(self) -> str:
        folder = _PCI / self.name
        if not folder.exists():
            raise DriverError(f"there is no PCI device {self.name}")
        if not (folder / "iommu_group").exists():
            raise DriverError(f"{self.name} is behind no IOMMU; turn it on in firmware and kernel")
        if (folder / "driver").resolve().name != "vfio-pci":
            raise DriverError(f"{self.name} is not bound to the driver vfio-pci")
        return (folder / "iommu_group").resolve().name

    def _keep(self, file: int) -> int:
        os.set_inheritable(file, False)
        self._open.callback(os.close, file)
        return file

    def _attach(self, group_name: str) -> None:
        container = self._keep(os.open("/dev/vfio/vfio", os.O_RDWR))
        group = self._keep(os.open(f"/dev/vfio/{group_name}", os.O_RDWR))
        _, flags = struct.unpack("=II", fcntl.ioctl(group, _GROUP_STATUS, struct.pack("=II", 8, 0)))
        if not flags & _VIABLE:
            raise DriverError(f"bind every device of IOMMU group {group_name} to vfio-pci")
        fcntl.ioctl(group, _SET_CONTAINER, struct.pack("=i", container))
        fcntl.ioctl(container, _SET_IOMMU, _TYPE1_V2)
        self._iommu = Iommu(container)
        card = self._keep(fcntl.ioctl(group, _DEVICE_FILE, bytearray(self.name.encode() + b"\0")))
        try:
            fcntl.ioctl(card, _RESET)
        except OSError as error:
            raise DriverError(f"{self.name} cannot be reset: {error.strerror}") from None

        size, offset = _region(card, _BAR0)
        if size < 1 << ADDRESS_BITS:
            raise DriverError(f"not an MRC NIC: BAR 0 of {self.name} has {size} bytes")
        bar = self._open.enter_context(mmap.mmap(card, 1 << ADDRESS_BITS, offset=offset))
        # A view of words, so that each access is one load or store.
        self._words = self._open.enter_context(memoryview(bar).cast("I"))
        at = _region(card, _CONFIG)[1] + _COMMAND
        command = int.from_bytes(os.pread(card, 2, at), "little") | _MEMORY_AND_MASTER
        os.pwrite(card, command.to_bytes(2, "little"), at)
        self._interrupts = self._keep(os.eventfd(0, os.EFD_NONBLOCK))
        irqs = struct.pack("=5Ii", 24, _TRIGGER_EVENTFD, _MSI, 0, 1, self._interrupts)
        fcntl.ioctl(card, _SET_IRQS, irqs)

    def close(self) -> None:
        """The kernel stops the card's accesses, and then unpins all memory."""
        self._open.close()
        self._rings.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def fileno(self) -> int:
        """It can be read after an MSI, until `take_interrupts`."""
        return self._interrupts

    def take_interrupts(self) -> int:
        """How many MSIs have come since the last call."""
        with suppress(BlockingIOError):
            return os.eventfd_read(self._interrupts)
        return 0

    def read32(self, offset: int) -> int:
        return self._words[offset // 4]

    def write32(self, offset: int, value: int) -> None:
        self._words[offset // 4] = value

    def alloc(self, size: int) -> int:
        ring = SharedPages(-(-max(size, 1) // PAGE_BYTES) * PAGE_BYTES)
        bus = self.map(np.frombuffer(ring.pages, np.uint8), writable=True)
        self._rings[bus] = ring
        insort(self._bases, bus)
        return bus

    def free(self, address: int) -> None:
        self.unmap(address)
        self._bases.remove(address)
        del self._rings[address]

    def read(self, address: int, length: int) -> bytes:
        ring, span = self._span(address, length)
        return ring[span]

    def write(self, address: int, data: bytes) -> None:
        if data:
            ring, span = self._span(address, len(data))
            ring[span] = data

    def _span(self, address: int, length: int) -> tuple[SharedPages, slice]:
        if index := bisect_right(self._bases, address):
            ring, start = self._rings[self._bases[index - 1]], address - self._bases[index - 1]
            if start + length <= len(ring.pages):
                return ring, slice(start, start + length)
        raise DriverError(f"{length} bytes at {address:#x} are not in memory from `alloc`")

    def map(self, data: Bytes, writable: bool) -> int:
        bus, pin = self._iommu.reserve(data.ctypes.data, data.size)
        try:
            pin.make(writable=writable)
        except DriverError:
            self.unmap(bus)
            raise
        return bus

    def unmap(self, address: int) -> None:
        self._iommu.release(address)

    def file_of(self, address: int) -> int:
        return self._rings[address].fileno()

    def map_process(
        self, memory: int, address: int, length: int, writable: bool
    ) -> tuple[int, Pin]:
        """For a server: the client makes the pin."""
        return self._iommu.reserve(address, length)


def _region(card: int, index: int) -> tuple[int, int]:
    """Its size, and its offset in the device's file."""
    found = fcntl.ioctl(card, _REGION_INFO, _REGION.pack(_REGION.size, 0, index, 0, 0, 0))
    *_, size, offset = _REGION.unpack(found)
    return size, offset
