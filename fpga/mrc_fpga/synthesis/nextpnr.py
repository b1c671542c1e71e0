"""Placing and routing on an ECP5."""

from __future__ import annotations

import gzip
import json
from pathlib import Path
from typing import Any

from mrc_fpga import tools

PROGRAM = "nextpnr-ecp5"
LOG, REPORT = "nextpnr.log", "nextpnr.json"
_OPTIONS = (
    # The caller judges timing, so that a failure has its report too.
    "--timing-allow-fail",
    # With seven LUTs in ten taken, the default placer gets stuck or leaves wires too long to route.
    *("--placer", "static"),
)


def run(netlist: Path, folder: Path, *options: str) -> dict[str, Any]:
    """Its report. That and the log are left in `folder`, from which `options` name files."""
    (folder / "netlist.json").write_bytes(gzip.decompress(netlist.read_bytes()))
    files = ("--json", "netlist.json", "--report", REPORT, "--log", LOG)
    tools.run(PROGRAM, *_OPTIONS, *options, *files, cwd=folder)
    report: dict[str, Any] = json.loads((folder / REPORT).read_text(encoding="utf-8"))
    return report
