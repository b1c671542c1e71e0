"""Yosys's estimate of each block's area and depth on UltraScale+.

python benchmarks/area.py [--preset P] [--paths] [BLOCK ...]
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from functools import cache, partial
from pathlib import Path
from typing import Any

from mrc_driver import preset
from mrc_fpga.export import convert
from mrc_rtl.congestion.nscc import Nscc
from mrc_rtl.datapath.datapath import Datapath
from mrc_rtl.host.completions import Completions
from mrc_rtl.host.registers import Registers
from mrc_rtl.host.ring_port import RingPort
from mrc_rtl.requestor.engine import Requestor
from mrc_rtl.responder.commit import Commit
from mrc_rtl.responder.engine import Responder
from mrc_rtl.router import Router

BLOCKS: dict[str, Any] = {
    block.__name__: block
    for block in (
        Requestor,
        Nscc,
        Responder,
        Commit,
        Router,
        Completions,
        RingPort,
        Registers,
        Datapath,
    )
}
_LUTS_OF_MEMORY = {"RAM32M": 4, "RAM64M": 4, "RAM32M16": 8, "RAM64M8": 8, "RAM64X1D": 2}
_LUTS_OF_MEMORY |= {"RAM128X1D": 4, "RAM256X1D": 8, "SRL16E": 1, "SRLC32E": 1}
_SYNTHESIS = "synth_xilinx -family xcup -nowidelut -abc9 -flatten -noiopad"
_FREE = ("MUXF", "INV")  # they cost no level of their own


def synthesise(verilog: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "block.v").write_text(verilog)
        script = f"{_SYNTHESIS} -top block; write_json n.json"
        subprocess.run(
            ["yosys", "-qq", "-p", script, "block.v"], cwd=folder, check=True, capture_output=True
        )
        module: dict[str, Any] = json.loads(Path(folder, "n.json").read_text())["modules"]["block"]
    return module


def levels(module: dict[str, Any]) -> dict[str, int]:
    """LUT levels on the deepest path to each register. A carry chain counts as one."""

    def pins(cell: dict[str, Any], direction: str) -> list[int]:
        ports = [port for port, way in cell["port_directions"].items() if way == direction]
        return [bit for port in ports for bit in cell["connections"][port]]

    cells = list(module["cells"].values())
    logic = [cell for cell in cells if cell["type"].startswith(("LUT", "CARRY", *_FREE))]
    drivers = {bit: cell for cell in logic for bit in pins(cell, "output")}

    @cache
    def depth(bit: int, in_chain: bool = False) -> int:
        if bit not in drivers:
            return 0
        kind = drivers[bit]["type"]
        carry = kind.startswith("CARRY")
        cost = not (kind.startswith(_FREE) or (carry and in_chain))
        return cost + max(depth(source, carry) for source in pins(drivers[bit], "input"))

    def start(bit: int) -> int:
        while bit in drivers:
            carry = drivers[bit]["type"].startswith("CARRY")
            bit = max(pins(drivers[bit], "input"), key=partial(depth, in_chain=carry))
        return bit

    names = {b: n for n, net in module["netnames"].items() if "$" not in n for b in net["bits"]}
    found: dict[str, int] = {}

    def note(end: str, bits: list[int]) -> None:
        bit = max(bits, key=depth)
        path = f"{names.get(start(bit), '?')} > {re.sub(r'[.0-9]+$', '', end)}"
        found[path] = max(found.get(path, 0), depth(bit))

    for name, cell in module["cells"].items():
        outputs = pins(cell, "output")
        if outputs and outputs[0] not in drivers:
            note(names.get(outputs[0], name), pins(cell, "input"))
    for name, port in module["ports"].items():
        note(name, port["bits"])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("blocks", nargs="*", metavar="BLOCK", help=", ".join(BLOCKS))
    parser.add_argument("--preset", default="100g")
    parser.add_argument("--paths", action="store_true", help="name the deepest paths")
    arguments = parser.parse_args()
    if unknown := set(arguments.blocks) - set(BLOCKS):
        parser.error(f"no such block: {', '.join(sorted(unknown))}")
    sys.setrecursionlimit(10_000)
    print("| Block | LUTs | Flip-flops | RAMB36 | URAM | DSP | LUT levels |\n" + "|---" * 7 + "|")
    for name in arguments.blocks or BLOCKS:
        module = synthesise(convert(BLOCKS[name](preset(arguments.preset)), "block"))
        kinds = Counter(cell["type"] for cell in module["cells"].values())
        luts = sum(n * _LUTS_OF_MEMORY.get(k, k.startswith("LUT")) for k, n in kinds.items())
        flops = sum(n for kind, n in kinds.items() if kind.startswith("FD"))
        rams, deepest = kinds["RAMB36E2"] + kinds["RAMB18E2"] / 2, Counter(levels(module))
        row = (f"{luts:,}", f"{flops:,}", f"{rams:g}", kinds["URAM288"], kinds["DSP48E2"])
        print(f"| `{name}` | {' | '.join(map(str, row))} | {max(deepest.values())} |", flush=True)
        if arguments.paths:
            print(*(f"{n}: {end}" for end, n in deepest.most_common(25)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
