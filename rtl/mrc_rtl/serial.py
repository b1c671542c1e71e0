"""Comparisons of numbers that wrap, and sums that must not."""

from typing import Any

from amaranth.hdl import Mux


def before(a: Any, b: Any, bits: int) -> Any:
    """Whether a comes before b, given that they are under 2^(bits-1) apart."""
    return (a[:bits] - b[:bits])[bits - 1]


def near_before(a: Any, b: Any) -> Any:
    """`before` for two PSNs that are within a window or two of each other."""
    return before(a, b, 16)


def due(at: Any, now: Any) -> Any:
    return ~before(now, at, 32)


def saturate(value: Any, bits: int) -> Any:
    """An unsigned value, or the largest of `bits` bits if it has more."""
    return Mux(value[bits:].any(), (1 << bits) - 1, value[:bits])


def at_least_zero(value: Any) -> Any:
    """Of a signed value."""
    return Mux(value[-1], 0, value[:-1])


def smaller(a: Any, b: Any) -> Any:
    return Mux(a < b, a, b)


def larger(a: Any, b: Any) -> Any:
    return Mux(a > b, a, b)
