"""Helpers for wide words. They work on whole words where they can, which simulates fastest."""

from collections.abc import Sequence
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib.memory import Memory
from amaranth.utils import ceil_log2, exact_log2

from mrc_rtl.lib.bits import from_bit, named

NARROW = 64
"""A bus of this many bits takes headers a row at a time, and never holds them whole."""


def registered(m: Module, value: Any, name: str, *, reset: bool = False) -> Any:
    """`value` one cycle later. Only what says that something is valid needs `reset`."""
    register = Signal(value.shape(), name=name, reset_less=not reset)
    m.d.sync += register.eq(value)
    return register


def delayed(m: Module, value: Any, cycles: int, name: str, *, reset: bool = False) -> Any:
    for stage in range(1, cycles + 1):
        value = registered(m, value, f"{name}_{stage}", reset=reset)
    return value


def delayed_in_ram(m: Module, value: Any, cycles: int, name: str, *, clocked: bool = True) -> Any:
    """As `delayed`, for 2 cycles or more: LUT RAM holds a wide word in half the LUTs of SRLs.

    Unless it is `clocked`, no register follows the RAM.
    """
    bits = Value.cast(value)
    ram: Any = Memory(shape=len(bits), depth=1 << ceil_log2(cycles), init=[])
    m.submodules[name] = ram
    write = ram.write_port()
    read = ram.read_port(domain="sync" if clocked else "comb")
    result = Signal(value.shape(), name=f"{name}_{cycles}")
    row = Signal.like(write.addr, name=f"{name}_row")
    m.d.sync += row.eq(row + 1)
    m.d.comb += [
        write.en.eq(1),
        write.addr.eq(row),
        write.data.eq(bits),
        read.addr.eq(row - (cycles - clocked)),
        result.eq(read.data),
    ]
    return result


def choose(index: Value, values: Sequence[Value]) -> Value:
    """`values[index]` as a tree of two-way multiplexers; any of them if `index` is too large."""
    if len(values) == 1:
        return values[0]
    bit = ceil_log2(len(values)) - 1
    return Mux(index[bit], choose(index, values[1 << bit :]), choose(index, values[: 1 << bit]))


def split(word: Value, width: int) -> list[Value]:
    return [word[low : low + width] for low in range(0, len(word), width)]


def swap_bytes(word: Value) -> Value:
    return Cat(reversed(split(word, 8)))


def rotate_bytes(m: Module, word: Value, count: Value) -> Value:
    """`word` rotated towards its high end, two cycles later.

    Each step turns four ways, which fits a 6-input LUT. Synthesis would spend three LUTs on two
    steps in a row, so the first two steps each end in a register.
    """
    for bit in range(0, max(len(count), 4), 2):
        step = count[bit : bit + 2]
        turns = [word.rotate_left(8 * n << bit) for n in range(1 << len(step))]
        word = named(m, choose(step, turns))
        if bit < 4:
            word, count = registered(m, word, f"turned{bit}"), registered(m, count, f"turns{bit}")
    return word


def ones_below(count: Value, width: int, unit: int = 1) -> Value:
    """A word of `width` groups of `unit` bits, with the first `count` groups set."""
    return ~from_bit(Cat(Const(0, exact_log2(unit)), count), width * unit)


def count_in_beat(beat: Value, limit: Value, width: int) -> Value:
    """How many of a frame's first `limit` items are in beat number `beat` of `width` items."""
    bits = exact_log2(width)
    return Cat(Mux(beat == limit[bits:], limit[:bits], 0), beat < limit[bits:])
