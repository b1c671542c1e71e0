"""How a method becomes a call that a client may make."""

from __future__ import annotations

import errno
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import ConfigDict, Field, validate_call

from mrc_driver import DriverError
from mrc_driver.served.line import Message

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

Later = Callable[[], Message | None]
"""A reply that has to wait. The server asks again after each step."""
Reply = Message | Later | None
Unsigned = Annotated[int, Field(ge=0, lt=1 << 64)]
Flag = bool | Annotated[int, Field(ge=0, le=1)]

_STRICT = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)


class Refusal(DriverError):
    def __init__(self, code: int, reason: str) -> None:
        super().__init__(reason)
        self.errno = code


@dataclass(frozen=True)
class Call:
    run: Callable[..., Any]
    errno: int
    """What a C program is told when the driver refuses."""
    answered: bool


def call(code: int = errno.EINVAL, *, answered: bool = True) -> Callable[[F], F]:
    """Its arguments are checked against its annotations. A doorbell is not `answered`."""

    def mark(method: F) -> F:
        vars(method)["call"] = Call(validate_call(config=_STRICT)(method), code, answered)
        return method

    return mark


def calls_of(cls: type) -> dict[str, Call]:
    return {name: found.call for name, found in vars(cls).items() if hasattr(found, "call")}


def own(table: Mapping[int, T], what: str, number: int) -> T:
    """Another client's object gets the same answer as one that does not exist."""
    if number not in table:
        raise Refusal(errno.EINVAL, f"this client has no {what} {number}")
    return table[number]
