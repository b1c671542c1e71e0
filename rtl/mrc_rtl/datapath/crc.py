"""CRC-32 as linear algebra. States are bit-reflected, as in zlib, and start from zero."""

from collections.abc import Sequence
from itertools import pairwise

from amaranth.hdl import Module, Value

from mrc_rtl.datapath.words import registered
from mrc_rtl.datapath.xor_matrix import multiply
from mrc_rtl.lib.bits import named, tree

POLYNOMIAL = 0xEDB88320
RESIDUE = 0xDEBB20E3
"""The state after any message followed by its own CRC."""

SPARSE_MULTIPLES = ((0, 145, 183, 211, 300), (0, 17, 80, 118, 124, 203))
"""A message with just these bits set, at any offset, leaves a zero state."""


def advance(state: int, bits: int) -> int:
    """The state after that many more zero bits; if negative, before them."""
    for _ in range(bits):
        state = state >> 1 ^ (POLYNOMIAL if state & 1 else 0)
    for _ in range(-bits):
        state = (state ^ POLYNOMIAL) << 1 | 1 if state >> 31 else state << 1
    return state


def state_of(word: int, width: int, zeros: int) -> int:
    """What `absorbed` gives for a constant."""
    state = 0
    for n in range(width):
        state = advance(state ^ word >> n & 1, 1)
    return advance(state, zeros)


def advanced(m: Module, state: Value, bits: int) -> Value:
    """`advance` in logic."""
    return multiply(m, state, [advance(1 << n, bits) for n in range(32)])


def absorbed(m: Module, word: Value, zeros: int) -> Value:
    """A cycle later, the state after `word`, low bit first, and `zeros` (maybe negative) bits."""
    for multiple in SPARSE_MULTIPLES:
        word, removed = _fold(m, word, multiple)
        zeros += removed
    columns = [advance(1, zeros + 1)]
    while len(columns) < len(word):
        columns.append(advance(columns[-1], 1))
    return multiply(m, registered(m, word, "folded"), columns[::-1])


def after_word(m: Module, state: Value, word: Value) -> Value:
    """The state after `word`, low bit first."""
    columns = [advance(1, len(word) - n) for n in range(len(word))]
    return multiply(m, named(m, word ^ state), columns)


def _fold(m: Module, word: Value, multiple: Sequence[int]) -> tuple[Value, int]:
    """A shorter word with the same CRC, and how many bits it ends before `word` does.

    Adding a multiple of the polynomial cancels a bit at either end of the word for four or five
    XOR inputs further in, where the matrix would spend sixteen.
    """
    span = multiple[-1]
    gaps = [b - a for a, b in pairwise(multiple)]
    head = min(gaps[0], len(word) - span)
    if head <= 0:
        return word, 0
    tail = min(gaps[-1], len(word) - span - head)
    end = len(word) - tail
    terms = [word[head:end]]
    terms += [word[:head].shift_left(offset - head) for offset in multiple[1:]]
    if tail:
        terms += [word[end:].shift_left(end - span + offset - head) for offset in multiple[:-1]]
    return named(m, tree(lambda a, b: a ^ b, terms), end - head), tail
