"""Bit layouts as data, so that the driver, the model, the RTL and the C header agree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple


class Field(NamedTuple):
    name: str
    offset: int
    bits: int
    doc: str


class Layout:
    """Unsigned fields from bit 0 upwards, each given as a width or as (width, description)."""

    def __init__(self, name: str, /, **widths: int | tuple[int, str]) -> None:
        self.name = name
        self.fields: dict[str, Field] = {}
        self.bits = 0
        for field, spec in widths.items():
            bits, doc = (spec, "") if isinstance(spec, int) else spec
            self.fields[field] = Field(field, self.bits, bits, doc)
            self.bits += bits

    def __iter__(self) -> Iterator[Field]:
        return iter(self.fields.values())

    def pack(self, **values: int) -> int:
        """Fields left out are 0. A value that does not fit is an error, never cut short."""
        word = 0
        for name, value in values.items():
            field = self.fields[name]
            if not 0 <= value < 1 << field.bits or value != int(value):
                wanted = f"a whole number from 0 to {(1 << field.bits) - 1}"
                raise ValueError(f"{name} must be {wanted} in {self.name}, not {value}")
            word |= int(value) << field.offset  # a NumPy integer would overflow
        return word

    def unpack(self, word: int) -> dict[str, int]:
        return {name: word >> at & (1 << bits) - 1 for name, at, bits, _ in self.fields.values()}
