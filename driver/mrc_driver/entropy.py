"""Entropy values: their formats, field expansion, and the three ways to make a list of them."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from mrc_driver.device import DriverError
from mrc_driver.scalars import plain_arguments, plain_fields

_EPHEMERAL = range(0xC000, 0x10000)


class EvMode(Enum):
    """What an EV is, with its width in bits."""

    UDP = 16
    STRUCTURED = 32
    SRV6 = 128
    SRV6_SRH = 256


@dataclass(frozen=True)
class Ev:
    """One path. `value` has its mode's full width; ports count from 1, as in the OCP API."""

    value: int
    port: int

    def __post_init__(self) -> None:
        plain_fields(self)


@dataclass(frozen=True)
class EvField:
    """One field of a format. `mask` says which bits of `init` vary, from `min` to `max`."""

    width: int
    init: int = 0
    mask: int = 0
    min: int = 0
    max: int | None = None
    slot: int | None = None
    """The width that the field is extended to; its own by default."""

    def __post_init__(self) -> None:
        plain_fields(self)
        if not 1 <= self.width <= min(32, self.slot_width):
            raise DriverError(f"a field is 1 to 32 bits and fits its slot; {self.width} is not")
        for name in ("init", "mask"):
            if getattr(self, name) >> self.width:
                raise DriverError(
                    f"{name} {getattr(self, name):#x} is wider than {self.width} bits"
                )
        if not 0 <= self.min < self.values.stop <= 1 << self.bits:
            raise DriverError(f"min {self.min} to max {self.max} does not fit mask {self.mask:#x}")

    @property
    def bits(self) -> int:
        return self.mask.bit_count()

    @property
    def slot_width(self) -> int:
        return self.width if self.slot is None else self.slot

    @property
    def values(self) -> range:
        return range(self.min, 1 << self.bits if self.max is None else self.max + 1)

    def deposit(self, compact: int) -> int:
        value = self.init & ~self.mask
        places = (bit for bit in range(self.width) if self.mask >> bit & 1)
        return value | sum((compact >> n & 1) << place for n, place in enumerate(places))


def _assemble(mode: EvMode, fields: Sequence[EvField], parts: Sequence[int]) -> int:
    width = sum(field.slot_width for field in fields)
    if width > mode.value:
        raise DriverError(f"the fields take {width} bits, but a {mode.name} EV has {mode.value}")
    value = 0
    for field, part in zip(fields, parts, strict=True):
        value = value << field.slot_width | field.deposit(part)
    return value << mode.value - width


def expand(mode: EvMode, fields: Sequence[EvField], compact: bytes) -> int:
    """The full EV for a compact one, which is read from the top bit of its first byte."""
    bits, left = int.from_bytes(compact), 8 * len(compact)
    parts = []
    for field in fields:
        left -= field.bits
        if left < 0:
            raise DriverError(f"the compact EV {compact.hex()} is too short for its fields")
        parts.append(bits >> left & (1 << field.bits) - 1)
    return _assemble(mode, fields, parts)


def _check_count(ports: Sequence[int], count: int) -> None:
    if not 1 <= len(ports) <= count <= len(_EPHEMERAL):
        raise DriverError(f"{count} EVs for {len(ports)} ports: give each one, and 16,384 at most")


@plain_arguments
def auto_evs(ports: Sequence[int], count: int, seed: int = 0) -> list[Ev]:
    """AUTO: `count` distinct source ports for ECMP, equally many on each port."""
    _check_count(ports, count)
    values = random.Random(seed).sample(_EPHEMERAL, count - count % len(ports))
    return [Ev(value, port) for value, port in zip(values, itertools.cycle(ports))]


@plain_arguments
def generated_evs(
    mode: EvMode, fields: Sequence[EvField], ports: Sequence[int], count: int, seed: int = 0
) -> list[Ev]:
    """GENERATED: each field runs through its range in shuffled order, so its values are used
    equally often. An EV repeats on a port only if the fields allow too few."""
    _check_count(ports, count)
    rng = random.Random(seed)
    per_port = count // len(ports)
    possible = math.prod(len(field.values) for field in fields)
    evs = []
    for port in ports:
        decks: list[list[int]] = [[] for _ in fields]
        drawn: set[int] = set()
        for _ in range(per_port):
            if len(drawn) == possible:
                drawn.clear()
            while True:
                for deck, field in zip(decks, fields, strict=True):
                    if not deck:
                        deck += rng.sample(field.values, min(len(field.values), per_port))
                value = _assemble(mode, fields, [deck.pop() for deck in decks])
                if value not in drawn:
                    break
            drawn.add(value)
            evs.append(Ev(value, port))
    return evs


def reflected_entropy(mode: EvMode, value: int, index: int, swapped: bool) -> int:
    """The flow label and source port. Under SRv6 they only have to name the path."""
    if mode is EvMode.STRUCTURED:
        return value
    label, port = (0, value) if mode is EvMode.UDP else (index, _EPHEMERAL[index])
    return port << 16 | label if swapped else label << 16 | port
