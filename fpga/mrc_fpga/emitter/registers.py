"""A module's registers, and the `always` blocks that set them, shaped as the source is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from mrc_fpga.emitter import layout
from mrc_fpga.emitter.decisions import Block, Store, Switch, surviving
from mrc_fpga.emitter.expressions import Reader, part
from mrc_fpga.emitter.labels import Label, States
from mrc_fpga.emitter.logic import Logic
from mrc_fpga.emitter.scope import Scope, cuts
from mrc_fpga.netlist import Bits, constant, is_run, nir, outputs

# An engine has up to 90 steps, whose decoding would add two levels of logic to most paths.
_ONE_HOT = {"step_state": {"fsm_encoding": "one-hot"}}


class Register(NamedTuple):
    label: Label
    init: Bits
    attributes: Mapping[str, Any]


class _Domain(NamedTuple):
    clock: int
    edge: str
    reset: int
    """Asynchronous; the constant 0 if there is none."""


class Registers:
    """A struct that is set field by field becomes one register for each field."""

    def __init__(self, scope: Scope, logic: Logic, label_for: Callable[[Bits], Label]) -> None:
        self._logic = logic
        self._blocks: dict[_Domain, Block] = {}
        self._resets: dict[_Domain, list[Store]] = {}
        self._place: dict[int, tuple[Label, int]] = {}
        self.all: list[Register] = []
        self.absorbed: set[int] = set()
        """The lists of assignments that are written here, and so need no multiplexers."""
        for index, cell in scope.cells.items():
            if isinstance(cell, nir.FlipFlop) and cell.data:
                nets = outputs(index, len(cell.data))
                label = scope.of_signal.get(id(cell.attributes))
                richest = label_for(nets)
                if not label or label.nets != nets:
                    label = richest
                elif not label.fields:  # plain bits, such as a stage's, take their reader's fields
                    label.fields = richest.copy("").fields
                self._add(scope, index, label.christen(scope.names))

    def _add(self, scope: Scope, index: int, label: Label) -> None:
        cell, before, nets = scope.cells[index], scope.cells.get(index - 1), label.nets
        stores, ends = [(1, Store(nets, tuple(cell.data)))], set[int]()
        # Amaranth makes a register's assignments just before it, and gives both the signal's place.
        own = isinstance(before, nir.AssignmentList) and before.src_loc is cell.src_loc
        if own and before and tuple(cell.data) == outputs(index - 1, len(before.default)):
            self.absorbed.add(index - 1)
            stores = [(1, Store(nets, tuple(before.default)))] * (tuple(before.default) != nets)
            for a in before.assignments:
                if a.value:
                    target = nets[a.start : a.start + len(a.value)]
                    stores.append((a.cond, Store(target, tuple(a.value))))
            stores, ends = surviving(scope.netlist.cells, stores), cuts(before)
            # Some tools would take bits that are never assigned for undriven.
            assigned = {net for _, store in stores for net in store.target}
            runs = (
                tuple(run) for is_set, run in groupby(nets, assigned.__contains__) if not is_set
            )
            stores += [(1, Store(run, run)) for run in runs]
        domain = _Domain(cell.clk, cell.clk_edge, cell.arst)
        self._blocks.setdefault(domain, Block(scope.netlist.cells)).add(stores)
        init = constant(cell.init, len(nets))
        self._resets.setdefault(domain, []).append(Store(nets, init))
        for piece in label.split(ends):
            low = piece.nets[0] - nets[0]
            given = {**_ONE_HOT.get(piece.name, {}), **cell.attributes}
            self.all.append(Register(piece, init[low : low + len(piece.nets)], given))
            self._place |= {net: (piece, bit) for bit, net in enumerate(piece.nets)}

    def lines(self, read: Reader, states_of: Callable[[Bits], States | None]) -> Iterator[str]:
        for domain, block in self._blocks.items():
            events = f"{domain.edge}edge {read((domain.clock,), 'clock')}"
            body = list(self._block(block, read, states_of))
            if domain.reset:
                # Read twice, so that an expression gets one name, as synthesis requires.
                events += f" or posedge {read((domain.reset,), 'reset')}"
                cleared = [line for s in self._resets[domain] for line in self._store(s, read)]
                body = _chain([(read((domain.reset,), "reset"), cleared), (None, body)])
            yield from (*layout.under(f"always @({events})", body), "")

    def _block(
        self,
        block: Iterable[Store | Switch],
        read: Reader,
        states_of: Callable[[Bits], States | None],
    ) -> Iterator[str]:
        for item in block:
            if isinstance(item, Store):
                yield from self._store(item, read)
                continue
            bodies = {
                arm: list(self._block(item.arms.get(arm, ()), read, states_of))
                for arm in item.needed()
            }
            sink = self._first_target(item)
            if item.exclusive and (len(item.test) > 1 or item.test in self._logic.stateful):
                yield from _case(item, bodies, read, sink, states_of(item.test))
                continue
            arms: list[tuple[str | None, list[str]]] = []
            conditions = [self._logic.condition(item, arm) for arm in bodies]
            if conditions[1:] == [1] and not bodies[0]:
                conditions, bodies = [self._logic.make("~", (conditions[0],))[0]], {0: bodies[1]}
            for condition, body in zip(conditions, bodies.values(), strict=True):
                arms.append((None if condition == 1 else read((condition,), sink), body))
                if condition == 1:
                    break
            yield from _chain(arms)

    def _first_target(self, item: Store | Switch) -> str:
        while isinstance(item, Switch):
            item = next(iter(item.arms[min(item.arms)]))
        return self._place[item.target[0]][0].name

    def _store(self, store: Store, read: Reader) -> Iterator[str]:
        targets, at = [], 0
        for label, group in groupby(store.target, lambda net: self._place[net][0]):
            low, width = self._place[store.target[at]][1], len(list(group))
            text = part(label.name, len(label.nets), low, low + width)
            if member := label.member_at(low, low + width):
                text += f" /*{member.name}*/"
            targets.append((label, text, store.value[at : at + width]))
            at += width
        if len(targets) > 1 and is_run(store.value):
            names = ", ".join(text for _, text, _ in reversed(targets))
            yield f"{{{names}}} <= {read(store.value, targets[0][0].name)};"
        else:
            for label, text, value in targets:
                yield f"{text} <= {read(value, label.name, label.states)};"


def _case(
    switch: Switch, bodies: dict[int, list[str]], read: Reader, sink: str, states: States | None
) -> list[str]:
    lines, default = [], ["default: ;"]
    for arm, body in bodies.items():
        patterns = switch.patterns[arm]
        if patterns is None:
            default = layout.under("default:", body)
        elif patterns:
            values = (read(constant(int(p, 2), len(p)), sink, states) for p in patterns)
            head = f"{', '.join(values)}:"
            lines += [f"{head} {body[0]}"] if len(body) == 1 else layout.under(head, body)
    return [f"case ({read(switch.test, sink)})", *layout.indented(lines + default), "endcase"]


def _chain(arms: list[tuple[str | None, list[str]]]) -> list[str]:
    """`if`, `else if` and `else`; the last has no condition."""
    (condition, body), *rest = arms
    if condition is None:
        return body
    if not rest and len(body) == 1 and not body[0].startswith("if "):
        return [f"if ({condition}) {body[0]}"]
    lines = layout.under(f"if ({condition})", body)
    for condition, body in rest:
        head = "end else" if condition is None else f"end else if ({condition})"
        lines[-1:] = layout.under(head, body)
    return lines
