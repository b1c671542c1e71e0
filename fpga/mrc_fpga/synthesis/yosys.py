"""Verilog to a family's cells. Results are cached by content, so an edit costs only its block."""

from __future__ import annotations

import gzip
import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from mrc_fpga import tools
from mrc_fpga.cache import cache_dir
from mrc_fpga.synthesis.families import Family


@cache
def version() -> str:
    return " ".join(tools.run("yosys", "-V").split()[:2])


def synthesise(verilog: str, top: str, family: Family) -> Path:
    """The netlist, as Yosys's JSON in a gzip file."""
    script = f"read_verilog design.v; setattr -mod -set top 1 {top}; {family.script}"
    return _cached(script, "design.v", verilog)


def synthesise_all(
    sources: Mapping[str, str], family: Family, jobs: int | None = None
) -> dict[str, Path]:
    """A netlist for each top module and its Verilog, `jobs` at a time or one per core."""
    with ThreadPoolExecutor(jobs or os.cpu_count()) as pool:
        netlists = pool.map(lambda top: synthesise(sources[top], top, family), sources)
        return dict(zip(sources, netlists, strict=True))


def link(netlists: Mapping[str, Path], top: str) -> Path:
    """One flat netlist from those of modules that are black boxes to each other."""
    modules: dict[str, Any] = {}
    for name, netlist in netlists.items():
        found = _modules(netlist)
        modules = found | modules | {name: found[name]}
    script = f"read_json design.json; hierarchy -top {top}; flatten; opt_clean"
    return _cached(script, "design.json", json.dumps({"modules": modules}))


def _cached(script: str, input_name: str, text: str) -> Path:
    script += "; hierarchy -purge_lib; blackbox =A:whitebox; write_json netlist.json"
    key = hashlib.sha256("\0".join([version(), script, text]).encode()).hexdigest()[:24]
    path = cache_dir() / "synthesis" / f"{key}.json.gz"
    if not path.is_file():
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as name:
            folder = Path(name)
            (folder / input_name).write_text(text, encoding="utf-8")
            tools.run("yosys", "-qq", "-p", script, cwd=folder)
            packed = gzip.compress((folder / "netlist.json").read_bytes(), compresslevel=1)
            (folder / path.name).write_bytes(packed)
            (folder / path.name).replace(path)
    return path


def _modules(netlist: Path) -> dict[str, Any]:
    modules: dict[str, Any] = json.loads(gzip.decompress(netlist.read_bytes()))["modules"]
    return modules


def read_module(netlist: Path, name: str) -> Any:
    return _modules(netlist)[name]
