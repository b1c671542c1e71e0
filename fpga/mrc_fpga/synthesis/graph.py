"""The blocks' netlists joined into one graph, for its area, its deepest paths and its loads."""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

from mrc_fpga.errors import ToolError
from mrc_fpga.synthesis.families import Family, Primitive

RESOURCES = ("luts", "ffs", "block_rams", "ultra_rams", "dsps")
_WIRE = Primitive(through=("",))
_MADE_UP = re.compile(
    r"(^|\.)_\d+_($|\$)|^\$|_(LUT4|TRELLIS|CCU2C|PFUMX|L6MUX21|DP16KD|MULT18X18D)"
)


class LogicPath(NamedTuple):
    levels: int
    start: str
    via: list[str]
    end: str


class RamPath(NamedTuple):
    levels: int
    ram: str
    kind: str
    end: str


class FanOut(NamedTuple):
    loads: int
    net: str


@dataclass(slots=True, eq=False)
class _Cell:
    primitive: Primitive
    block: str
    name: str
    through: list[int]
    chained: list[int]
    clocked: list[int]
    outputs: list[int]


class Graph:
    """Cells that no output depends on are left out: a block cannot know that it has such."""

    def __init__(self, modules: Mapping[str, Any], top: str, family: Family) -> None:
        self._modules, self._family = modules, family
        self._drivers: dict[int, _Cell] = {}
        self._names: dict[int, str] = {}
        self._nets = 0
        self._bit_names = {name: _bit_names(module) for name, module in modules.items()}
        self.instances: Counter[str] = Counter()
        base = self._add(top, "")
        ports = modules[top]["ports"]
        self._outputs = {
            name: _nets(port["bits"], base)
            for name, port in ports.items()
            if port["direction"] == "output"
        }
        self._cells = self._live()
        self._readers: defaultdict[int, list[_Cell]] = defaultdict(list)
        for cell in self._cells:
            for net in (*cell.through, *cell.chained, *cell.clocked):
                self._readers[net].append(cell)
        self._reach = self._find_reach()
        self._clock = _nets(ports["clk"]["bits"], base) if "clk" in ports else []

    def _add(self, block: str, prefix: str) -> int:
        """Add one instance, and return the number that its nets are counted from."""
        module, base = self._modules[block], self._nets
        self._nets += 1 + max(
            max(_nets(n["bits"], 0), default=0) for n in module["netnames"].values()
        )
        self.instances[block] += 1
        self._names |= {base + bit: prefix + n for bit, n in self._bit_names[block].items()}
        for name, cell in module["cells"].items():
            kind = cell["type"]
            if kind in self._modules:
                self._join(cell, base, self._add(kind, f"{prefix}{name}."))
            elif kind in self._family.primitives:
                self._place(self._family.primitives[kind], cell, block, prefix + name, base)
            elif kind != "$scopeinfo":
                raise ToolError(f"Yosys made a cell of unknown cost: {kind}")
        return base

    def _place(self, primitive: Primitive, cell: Any, block: str, name: str, base: int) -> None:
        placed = _Cell(primitive, block, name, [], [], [], [])
        for pin, bits in cell["connections"].items():
            if cell["port_directions"][pin] == "output":
                group = placed.outputs
            elif pin in primitive.chain:
                group = placed.chained
            else:
                group = placed.through if pin.startswith(primitive.through) else placed.clocked
            group += _nets(bits, base)
        self._drivers |= dict.fromkeys(placed.outputs, placed)

    def _join(self, instance: Any, outer: int, inner: int) -> None:
        for name, port in self._modules[instance["type"]]["ports"].items():
            for ours, theirs in zip(
                instance["connections"].get(name, ()), port["bits"], strict=False
            ):
                if isinstance(ours, int) and isinstance(theirs, int):
                    ends = [outer + ours, inner + theirs]
                    source, sink = ends if port["direction"] == "input" else reversed(ends)
                    self._drivers[sink] = _Cell(_WIRE, "", "", [source], [], [], [sink])

    def _live(self) -> list[_Cell]:
        live: dict[_Cell, None] = {}
        nets = [net for bits in self._outputs.values() for net in bits]
        while nets:
            cell = self._drivers.get(nets.pop())
            if cell and cell not in live:
                live[cell] = None
                nets += (*cell.through, *cell.chained, *cell.clocked)
        return list(live)

    def area(self) -> dict[str, dict[str, float]]:
        """By block, over all its instances."""
        totals: defaultdict[str, dict[str, float]] = defaultdict(
            lambda: dict.fromkeys(RESOURCES, 0)
        )
        for (block, primitive), n in Counter((c.block, c.primitive) for c in self._cells).items():
            for resource in RESOURCES if block else ():
                totals[block][resource] += n * getattr(primitive, resource)
        return dict(totals)

    def paths(self) -> list[LogicPath]:
        """The deepest path to each register, RAM and port; deepest first."""
        reach = self._reach
        ends = [(self._name_of(cell), cell.clocked) for cell in self._cells if cell.clocked]
        deepest: dict[str, tuple[int, int]] = {}
        for end, nets in (*ends, *self._outputs.items()):
            for net in nets:
                cell = self._drivers.get(net)
                levels = reach[cell][0] if cell else 0
                deepest[end] = max(deepest.get(end, (0, 0)), (levels, net))
        paths = []
        for end, (levels, net) in deepest.items():
            names = list(dict.fromkeys(self._names_back(net)))[::-1] or ["?"]
            paths.append(LogicPath(levels, names[0], names[1:], end))
        return sorted(paths, key=lambda path: (-path.levels, path.end))

    def after_rams(self) -> list[RamPath]:
        """The deepest path from each memory's output; deepest first."""
        ports = {net: name for name, nets in self._outputs.items() for net in nets}
        ahead: dict[_Cell, tuple[int, _Cell | str]] = {}
        for cell in reversed(self._reach):
            found: list[tuple[int, _Cell | str]] = []
            for net in cell.outputs:
                found += [(0, ports[net])] if net in ports else []
                for reader in self._readers.get(net, ()):
                    if net in reader.clocked:
                        found.append((0, reader))
                    else:
                        levels, end = ahead[reader]
                        found.append((levels + _cost(cell, net, reader), end))
            ahead[cell] = max(found, key=lambda path: path[0])
        deepest: dict[str, RamPath] = {}
        for cell in sorted(self._cells, key=lambda cell: -ahead[cell][0]):
            if cell.primitive.ram and (ram := self._name_of(cell)) not in deepest:
                levels, end = ahead[cell]
                name = end if isinstance(end, str) else self._name_of(end)
                deepest[ram] = RamPath(levels, ram, cell.primitive.ram, name)
        return sorted(deepest.values(), key=lambda path: (-path.levels, path.ram))

    def fan_outs(self, count: int) -> list[FanOut]:
        """The signals with the most pins on one of their bits, in all blocks; but not the clock."""
        loads: Counter[int] = Counter()
        for net, readers in self._readers.items():
            while (cell := self._drivers.get(net)) and cell.primitive is _WIRE:
                net = cell.through[0]
            loads[net] += sum(reader.primitive is not _WIRE for reader in readers)
        largest: dict[str, int] = {}
        for net, pins in loads.most_common():
            if len(largest) == count:
                break
            if net not in self._clock:
                driver = self._drivers.get(net)
                # What Yosys made has no name, so it is called after the signal that it comes from.
                name = self._names.get(net) or next(self._names_back(net), "?")
                made = net not in self._names and driver and driver.primitive.levels
                largest.setdefault(f"logic after {name}" if made else name, pins)
        return [FanOut(pins, name) for name, pins in largest.items()]

    def _find_reach(self) -> dict[_Cell, tuple[int, int | None]]:
        """For each cell, after its sources: the levels to its outputs, and by which input."""
        drivers = self._drivers
        sources = {
            cell: [drivers[net] for net in cell.through + cell.chained if net in drivers]
            for cell in self._cells
        }
        reach: dict[_Cell, tuple[int, int | None]] = {}
        for cell in TopologicalSorter(sources).static_order():
            best: tuple[int, int | None] = (0, None)
            for net in cell.through + cell.chained:
                source = drivers.get(net)
                levels = (reach[source][0] if source else 0) + _cost(source, net, cell)
                if best[1] is None or levels > best[0]:
                    best = (levels, net)
            reach[cell] = best
        return reach

    def _names_back(self, net: int | None) -> Iterator[str]:
        while net is not None:
            cell = self._drivers.get(net)
            earlier = self._reach[cell][1] if cell else None
            if net in self._names:
                yield self._names[net]
            elif cell and earlier is None:
                yield self._name_of(cell)
            net = earlier

    def _name_of(self, cell: _Cell) -> str:
        """A register that Yosys added is called after the memory or signal that it feeds."""
        if not cell.primitive.ffs and "$" not in _plain(cell.name):
            return _plain(cell.name)
        waiting, seen = deque([cell]), {cell}
        while waiting:
            later = waiting.popleft()
            if later.primitive.ram and "$" not in _plain(later.name):
                return _plain(later.name)
            for net in later.outputs:
                if net in self._names:
                    return self._names[net]
                readers = [reader for reader in self._readers.get(net, ()) if reader not in seen]
                seen.update(readers)
                waiting += readers
        return _plain(cell.name)


def _cost(source: _Cell | None, net: int, cell: _Cell) -> int:
    """The levels that `cell` adds to a path that enters it by `net`."""
    continues = source and source.primitive.chain and net in cell.chained
    return 0 if continues else cell.primitive.levels


def _nets(bits: list[int | str], base: int) -> list[int]:
    """Constants are left out."""
    return [base + bit for bit in bits if isinstance(bit, int)]


def _plain(name: str) -> str:
    """A child's port has one name, from inside and from outside."""
    return re.sub(r"(\$\d+|(\.\d+)+.*)$", "", name).replace("__", ".")


def _bit_names(module: Any) -> dict[int, str]:
    """Of a bit's names the narrowest, which is the field and not the struct that holds it."""
    nets = [(name, net["bits"]) for name, net in module["netnames"].items()]
    nets.sort(key=lambda net: (len(net[1]), len(net[0])), reverse=True)
    return {
        bit: _plain(name)
        for name, bits in nets
        if not _MADE_UP.search(name)
        for bit in _nets(bits, 0)
    }
