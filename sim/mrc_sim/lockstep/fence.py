"""Checks that `drained` does not rise before the accesses that it stands for have ended."""

from __future__ import annotations

from mrc_driver.commands import Op
from mrc_sim.lockstep.pins import Difference, Pins


class Fence:
    """That it rises at all is not checked: a trace lacks the responses to completions."""

    def __init__(self, pins: Pins) -> None:
        self._pins = pins
        self._newest: dict[str, object] = {}
        """In each queue of accesses, the last one from before the latest such command."""

    def command_taken(self, op: Op) -> None:
        if op in (Op.SET_MR, Op.RESET_QP):
            self._newest = {name: held[-1] for name, held in self._pins.accesses().items() if held}

    def check(self, drained: int) -> None:
        if drained > 1:
            raise Difference("register drained", "0 or 1", drained)
        for name, held in self._pins.accesses().items():
            if drained and any(access is self._newest.get(name) for access in held):
                raise Difference(f"register drained, while {name} is under way", 0, drained)
