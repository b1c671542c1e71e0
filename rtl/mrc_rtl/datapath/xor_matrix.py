"""A product with a constant matrix of bits, in few LUTs."""

from collections.abc import Sequence
from functools import cache

from amaranth.hdl import Cat, Const, Module, Value

from mrc_rtl.lib.bits import named

_LUT_INPUTS = 6


def multiply(m: Module, word: Value, columns: Sequence[int]) -> Value:
    """The XOR of the 32-bit `columns` whose bit of `word` is set.

    Synthesis finds few of the sums that outputs have in common, so they are given to it.
    """
    groups, left = _common_sums(tuple(columns))
    sums = named(m, Cat(Cat(word[n] for n in inputs).xor() for inputs, _ in groups))
    users = [outputs for _, outputs in groups]
    return Cat(_row(word, left, bit) ^ _row(sums, users, bit) for bit in range(32))


def _row(word: Value, columns: Sequence[int], bit: int) -> Value:
    mask = sum((column >> bit & 1) << n for n, column in enumerate(columns))
    return (word & Const(mask, len(word))).xor()


@cache
def _common_sums(columns: tuple[int, ...]) -> tuple[list[tuple[list[int], int]], list[int]]:
    """Each sum's inputs and the outputs that use it, and what remains of the columns."""
    left = list(columns)
    groups: list[tuple[list[int], int]] = []
    while True:
        saved, inputs, outputs = max(_best_sum(left, seed) for seed in range(len(left)))
        if saved <= _LUT_INPUTS:  # its own LUT could have taken as many
            return groups, left
        groups.append((inputs, outputs))
        for n in inputs:
            left[n] &= ~outputs


def _best_sum(columns: list[int], seed: int) -> tuple[int, list[int], int]:
    """Grown from one input, by whichever other keeps most outputs. First, the terms it saves."""
    inputs, outputs, found = [seed], columns[seed], []
    while len(inputs) < _LUT_INPUTS:
        shared = [(column & outputs).bit_count() for column in columns]
        for n in inputs:
            shared[n] = -1
        inputs = [*inputs, shared.index(max(shared))]
        outputs &= columns[inputs[-1]]
        found.append(((len(inputs) - 1) * outputs.bit_count(), inputs, outputs))
    return max(found)
