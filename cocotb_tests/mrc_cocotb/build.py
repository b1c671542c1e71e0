"""Compiling the bench, once for each content."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from cocotb_tools.runner import get_runner

from mrc_cocotb import tools
from mrc_cocotb.wrapper import TOP, Wrapper
from mrc_fpga.cache import cache_dir
from mrc_sim.errors import InputError

_PROGRAM = {"verilator": TOP, "icarus": "sim.vvp"}
_VERILATOR_ARGS = (
    "--no-public-flat-rw",
    *("-Wno-fatal", "-Wno-lint", "-Wno-style"),
    *("--x-assign", "0", "--x-initial", "0"),
    "--no-timing",
)
_MAKE_VARIABLES = "OPT_FAST=-O1 OPT_GLOBAL=-O1"


@dataclass(frozen=True)
class Design:
    """All that a build depends on."""

    simulator: str
    verilog: Path
    wrapper: Wrapper
    waves: bool = False


def build(design: Design, log: Path, announce: Callable[[str], None] = lambda _: None) -> Path:
    """The folder that holds the compiled bench. `log` is written only if it must be compiled."""
    sources = {
        "mrc_nic.v": design.verilog.read_bytes(),
        "bench.v": design.wrapper.verilog().encode(),
    }
    if design.simulator == "verilator":
        sources = {"ports.vlt": design.wrapper.visibility().encode(), **sources}
    # The program links against this installation's cocotb and C++ libraries.
    setting = (tools.require(design.simulator), version("cocotb"), sys.prefix, design.waves)
    folder, runtime = _cached(design.simulator, setting, sources), _cached("runtime", setting)
    program = folder / _PROGRAM[design.simulator]
    if program.exists():
        return folder

    folder.mkdir(parents=True, exist_ok=True)
    announce(f"Compiling the bench for {design.simulator}")
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            with tempfile.TemporaryDirectory(prefix="mrc-", ignore_cleanup_errors=True) as work:
                _borrow_runtime(runtime, Path(work))
                _compile(design, sources, Path(work), log)
                _keep_runtime(runtime, Path(work))
                shutil.copy(Path(work, program.name), folder / "partial")
            (folder / "partial").replace(program)
    return folder


def _cached(kind: str, *content: object) -> Path:
    digest = hashlib.sha256(repr((content, _VERILATOR_ARGS, _MAKE_VARIABLES)).encode())
    return cache_dir() / "bench" / f"{kind}-{digest.hexdigest()[:24]}"


def _borrow_runtime(runtime: Path, work: Path) -> None:
    """Verilator's own library takes as long to compile as a small NIC, and never changes."""
    # Dated after the makefile that Verilator is about to write, so that make leaves it alone.
    tomorrow = time.time() + 86_400
    for kept in runtime.glob("*.o"):
        os.utime(shutil.copy(kept, work), (tomorrow, tomorrow))


def _keep_runtime(runtime: Path, work: Path) -> None:
    for made in work.glob("verilated*.o"):
        if not (runtime / made.name).exists():
            runtime.mkdir(exist_ok=True)
            shutil.copy(made, runtime / work.name)
            (runtime / work.name).replace(runtime / made.name)


def _compile(design: Design, sources: dict[str, bytes], work: Path, log: Path) -> None:
    for name, text in sources.items():
        (work / name).write_bytes(text)
    runner = get_runner(design.simulator)
    runner.log.disabled = True
    try:
        with _make_variables():
            runner.build(
                sources=[work / name for name in sources],
                hdl_toplevel=TOP,
                build_args=_VERILATOR_ARGS if design.simulator == "verilator" else (),
                build_dir=work,
                timescale=("1ps", "1ps"),
                waves=design.waves,
                log_file=log,
            )
    except RuntimeError:
        lines = log.read_text(errors="replace").splitlines() or ["no output"]
        first = next(
            (line for line in lines if re.search("error|not found", line, re.I)), lines[-1]
        )
        first = first.replace(str(work / "mrc_nic.v"), str(design.verilog)).replace(f"{work}/", "")
        raise InputError(f"{design.verilog} does not compile: {first} (see {log})") from None


@contextmanager
def _make_variables() -> Iterator[None]:
    """The environment is the only way through cocotb's runner to `make`."""
    before = os.environ.get("MAKEFLAGS", "")
    os.environ["MAKEFLAGS"] = _MAKE_VARIABLES
    try:
        yield
    finally:
        os.environ["MAKEFLAGS"] = before
