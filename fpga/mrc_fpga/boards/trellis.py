"""From Verilog to an ECP5 bitstream, with Yosys, nextpnr and ecppack."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mrc_fpga import export, tools
from mrc_fpga.synthesis import nextpnr, yosys
from mrc_fpga.synthesis.families import FAMILIES, SMALL_ECP5
from mrc_fpga.synthesis.hierarchy import Hierarchy
from mrc_fpga.synthesis.nextpnr import LOG, REPORT

PROGRAMS = ("yosys", nextpnr.PROGRAM, "ecppack")


class TimingError(Exception):
    """The routed design has negative slack."""


def synthesise(top: str, wrapper: str, core: str) -> Path:
    """The core is mapped whole and for size. Only the wrapper has fast clocks."""
    black_box = Hierarchy(core).black_box(export.TOP)
    netlists = {
        export.TOP: yosys.synthesise(core, export.TOP, SMALL_ECP5),
        top: yosys.synthesise(black_box + wrapper, top, FAMILIES["ecp5"]),
    }
    return yosys.link(netlists, top)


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
        (work / "pins.lpf").write_text(constraints, encoding="utf-8")
        announce("Placing and routing")
        try:
            files = ("--lpf", "pins.lpf", "--textcfg", "routed.config")
            report = nextpnr.run(netlist, work, *options, *files)
        finally:
            for kept in (work / LOG, work / REPORT):
                if kept.exists():
                    shutil.move(kept, out / kept.name)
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
