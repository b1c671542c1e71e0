"""Random faults in the exported design, all in one build, each with a switch of its own."""

from __future__ import annotations

import json
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mrc_fpga.modules import TOP, read_modules
from verification.equivalence import Cut
from verification.sites import Site, sites
from verification.yosys import yosys

SWITCHES = "MRC_MUTANTS"
"""An environment variable with a 0 or 1 for each mutant, read when a NIC is made."""

# Optimisation takes out most logic that is constant or unused, where no fault could matter.
_READ = """\
read_verilog mrc_nic.v
hierarchy -top mrc_nic
proc -norom -noopt
opt -fine; wreduce; opt -fine -purge
# RAMs and the registers that are left power up at random, so that a faulty reset shows.
setattr -unset init w:*
"""
_BITWISE = {
    "$and",
    "$or",
    "$xor",
    "$xnor",
    "$not",
    "$pos",
    "$mux",
    "$pmux",
    "$dff",
    "$dffe",
    "$sdff",
    "$sdffe",
    "$sdffce",
}


@dataclass(frozen=True)
class Mutant:
    number: int
    block: str
    name: str
    """Its source file, module and signal, and the fault. An edit elsewhere does not change it."""
    options: str
    """For Yosys's `mutate`."""
    dead: bool = False
    """No path leads from it to a port of the NIC."""
    proved: bool = False
    """Yosys has proved that it changes nothing."""


def make(export: Path, count: int, seed: int, folder: Path) -> tuple[Path, list[Mutant]]:
    """The Verilog with all of them in it, and the mutants."""
    shutil.copy(export, folder / "mrc_nic.v")
    drawn = list(_draw(count, seed, folder))
    switched = "\n".join(f"mutate -ctrl mutant{m.number} 1 1 {m.options}" for m in drawn)
    yosys(
        f"read_rtlil design.il\n{switched}\nmemory_collect\ndesign -save switched\n"
        "flatten; opt_expr -fine -keepdc; opt_clean; write_json flat.json\n"
        # This finds the registers that are constant, though no one module can tell.
        "opt -fine -keepdc; dffunmap; write_json cut.json\n"
        "design -load switched; delete -port mrc_nic/mutant*\n"
        # Or else Yosys writes functions, all of whose arguments Verilator would evaluate.
        "pmuxtree; write_verilog -noattr -noparallelcase mutants.v\n",
        folder,
    )
    verilog = (text := folder / "mutants.v").read_text()
    top = read_modules(verilog)[TOP].body
    switch = rf"""  reg mutant\1 = $c1("std::getenv(\\"{SWITCHES}\\")[\1] == '1'");"""
    text.write_text(verilog.replace(top, re.sub(r"  wire mutant(\d+);", switch, top)))
    live = _live_inputs(_modules(folder / "flat.json")[TOP])
    cut, switches = Cut(_modules(folder / "cut.json")[TOP]), [f"mutant{m.number}" for m in drawn]
    return text, [
        replace(m, proved=cut.ignores(switch, switches, folder))
        if switch in live
        else replace(m, dead=True)
        for m, switch in zip(drawn, switches, strict=True)
    ]


def _modules(path: Path) -> dict[str, Any]:
    modules: dict[str, Any] = json.loads(path.read_text())["modules"]
    return modules


def _draw(count: int, seed: int, folder: Path) -> Iterator[Mutant]:
    """Each block's share goes by the root of its size, so that small ones are not passed over."""
    yosys(f"{_READ}write_rtlil design.il\nwrite_json design.json\n", folder)
    headers = re.findall(
        r"// Source: .* in mrc_rtl/(\S+)\nmodule (\w+)", (folder / "mrc_nic.v").read_text()
    )
    sources = {module: file for file, module in headers}
    blocks: defaultdict[str, list[Site]] = defaultdict(list)
    for name, module in _modules(folder / "design.json").items():
        block = re.sub(r"mrc_nic_?((?:[rt]x_lane|ring_port)|[a-z]*).*", r"\1", name) or "top"
        title = f"{sources[name]} {name.removeprefix(f'{TOP}_')}"
        blocks[block] += sites(name, module, title, seed)
    shares: Counter[str] = Counter()
    for _ in range(count):
        shares[max(blocks, key=lambda b: len(blocks[b]) ** 0.5 / (2 * shares[b] + 1))] += 1
    drawn = ((b, site) for b in sorted(shares) for site in sorted(blocks[b])[: shares[b]])
    for number, (block, site) in enumerate(drawn):
        yield Mutant(number, block, site.name, site.options)


def _live_inputs(module: dict[str, Any]) -> set[str]:
    """The input ports in the cone of influence of the outputs, bit by bit."""
    driver: dict[int | str, tuple[dict[str, Any], int]] = {}
    for cell in module["cells"].values():
        for port, bits in cell["connections"].items():
            if cell["port_directions"][port] == "output":
                driver |= {bit: (cell, n) for n, bit in enumerate(bits)}
    ports = module["ports"]
    waiting = [b for port in ports.values() if port["direction"] == "output" for b in port["bits"]]
    live = set(waiting)
    while waiting:
        if (bit := waiting.pop()) in driver:
            found = set(_sources(*driver[bit])) - live
            live |= found
            waiting += found
    return {name for name, port in ports.items() if live.intersection(port["bits"])}


def _sources(cell: dict[str, Any], n: int) -> Iterator[int | str]:
    """All that bit `n` of the cell's output may depend on."""
    kind, connections = cell["type"], cell["connections"]
    for port, bits in connections.items():
        if cell["port_directions"][port] == "output":
            continue
        if kind == "$mem_v2" and port in ("WR_DATA", "WR_EN"):
            width = int(cell["parameters"]["WIDTH"], 2)
            yield from bits[n % width :: width]
        elif kind in _BITWISE and port in ("A", "B", "D"):
            yield from bits[n :: len(connections.get("Y", bits))] or bits[-1:]
        elif kind in ("$add", "$sub"):
            yield from bits[: n + 1]
        else:
            yield from bits
