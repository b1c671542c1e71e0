"""Flows that start when others have ended."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable

from mrc_sim.scenario import Scenario


class Triggers:
    """`start` is called with the number of each flow whose turn has come."""

    def __init__(self, scenario: Scenario, start: Callable[[int], None]) -> None:
        self._start = start
        self._kinds = {trigger.id: trigger.kind for trigger in scenario.trigger}
        self._left = {trigger.id: trigger.count or 1 for trigger in scenario.trigger}
        self._waiting: defaultdict[int, deque[int]] = defaultdict(deque)
        for number, flow in enumerate(scenario.flow):
            if flow.trigger:
                self._waiting[flow.trigger].append(number)

    def fire(self, trigger: int | None) -> None:
        if trigger is None:
            return
        waiting = self._waiting[trigger]
        self._left[trigger] -= 1
        if self._kinds[trigger] == "multishot":
            starts = min(1, len(waiting))
        else:
            starts = 0 if self._left[trigger] else len(waiting)
        for _ in range(starts):
            self._start(waiting.popleft())
