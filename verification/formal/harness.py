"""A block with free inputs, and properties that may look inside it."""

from __future__ import annotations

import fnmatch
import linecache
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from amaranth.back import rtlil  # type: ignore[attr-defined]
from amaranth.hdl import (
    Array,
    Cat,
    ClockDomain,
    Const,
    Fragment,
    Instance,
    MemoryInstance,
    Module,
    Mux,
    Shape,
    Signal,
    Value,
)
from amaranth.hdl._ast import Property
from amaranth.lib import wiring

from mrc_driver import preset
from mrc_rtl.lib.contracts import STALE
from verification.formal.statements import Changes, flattened, is_a, without_asserts

SMALL = replace(preset("tiny"), qps=4, evs=8, profiles=2, mrs=2, cqs=2, wqes=8, pages=16, stash=32)


class Rows(Enum):
    """What stands for a RAM."""

    ANYTHING = auto()
    """Each read gives any value. What is proved so holds for the real RAM too."""
    STEADY = auto()
    """The same, but a row that is read again has not changed unless it was written."""
    CONSTANT = auto()
    """Any contents, which do not change: a table between two commands."""
    REAL = auto()


@dataclass(frozen=True)
class Claim:
    """How a harness is to be checked."""

    says: str
    depth: int
    """In cycles: of the induction step, or of the search from reset."""
    induction: bool
    cover_depth: int
    by_gates: bool = False
    """ABC does the induction step. It is quicker with many properties, but names none."""


