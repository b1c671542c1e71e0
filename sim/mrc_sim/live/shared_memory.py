"""A served host's memory: rings that clients map, and the clients' own pages."""

from __future__ import annotations

import errno
import os

from mrc_driver.memfd import SharedPages
from mrc_sim.hosts.memory import Foreign, HostMemory, Store


class SharedMemory(HostMemory):
    def _new_store(self, size: int) -> Store:
        return SharedPages(size)

    def file_of(self, address: int) -> int:
        pages = self._find(address, 1).data
        assert isinstance(pages, SharedPages)
        return pages.fileno()

    def map_process(
        self, memory: int, address: int, length: int, writable: bool
    ) -> tuple[int, None]:
        # A short count means that pages are unmapped, or that the process has ended.
        def read(offset: int, size: int) -> bytes:
            if len(data := os.pread(memory, size, address + offset)) < size:
                raise OSError(errno.EFAULT)
            return data

        def write(offset: int, data: bytes | memoryview) -> None:
            if os.pwrite(memory, data, address + offset) < len(data):
                raise OSError(errno.EFAULT)

        return self._add_foreign(Foreign(address, length, read, write if writable else None)), None
