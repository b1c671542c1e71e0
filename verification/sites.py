"""The places in a netlist where a fault can be planted, under names that outlast an edit."""

from __future__ import annotations

import hashlib
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

Cell = dict[str, Any]
Net = int | str

_MODES = ("inv", "const0", "const1", "cnot0", "cnot1")


class Site(NamedTuple):
    rank: bytes
    """Those with the least are drawn. It depends only on the seed and on the cell's name."""
    name: str
    options: str
    """For Yosys's `mutate`."""


def pins(cell: Cell, direction: str) -> Iterator[tuple[str, list[Net]]]:
    for port, bits in cell["connections"].items():
        if cell["port_directions"][port] == direction:
            yield port, bits


def _hash(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


class _Names:
    """A cell is called after the nearest signal that it feeds, and those that it reads."""

    def __init__(self, module: dict[str, Any]) -> None:
        self._signals: dict[Net, str] = {}
        named = (name for name, net in module["netnames"].items() if not net["hide_name"])
        for name in sorted(named, key=lambda name: (len(name), name), reverse=True):
            self._signals |= dict.fromkeys(module["netnames"][name]["bits"], name)
        self._readers: defaultdict[Net, list[Cell]] = defaultdict(list)
        for cell in module["cells"].values():
            for _, bits in pins(cell, "input"):
                for net in set(bits):
                    self._readers[net].append(cell)

    def _named(self, cell: Cell, direction: str) -> set[str]:
        nets = (net for port, bits in pins(cell, direction) if not _is_clock(port) for net in bits)
        return {self._signals[net] for net in nets if isinstance(net, int) and net in self._signals}

    def _fed(self, cell: Cell) -> str:
        waiting, seen = deque([cell]), {id(cell)}
        while waiting:
            cell = waiting.popleft()
            if memory := cell["parameters"].get("MEMID"):
                return str(memory).lstrip("\\")
            if found := self._named(cell, "output"):
                return min(found)
            for net in (net for _, bits in pins(cell, "output") for net in bits):
                fresh = [reader for reader in self._readers[net] if id(reader) not in seen]
                seen.update(map(id, fresh))
                waiting += fresh
        return "nothing"

    def of(self, instance: str, cell: Cell) -> str:
        if not cell["type"].startswith("$"):
            return f"{instance}, instance"
        operand = cell["connections"].get("B", [])
        constant = (
            [hex(int("".join(operand[::-1]), 2))] if operand and {*operand} <= {"0", "1"} else []
        )
        reads = " ".join([*sorted(self._named(cell, "input"))[:3], *(c[:12] for c in constant)])
        return f"{self._fed(cell)}, {cell['type'][1:]}({reads})"


def _is_clock(port: str) -> bool:
    """The simulator has no notion of a faulty clock."""
    return port.lower() == "clk"


def _place(cell: Cell) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", cell["attributes"].get("src", ""))]


def sites(name: str, module: dict[str, Any], title: str, seed: int) -> Iterator[Site]:
    """One fault for each cell of Yosys's JSON. Equal cells are counted in the Verilog's order."""
    names, seen = _Names(module), Counter[str]()
    for instance, cell in sorted(module["cells"].items(), key=lambda item: _place(item[1])):
        called = f"{title}: {names.of(instance, cell)}"
        seen[called] += 1
        called += f" #{seen[called]}" * (seen[called] > 1)
        connections = cell["connections"]
        ports = [port for port, bits in connections.items() if bits and not _is_clock(port)]
        if cell["type"].startswith("$memrd"):  # these have no clock, and Yosys allows no enable
            ports = ["ADDR", "DATA"]
        if not ports or cell["type"].startswith("$meminit"):
            continue

        def pick(what: str, among: Any, called: str = called) -> Any:
            return min(among, key=lambda choice: _hash(seed, called, what, choice))

        port = pick("port", ports)
        bits = range(len(connections[port]))
        bit, mode = pick("bit", bits), pick("mode", _MODES if bits[1:] else _MODES[:3])
        options = f"-mode {mode} -module {name} -cell {instance} -port {port} -portbit {bit}"
        if mode.startswith("cnot"):
            control = pick("control", (other for other in bits if other != bit))
            options, mode = f"{options} -ctrlbit {control}", f"{mode} by [{control}]"
        yield Site(_hash(seed, called), f"{called} {port}[{bit}] {mode}", options)