class Harness:
    """The block starts from reset. In every cycle its inputs are anything, unless set again.

    The block's own `Assert`s are proved along with the properties that are added here, `but` for
    those whose message fits one of these patterns. Only simulation checks them. With
    `by_writes`, those about followers are proved as `Changes.caught_up` restates them.
    """

    def __init__(
        self,
        block: Any,
        rams: Mapping[str, Rows] | None = None,
        but: Iterable[str] = (),
        *,
        by_writes: bool = False,
    ) -> None:
        self.m = m = Module()
        self._domain: Any = ClockDomain("sync", reset_less=True)
        m.domains.sync = self._domain
        self.block, self._rams = block, dict(rams or {})
        self._rows: dict[str, list[Any]] = {}
        self._memories: dict[str, Any] = {}
        self._count, self._by_writes = 0, by_writes
        m.submodules.block = self._fragment = _elaborated(block)
        self._replace_rams(self._fragment, "")
        self._left_out = dict.fromkeys(but, 0)
        self._check_contracts(self._fragment)
        if unused := [pattern for pattern, count in self._left_out.items() if not count]:
            raise KeyError(f"{type(block).__name__} has no Assert like {unused}")
        if unknown := set(self._rams) - set(self._rows):
            raise KeyError(f"{type(block).__name__} has no RAM {unknown}")
        for _, member, value in block.signature.flatten(block):
            if member.flow is wiring.In and not isinstance(value, Const):
                m.d.comb += Value.cast(value).eq(self.anything(len(Value.cast(value))))

    def _cell(self, kind: str, name: str | None = None, **ports: Any) -> None:
        self._count += 1
        self.m.submodules[name or f"cell{self._count}"] = Instance(kind, **ports)

    def _source(self, kind: str, shape: Any) -> Any:
        value = Signal(shape, name=f"any{self._count}")
        if width := Shape.cast(shape).width:
            self._cell(kind, p_WIDTH=width, o_Y=Value.cast(value))
        return value

    def anything(self, shape: Any) -> Any:
        return self._source("$anyseq", shape)

    def constant(self, shape: Any) -> Any:
        """The solver picks it, so what holds for it holds for every value."""
        return self._source("$anyconst", shape)

    def past(self, value: Any) -> Any:
        before = Signal(Value.cast(value).shape(), name="past")
        self.m.d.sync += before.eq(value)
        return before

    def _property(self, kind: str, name: str, holds: Any, when: Any) -> None:
        a, enable = Value.cast(holds).any(), Value.cast(when).any()
        self._cell(kind, name.replace(" ", "_") or None, i_A=a, i_EN=enable)

    def always(self, name: str, holds: Any, when: Any = 1) -> None:
        self._property("$assert", name, holds, when)

    def assume(self, holds: Any, when: Any = 1) -> None:
        self._property("$assume", "", holds, when)

    def cover(self, name: str, happens: Any) -> None:
        self._property("$cover", name, happens, 1)

    def offer_holds(self, valid: Any, ready: Any, *payload: Any) -> Any:
        """The rule of every stream, for `always` or `assume`."""
        beat = Cat(*payload)
        return ~self.past(valid & ~ready) | valid & (beat == self.past(beat))

    def _inner(self, path: list[str]) -> Any:
        fragment: Any = self._fragment
        for name in path:
            fragment = fragment.find_subfragment(name)
        return fragment

    def signal(self, path: str, file: str = "") -> Any:
        """The one signal of that name which a submodule drives, as in `used.head`.

        `file`, where it is declared, tells apart two of one name.
        """
        *modules, name = path.split(".")
        statements = self._inner(modules).statements.values()
        driven = {id(s): s for domain in statements for s in domain._lhs_signals()}.values()
        found = [signal for known, signal in _named(driven) if known == name]
        found = [signal for signal in found if signal.src_loc[0].endswith(file)]
        if len(found) != 1:
            raise KeyError(f"{len(found)} signals are called {path}")
        return found[0]

    def step(self, *names: str) -> Any:
        """Whether an engine is in one of these steps. `*` in a name stands for any text."""
        fsm = self._inner([]).generated["step"]
        found = [fnmatch.filter(fsm.encoding, name) for name in names]
        if not all(found):
            raise KeyError(f"one of {names} is no step")
        return self.signal("step_state").matches(*(fsm.encoding[n] for each in found for n in each))

    def rows(self, path: str) -> list[Any]:
        return self._rows[path]

    def read_data(self, path: str) -> Any:
        return self._memories[path]._read_ports[0]._data

    def write_port(self, path: str) -> tuple[Any, Any]:
        """Enable and data."""
        port = self._memories[path]._write_ports[0]
        return port._en, port._data

    def _check_contracts(self, fragment: Any) -> None:
        """Each `Assert` of the RTL becomes a property, which is named after its message."""
        changes = Changes(fragment, self.m)
        for statement, when in flattened(fragment.statements.get("sync", ())):
            if is_a(statement, Property):
                message = "".join(c for c in statement.message._chunks if isinstance(c, str))
                if like := [p for p in self._left_out if fnmatch.fnmatch(message, p)]:
                    self._left_out[like[0]] += 1
                    continue
                holds = statement.test
                if self._by_writes and message.endswith(STALE):
                    holds = changes.caught_up(holds)
                self._count += 1
                self.always(f"contract {self._count}: {message}", holds, when)
        for domain, statements in fragment.statements.items():
            fragment.statements[domain] = without_asserts(statements)
        for inner, _, _ in fragment.subfragments:
            self._check_contracts(inner)

    def _replace_rams(self, fragment: Any, prefix: str) -> None:
        for n, (inner, name, where) in enumerate(fragment.subfragments):
            if isinstance(inner, MemoryInstance):
                stand_in = _elaborated(self._ram(inner, prefix + name))
                fragment.subfragments[n] = (stand_in, name, where)
            else:
                self._replace_rams(inner, f"{prefix}{name}.")

    def _ram(self, memory: Any, path: str) -> Module:
        self._memories[path] = memory
        m, kind = Module(), self._rams.get(path, Rows.ANYTHING)
        width, depth = Shape.cast(memory._data.shape).width, memory._data.depth
        rows = self._rows[path] = list(self._contents(m, kind, width, depth, memory._write_ports))
        for port in memory._read_ports:
            value = Array(rows)[port._addr] if rows else self.anything(width)
            if kind is Rows.STEADY:
                value = self._steady(port, memory._write_ports, value)
            for write in (memory._write_ports[n] for n in port._transparent_for):
                value = Mux(write._en & (write._addr == port._addr), write._data, value)
            with m.If(port._en):
                m.d[port._domain] += port._data.eq(value)
        return m

    def _steady(self, port: Any, writes: Any, fresh: Any) -> Any:
        value = Signal(len(fresh), name="steady")
        written = Cat(write._en & (write._addr == port._addr) for write in writes).any()
        again = (port._addr == self.past(port._addr)) & self.past(~written)
        self.m.d.comb += value.eq(Mux(again, self.past(value), fresh))
        return value

    def _contents(self, m: Module, kind: Rows, width: int, depth: int, ports: Any) -> Iterator[Any]:
        for n in range(0 if kind in (Rows.ANYTHING, Rows.STEADY) else depth):
            if kind is Rows.CONSTANT:
                yield self.constant(width)
                continue
            # A RAM powers up with any contents.
            row = Signal(width, name=f"row{n}", attrs={"any_init": 1})
            for port in ports:
                assert len(port._en) == 1
                with m.If(port._en & (port._addr == n)):
                    m.d.sync += row.eq(port._data)
            yield row

    def rtlil(self) -> str:
        text = str(rtlil.convert(self.m, "harness", ports=[self._domain.clk], emit_src=False))
        return text.replace("cell \\$", "cell $")  # Yosys's own cells, not modules of that name


def _elaborated(block: Any) -> Any:
    return Fragment.get(block, None)  # type: ignore[no-untyped-call]


def _named(signals: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Amaranth gives no names in `a, b = Signal(), Signal()`, so those are read from the source."""
    by_line = defaultdict(list)
    for signal in sorted(signals, key=lambda signal: signal.duid):
        by_line[signal.src_loc].append(signal)
    for where, group in by_line.items():
        targets = linecache.getline(*where).partition(" = ")[0].split(",")
        for target, signal in (
            zip(targets, group, strict=False) if len(targets) == len(group) > 1 else ()
        ):
            if signal.name == "$signal":
                yield target.strip().removeprefix("self."), signal
        yield from ((signal.name, signal) for signal in group)
