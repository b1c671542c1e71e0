"""Memory for a ring that another process maps too."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import weakref

from mrc_driver.device import DriverError

# From Linux's headers: conda's Python is built without these, and without `os.memfd_create`.
_CLOEXEC, _ALLOW_SEALING, _ADD_SEALS = 1, 2, 1033
_SEAL_SHRINK, _SEAL_GROW, _SEAL_FUTURE_WRITE = 0x2, 0x4, 0x10
_LIBC = ctypes.CDLL(None, use_errno=True)


class SharedPages:
    """Zeroed, and sealed so that nobody can shrink them under our mapping."""

    def __init__(self, size: int) -> None:
        try:
            self._file = int(_LIBC.memfd_create(b"mrc ring", _CLOEXEC | _ALLOW_SEALING))
            if self._file < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            weakref.finalize(self, os.close, self._file)
            os.ftruncate(self._file, size)
            fcntl.fcntl(self._file, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW)
            self.pages = mmap.mmap(self._file, size)
        except OSError as error:
            raise DriverError(f"cannot make a ring of {size} bytes: {error.strerror}") from None

    def fileno(self) -> int:
        return self._file

    def __getitem__(self, span: slice) -> bytes:
        return self.pages[span]

    def __setitem__(self, span: slice, data: bytes | memoryview) -> None:
        # The last byte last, for it holds a completion's owner bit.
        self.pages[span.start : span.stop - 1] = data[:-1]
        self.pages[span.stop - 1] = data[-1]


def forbid_writers(file: int) -> None:
    """From now on, only the mappings that exist can write to these pages."""
    fcntl.fcntl(file, _ADD_SEALS, _SEAL_FUTURE_WRITE)
