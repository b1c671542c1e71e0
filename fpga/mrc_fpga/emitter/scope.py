"""What one module of the netlist holds, under the names that its Verilog will use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from amaranth.hdl import Module, Signal
from amaranth.lib import wiring

from mrc_fpga.emitter.labels import Label, label_of
from mrc_fpga.emitter.names import UNNAMED, Names, snake_case
from mrc_fpga.errors import ExportError
from mrc_fpga.netlist import Bits, Design, is_run, nir, outputs, ports


class Pin(NamedTuple):
    direction: str
    label: Label


class Instance(NamedTuple):
    name: str
    key: str
    """Its name in the netlist."""
    kind: Scope | str
    """One of our modules, or the name of a foreign one."""
    pins: dict[str, Pin]
    """By port. The labels are the parent's, and have no identifiers until one is needed."""
    parameters: Mapping[str, Any] = {}
    attributes: Mapping[str, Any] = {}


class Scope:
    """Its children are made with it. `repeated` has the designs that it may instantiate."""

    def __init__(self, design: Design, index: int, repeated: Mapping[str, Scope]) -> None:
        self.netlist = netlist = design.netlist
        self.module = module = netlist.modules[index]
        self.cells = {n: netlist.cells[n] for n in module.cells}
        self.origin = _origin(fragment := design.fragments[module.name])
        self.names = Names()
        self.ports: list[Pin] = []
        self.instances: list[Instance] = []
        self.memories: dict[int, str] = {}
        self.own: list[Label] = []
        """The module's own signals, which are all written."""
        self.borrowed: list[Label] = []
        """Ports of its children and memories, which are written only where they help."""
        self.of_signal: dict[Any, Label] = {}
        """By the identity of the signal's `attrs`, which a flip-flop shares with its signal."""
        if module.io_ports:
            raise ExportError(f"{'.'.join(module.name)} has an IOPort; use a Signal in its place")
        fixed = {name: self.names.fix(name) for name in module.ports} if index == 0 else {}
        wishes = self._add_children(design, fragment, repeated)
        interface = {id(signal): (name, flow) for name, flow, signal in _ports_of(self.origin)}
        flows: dict[Label, str] = {}
        place = {key: n for n, key in enumerate(interface)}
        for signal in sorted(module.signal_names, key=lambda s: place.get(id(s), len(place))):
            name, flow = interface.get(id(signal), (wishes.get(id(signal), signal.name), None))
            if len(signal) and not name.startswith("$"):
                label = self.of_signal[id(signal.attrs)] = label_of(netlist, signal, name)
                (self.own if flow or id(signal) not in wishes else self.borrowed).append(label)
                if flow:
                    flows[label] = "input" if flow == wiring.In else "output"
        if index == 0:
            self._keep_ports(fixed)
        else:
            self._group_ports(flows)
        self.ports.sort(key=lambda pin: {"clk": 0, "rst": 1}.get(pin.label.name, 2))
        for label in (*self.own, *self.borrowed):
            label.christen(self.names)

    def _add_children(
        self, design: Design, fragment: Any, repeated: Mapping[str, Scope]
    ) -> dict[int, str]:
        """Returns a name for each signal that is a child's port, by the signal's identity."""
        paths = {id(found): path for path, found in design.fragments.items()}
        modules = {self.netlist.modules[n].name[-1]: n for n in self.module.submodules}
        cells = {c.name: n for n, c in self.cells.items() if hasattr(c, "name")}
        wishes: dict[int, str] = {}
        for child, given, _ in fragment.subfragments:
            key = paths[id(child)][-1]
            kind = getattr(child, "type", None) or snake_case(type(_origin(child)).__name__)
            name = self.names.claim(given or kind.lower())
            signals: list[tuple[str, Any]] = []
            if key in modules:
                signals = [(port, signal) for port, _, signal in _ports_of(_origin(child))]
                scope = Scope(design, modules[key], repeated)
                # Tools take a module with nothing in it for a black box.
                if scope.cells or scope.instances:
                    pins = {
                        p.name: Pin(
                            way, p.copy(p.name if p.name in ("clk", "rst") else f"{name}__{p.name}")
                        )
                        for way, p in scope.ports
                    }
                    self.instances.append(Instance(name, key, scope, pins))
            elif key in cells and isinstance(self.cells[cells[key]], nir.Memory):
                self.memories[cells[key]] = name
                signals = list(_memory_ports(child))
            elif key in cells:
                self.instances.append(self._foreign(name, cells[key], repeated))
                if kind in repeated:
                    signals = [
                        (p, s) for p, (s, _) in child.ports.items() if p not in ("clk", "rst")
                    ]
            wishes |= {id(signal): f"{name.rstrip('_')}__{port}" for port, signal in signals}
        return wishes

    def _foreign(self, name: str, index: int, repeated: Mapping[str, Scope]) -> Instance:
        cell = self.cells[index]
        nets = {port: ("input", tuple(value)) for port, value in cell.ports_i.items()}
        nets |= {p: ("output", outputs(index, n, start)) for p, (start, n) in cell.ports_o.items()}
        pins = {p: Pin(way, Label(f"{name}__{p}", bits)) for p, (way, bits) in nets.items() if bits}
        kind = repeated.get(cell.type, cell.type)
        return Instance(name, cell.name, kind, pins, cell.parameters, cell.attributes)

    def _keep_ports(self, fixed: Mapping[str, str]) -> None:
        own = {(label.wish, label.nets): label for label in reversed(self.own)}
        for name, (value, flow) in self.module.ports.items():
            label = own.get((name, tuple(value))) or Label(name, tuple(value))
            label.name = fixed[name]
            self.ports.append(Pin(flow.value, label.christen(self.names)))
        order = {label: n for n, label in enumerate(self.own)}
        self.ports.sort(key=lambda pin: order.get(pin.label, len(order)))

    def _group_ports(self, flows: Mapping[Label, str]) -> None:
        """The nets that cross the boundary are Amaranth's choice; only their grouping is ours."""
        left = {n: f.value for n, f in self.module.net_flow.items() if f.value != "internal"}
        for label in flows:
            self._cover(label.christen(self.names), left, flows[label])
        pins = (pin.label for instance in self.instances for pin in instance.pins.values())
        for label in (*self.own, *self.borrowed, *(label.copy(label.wish) for label in pins)):
            for direction in ("input", "output"):
                if any(left.get(net) == direction for net in label.nets):
                    self._cover(label.christen(self.names), left, direction)
        # What remains is an expression that the source uses in two modules.
        for (direction, _), nets in groupby(sorted(left), lambda net: (left[net], net >> 16)):
            self.ports.append(Pin(direction, Label(UNNAMED, tuple(nets)).christen(self.names)))

    def _cover(self, label: Label, left: dict[int, str], direction: str) -> None:
        """Make ports of as much of `label` as is still in `left`."""
        nets = label.nets
        whole = len(set(nets)) == len(nets) and all(left.get(net) == direction for net in nets)
        # Simulators are slow to pack a struct's fields only to take them apart again.
        if whole and (not label.fields or self._made_whole(nets)):
            self.ports.append(Pin(direction, label))
            for net in nets:
                del left[net]
        elif label.fields:
            for part in label.fields:
                self._cover(part, left, direction)
        else:
            taken = [left.get(net) == direction and bool(left.pop(net)) for net in nets]
            for is_port, group in groupby(range(len(nets)), taken.__getitem__):
                if is_port:
                    low, *_, high = (places := list(group)) * 2
                    wish = f"{label.name}_{high}" + f"_{low}" * (len(places) > 1)
                    part = Label(wish, nets[low : high + 1]).christen(self.names)
                    self.ports.append(Pin(direction, part))

    def _made_whole(self, nets: Bits) -> bool:
        cell = self.netlist.cells[nets[0] >> 16]
        if isinstance(cell, nir.FlipFlop):
            cell = self.netlist.cells[cell.data[0] >> 16]
        return is_run(nets) and not (isinstance(cell, nir.AssignmentList) and cuts(cell))


def cuts(cell: Any) -> set[int]:
    """The bit positions inside a list of assignments at which one of them begins or ends."""
    ends = {end for a in cell.assignments for end in (a.start, a.start + len(a.value))}
    return ends - {0, len(cell.default)}


def _origin(fragment: Any) -> Any:
    """The object of the source that the fragment was elaborated from."""
    origins = [o for o in getattr(fragment, "origins", None) or () if not isinstance(o, Module)]
    components = [origin for origin in origins if isinstance(origin, wiring.Component)]
    return (components or origins or [fragment])[0]


def _ports_of(origin: Any) -> list[tuple[str, wiring.Flow, Any]]:
    found = ports(origin) if isinstance(origin, wiring.Component) else ()
    return [port for port in found if isinstance(port[2], Signal)]


def _memory_ports(memory: Any) -> Iterator[tuple[str, Any]]:
    for kind, group in (("write", memory._write_ports), ("read", memory._read_ports)):
        for n, port in enumerate(group):
            for pin in ("addr", "data", "en"):
                yield f"{kind}{n if len(group) > 1 else ''}_{pin}", getattr(port, f"_{pin}")
