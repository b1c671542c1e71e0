"""Proves with Yosys that a mutant changes nothing.

The flat NIC is cut at its registers and RAMs. From any state, and with any inputs, the mutant must
leave every port, every register's next value and every access to a RAM as it is. So a mutant that
is harmless only in the states that can be reached is not proved.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path
from typing import Any

from verification.sites import Cell, Net, pins
from verification.yosys import run

_SOLVER_S = 20
_SCRIPT = f"""\
read_json cone.json
miter -equiv -flatten sound faulty miter
hierarchy -top miter
opt_expr -keepdc; opt_merge; opt_clean
sat -verify -prove trigger 0 -timeout {_SOLVER_S}
"""


def _cell(kind: str, **connections: list[Net]) -> Cell:
    return {
        "type": kind,
        "parameters": {"WIDTH": len(connections["Y"])},
        "connections": connections,
        "port_directions": {port: "output" if port == "Y" else "input" for port in connections},
    }


def _closure(nets: Iterable[Net], cells_of: Callable[[Net], list[Cell]], on: str) -> list[Cell]:
    """The cells that are met on the way from `nets`, leaving each by its pins of direction `on`."""
    found: dict[int, Cell] = {}
    waiting = list(nets)
    while waiting:
        for cell in cells_of(waiting.pop()):
            if id(cell) not in found:
                found[id(cell)] = cell
                waiting += [net for _, bits in pins(cell, on) for net in bits]
    return list(found.values())


class Cut:
    """Of a flat module in Yosys's JSON, whose only registers are `$dff`."""

    def __init__(self, module: dict[str, Any]) -> None:
        self._ports, cells = module["ports"], module["cells"].values()
        nets = (net for cell in cells for bits in cell["connections"].values() for net in bits)
        self._fresh = count(1 + max(net for net in nets if isinstance(net, int)))
        self._logic: list[Cell] = []
        self._observed: set[Net] = set()
        for port in self._ports.values():
            self._observed.update(port["bits"] if port["direction"] == "output" else ())
        for cell in cells:
            if cell["type"] == "$dff":
                self._observed.update(cell["connections"]["D"])
            elif cell["type"] == "$mem_v2":
                self._observe_ram(cell)
            elif cell["type"] != "$scopeinfo":
                self._logic.append(cell)
        self._readers: defaultdict[Net, list[Cell]] = defaultdict(list)
        self._drivers: defaultdict[Net, list[Cell]] = defaultdict(list)
        for cell in self._logic:
            for direction, cells_of in (("input", self._readers), ("output", self._drivers)):
                for net in {net for _, bits in pins(cell, direction) for net in bits}:
                    cells_of[net].append(cell)

    def _observe_while(self, enable: Net, nets: list[Net]) -> None:
        gated: list[Net] = [next(self._fresh) for _ in nets]
        self._logic.append(_cell("$mux", A=["0"] * len(nets), B=nets, S=[enable], Y=gated))
        self._observed.update([enable, *gated])

    def _observe_ram(self, ram: Cell) -> None:
        """An address or a value counts only while its port is enabled."""
        at = ram["connections"]
        width, bits = (int(ram["parameters"][name], 2) for name in ("WIDTH", "ABITS"))
        self._observed.update(at["RD_SRST"] + at["RD_ARST"])
        for port, enable in enumerate(at["RD_EN"]):
            self._observe_while(enable, at["RD_ADDR"][port * bits :][:bits])
        written: defaultdict[tuple[int, Net], list[Net]] = defaultdict(list)
        for n, enable in enumerate(at["WR_EN"]):
            written[n // width, enable].append(at["WR_DATA"][n])
        for (port, enable), data in written.items():
            self._observe_while(enable, at["WR_ADDR"][port * bits :][:bits] + data)

    def ignores(self, switch: str, held_low: Iterable[str], folder: Path) -> bool:
        """Whether it is proved that this input changes nothing while the others are 0."""
        [net] = self._ports[switch]["bits"]
        after = _closure([net], self._readers.__getitem__, "output")
        changed = {net} | {n for cell in after for _, bits in pins(cell, "output") for n in bits}
        if not (outputs := sorted(changed & self._observed)):
            return True
        cone = _closure(outputs, self._drivers.__getitem__, "input")
        low: dict[Net, Net] = {n: "0" for name in held_low for n in self._ports[name]["bits"]}
        read = {n for cell in cone for _, bits in pins(cell, "input") for n in bits}
        free = [n for n in read - {net, *low} if isinstance(n, int) and not self._drivers[n]]

        def module(level: str) -> dict[str, Any]:
            tied = low | {net: level, "x": "0"}

            def wired(bits: list[Net]) -> list[Net]:
                return [tied.get(n, n) for n in bits]

            cells = (
                cell | {"connections": {p: wired(b) for p, b in cell["connections"].items()}}
                for cell in cone
            )
            ports = {
                "i": {"direction": "input", "bits": [*sorted(free), 1]},  # Yosys has no net 1
                "o": {"direction": "output", "bits": wired(outputs)},
            }
            return {"ports": ports, "cells": {f"$cell{n}": c for n, c in enumerate(cells)}}

        modules = {"sound": module("0"), "faulty": module("1")}
        (folder / "cone.json").write_text(json.dumps({"modules": modules}))
        (folder / "cone.ys").write_text(_SCRIPT)
        done = run(["yosys", "-q", "cone.ys"], folder, 3 * _SOLVER_S)
        if done.returncode not in (0, 124) and "Called with -verify" not in done.stderr:
            raise AssertionError(f"Yosys failed in {folder}: {done.stderr.strip()[-600:]}")
        return done.returncode == 0
