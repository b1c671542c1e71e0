"""Monitors: they join beats into transactions and check the rules of AXI on the way.

Each method takes the beat of one handshake. Whichever models drive the buses, these see the same.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from mrc_cocotb.channels import INCR, Channel
from mrc_driver.device import PAGE_BYTES
from mrc_sim.errors import Violation
from mrc_sim.hosts.memory import OKAY


class Burst(NamedTuple):
    address: int
    """Of the first beat, aligned to the bus."""
    skipped: int
    """How far above that the master's address was."""
    beats: int
    id: int


def _burst(channel: Channel, beat: int, lanes: int) -> Burst:
    fields = channel.unpack(beat)
    address, beats = fields["addr"], fields["len"] + 1
    skipped = address % lanes
    if fields["burst"] != INCR or 1 << fields["size"] != lanes:
        raise Violation(f"{channel.prefix}: the burst at {address:#x} is not full-width INCR")
    if (address - skipped) % PAGE_BYTES + beats * lanes > PAGE_BYTES:
        raise Violation(f"{channel.prefix}: {beats} beats at {address:#x} cross a 4 KiB boundary")
    return Burst(address - skipped, skipped, beats, fields["id"])


class ReadMonitor:
    """Calls `requested(burst)` at AR, and `finished(address, data, error)` at the last R."""

    def __init__(
        self,
        ar: Channel,
        r: Channel,
        requested: Callable[[Burst], None],
        finished: Callable[[int, bytes, bool], None],
    ) -> None:
        self._ar, self._requested, self._finished = ar, requested, finished
        self._width = r.shift("resp")
        self._mask = (1 << self._width) - 1
        self._bursts: deque[Burst] = deque()
        self._words: list[bytes] = []
        self._error = False

    @property
    def busy(self) -> bool:
        return bool(self._bursts)

    def address(self, beat: int) -> None:
        burst = _burst(self._ar, beat, self._width // 8)
        self._bursts.append(burst)
        self._requested(burst)

    def data(self, beat: int) -> None:
        self._words.append((beat & self._mask).to_bytes(self._width >> 3, "little"))
        if beat >> self._width & 3 != OKAY:
            self._error = True
        if len(self._words) == self._bursts[0].beats:
            data, error = b"".join(self._words), self._error
            self._words, self._error = [], False
            self._finished(self._bursts.popleft().address, data, error)


class WriteMonitor:
    """Calls `written(burst, address, data)` with the strobed bytes, and `answered(error)` at B."""

    def __init__(
        self,
        aw: Channel,
        w: Channel,
        written: Callable[[Burst, int, bytes], None],
        answered: Callable[[bool], None],
    ) -> None:
        self._aw, self._w, self._written, self._answered = aw, w, written, answered
        self._width = w.shift("strb")
        self._lanes = self._width // 8
        self._mask = (1 << self._width) - 1
        self._bursts: deque[Burst] = deque()
        self._bodies: deque[tuple[bytes, int]] = deque()
        self._words: list[bytes] = []
        self._strobes = self._unanswered = 0

    @property
    def busy(self) -> bool:
        return bool(self._bursts or self._bodies or self._words or self._unanswered)

    def address(self, beat: int) -> None:
        self._bursts.append(_burst(self._aw, beat, self._lanes))
        self._pair()

    def data(self, beat: int) -> None:
        lanes, words = self._lanes, self._words
        last, strobes = divmod(beat >> self._width, 1 << lanes)
        self._strobes |= strobes << lanes * len(words)
        words.append((beat & self._mask).to_bytes(lanes, "little"))
        if last:
            self._bodies.append((b"".join(words), self._strobes))
            self._words, self._strobes = [], 0
            self._pair()
        elif len(words) * lanes >= PAGE_BYTES:
            raise Violation(f"{self._w.prefix}last is missing after 4 KiB")

    def response(self, beat: int) -> None:
        self._unanswered -= 1
        self._answered(beat & 3 != OKAY)

    def _pair(self) -> None:
        # AXI lets the data come before its address.
        if not (self._bursts and self._bodies):
            return
        burst, (data, strobes) = self._bursts.popleft(), self._bodies.popleft()
        where = f"{self._w.prefix}: the burst at {burst.address + burst.skipped:#x}"
        if len(data) != burst.beats * self._lanes:
            raise Violation(f"{where} has {len(data) // self._lanes} beats, not {burst.beats}")
        end, count = strobes.bit_length(), strobes.bit_count()
        start = end - count
        if not count or start < burst.skipped or strobes != ((1 << count) - 1) << start:
            raise Violation(f"{where} has strobes {strobes:#x}: not one run from its address on")
        self._unanswered += 1
        self._written(burst, burst.address + start, data[start:end])


class FrameMonitor:
    """Calls `finished(frame, bad)` at tlast."""

    def __init__(self, channel: Channel, finished: Callable[[bytes, bool], None]) -> None:
        self._prefix, self._finished = channel.prefix, finished
        self._width = channel.shift("keep")
        self._lanes = self._width // 8
        self._mask, self._all = (1 << self._width) - 1, (1 << self._lanes) - 1
        self.words: list[bytes] = []
        """Of the frame so far."""

    def data(self, beat: int) -> None:
        word, side = (beat & self._mask).to_bytes(self._lanes, "little"), beat >> self._width
        keep, bad, last = side & self._all, side >> self._lanes & 1, side >> self._lanes + 1
        if keep != self._all and not (last and keep and not keep & keep + 1):
            raise Violation(f"{self._prefix}keep is {keep:#x}, which leaves a hole in the frame")
        if last:
            frame = b"".join([*self.words, word[: keep.bit_length()]])
            self.words.clear()
            self._finished(frame, bool(bad))
        else:
            self.words.append(word)
