"""Each module as Amaranth's own RTLIL back end writes it. Only the names are the export's."""

from __future__ import annotations

from copy import copy
from importlib import import_module
from typing import Any

from mrc_fpga.emitter.design import Written
from mrc_fpga.emitter.scope import Scope
from mrc_fpga.netlist import nir

_rtlil: Any = import_module("amaranth.back.rtlil")


def plain(identifier: str) -> str:
    return identifier.removeprefix("\\").strip()


def rtlil(written: Written, scope: Scope, name: str) -> str:
    """As module `name`. A child's type is that of the export, perhaps with `.instance` after it."""
    netlist = copy(scope.netlist)
    netlist.modules, netlist.cells = list(netlist.modules), list(netlist.cells)
    cells = {cell.name: n for n, cell in scope.cells.items() if isinstance(cell, nir.Instance)}
    for index, memory in scope.memories.items():
        netlist.cells[index] = copy(netlist.cells[index])
        netlist.cells[index].name = memory
    for instance in scope.instances:
        kind = instance.kind
        type_name = kind if isinstance(kind, str) else written.module_of[kind]
        if instance.key in cells:
            cell = netlist.cells[cells[instance.key]] = copy(scope.cells[cells[instance.key]])
            cell.name, cell.type = instance.name, type_name
        else:
            assert isinstance(kind, Scope)
            child = netlist.modules[scope.netlist.modules.index(kind.module)] = _regrouped(kind)
            # Amaranth names the type by the whole path, and the instance by its last part.
            child.name = (type_name, instance.name)
    design = _rtlil.Design(emit_src=False)
    builder = design.module(name)
    empty = _rtlil.EmptyModuleChecker(netlist)
    emitter = _rtlil.ModuleEmitter(builder, netlist, _regrouped(scope), {}, empty)
    emitter.emit()
    ports = {pin.label.name for pin in scope.ports}
    for label in written.state_of[scope]:
        if label.name not in ports:
            wire = builder.wire(len(label.nets), name=plain(label.name))
            builder.connect(wire.name, emitter.sigspec(_value(label.nets)))
    return str(design)


def _regrouped(scope: Scope) -> Any:
    """Amaranth refuses it if these ports lack a net that crosses the boundary."""
    module = copy(scope.module)
    module.signal_names = {}
    module.ports = {
        plain(label.name): (_value(label.nets), nir.ModuleNetFlow(direction))
        for direction, label in scope.ports
    }
    return module


def _value(nets: tuple[int, ...]) -> Any:
    return nir.Value(map(nir.Net, nets))
