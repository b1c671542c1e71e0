"""The names of a state machine's steps."""

from enum import StrEnum
from itertools import pairwise

from amaranth.hdl import Module


class Steps(StrEnum):
    """Subclass this, with a member for each step. `m.State` and `m.next` take the members."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name


def wait(m: Module, *steps: Steps) -> None:
    """Define all of `steps` but the last as steps that only let a cycle pass."""
    for step, following in pairwise(steps):
        with m.State(step):
            m.next = following
