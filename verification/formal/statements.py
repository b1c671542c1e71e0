"""Reads a module's statements: under which condition each runs, and when a signal may change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from amaranth.hdl import Cat, Const, Module, Signal, Value
from amaranth.hdl._ast import Assign, Property, Switch, _StatementList

_ALWAYS = Const(1)


def is_a(statement: Any, kind: type) -> bool:
    """Keeps mypy from narrowing to Amaranth's stubs, which lack the statements' attributes."""
    return type(statement) is kind


def flattened(statements: Iterable[Any], when: Value = _ALWAYS) -> Iterator[tuple[Any, Value]]:
    for statement in statements:
        if not is_a(statement, Switch):
            yield statement, when
            continue
        rest = when
        for patterns, inner, _ in statement.cases:
            hit = _ALWAYS if patterns is None else statement.test.matches(*patterns)
            yield from flattened(inner, rest & hit)
            rest = rest & ~hit


def without_asserts(statements: Iterable[Any]) -> Any:
    def kept(each: Any) -> Any:
        if not is_a(each, Switch):
            return each
        return Switch(each.test, [(p, without_asserts(inner), None) for p, inner, _ in each.cases])

    return _StatementList(kept(each) for each in statements if not is_a(each, Property))


class Changes:
    """Tells from a module's control alone that a value is as it was a cycle ago."""

    def __init__(self, fragment: Any, m: Module) -> None:
        self._m = m
        self._known: dict[int, Value] = {}
        self._writes: dict[int, list[tuple[str, Any, Value]]] = defaultdict(list)
        for domain, statements in fragment.statements.items():
            for each, when in flattened(statements):
                for signal in each._lhs_signals() if is_a(each, Assign) else ():
                    self._writes[id(signal)].append((domain, each.rhs, when))

    def caught_up(self, test: Any) -> Value:
        """For the test of `Followers.rely_on`: nothing that the rule reads has just been written.

        That implies the test, and spares the solver all arithmetic.
        """
        _, comparison = test.operands  # the other is the reset
        return ~self._of_value(comparison.operands[0].operands[1])

    def _past(self, value: Value) -> Signal:
        before = Signal(value.shape(), name="past")
        self._m.d.sync += before.eq(value)
        return before

    def _of_value(self, value: Any) -> Value:
        return Value.cast(Cat(self._of_signal(each) for each in value._rhs_signals())).any()

    def _of_signal(self, signal: Any) -> Value:
        if id(signal) not in self._known:
            self._known[id(signal)] = changed = Signal(name="changed")
            self._m.d.comb += changed.eq(self._cause(signal))
        return self._known[id(signal)]

    def _cause(self, signal: Any) -> Value:
        writes = self._writes[id(signal)]
        if len(writes) == 1 and writes[0][2] is _ALWAYS:
            domain, source, _ = writes[0]
            return (
                self._of_value(source) if domain == "comb" else self._past(self._of_value(source))
            )
        if writes and all(domain == "sync" and when is not _ALWAYS for domain, _, when in writes):
            return self._past(Value.cast(Cat(when for _, _, when in writes)).any())
        return Value.cast(signal != self._past(signal))
