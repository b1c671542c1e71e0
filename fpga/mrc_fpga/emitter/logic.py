"""A module's combinational logic, as operators that Verilog has, no wider than their readers need.

All operands are as wide as the operator works, so Verilog's rules for extending never apply.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

from mrc_fpga.emitter.decisions import Block, Store, Switch
from mrc_fpga.netlist import Bits, constant, nir, outputs, value_of

_BITWISE = {"=", "~", "&", "|", "^", "?"}
_FROM_BELOW = {"+", "-", "neg", "*", "<<"}
"""No bit of the result depends on a higher bit of an operand."""
_RENAMED = {"m": "?", "b": "r|"}


@dataclass(eq=False)
class Op:
    kind: str
    operands: tuple[Bits, ...]
    nets: Bits
    low: int = 0
    high: int = 0
    """Only bits from `low` up to below this one are read."""

    @property
    def needed(self) -> Bits:
        return self.nets[self.low : self.high]

    def narrowed(self) -> list[Bits]:
        """The operands that give just those bits."""
        if self.kind not in _BITWISE and self.kind not in _FROM_BELOW:
            return list(self.operands)
        whole = {"?": 0, "<<": 1}.get(self.kind)
        return [x if n == whole else x[self.low : self.high] for n, x in enumerate(self.operands)]


class _Choice(NamedTuple):
    condition: int
    yes: _Choice | Bits
    no: _Choice | Bits


class Logic:
    """`stateful` are the nets of signals whose values have names."""

    def __init__(self, cells: Any, stateful: set[Bits]) -> None:
        self._cells, self.stateful = cells, stateful
        self._free = len(cells) << 16
        self._made: dict[tuple[str, tuple[Bits, ...]], Bits] = {}
        self.driver: dict[int, Op] = {}

    def make(self, kind: str, *operands: Bits, width: int = 1) -> Bits:
        """An operator that the netlist does not have."""
        if (kind, operands) not in self._made:
            nets = self._made[kind, operands] = tuple(range(self._free, self._free + width))
            self._free += width + 1
            self._define(nets, kind, *operands)
        return self._made[kind, operands]

    def condition(self, switch: Switch, arm: int) -> int:
        """A net that is high when the arm's patterns match, whatever the earlier arms do."""
        patterns = switch.patterns[arm]
        if patterns is None:
            return 1
        terms = []
        for pattern in patterns:
            pairs = zip(switch.test, reversed(pattern), strict=True)
            cared = [(net, int(digit)) for net, digit in pairs if digit != "-"]
            nets, wanted = tuple(net for net, _ in cared), tuple(digit for _, digit in cared)
            bare = wanted == (1,) and nets not in self.stateful
            terms.append(nets if bare else self.make("==", nets, wanted))
        return reduce(lambda a, b: self.make("|", a, b), terms)[0] if terms else 0

    def add_operator(self, index: int) -> None:
        cell = self._cells[index]
        nets = outputs(index, cell.width)
        if not nets:
            return
        if isinstance(cell, nir.Part):
            self._add_part(nets, cell)
            return
        operands = [tuple(operand) for operand in cell.inputs]
        kind = "neg" if (cell.operator, len(operands)) == ("-", 1) else cell.operator
        if kind[1:] in ("//", "%"):
            self._add_division(nets, kind, *operands)
        else:
            self._define(nets, _RENAMED.get(kind, kind), *operands)

    def add_assignments(self, index: int, cuts: set[int]) -> None:
        """As multiplexers, cut at `cuts`. Icarus would not run an `always @*` at time 0."""
        cell = self._cells[index]
        nets = outputs(index, len(cell.default))
        for low, high in pairwise(sorted({0, len(nets), *cuts})):
            stores = [
                (a.cond, Store((), tuple(a.value)[low - a.start : high - a.start]))
                for a in cell.assignments
                if a.start <= low and high <= a.start + len(a.value)
            ]
            (block := Block(self._cells)).add(stores)
            result = self._after(block, tuple(cell.default)[low:high])
            if isinstance(result, _Choice):
                self._define(nets[low:high], "?", *self._multiplexer(result, {}))
            else:
                self._define(nets[low:high], "=", result)

    def demand(self, roots: Iterable[Bits]) -> None:
        """Widen the operators, from nothing, until they give all of `roots`."""
        waiting = list(roots)
        while waiting:
            grown: dict[Op, None] = {}
            for net in waiting.pop():
                op = self.driver.get(net)
                if op and not op.low <= (bit := net - op.nets[0]) < op.high:
                    low = min(op.low, bit) if op.high else bit
                    op.low = low if op.kind in _BITWISE else 0
                    narrows = op.kind in _BITWISE or op.kind in _FROM_BELOW
                    op.high = max(op.high, bit + 1) if narrows else len(op.nets)
                    grown[op] = None
            waiting += (operand for op in grown for operand in op.narrowed())

    def _after(self, block: Block, value: _Choice | Bits) -> _Choice | Bits:
        """The signal's value after the block, given that before it."""
        for item in block:
            if isinstance(item, Store):
                value = item.value
                continue
            before = value
            for arm in reversed(item.needed()):
                taken = self._after(item.arms[arm], before) if arm in item.arms else before
                value = self._choose(self.condition(item, arm), taken, value)
        return value

    def _choose(self, condition: int, yes: _Choice | Bits, no: _Choice | Bits) -> _Choice | Bits:
        if condition <= 1 or yes is no:
            return yes if condition else no
        if isinstance(yes, _Choice) and yes.no is no:
            return _Choice(self.make("&", (condition,), (yes.condition,))[0], yes.yes, no)
        if isinstance(no, _Choice) and no.no is yes:
            otherwise = self.make("~", (condition,))
            return _Choice(self.make("&", otherwise, (no.condition,))[0], no.yes, yes)
        return _Choice(condition, yes, no)

    def _multiplexer(self, choice: _Choice, done: dict[int, Bits]) -> tuple[Bits, Bits, Bits]:
        def lower(arm: _Choice | Bits) -> Bits:
            if not isinstance(arm, _Choice):
                return arm
            if id(arm) not in done:
                operands = self._multiplexer(arm, done)
                done[id(arm)] = self.make("?", *operands, width=len(operands[1]))
            return done[id(arm)]

        return (choice.condition,), lower(choice.yes), lower(choice.no)

    def _add_part(self, nets: Bits, cell: Any) -> None:
        value, offset, stride = tuple(cell.value), tuple(cell.offset), cell.stride
        if stride.bit_count() == 1:
            offset = (0,) * (stride.bit_length() - 1) + offset
        else:
            width = len(offset) + stride.bit_length()
            offset = (*offset, *(0,) * stride.bit_length())
            offset = self.make("*", offset, constant(stride, width), width=width)
        value += (value[-1] if cell.value_signed else 0,) * (len(nets) - len(value))
        kind = "s>>" if cell.value_signed else "u>>"
        self._define(nets, "=", self.make(kind, value, offset, width=len(value))[: len(nets)])

    def _add_division(self, nets: Bits, kind: str, a: Bits, b: Bits) -> None:
        """Amaranth rounds down and gives 0 for a divisor of 0; Verilog rounds to 0 and gives X."""
        width = len(nets)
        result = self.make(kind, a, b, width=width)
        if kind[0] == "s":
            inexact = self.make("r|", self.make("s%", a, b, width=width))
            rounded_up = self.make("&", inexact, self.make("^", a[-1:], b[-1:]))
            lower = self.make("+", result, b if kind == "s%" else (1,) * width, width=width)
            result = self.make("?", rounded_up, lower, result, width=width)
        self._define(nets, "?", self.make("r|", b), result, (0,) * width)

    def _define(self, nets: Bits, kind: str, *operands: Bits) -> None:
        kind, *simpler = self._simplest(kind, *operands)
        self.driver |= dict.fromkeys(nets, Op(kind, tuple(simpler), nets))

    def _simplest(self, kind: str, *operands: Bits) -> tuple[str, *tuple[Bits, ...]]:
        a, b = operands[0], operands[-1]
        if kind[0] == "r" and len(a) <= 1:
            return "=", a or (int(kind == "r&"),)
        if kind in ("<<", "u>>", "s>>") and not b:
            return "=", a
        if kind == "?" and operands[1] == b:
            return "=", b
        if kind in ("&", "|") and set(b) in ({0}, {1}):
            return "=", a if b[0] == (kind == "&") else b
        if kind == "?" and len(b) == 1:
            if b == (0,):
                return ("=", a) if operands[1] == (1,) else ("&", a, operands[1])
            if operands[1] == (1,):
                return "|", a, b
        if kind != "<<" and (kind in ("==", "!=") or kind[1:] in ("<", ">", "<=", ">=")):
            return self._comparison(kind, a, b)
        return kind, *operands

    def _comparison(self, kind: str, a: Bits, b: Bits) -> tuple[str, *tuple[Bits, ...]]:
        while kind[0] != "s" and a and a[-1] == b[-1] == 0:
            a, b = a[:-1], b[:-1]
        if not a:
            return "=", (int(kind == "==" or kind[1:] in ("<=", ">=")),)
        if kind in ("==", "!="):
            if len(a) == 1 and b[0] <= 1 and a not in self.stateful:
                return "=" if (kind == "==") == b[0] else "~", a
            return kind, a, b
        # For any comparison but `<`, Yosys builds a test for equality beside the carry chain.
        if kind[1:] in (">", "<="):
            a, b = b, a
        if kind[-1] == "=":
            return "~", self.make(f"{kind[0]}<", a, b)
        # Linters warn of a comparison that can have only one result.
        if kind[0] == "u" and _bound(a, 0) >= _bound(b, 1):
            return "=", (0,)
        if kind[0] == "u" and _bound(a, 1) < _bound(b, 0):
            return "=", (1,)
        return f"{kind[0]}<", a, b


def _bound(bits: Bits, unknown: int) -> int:
    return value_of(tuple(net if net <= 1 else unknown for net in bits)) or 0
