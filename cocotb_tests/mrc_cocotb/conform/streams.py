"""A user's AXI-Stream ports under cocotb, a word at a time."""

from __future__ import annotations

from collections import deque
from typing import Any

from mrc_cocotb.conform.tester import Failure
from mrc_sim.errors import InputError

_LONGEST_FRAME = 16384


def find_signal(top: Any, name: str, optional: bool = False) -> Any:
    try:
        return top[name]
    except (KeyError, AttributeError):
        if optional:
            return None
        raise InputError(f"the design {top._name} has no signal {name}; see the adapter") from None


class _Port:
    """`tready` and `tuser` may be left out, and `tkeep` on a bus of one byte."""

    def __init__(self, top: Any, prefix: str) -> None:
        self._prefix = prefix
        self._data, self._valid, self._last = (
            find_signal(top, f"{prefix}_{name}") for name in ("tdata", "tvalid", "tlast")
        )
        self._bytes, spare = divmod(len(self._data), 8)
        self._keep = find_signal(top, f"{prefix}_tkeep", optional=self._bytes == 1)
        self._ready, self._user = (
            find_signal(top, f"{prefix}_{name}", optional=True) for name in ("tready", "tuser")
        )
        if spare or (self._keep is not None and len(self._keep) != self._bytes):
            raise InputError(f"{prefix}_tdata must have 8 bits for each bit of {prefix}_tkeep")

    def _read(self, signal: Any, bits: int | None = None) -> int:
        text = str(signal.value)[-bits:] if bits else str(signal.value)
        try:
            return int(text, 2)
        except ValueError:
            raise Failure(f"{signal._name} has unknown bits") from None


class Source(_Port):
    """Drives the design's input."""

    def idle(self) -> None:
        self._words: deque[bytes] = deque()
        self.busy = False
        for signal in (self._data, self._valid, self._last, self._keep, self._user):
            if signal is not None:
                signal.value = 0

    def offer(self, frame: bytes) -> None:
        self._words += (frame[at : at + self._bytes] for at in range(0, len(frame), self._bytes))
        self._offered, self.busy = False, True

    def edge(self) -> None:
        if not self.busy or (
            self._offered and self._ready is not None and not self._read(self._ready)
        ):
            return
        self._valid.value = self.busy = self._offered = bool(self._words)
        if self._words:
            word = self._words.popleft()
            self._data.value = int.from_bytes(word, "little")
            self._last.value = not self._words
            if self._keep is not None:
                self._keep.value = (1 << len(word)) - 1


class Sink(_Port):
    """Takes the design's output, and is always ready."""

    def idle(self) -> None:
        self._frame = b""
        if self._ready is not None:
            self._ready.value = 1

    def edge(self) -> bytes | None:
        """The frame that has just ended, unless `tuser` says that the MAC is to spoil it."""
        if not self._read(self._valid):
            return None
        keep = 1 if self._keep is None else self._read(self._keep)
        if keep & keep + 1:
            raise Failure(f"{self._prefix}_tkeep has a gap: {keep:#x}")
        if count := keep.bit_length():
            self._frame += self._read(self._data, 8 * count).to_bytes(count, "little")
        if len(self._frame) > _LONGEST_FRAME:
            raise Failure(f"{self._prefix}_tlast has not come after {_LONGEST_FRAME:,} bytes")
        if not self._read(self._last):
            return None
        frame, self._frame = self._frame, b""
        return None if self._user is not None and self._read(self._user, 1) else frame
