"""The work requests on chip, as the cutter needs them."""

from collections.abc import Sequence

from amaranth.hdl import Cat, Module, ShapeLike, Signal, Value
from amaranth.lib import data

from mrc_driver.config import MAX_SGES, NicConfig
from mrc_rtl.lib.block import Block, Struct, copy, view
from mrc_rtl.lib.ram import LUT_RAM_ROWS, Ram

_ENDS = data.ArrayLayout(32, MAX_SGES)
"""Of each segment in the message; the last is its length."""
_REPEATED = data.StructLayout({"r_key": 32, "immdt": 32, "immediate": 1, "dma_length": 32})
MESSAGE = data.StructLayout({"slot": 14, "va": 64, "ends": _ENDS, **_REPEATED.members})
TRANSLATED = data.StructLayout({"segments": MAX_SGES, "slot": 14, "address": 64})
"""A message's source address on the bus, for those of its segments whose bit is set."""
_SEQUENCE = data.StructLayout({"msn": 16, "rqmsn": 16})
NUMBERED = data.StructLayout({**_SEQUENCE.members, "first_psn": 24, "slot": 14})
"""A message's place in its QP."""
_ONE_BLOCK = 512
"""Rows of a RAM that is quick enough to feed an adder."""


class Messages:
    """Each part has a RAM of its own, which is read just when its stage of the cutter needs it.

    `slots` are those of the cutter's input and of its stages, which move on with `advance`.
    """

    def __init__(
        self, m: Module, config: NicConfig, io: Block, slots: Sequence[Value], advance: Value
    ) -> None:
        self._m, self._config, self._slots, self._advance = m, config, slots, advance
        stored, translated = io.store.payload, io.translated
        repeated = view(_REPEATED, "new_repeated")
        m.d.comb += copy(repeated, stored, _REPEATED.members)

        def whole(name: str, value: Struct) -> Ram:
            return self._ram(name, value.shape(), io.store.valid, stored.slot, value)

        self.first_psn = self._by_bank("first_psns", 24, io.numbers, ["first_psn"], stage=0)
        self.ends = self._for_adder("ends", whole("ends", stored.ends), stage=1)
        self.va = self._for_adder("va", whole("vas", stored.va), stage=3)
        self.addresses = []
        for n, ours in enumerate(translated.segments):
            ram = self._ram(f"addresses{n}", 64, ours, translated.slot, translated.address)
            self.addresses.append(self._for_adder(f"address{n}", ram, stage=3))
        self.repeated = self._read(whole("repeated", repeated), stage=3)
        sequence = self._by_bank("sequences", _SEQUENCE.size, io.numbers, ["msn", "rqmsn"], stage=3)
        self.sequence: Struct = _SEQUENCE(sequence)

    def _ram(
        self, name: str, shape: ShapeLike, write: Value, slot: Value, value: Value, share: int = 1
    ) -> Ram:
        rows = self._config.wqes // share
        ram = Ram(self._m, name, shape, rows, block=rows > LUT_RAM_ROWS)  # they are wide
        with self._m.If(write):
            ram.write(slot, value)
        return ram

    def _read(self, ram: Ram, stage: int) -> Struct:
        return ram.read(self._slots[stage], enable=self._advance, old_row=False)

    def _for_adder(self, name: str, ram: Ram, stage: int) -> Struct:
        if self._config.wqes <= _ONE_BLOCK:
            return self._read(ram, stage)
        early = self._read(ram, stage - 1)
        held = Signal.like(early, name=f"held_{name}", reset_less=True)
        with self._m.If(self._advance):
            self._m.d.sync += held.eq(early)
        return held

    def _by_bank(
        self, name: str, width: int, ports: Sequence[Struct], fields: list[str], stage: int
    ) -> Value:
        """One RAM per bank, since banks append their requests side by side."""
        rows = []
        for n, port in enumerate(ports):
            value = Cat(port.payload[field] for field in fields)
            ram = self._ram(f"{name}{n}", width, port.valid, port.payload.slot, value, len(ports))
            rows.append(self._read(ram, stage))
        low, high = ((c.wqes - 1).bit_length() for c in (self._config.per_bank, self._config))
        return Value.cast(Cat(rows).word_select(self._slots[stage + 1][low:high], width))
