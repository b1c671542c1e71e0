"""Compiling one configuration of the NIC, and the loop round it, into a shared library."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from mrc_driver.config import NicConfig
from mrc_driver.trace import trace_ports
from mrc_sim import builds, tools

_LIBRARY = "mrc_nic.so"
_LOOP = ("loop.cpp", "buses.h", "trace.h")
_FLAGS = (
    *("--cc", "--exe", "--build", "--top-module", "mrc_top", "--Mdir", ".", "-o", _LIBRARY),
    *("-O3", "--x-assign", "0", "--x-initial", "0", "--no-timing"),
    *("-Wno-fatal", "-Wno-lint", "-Wno-style", "-Wno-TIMESCALEMOD"),
    *("-CFLAGS", "-fPIC -fvisibility=hidden"),
    # Python may have loaded another C++ library than the compiler's own.
    *("-LDFLAGS", "-shared -static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL"),
    *("-MAKEFLAGS", "OPT_FAST=-O1 OPT_GLOBAL=-O1"),
)


def build(config: NicConfig, verilog: Path, log: Path, announce: Callable[[str], None]) -> Path:
    """The library's path. `log` is written only if it must be compiled."""
    text = verilog.read_text()
    sources = {"mrc_nic.v": text, "mrc_top.v": _top(text), "config.h": _header(config)}
    sources |= {name: (files(__package__) / name).read_text() for name in _LOOP}
    setting = (tools.require("verilator"), sys.prefix, _FLAGS)
    library = builds.folder_for("library", setting, sources) / _LIBRARY

    def compile_in(work: Path) -> None:
        for name, source in sources.items():
            (work / name).write_text(source)
        jobs = ("--build-jobs", str(os.cpu_count() or 1))
        command = ["verilator", *_FLAGS, *jobs, "mrc_top.v", "mrc_nic.v", "loop.cpp"]
        with log.open("w") as file:
            if subprocess.run(command, cwd=work, stdout=file, stderr=file).returncode:
                raise builds.failure(verilog, work, log)

    if not library.exists():
        announce("Compiling the NIC with Verilator")
        builds.make_once(library, builds.folder_for("runtime", setting), compile_in)
    return library


def _top(verilog: str) -> str:
    """The NIC behind a register on each input, so that its logic is evaluated once a cycle."""
    module = verilog[verilog.index("module mrc_nic(") :].partition("endmodule")[0]
    ports = re.findall(r"^\s*(input|output) (\[\d+:0\] )?(\w+);", module, re.M)
    body, pins = [], []
    for direction, width, name in ports:
        body.append(f"{direction} {width}{name};")
        if direction == "input" and name != "clk":
            body.append(f"reg {width}{name}_now = 0;")
            body.append(f"always @(posedge clk) {name}_now <= {name};")
            pins.append(f".{name}({name}_now)")
        else:
            pins.append(f".{name}({name})")
    head = f"module mrc_top({', '.join(name for _, _, name in ports)});"
    return "\n".join([head, *body, f"mrc_nic nic({', '.join(pins)});", "endmodule", ""])


def _header(config: NicConfig) -> str:
    """What the loop must know of the configuration."""
    traces = []
    for name, layout in trace_ports(config).items():
        fields = ", ".join(f'{{"{f.name}", {f.offset}, {f.bits}}}' for f in layout)
        traces.append(f'{{"{name}", &(top).trace_{name}, {{{fields}}}}}')
    return f"""\
#pragma once
constexpr int PLANES = {config.planes}, LANES = {config.data_bytes};
#define EACH_PLANE(X) {" ".join(f"X({plane})" for plane in range(config.planes))}
#define TRACE_PORTS(top) {{{", ".join(traces)}}}
"""
