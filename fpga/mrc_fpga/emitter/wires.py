"""Which nets get a wire, under which name, and how any group of nets is made of those wires."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mrc_fpga.emitter.labels import Label
from mrc_fpga.emitter.logic import Logic, Op
from mrc_fpga.netlist import Bits, is_run, value_of


class Piece(NamedTuple):
    """Bits from `low` up to below `high` of a wire or an operator; or else constant bits."""

    source: Label | Op | Bits
    low: int
    high: int


class Wires:
    """`driven` are the labels of inputs, registers and children's outputs. Of the `others`, the
    earlier is preferred where two have the same nets. `outputs` and `shown` are written even if
    nothing reads them.
    """

    def __init__(
        self,
        logic: Logic,
        driven: Sequence[Label],
        others: Sequence[Label],
        outputs: Sequence[Label],
        shown: Sequence[Label],
        read: Sequence[Bits],
    ) -> None:
        self._logic = logic
        self._label: dict[Bits, Label] = {}
        self._narrowest: dict[int, tuple[Label, int]] = {}
        self._pieces: dict[tuple[Bits, int], list[Piece]] = {}
        self.driven = set(driven)
        self.parent: dict[Label, Label] = {}
        """For each field that is cut out of a whole struct."""
        self.result_of: dict[Label, Op] = {}
        self.used: dict[Label, None] = {}
        self.uses: Counter[Op] = Counter()
        logic.demand([*read, *(label.nets for label in (*outputs, *shown))])
        for label in driven:
            self._settle(label)
        for label in (part for other in others for part in other.walk()):
            if value_of(label.nets) is None:
                self._label.setdefault(label.nets, label)
        for op in dict.fromkeys(logic.driver.values()):
            if named := self._label.get(op.needed):
                self.result_of[named] = op
                self._settle(named)
        self._starting: dict[int, list[Label]] = {}
        for label in sorted(self._label.values(), key=lambda label: -len(label.nets)):
            if self._helps(label):
                self._starting.setdefault(label.nets[0], []).append(label)
        roots = [*driven, *outputs, *(part for label in shown for part in self._showing(label))]
        self._count([*map(whole, roots), *(piece for x in read for piece in self.pieces(x))])

    def _showing(self, label: Label) -> list[Label]:
        """A struct that exists only as its fields is not put together just to be looked at."""
        first = self._label.get(label.nets)
        if (
            not label.fields
            or first in self.driven
            or first in self.result_of
            or first in self.parent
        ):
            return [label]
        return [leaf for part in label.fields for leaf in self._showing(part)]

    def _settle(self, label: Label) -> None:
        """Make `label` the place where its nets are found."""
        for part in label.walk():
            self._label[part.nets] = part
            self._narrowest |= {net: (part, bit) for bit, net in enumerate(part.nets)}
            self.parent |= dict.fromkeys(part.fields, part)

    def _helps(self, label: Label) -> bool:
        """A label that only pads another with zeros would hide the name that the source used."""
        nets = tuple(net for net in label.nets if net > 1)
        return label.nets[0] > 1 and (nets == label.nets or not is_run(nets))

    def definition(self, label: Label) -> list[Piece]:
        """For a label that is neither driven, nor cut out of a struct, nor an operator's result."""
        first = self._label.get(label.nets, label)
        if first is not label and (first.fields or not label.fields) and self._helps(first):
            return [whole(first)]
        if label.fields:
            return [whole(part) for part in label.fields]
        return self.pieces(label.nets, len(label.nets) - 1)

    def pieces(self, bits: Bits, longest: int | None = None) -> list[Piece]:
        """Lowest first. A label of over `longest` bits is used only if it drives the nets."""
        key = bits, len(bits) if longest is None else longest
        if key not in self._pieces:
            found, at = [], 0
            while at < len(bits):
                found.append(piece := self._piece(bits, at, key[1]))
                at += piece.high - piece.low
            self._pieces[key] = found
        return self._pieces[key]

    def _piece(self, bits: Bits, at: int, longest: int) -> Piece:
        net, end = bits[at], at + 1
        if net <= 1:
            while end < len(bits) and bits[end] <= 1:
                end += 1
            return Piece(bits[at:end], 0, end - at)
        for label in self._starting.get(net, ()):
            if len(label.nets) <= longest and bits[at : at + len(label.nets)] == label.nets:
                return whole(label)
        op = self._logic.driver.get(net)
        source: Label | Op
        source, low = (
            (op, net - op.nets[0]) if op and net not in self._narrowest else self._narrowest[net]
        )
        high = low + 1
        while end < len(bits) and high < len(source.nets) and bits[end] == source.nets[high]:
            end, high = end + 1, high + 1
        return Piece(source, low, high)

    def _count(self, waiting: list[Piece]) -> None:
        while waiting:
            source, low, high = waiting.pop()
            op = None
            if isinstance(source, Op):
                op = None if self.uses[source] else source
                # Verilog cannot take part of an expression, so that counts as sharing it.
                self.uses[source] += 1 if (low, high) == (source.low, source.high) else 2
            elif isinstance(source, Label) and source not in self.used:
                self.used[source] = None
                op = self.result_of.get(source)
                if source in self.parent:
                    waiting.append(whole(self.parent[source]))
                if op or source in self.driven or source in self.parent:
                    waiting += map(whole, source.fields)
                else:
                    waiting += self.definition(source)
            if op:
                waiting += (piece for operand in op.narrowed() for piece in self.pieces(operand))


def whole(label: Label) -> Piece:
    return Piece(label, 0, len(label.nets))
