"""The far end of a NIC's buses: host, memory and MACs, a whole word at a time.

cocotbext-axi's models work a byte at a time and wake in every cycle. `stock.py` puts them in the
place of these, as an independent reading of the same buses.
"""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from mrc_cocotb.monitors import Burst
from mrc_cocotb.pins import Pins
from mrc_cocotb.wrapper import CYCLE_BITS
from mrc_sim.hosts.memory import FILLER, HostMemory


class Stalls:
    """Seeded pauses: a share `chance` of beats waits, mostly briefly and now and then for long."""

    def __init__(self, chance: float, seed: str) -> None:
        self.chance = chance
        self._random = random.Random(seed)

    def cycles(self) -> int:
        if not self.chance or self._random.random() >= self.chance:
            return 0
        return self._random.randint(1, 64 if self._random.random() < 0.02 else 3)


class Models(Protocol):
    def clear(self) -> None:
        """Forget what was under way before a reset."""

    def begin(self, memory: HostMemory, latency_ps: int, stalls: Stalls) -> None:
        """Start afresh, after a reset."""

    def handshake(self, channel: str) -> Callable[[], int]:
        """The function to call at each handshake of the channel, which returns the beat."""

    def hold(self, channel: str, cycle: int) -> None:
        """Let no further beat pass before that cycle."""

    def write_register(self, address: int, value: int) -> None: ...

    def read_register(self, address: int) -> None: ...

    def serve_read(self, bus: str, burst: Burst) -> None: ...

    def serve_write(self, bus: str, burst: Burst, address: int, data: bytes) -> None: ...

    def send_frame(self, plane: int, frame: bytes, bad: bool) -> None: ...

    def take_frame(self, plane: int, frame: bytes) -> None:
        """The monitor has seen the NIC send this frame."""


class _Source:
    """Offers beats to the NIC, one after the other."""

    def __init__(self, pins: Pins, nic: int, channel: str, stalls: Stalls) -> None:
        self._pins, self._stalls = pins, stalls
        self._signal = pins.signal(nic, f"{channel}_next")
        self._valid = 1 << pins.wrapper.channels[channel].width
        self._beats: deque[int] = deque()
        self._held_to = 0

    def send(self, beats: Iterable[int]) -> None:
        idle = not self._beats
        self._beats.extend(beats)
        if idle:
            self._advance()

    def hold(self, cycle: int) -> None:
        self._held_to = max(self._held_to, cycle)

    def handshake(self) -> int:
        beat = self._beats.popleft()
        self._advance()
        return beat

    def _advance(self) -> None:
        pins = self._pins
        if not self._beats:
            pins.writes[self._signal] = 0
        elif wait := max(self._stalls.cycles(), self._held_to - pins.cycle - 1):
            pins.writes[self._signal] = 0
            pins.kernel.at((pins.cycle + wait) * pins.period_ps, self._offer)
        else:
            self._offer()

    def _offer(self) -> None:
        self._pins.writes[self._signal] = self._valid | self._beats[0]


class _Sink:
    """Takes beats from the NIC. A stalled beat sees ready rise only after valid has."""

    def __init__(self, pins: Pins, nic: int, channel: str, stalls: Stalls) -> None:
        self._pins, self._stalls = pins, stalls
        self._signal = pins.signal(nic, f"{channel}_next")
        self._read = pins.reader(nic, f"{channel}_beat")
        self._held_to = self._pause = 0

    def hold(self, cycle: int) -> None:
        if cycle > max(self._held_to, self._pins.cycle + 1):
            self._held_to = cycle
            self._drive()

    def handshake(self) -> int:
        if self._stalls.chance:
            self._pause = self._stalls.cycles()
            self._drive()
        return self._read()

    def _drive(self) -> None:
        self._pins.writes[self._signal] = self._pause << CYCLE_BITS | self._held_to


class WordModels:
    """Memory is pipelined: any number of bursts are in flight, and each takes the same latency.

    A write reaches memory only as it is answered, the latest that AXI allows.
    """

    def __init__(self, pins: Pins, nic: int) -> None:
        self._pins, self._nic = pins, nic
        self._lanes = pins.wrapper.config.data_bytes
        self._sources: dict[str, _Source] = {}
        self._ends: dict[str, _Source | _Sink] = {}

    def clear(self) -> None:
        self._sources.clear()
        self._ends.clear()

    def begin(self, memory: HostMemory, latency_ps: int, stalls: Stalls) -> None:
        pins, nic = self._pins, self._nic
        self._memory, self._latency_ps = memory, latency_ps
        for name, channel in pins.wrapper.channels.items():
            if channel.to_nic:
                self._ends[name] = self._sources[name] = _Source(pins, nic, name, stalls)
            else:
                self._ends[name] = _Sink(pins, nic, name, stalls)

    def handshake(self, channel: str) -> Callable[[], int]:
        return self._ends[channel].handshake

    def hold(self, channel: str, cycle: int) -> None:
        self._ends[channel].hold(cycle)

    def write_register(self, address: int, value: int) -> None:
        self._sources["axil_aw"].send([address])
        self._sources["axil_w"].send([0xF << 32 | value])

    def read_register(self, address: int) -> None:
        self._sources["axil_ar"].send([address])

    def serve_read(self, bus: str, burst: Burst) -> None:
        kernel = self._pins.kernel
        kernel.at(kernel.now + self._latency_ps, self._read, bus, burst)

    def serve_write(self, bus: str, burst: Burst, address: int, data: bytes) -> None:
        kernel = self._pins.kernel
        kernel.at(kernel.now + self._latency_ps, self._write, bus, burst, address, data)

    def send_frame(self, plane: int, frame: bytes, bad: bool) -> None:
        lanes, spare = self._lanes, -len(frame) % self._lanes
        keep = (1 << lanes) - 1
        last = (2 | bad) << lanes | keep >> spare
        self._sources[f"rx{plane}"].send(self._beats(frame + FILLER * spare, keep, last))

    def take_frame(self, plane: int, frame: bytes) -> None:
        """The monitor's frame is all there is to it."""

    def _read(self, bus: str, burst: Burst) -> None:
        data, response = self._memory.axi_read(burst.address, burst.beats * self._lanes)
        side = burst.id << 2 | response
        self._sources[f"{bus}_r"].send(self._beats(data, side, 8 | side))

    def _write(self, bus: str, burst: Burst, address: int, data: bytes) -> None:
        response = self._memory.axi_write(address, data)
        self._sources[f"{bus}_b"].send([burst.id << 2 | response])

    def _beats(self, data: bytes, side: int, last_side: int) -> list[int]:
        """Words of `data`, with the channel's other fields above each."""
        lanes = self._lanes
        above = side << 8 * lanes
        beats = [
            above | int.from_bytes(data[at : at + lanes], "little")
            for at in range(0, len(data), lanes)
        ]
        beats[-1] ^= (side ^ last_side) << 8 * lanes
        return beats
