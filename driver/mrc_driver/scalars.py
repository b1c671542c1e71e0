"""Turns NumPy's numbers into Python's where they enter: theirs overflow and lack some methods."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def plain(value: Any) -> Any:
    """A number as an `int` or a `float`, and anything else as it is."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Integral):
        return int(value)
    return float(value) if isinstance(value, Real) else value


def plain_fields(record: object) -> None:
    """Apply `plain` to each field of a frozen dataclass."""
    held = vars(record)
    held.update({name: plain(value) for name, value in held.items()})


def plain_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Decorator: apply `plain` to each argument."""
    untyped: Callable[..., T] = function

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return untyped(*map(plain, args), **{name: plain(v) for name, v in kwargs.items()})

    return call
