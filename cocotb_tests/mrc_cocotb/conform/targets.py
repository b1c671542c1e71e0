"""What tests run on: our own RTL, a user's design, or a peer on a network."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from cocotb_tools.runner import get_runner

from mrc_cocotb.build import Design, QuotingVerilator, build
from mrc_cocotb.conform import own_nic
from mrc_cocotb.conform.adapter import Adapter
from mrc_cocotb.conform.declaration import load_adapter
from mrc_cocotb.conform.on_interfaces import InterfaceHarness
from mrc_cocotb.jobs import Job
from mrc_cocotb.simulator import Process, Program, Simulator
from mrc_cocotb.wrapper import Wrapper
from mrc_fpga import tools
from mrc_fpga.export import cached_verilog
from mrc_sim import outputs
from mrc_sim.errors import InputError
from mrc_sim.live.site import by_plane

Announce = Callable[[str], None]
# The bench has two NICs, as in `mrc cosim`, so that one compiled program serves both commands.
_HOSTS = (0, 1)
_VERILATOR_ARGS = ("-Wno-fatal", "-Wno-lint", "-Wno-style", "--timing")


@dataclass(frozen=True)
class Target:
    name: str
    design: type[Adapter]
    start: Callable[[], Process | InterfaceHarness]
    job: Callable[[str], object]
    """What has that process run the test of this name."""
    trace: Path | None = None
    """Where the last test's lockstep trace is."""


@contextmanager
def own_rtl(simulator: str, out: Path, announce: Announce) -> Iterator[Target]:
    """Preset `tiny`, in lockstep with the model."""
    scenario = own_nic.scenario()
    config = replace(scenario.nic.config, trace=True)
    announce("Exporting preset tiny")
    design = Design(simulator, cached_verilog(config), Wrapper(config, len(_HOSTS), False))
    built = build(design, out / outputs.BUILD_LOG, announce)
    with TemporaryDirectory(prefix="mrc-") as traces:

        def job(name: str) -> Job:
            task = partial(own_nic.run_on_engine, name, idle_hosts=len(_HOSTS) - 1)
            return Job(scenario, _HOSTS, Path(traces), task)

        start = partial(Simulator, design, built, out / outputs.SIMULATOR_LOG)
        trace = Path(traces, outputs.trace_name(0))
        yield Target("mrc_nic (tiny)", own_nic.OwnNic, start, job, trace)


@contextmanager
def users_design(
    simulator: str,
    out: Path,
    announce: Announce,
    *,
    sources: Sequence[Path],
    top: str,
    adapter: Path,
    hang_s: float,
) -> Iterator[Target]:
    design = load_adapter(adapter)
    for source in sources:
        if not source.is_file():
            raise InputError(f"cannot read the source {source}: no such file")
    tools.require(simulator)
    announce(f"Compiling {top} for {simulator}")
    # Verilator's makefiles refuse a folder with a space in its path, which `out` may have.
    with TemporaryDirectory(prefix="mrc-") as built:
        _compile(simulator, sources, top, Path(built), out / outputs.BUILD_LOG)
        greeting = adapter.absolute(), Path.cwd()
        program = Program(simulator, Path(built), top, "mrc_cocotb.conform.bench", greeting)
        start = partial(Process, program, out / outputs.SIMULATOR_LOG, limit_s=hang_s)
        yield Target(top, design, start, str)


@contextmanager
def peer_on_interfaces(
    simulator: str, out: Path, announce: Announce, *, attach: Sequence[str], adapter: Path
) -> Iterator[Target]:
    """Only as a responder: the requestor's tests time the design more finely than software can."""
    design = load_adapter(adapter)
    names = by_plane("--attach", attach, planes := len(design.ports), str)
    if len(names) < planes:
        raise InputError(f"{design.__name__} declares {planes} ports; give --attach for each")
    design.features = set(design.features) - {"requestor"}
    start = partial(InterfaceHarness, design, [names[plane] for plane in range(planes)])
    yield Target(f"{design.ipv6 or design.ipv4} on {names[0]}", design, start, str)


def _compile(simulator: str, sources: Sequence[Path], top: str, built: Path, log: Path) -> None:
    for name in ("WAVES", "GUI"):  # cocotb's runner would let these overrule its arguments
        os.environ.pop(name, None)
    runner = QuotingVerilator() if simulator == "verilator" else get_runner(simulator)
    runner.log.disabled = True
    try:
        runner.build(
            sources=[source.absolute() for source in sources],
            includes=list(dict.fromkeys(source.absolute().parent for source in sources)),
            hdl_toplevel=top,
            build_args=_VERILATOR_ARGS if simulator == "verilator" else (),
            build_dir=built,
            timescale=("1ns", "1ps"),
            log_file=log,
        )
    except ValueError as error:
        raise InputError(f"{top} does not compile: {error}") from None
    except RuntimeError:
        lines = log.read_text(errors="replace").splitlines() or ["no output"]
        first = next((line for line in lines if re.search("error", line, re.I)), lines[-1])
        raise InputError(f"{top} does not compile: {first.strip()} (see {log})") from None
