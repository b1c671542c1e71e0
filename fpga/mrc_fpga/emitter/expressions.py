"""Groups of nets as Verilog expressions. An operator with one reader is written in its place."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, Protocol

from mrc_fpga.emitter.labels import Label, States
from mrc_fpga.emitter.layout import BREAK
from mrc_fpga.emitter.logic import Op
from mrc_fpga.emitter.names import Names
from mrc_fpga.emitter.wires import Piece, Wires
from mrc_fpga.netlist import Bits, value_of

# What a shared result is called, after the name of the signal that it feeds.
_WORDS = {"+": "sum", "-": "difference", "neg": "negated", "*": "product", "?": "choice"}
_WORDS |= {"&": "and", "|": "or", "^": "xor", "~": "not", "==": "equal", "!=": "unequal"}
_WORDS |= {"r|": "any", "r&": "all", "r^": "parity", "<<": "shifted", "=": "part"}
for _sign in "us":
    _WORDS |= {f"{_sign}<": "less", f"{_sign}>>": "shifted"}
    _WORDS |= {f"{_sign}//": "quotient", f"{_sign}%": "remainder"}
_SYMBOLS = {"u<": "<", "s<": "<", "u>>": ">>", "s>>": ">>>", "neg": "-"}
_SYMBOLS |= {"u//": "/", "s//": "/", "u%": "%", "s%": "%"}


class Reader(Protocol):
    def __call__(self, bits: Bits, sink: str, states: States | None = None) -> str:
        """`bits` as an expression. `sink` names what it feeds, and `states` its constants."""


class _Text(NamedTuple):
    text: str
    kind: str = ""
    """The outermost operator, if there is one."""

    def within(self, *loose: str) -> str:
        """As an operand: in brackets, unless its own operator is one of these."""
        plain = self.text.replace(BREAK, " ")
        return f"({plain})" if self.kind and self.kind not in loose else plain


class Constants:
    """The states that a module mentions, as `localparam`s."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self.declared: dict[States, dict[int, str]] = {}

    def of(self, states: States) -> dict[int, str]:
        if states not in self.declared:
            wishes = {value: f"{states.kind}_{name}".upper() for value, name in states.names}
            self.declared[states] = {n: self._names.claim(wish) for n, wish in wishes.items()}
        return self.declared[states]


class Expressions:
    def __init__(self, wires: Wires, names: Names, constants: Constants) -> None:
        self._wires, self._names, self._constants = wires, names, constants
        self._members = {
            (union, member): names.claim(f"{union.name}__{member.name}")
            for union in sorted(wires.used, key=lambda label: label.name)
            if union in wires.driven or union in wires.parent or union in wires.result_of
            for member in union.members
        }
        self._shared: dict[Op, str] = {}
        self._unwritten: list[tuple[Op, str]] = []

    def read(self, bits: Bits, sink: str, states: States | None = None) -> str:
        return self._join(self._wires.pieces(bits), sink, states).text

    def assignments(self) -> list[tuple[str, int, str]]:
        """The name, width and value of each wire. Call it once all else has been read."""
        wires, found = self._wires, []
        for label in sorted(wires.used, key=lambda label: label.name):
            if label in wires.result_of:
                text = self._operation(wires.result_of[label], label.name, label.states)
            elif label in wires.driven or label in wires.parent:
                continue
            else:
                text = self._join(wires.definition(label), label.name, label.states)
            found.append((label.name, len(label.nets), text.text))
        for (union, (_, low, high)), name in self._members.items():
            found.append((name, high - low, part(union.name, len(union.nets), low, high)))
        while self._unwritten:
            op, sink = self._unwritten.pop()
            found.append((self._shared[op], op.high - op.low, self._operation(op, sink).text))
        return found

    def _join(self, pieces: Sequence[Piece], sink: str, states: States | None = None) -> _Text:
        if len(pieces) == 1:
            return self._piece(pieces[0], sink, states)
        parts = []
        for piece, group in groupby(reversed(pieces)):
            text, count = self._piece(piece, sink).within("~"), len(list(group))
            parts.append(text if count == 1 else f"{{{count}{{{text}}}}}")
        return _Text(f"{{{', '.join(parts)}}}" if len(parts) > 1 else parts[0])

    def _piece(self, piece: Piece, sink: str, states: States | None = None) -> _Text:
        source, low, high = piece
        if isinstance(source, Label):
            member = source.member_at(low, high)
            if member and high - low < len(source.nets) and (source, member) in self._members:
                return _Text(self._members[source, member])
            return _Text(part(source.name, len(source.nets), low, high))
        if not isinstance(source, Op):
            value = value_of(source) or 0
            if states and states.width == high and value in dict(states.names):
                return _Text(self._constants.of(states)[value])
            return _Text(number(value, high))
        if (low, high) == (source.low, source.high) and self._in_place(source):
            return self._operation(source, sink, states)
        if source not in self._shared:
            self._shared[source] = self._names.claim(f"{sink}_{_WORDS[source.kind]}")
            self._unwritten.append((source, sink))
        name, width = self._shared[source], source.high - source.low
        return _Text(part(name, width, low - source.low, high - source.low))

    def _in_place(self, op: Op) -> bool:
        """`~valid` and `state == IDLE` say more than a name would, however often they are used."""
        if self._wires.uses[op] == 1:
            return True
        if op.kind not in ("~", "=", "==") or op.high - op.low > 1:
            return False
        first, *rest = op.narrowed()
        pieces = self._wires.pieces(first)
        simple = len(pieces) == 1 and not isinstance(pieces[0].source, Op)
        return simple and all(value_of(other) is not None for other in rest)

    def _operation(self, op: Op, sink: str, states: States | None = None) -> _Text:
        kind, operands = op.kind, op.narrowed()

        def operand(n: int, states: States | None = None) -> _Text:
            return self._join(self._wires.pieces(operands[n]), sink, states)

        symbol = _SYMBOLS.get(kind, kind.removeprefix("r"))
        if kind == "=":
            return operand(0, states)
        if len(operands) == 1:
            return _Text(symbol + operand(0).within(), kind)
        if kind == "?":
            condition, yes, no = operand(0), operand(1, states), operand(2, states)
            rest = no.text if no.kind == "?" else no.within("~")
            return _Text(f"{condition.within('~', '==')} ? {yes.within('~')} :{BREAK}{rest}", kind)
        a, b = operand(0), operand(1, self.states_of(operands[0]) if kind in ("==", "!=") else None)
        # A product that is written as signed needs no multiplier for the copies of a sign.
        if kind[0] == "s" or (kind == "*" and any(1 < x[-1] in x[-2:-1] for x in operands)):
            right = b.within() if kind == "s>>" else f"$signed({b.within(b.kind)})"
            text = f"$signed({a.within(a.kind)}) {symbol} {right}"
            # Without the cast, an unsigned neighbour would make the operator unsigned too.
            return _Text(text, kind) if kind == "s<" else _Text(f"$unsigned({text})")
        chained = kind if kind in ("&", "|", "^", "+") else "~"
        return _Text(f"{a.within('~', chained)} {symbol} {b.within('~')}", kind)

    def states_of(self, bits: Bits) -> States | None:
        source = self._wires.pieces(bits)[0].source
        return source.states if isinstance(source, Label) and source.nets == bits else None


def number(value: int, width: int) -> str:
    return f"{width}'h{value:x}"


def part(name: str, width: int, low: int, high: int) -> str:
    """Bits from `low` up to below `high` of a wire."""
    if high - low == width:
        return name
    return f"{name}[{low}]" if high - low == 1 else f"{name}[{high - 1}:{low}]"
