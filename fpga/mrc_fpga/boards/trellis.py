"""From Verilog to an ECP5 bitstream, with Yosys, nextpnr and ecppack."""

from __future__ import annotations

import gzip
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mrc_fpga import export, tools
from mrc_fpga.synthesis import yosys
from mrc_fpga.synthesis.families import FAMILIES
from mrc_fpga.synthesis.hierarchy import Hierarchy

PROGRAMS = ("yosys", "nextpnr-ecp5", "ecppack")
LOG, REPORT = "nextpnr.log", "nextpnr.json"


class TimingError(Exception):
    """The routed design has negative slack."""


def synthesise(top: str, wrapper: str, core: str) -> Path:
    """The core goes block by block, which is quicker and shares the cache of `mrc synth`."""
    hierarchy = Hierarchy(core)
    sources = {block: hierarchy.source(block) for block in hierarchy.blocks}
    sources[top] = hierarchy.black_box(export.TOP) + wrapper

    def netlist(name: str) -> Path:
        return yosys.synthesise(sources[name], name, FAMILIES["ecp5"])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return yosys.link(dict(zip(sources, pool.map(netlist, sources), strict=True)), top)


def implement(
    netlist: Path,
    constraints: str,
    options: Sequence[str],
    bitstream: Path,
    announce: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Write the bitstream, only if every clock meets its rate, and return nextpnr's report.

    The log and the report are left beside it either way.
    """
    out = bitstream.parent
    for stale in (bitstream, out / LOG, out / REPORT):
        stale.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".") as name:
        work = Path(name)
        (work / "netlist.json").write_bytes(gzip.decompress(netlist.read_bytes()))
        (work / "pins.lpf").write_text(constraints, encoding="utf-8")
        announce("Placing and routing")
        try:
            tools.run(
                "nextpnr-ecp5",
                *options,
                *("--json", "netlist.json", "--lpf", "pins.lpf", "--textcfg", "routed.config"),
                # Judged below, so that the report of a failure is written too.
                *("--timing-allow-fail", "--report", REPORT, "--log", LOG),
                cwd=work,
            )
        finally:
            for kept in (work / LOG, work / REPORT):
                if kept.exists():
                    shutil.move(kept, out / kept.name)
        report: dict[str, Any] = json.loads((out / REPORT).read_text(encoding="utf-8"))
        _check_timing(report["fmax"], out / LOG)
        announce("Packing")
        tools.run("ecppack", "--compress", "routed.config", "routed.bit", cwd=work)
        (work / "routed.bit").replace(bitstream)
    return report


def clock_name(net: str) -> str:
    return net.removeprefix("$glbnet$").split("$")[0]


def _check_timing(clocks: dict[str, dict[str, float]], log: Path) -> None:
    slow = [
        f"{clock_name(net)} reaches {rate['achieved']:.1f} MHz of {rate['constraint']:.1f}"
        for net, rate in clocks.items()
        if rate["achieved"] < rate["constraint"]
    ]
    if slow or not clocks:
        reason = f"negative slack: {', '.join(slow)}" if slow else "no clock was timed"
        raise TimingError(f"{reason}; no bitstream was written (see {log})")
