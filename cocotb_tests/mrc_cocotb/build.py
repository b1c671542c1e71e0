"""Compiling the bench, once for each content."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from cocotb_tools import config
from cocotb_tools.runner import Verilator, get_runner

from mrc_cocotb.wrapper import TOP, Wrapper
from mrc_fpga import tools
from mrc_sim.engines import builds

_PROGRAM = {"verilator": TOP, "icarus": "sim.vvp"}
_VERILATOR_ARGS = (
    "--no-public-flat-rw",
    *("-Wno-fatal", "-Wno-lint", "-Wno-style"),
    *("--x-assign", "0", "--x-initial", "0"),
    "--no-timing",
    # The compiler's time grows faster than a function's length, and each file costs it a second.
    *("--output-split-cfuncs", "500", "--output-groups", "4"),
)
_MAKE_VARIABLES = "OPT_FAST=-O1 OPT_GLOBAL=-O1"


@dataclass(frozen=True)
class Design:
    """All that a build depends on."""

    simulator: str
    verilog: Path
    wrapper: Wrapper
    waves: bool = False


class QuotingVerilator(Verilator):
    """cocotb's runner puts its own paths in a makefile unquoted, which a space in them breaks."""

    def _build_command(self) -> list[list[str]]:
        main = config.share_dir / "lib" / "verilator" / "verilator.cpp"
        copy, libraries = str(shutil.copy(main, self.build_dir)), str(config.libs_dir)

        def safe(word: str) -> str:
            return copy if word == str(main) else word.replace(libraries, shlex.quote(libraries))

        return [[safe(word) for word in command] for command in super()._build_command()]


def build(design: Design, log: Path, announce: Callable[[str], None] = lambda _: None) -> Path:
    """The folder that holds the compiled bench. `log` is written only if it must be compiled."""
    # cocotb's runner lets these overrule its arguments, and a cached build would not match its key.
    for name in ("WAVES", "GUI"):
        os.environ.pop(name, None)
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

    announce(f"Compiling the bench for {design.simulator}")
    builds.make_once(program, runtime, lambda work: _compile(design, sources, work, log))
    return folder


def _cached(kind: str, *content: object) -> Path:
    return builds.folder_for(kind, content, _VERILATOR_ARGS, _MAKE_VARIABLES)


def _compile(design: Design, sources: dict[str, bytes], work: Path, log: Path) -> None:
    for name, text in sources.items():
        (work / name).write_bytes(text)
    runner = QuotingVerilator() if design.simulator == "verilator" else get_runner(design.simulator)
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
        raise builds.failure(design.verilog, work, log) from None


@contextmanager
def _make_variables() -> Iterator[None]:
    """The environment is the only way through cocotb's runner to `make`."""
    before = os.environ.get("MAKEFLAGS", "")
    os.environ["MAKEFLAGS"] = _MAKE_VARIABLES
    try:
        yield
    finally:
        os.environ["MAKEFLAGS"] = before
