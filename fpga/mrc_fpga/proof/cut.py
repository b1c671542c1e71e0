"""A module of Yosys's JSON with its registers, memories and children turned into ports.

Two modules that agree in `facts`, and whose remaining logic is equal, behave alike for ever.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import groupby
from typing import Any

Bit = int | str
_CLOCKED = ("$dff", "$adff")


class Cut:
    """`state` names the registers and the read ports' data. `children` has each child's outputs."""

    def __init__(
        self,
        module: Any,
        state: Collection[str],
        children: Mapping[str, Collection[str]],
        is_reference: bool,
    ) -> None:
        self._is_reference = is_reference
        self.facts: dict[str, object] = {}
        """All that is not logic: ports, initial values, clock edges, sizes and types."""
        self._ports: dict[str, Any] = {}
        self._cells: dict[str, Any] = {}
        nets = module["netnames"]
        self._free = 2 + max(
            (b for n in nets.values() for b in n["bits"] if isinstance(b, int)), default=0
        )
        self._name = {
            bit: f"{name}[{n}]"
            for name in state
            for n, bit in enumerate(nets[name]["bits"] if name in nets else ())
        }
        self._init = {
            bit: digit
            for net in nets.values()
            for bit, digit in zip(
                net["bits"], net["attributes"].get("init", "")[::-1], strict=False
            )
            if digit != "x"
        }
        self._onward = _through_multiplexers(module["cells"])
        for name, port in module["ports"].items():
            self._port(port["direction"], name, port["bits"])
        for name, cell in module["cells"].items():
            if cell["type"] in _CLOCKED:
                self._register(cell)
            elif cell["type"] == "$mem_v2":
                self._memory(cell)
            elif not cell["type"].startswith("$"):
                self._child(name, cell, children.get(name, ()))
            else:
                self._cells[name] = _without_empty_operands(cell)

    def module(self) -> Any:
        """What is left: logic alone. An X in it is an input, so that no result may rest on one."""
        undefined = self._fresh(1)
        ports: dict[str, Any] = self._ports | {
            "undefined": {"direction": "input", "bits": undefined}
        }

        def defined(bits: list[Bit]) -> list[Bit]:
            return [undefined[0] if bit in ("x", "z") else bit for bit in bits]

        return {
            "ports": {n: p | {"bits": defined(p["bits"])} for n, p in sorted(ports.items())},
            "cells": {
                name: cell
                | {"connections": {p: defined(b) for p, b in cell["connections"].items()}}
                for name, cell in self._cells.items()
            },
        }

    def _port(self, direction: str, name: str, bits: list[Bit]) -> None:
        if bits:
            self._ports[name] = {"direction": direction, "bits": bits}
            self.facts[name] = direction, len(bits)

    def _register(self, cell: Any) -> None:
        pins, given = cell["connections"], cell["parameters"]
        for n, bit in enumerate(pins["Q"]):
            # One with no name is left undriven, which Yosys refuses if anything reads it.
            if name := self._name.get(bit):
                self._port("input", f"{name}:now", [bit])
                self._port("output", f"{name}:next", [pins["D"][n]])
                self._port("output", f"{name}:clock", pins["CLK"] + pins.get("ARST", []))
                edges = [
                    int(given[key], 2) for key in ("CLK_POLARITY", "ARST_POLARITY") if key in given
                ]
                cleared = given.get("ARST_VALUE", "")[::-1][n : n + 1]
                self.facts[f"{name}:start"] = self._init.get(bit), edges, cleared

    def _memory(self, cell: Any) -> None:
        pins, given = cell["connections"], cell["parameters"]
        name = given["MEMID"].removeprefix("\\")
        width, size, offset, reads, writes, address_bits = (
            int(given[key], 2)
            for key in ("WIDTH", "SIZE", "OFFSET", "RD_PORTS", "WR_PORTS", "ABITS")
        )
        # The export leaves zeros to the device.
        contents = given["INIT"].replace("x", "0")
        self.facts[name] = width, size, offset, reads, contents

        def address(pin: str, port: int) -> list[Bit]:
            bits: list[Bit] = pins[pin][port * address_bits : (port + 1) * address_bits]
            return bits + ["0"] * (32 - len(bits))

        for port in range(reads):
            data = pins["RD_DATA"][port * width : (port + 1) * width]
            key = f"{name}:read:{self._destination(data[0])}"
            self._port("input", f"{key}:data", data)
            self._port("output", f"{key}:address", address("RD_ADDR", port))
        lanes = [
            (port, enables)
            for port in range(writes)
            for enables in self._lanes(pins["WR_EN"][port * width : (port + 1) * width])
        ]
        for lane, (port, enables) in enumerate(lanes):
            data = pins["WR_DATA"][port * width : (port + 1) * width]
            at = address("WR_ADDR", port)
            writing = self._gate("$reduce_or", 1, A=enables)
            key = f"{name}:write{lane}"
            self.facts[f"{key}:edge"] = given["WR_CLK_POLARITY"][-1 - port]
            self._port("output", f"{key}:clock", pins["WR_CLK"][port : port + 1])
            self._port("output", f"{key}:enable", enables)
            self._port("output", f"{key}:data", self._gate("$and", width, A=data, B=enables))
            self._port("output", f"{key}:address", self._gate("$and", 32, A=at, B=writing * 32))

    def _lanes(self, enables: list[Bit]) -> list[list[Bit]]:
        """In Verilog each enable has a statement of its own, which Yosys reads as a port."""
        if not self._is_reference:
            return [enables]
        runs = [set(run) for _, run in groupby(range(len(enables)), enables.__getitem__)]
        return [[bit if n in run else "0" for n, bit in enumerate(enables)] for run in runs]

    def _destination(self, bit: Bit) -> str:
        """Yosys does not keep the order of read ports, so each is known by what it loads."""
        waiting = [bit]
        while waiting:
            if (bit := waiting.pop(0)) in self._name:
                return self._name[bit]
            waiting += self._onward[bit]
        return "nothing"

    def _child(self, name: str, cell: Any, outputs: Collection[str]) -> None:
        self.facts[name] = cell["type"].removesuffix(f".{name}"), cell["parameters"]
        for port, bits in cell["connections"].items():
            self._port("input" if port in outputs else "output", f"{name}.{port}", bits)

    def _gate(self, kind: str, width: int, **operands: list[Bit]) -> list[Bit]:
        pins = operands | {"Y": self._fresh(width)}
        given = {f"{pin}_WIDTH": len(bits) for pin, bits in pins.items()}
        given |= {f"{pin}_SIGNED": 0 for pin in operands}
        self._cells[f"$cut{self._free}"] = {"type": kind, "parameters": given, "connections": pins}
        return pins["Y"]

    def _fresh(self, width: int) -> list[Bit]:
        self._free += width
        return list(range(self._free - width, self._free))


def _without_empty_operands(cell: Any) -> Any:
    """A value of no bits is 0, and all its bits are set. Yosys's gates get both wrong."""
    if (bit := {"$mul": "0", "$reduce_and": "1"}.get(cell["type"])) is None:
        return cell
    empty = [pin for pin in "AB" if cell["connections"].get(pin) == []]
    return cell | {
        "connections": cell["connections"] | {pin: [bit] for pin in empty},
        "parameters": cell["parameters"] | {f"{pin}_WIDTH": 1 for pin in empty},
    }


def _through_multiplexers(cells: Any) -> dict[Bit, list[Bit]]:
    """Where each bit goes through one multiplexer or register."""
    onward = defaultdict(list)
    for cell in cells.values():
        pins = cell["connections"]
        if cell["type"] in ("$mux", *_CLOCKED):
            for pin in pins.keys() & {"A", "B", "D"}:
                for source, sink in zip(pins[pin], pins.get("Y") or pins["Q"], strict=True):
                    onward[source].append(sink)
    return onward
