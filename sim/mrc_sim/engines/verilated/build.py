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
from mrc_fpga import tools
from mrc_sim.engines import builds
from mrc_sim.engines.verilated import shaping

_LIBRARY = "mrc_nic.so"
# shaping.py is here for the cache's key, which is taken before it runs.
_OUR_FILES = ("loop.cpp", "buses.h", "printed.h", "stalls.h", "trace.h", "shaping.py")
_FLAGS = (
    *("--cc", "--exe", "--build", "--top-module", "mrc_top", "--Mdir", ".", "-o", _LIBRARY),
    *("-O3", "--x-assign", "0", "--x-initial", "0", "--no-timing"),
    # These two would give each lane's variables other names, and so its own copy of the code.
    *("-fno-dfg", "-fno-table"),
    *("-Wno-fatal", "-Wno-lint", "-Wno-style", "-Wno-TIMESCALEMOD"),
    *("-CFLAGS", "-fPIC -fvisibility=hidden -DVL_VERILATED_INCLUDE='<printed.h>'"),
    # Python may have loaded another C++ library than the compiler's own.
    *("-LDFLAGS", "-shared -static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL"),
)


def build(
    config: NicConfig,
    verilog: Path,
    log: Path,
    announce: Callable[[str], None],
    options: tuple[str, ...] = (),
) -> Path:
    """The library's path. `log` is written only if it must be compiled, with these `options`."""
    sources = {"mrc_nic.v": verilog.read_text(), "config.h": _header(config)}
    sources |= {name: (files(__package__) / name).read_text() for name in _OUR_FILES}
    version = tools.require("verilator")
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    # Narrow NICs are for tests, which wait longer for the compiler than for the run.
    level = 2 if config.data_width > 64 else 1
    flags: tuple[str, ...] = (*_FLAGS, "-MAKEFLAGS", f"OPT_FAST=-O{level} OPT_GLOBAL=-O1")
    # Inputs go into registers, so nothing is gained by finding out which of them have changed.
    flags += ("-fno-ico-change-detect",) * (numbers >= (5, 52)) + options
    setting = (version, sys.prefix, flags)
    library = builds.folder_for("library", setting, sources) / _LIBRARY

    def compile_in(work: Path) -> None:
        design = shaping.sources(sources["mrc_nic.v"], config.planes)
        for name, source in (sources | design).items():
            (work / name).write_text(source)
        jobs = ("--build-jobs", str(os.cpu_count() or 1))
        command = ["verilator", *flags, *jobs, *design, "loop.cpp"]
        with log.open("w") as file:
            if subprocess.run(command, cwd=work, stdout=file, stderr=file).returncode:
                raise builds.failure(verilog, work, log)

    if not library.exists():
        announce("Compiling the NIC with Verilator")
        builds.make_once(library, builds.folder_for("runtime", setting), compile_in)
    return library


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
