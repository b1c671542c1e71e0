"""The compiled loop, through ctypes. loop.cpp is the other side."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path

from mrc_sim.errors import InputError

READ, WRITE, FRAME, ANSWER, VIOLATION = range(5)
_ACTION = struct.Struct("=qqqqQQ")

# The arguments after the first, which is a pointer.
_FUNCTIONS: dict[str, tuple[list[type], type | None]] = {
    "open": ([c_int64] * 3, c_void_p),
    "close": ([], None),
    "add_nic": ([], None),
    "run": ([c_int64], None),
    "fetch_trace": ([c_int64], None),
    "quiet_cycles": ([c_int64], c_int64),
    "access": ([c_int64] * 4, None),
    "set_links": ([c_int64] * 2, None),
    "set_stalls": ([c_int64] * 3, None),
    "hold": ([c_int64] * 4, None),
    "irq": ([c_int64], c_int64),
    "receive": ([c_int64, c_int64, c_char_p, c_int64, c_int64], None),
    "serve_read": ([c_int64, c_int64, c_char_p, c_int64, c_int64], None),
    "serve_write": ([c_int64] * 3, None),
}


class _Answer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_int64), ("number", c_int64))


class Loop:
    """A set of NICs on one clock. Each `mrc_` function of `calls` takes `handle` first."""

    def __init__(self, library: Path, period_ps: int, latency_ps: int, link_gbps: int) -> None:
        try:
            self.calls = ctypes.CDLL(str(library))
        except OSError as error:
            raise InputError(f"{error}; delete its folder to have it compiled again") from None
        for name, (arguments, result) in _FUNCTIONS.items():
            function = getattr(self.calls, f"mrc_{name}")
            function.argtypes, function.restype = [c_void_p, *arguments], result
        self._answer = _Answer()
        self.handle = self.calls.mrc_open(
            ctypes.byref(self._answer), period_ps, latency_ps, link_gbps
        )
        self.cycle = 0

    def close(self) -> None:
        self.calls.mrc_close(self.handle)

    def run(self, until: int) -> bytes:
        """Clock up to that cycle, or less if an action is due sooner. Returns the new actions."""
        answer = self._answer
        self.calls.mrc_run(self.handle, until)
        self.cycle = answer.number
        return ctypes.string_at(answer.data, answer.size) if answer.size else b""

    def fetch_trace(self, nic: int) -> tuple[bytes, int]:
        """The new lines, and the number of records since the start."""
        self.calls.mrc_fetch_trace(self.handle, nic)
        return ctypes.string_at(self._answer.data, self._answer.size), self._answer.number


def unpack_actions(actions: bytes) -> Iterator[tuple[int, int, int, int, int, bytes]]:
    """Kind, time due, NIC, plane, address or value, and data."""
    end = 0
    while end < len(actions):
        kind, due_ps, nic, plane, value, length = _ACTION.unpack_from(actions, end)
        end += _ACTION.size + length
        yield kind, due_ps, nic, plane, value, actions[end - length : end]
