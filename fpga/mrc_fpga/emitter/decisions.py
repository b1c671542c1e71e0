"""The source's `If`s and `Switch`es, rebuilt from the netlist's flat lists of assignments."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from mrc_fpga.netlist import Bits


class Store(NamedTuple):
    target: Bits
    value: Bits


_Conditional = tuple[Bits, Store]


@dataclass
class Switch:
    """The first arm whose patterns match `test` is taken. One with None always matches."""

    test: Bits
    patterns: list[tuple[str, ...] | None]
    arms: dict[int, Block] = field(default_factory=dict)

    @property
    def exclusive(self) -> bool:
        """Whether it only compares with different numbers, so that order does not matter."""
        numbers = [pattern for arm in self.patterns for pattern in arm or ()]
        plain = None not in self.patterns[:-1] and "-" not in "".join(numbers)
        return plain and len(set(numbers)) == len(numbers)

    def needed(self) -> list[int]:
        """The arms that do something, and those that keep a later one from doing so."""
        last = max(self.arms)
        if self.exclusive and self.patterns[last] is not None:
            return sorted(self.arms)
        return list(range(last + 1))


class Block:
    """Statements in order. Those of several signals share a switch wherever their order allows."""

    def __init__(self, cells: Any) -> None:
        self._cells = cells
        self._signals: list[list[_Conditional]] = []

    def add(self, stores: Iterable[tuple[int, Store]]) -> None:
        """All the stores to one signal, each with the net of its condition."""
        self._signals.append([(_enclosing(self._cells, net), store) for net, store in stores])

    def __iter__(self) -> Iterator[Store | Switch]:
        queues = [
            deque((switch, list(run)) for switch, run in groupby(stores, _outermost))
            for stores in self._signals
        ]
        left = Counter(switch for queue in queues for switch, _ in queue)
        while queues := [queue for queue in queues if queue]:
            heads = Counter(queue[0][0] for queue in queues)
            # Best is a switch that no signal must still wait for; of those, the source's first.
            index = min(heads, key=lambda n: (n != 0 and heads[n] < left[n], n))
            left[index] -= heads[index]
            runs = [queue.popleft()[1] for queue in queues if queue[0][0] == index]
            if index:
                yield self._switch(index, runs)
            else:
                yield from (store for run in runs for _, store in run)

    def _switch(self, index: int, runs: list[list[_Conditional]]) -> Switch:
        cells = self._cells
        matches = [None if net == 1 else cells[net >> 16] for net in cells[index].inputs]
        test = next((tuple(match.value) for match in matches if match), ())
        switch = Switch(test, [match and match.patterns for match in matches])
        for run in runs:
            arms: dict[int, list[_Conditional]] = {}
            for conditions, store in run:
                arms.setdefault(conditions[0] & 0xFFFF, []).append((conditions[1:], store))
            for arm, stores in arms.items():
                switch.arms.setdefault(arm, Block(cells))._signals.append(stores)
        return switch


def surviving(cells: Any, stores: list[tuple[int, Store]]) -> list[tuple[int, Store]]:
    """Without the bits that a later store in an enclosing block always overrides.

    Yosys 0.69 reads `if (a) begin if (b) q <= x; q[3:2] <= 1; end` as if the first store won.
    """
    later: dict[int, set[int]] = {}
    kept = []
    for condition, store in reversed(stores):
        outer = [later.get(net, ()) for net in (1, *_enclosing(cells, condition))[:-1]]
        dead = [any(net in nets for nets in outer) for net in store.target]
        for is_dead, run in groupby(range(len(dead)), dead.__getitem__):
            low, *_, high = list(run) * 2
            if not is_dead:
                kept.append((condition, Store(*(bits[low : high + 1] for bits in store))))
        later.setdefault(condition, set()).update(store.target)
    return kept[::-1]


def _enclosing(cells: Any, condition: int) -> Bits:
    """A net for each arm that the statement is in, from the outermost."""
    return () if condition == 1 else (*_enclosing(cells, cells[condition >> 16].en), condition)


def _outermost(statement: _Conditional) -> int:
    """The cell of its first switch, or 0."""
    return statement[0][0] >> 16 if statement[0] else 0
