"""Which links a fault lies on.

A fault that is down or slow lies on every link of its target. A gray one lies only where a frame
meets it once, so that `loss` is the share lost in crossing the target.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from mrc_sim.scenario import Fault


class FaultMap:
    def __init__(self, faults: Iterable[Fault]) -> None:
        self._on: defaultdict[tuple[str, tuple[int, ...]], list[Fault]] = defaultdict(list)
        for fault in faults:
            self._on[fault.where].append(fault)

    def from_host(self, host: int, plane: int) -> list[Fault]:
        return self._at("port", host, plane)

    def to_host(self, host: int, plane: int) -> list[Fault]:
        return self._at("port", host, plane) + self._at("plane", plane)

    def to_t1(self, plane: int, t0: int, t1: int) -> list[Fault]:
        whole = _not_gray(self._at("plane", plane))
        return self._at("link", plane, t0, t1) + self._at("t1", plane, t1) + whole

    def from_t1(self, plane: int, t0: int, t1: int) -> list[Fault]:
        whole = _not_gray(self._at("t1", plane, t1) + self._at("plane", plane))
        return self._at("link", plane, t0, t1) + whole

    def _at(self, kind: str, *numbers: int) -> list[Fault]:
        return self._on.get((kind, numbers), [])


def _not_gray(faults: list[Fault]) -> list[Fault]:
    return [fault for fault in faults if fault.kind != "gray"]
