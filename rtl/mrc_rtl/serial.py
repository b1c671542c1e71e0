"""Comparisons of numbers that wrap, and sums that must not."""

from amaranth.hdl import Mux, Value


def before(a: Value, b: Value, bits: int) -> Value:
    """Whether a comes before b, given that they are under 2^(bits-1) apart."""
    return (a[:bits] - b[:bits])[bits - 1]


def near_before(a: Value, b: Value) -> Value:
    """`before` for two PSNs that are within a window or two of each other."""
    return before(a, b, 16)


def due(at: Value, now: Value) -> Value:
    return ~before(now, at, 32)


def saturate(value: Value, bits: int) -> Value:
    """An unsigned value, or the largest of `bits` bits if it has more."""
    return Mux(value[bits:].any(), (1 << bits) - 1, value[:bits])


def at_least_zero(value: Value) -> Value:
    """Of a signed value."""
    return Mux(value[-1], 0, value[:-1])


def smaller(a: Value, b: Value | int) -> Value:
    return Mux(a < b, a, b)


def larger(a: Value, b: Value | int) -> Value:
    return Mux(a > b, a, b)
