"""The Verilog of one module."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from mrc_fpga.emitter import checks, layout
from mrc_fpga.emitter.expressions import Constants, Expressions, Reader
from mrc_fpga.emitter.labels import Label, States
from mrc_fpga.emitter.logic import Logic
from mrc_fpga.emitter.memories import Memory
from mrc_fpga.emitter.names import UNNAMED, escaped
from mrc_fpga.emitter.registers import Register, Registers
from mrc_fpga.emitter.scope import Instance, Scope, cuts
from mrc_fpga.emitter.wires import Wires
from mrc_fpga.errors import ExportError
from mrc_fpga.netlist import Bits, nir, outputs

_HANDLED_ELSEWHERE = (
    *(nir.Top, nir.Matches, nir.PriorityMatch, nir.FlipFlop, nir.Instance, *checks.CELLS),
    *(nir.Memory, nir.SyncWritePort, nir.SyncReadPort, nir.AsyncReadPort),
)


class ModuleWriter:
    """`type_of` gives the Verilog name of a child's module."""

    def __init__(self, scope: Scope, type_of: Callable[[Scope], str]) -> None:
        self._scope, self._type_of = scope, type_of
        self._labels = [*(pin.label for pin in scope.ports), *scope.own, *scope.borrowed]
        self._by_nets: dict[Bits, Label] = {}
        for label in (part for whole in self._labels for part in whole.walk()):
            first = self._by_nets.setdefault(label.nets, label)
            if label.fields and not first.fields:
                self._by_nets[label.nets] = label
        stateful = {nets for nets, label in self._by_nets.items() if label.states}
        self._logic = logic = Logic(scope.netlist.cells, stateful)
        self._registers = Registers(scope, logic, self._label_for)
        self._memories = [
            Memory(scope, n, logic, self._label_for)
            for n in scope.memories
            if scope.cells[n].width and scope.cells[n].depth
        ]
        self._results = {
            label.nets: self._by_nets.get(label.nets) or label.christen(scope.names)
            for instance in scope.instances
            for direction, label in instance.pins.values()
            if direction == "output"
        }
        self._add_logic()
        self.state = [register.label for register in self._registers.all]
        """The registers, and the data of the memories' read ports."""
        self.state += [label for memory in self._memories for label in memory.clocked]

    def _label_for(self, nets: Bits) -> Label:
        """For a register that may have no name of its own."""
        if nets in self._by_nets:
            return self._by_nets[nets]
        holders = [x for x in self._by_nets.values() if nets[0] in x.nets]
        holder = min(holders, key=lambda label: len(label.nets), default=None)
        return Label(f"{holder.name}_part" if holder else UNNAMED, nets).christen(self._scope.names)

    def _add_logic(self) -> None:
        for index, cell in self._scope.cells.items():
            if isinstance(cell, nir.Operator | nir.Part):
                self._logic.add_operator(index)
            elif isinstance(cell, nir.AssignmentList):
                if cell.default and index not in self._registers.absorbed:
                    ends, nets = cuts(cell), outputs(index, len(cell.default))
                    if label := self._by_nets.get(nets):
                        ends |= {part.nets[0] - nets[0] for part in label.split(ends)}
                    self._logic.add_assignments(index, ends)
            elif not isinstance(cell, _HANDLED_ELSEWHERE):
                path = ".".join(self._scope.module.name)
                raise ExportError(
                    f"{path} has a cell that cannot be written: {type(cell).__name__}"
                )

    def body(self) -> str:
        """All that follows the module's name."""
        scope, wanted = self._scope, list[Bits]()

        def note(bits: Bits, sink: str, states: States | None = None) -> str:
            wanted.append(bits)
            return ""

        # A first pass finds what is read, and how often.
        self._statements(note, lambda _: None)
        inputs = [label for direction, label in scope.ports if direction == "input"]
        driven = [*inputs, *self.state, *self._results.values()]
        results = [label for direction, label in scope.ports if direction == "output"]
        wires = Wires(self._logic, driven, self._labels, results, scope.own, wanted)
        constants = Constants(scope.names)
        expressions = Expressions(wires, scope.names, constants)
        statements, assertions = self._statements(expressions.read, expressions.states_of)
        assignments = expressions.assignments()
        registers = sorted(self._all_registers(), key=lambda register: register.label.name)
        declared = [line for r in registers for line in _register(r, expressions.read)]
        texts = [
            line
            for label, _, _ in registers
            if label.states
            for line in checks.state_as_text(label, constants, scope.names)
        ]
        widths = {x.name: len(x.nets) for x in wires.used} | {n: w for n, w, _ in assignments}
        for label in (*(pin.label for pin in scope.ports), *(r.label for r in registers)):
            widths.pop(label.name, None)
        values = [(name, f"assign {name} = {value};") for name, _, value in assignments]
        values += [
            (x.name, _unpacked(x)) for x in wires.used if x.fields and x.fields[0] in wires.parent
        ]
        sections = [
            [f"{layout.declaration(way, x.name, len(x.nets))};" for way, x in scope.ports],
            list(_localparams(constants)),
            declared,
            [f"{layout.declaration('wire', *wire)};" for wire in sorted(widths.items())],
            [line for _, line in sorted(values)],
            statements[:-1],
            layout.simulation_only(texts + assertions),
        ]
        lines = [line for section in sections if section for line in (*section, "")][:-1]
        head = ["(", *layout.listed(pin.label.name for pin in scope.ports), ");"]
        return "\n".join([*head, *layout.wrapped(layout.indented(lines)), "endmodule", ""])

    def _all_registers(self) -> Iterator[Register]:
        yield from self._registers.all
        for memory in self._memories:
            # Amaranth's simulator starts a read port at zero, though its netlist leaves that open.
            clocked = (label for label in memory.clocked if memory.clocked[label])
            yield from (Register(label, (0,) * len(label.nets), {}) for label in clocked)

    def _statements(
        self, read: Reader, states_of: Callable[[Bits], States | None]
    ) -> tuple[list[str], list[str]]:
        """Those of the design, and those for simulation only."""
        lines = list(self._registers.lines(read, states_of))
        lines += (line for memory in self._memories for line in memory.lines(read))
        lines += (line for child in self._scope.instances for line in self._instance(child, read))
        return lines, list(checks.assertions(self._scope, self._logic, read))

    def _instance(self, instance: Instance, read: Reader) -> Iterator[str]:
        kind = (
            escaped(instance.kind)
            if isinstance(instance.kind, str)
            else self._type_of(instance.kind)
        )
        yield from layout.attributes(instance.attributes)
        if instance.parameters:
            yield f"{kind} #("
            given = instance.parameters.items()
            yield from layout.listed(f".{escaped(n)}({layout.literal(x)})" for n, x in given)
            kind = ")"
        yield f"{kind} {instance.name} ("
        values = {
            port: read(x.nets, x.wish, x.states) if way == "input" else self._results[x.nets].name
            for port, (way, x) in instance.pins.items()
        }
        yield from layout.listed(f".{escaped(port)}({value})" for port, value in values.items())
        yield from (");", "")


def _register(register: Register, read: Reader) -> list[str]:
    label, init, given = register
    declared = layout.declaration("reg", label.name, len(init))
    return [*layout.attributes(given), f"{declared} = {read(init, label.name, label.states)};"]


def _unpacked(struct: Label) -> str:
    """With no bit numbers, which would all move when one field grows."""
    return f"assign {{{', '.join(part.name for part in reversed(struct.fields))}}} = {struct.name};"


def _localparams(constants: Constants) -> Iterator[str]:
    for states, names in sorted(constants.declared.items()):
        values = ", ".join(f"{name}={states.width}'d{value}" for value, name in names.items())
        yield f"localparam [{states.width - 1}:0] {values};"
