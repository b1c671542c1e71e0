"""`@scripted`: one pytest function that runs on golden NICs and on the RTL.

    @scripted(nic={"first_psn": 0xFFFFFF})
    def test_write_survives_loss_at_psn_wrap(net):
        a, b = net.connect()
        lost = net.drop(lambda packet: packet.kind == "data" and packet.psn == 0)
        net.write(a, 3 * 4096)
        assert net.wait() == [Status.SUCCESS]
        assert len(lost) == 1

`net` is a `mrc_sim.traffic.script.Script`. A simulator is started once for each design, and kept
for all the tests of a pytest process, with a reset before each.
"""

from __future__ import annotations

import atexit
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import pytest

from mrc_cocotb.build import Design, build
from mrc_cocotb.jobs import Job
from mrc_cocotb.simulator import JobFailed, Simulator
from mrc_cocotb.wrapper import Wrapper
from mrc_driver import NicConfig
from mrc_fpga.export import cached_verilog
from mrc_sim import outputs
from mrc_sim.engines.engine import Engine
from mrc_sim.errors import InputError
from mrc_sim.result import OnProgress
from mrc_sim.scenario import Scenario, parse_scenario
from mrc_sim.traffic.script import run_script

Test = Callable[..., None]

_ENGINES = ("golden", "verilator", "icarus", "verilator-stock", "icarus-stock")
_simulators: dict[Design, Simulator] = {}


def scripted(
    *, on: Sequence[str] = ("golden", "verilator"), stalls: float = 0, **tables: Any
) -> Callable[[Test], Test]:
    """`tables` are a scenario's (`seed`, `nic`, `fabric`, `fault`), on preset `tiny` by default.

    `on` takes golden, verilator and icarus, and the last two with `-stock` for cocotbext-axi's own
    bus models. `stalls` is the share of beats that wait on each bus of an RTL NIC. The test must be
    at the top level of its module, and its other arguments must be picklable.
    """
    engines = (on,) if isinstance(on, str) else on
    if not engines or not set(engines) <= set(_ENGINES):
        raise InputError(f"`on` takes one or more of {', '.join(_ENGINES)}, not {on!r}")
    scenario = parse_scenario({**tables, "nic": {"preset": "tiny", **tables.get("nic", {})}})

    def decorate(body: Test) -> Test:
        _, *wanted = inspect.signature(body).parameters

        @wraps(body)
        def test(**supplied: Any) -> None:
            engine, tmp_path = supplied["engine"], supplied["tmp_path"]
            arguments = {name: supplied[name] for name in wanted}
            if engine == "golden":
                run_script(Engine(scenario), partial(body, **arguments), tmp_path)
            else:
                task = partial(_run_body, body.__module__, body.__name__, arguments, tmp_path)
                _run_on_rtl(engine, scenario, stalls, task, tmp_path)

        # What pytest is to supply: ours, and the body's own but for `net`.
        names = dict.fromkeys(["engine", "tmp_path", *wanted])
        parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        test.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        pytest.mark.parametrize("engine", engines)(test)
        vars(test).update(scenario=scenario, stalls=stalls)  # for other benches to run it on
        return test

    return decorate


def _run_body(
    module: str, name: str, arguments: Mapping[str, Any], out: Path, engine: Engine, _: OnProgress
) -> None:
    """In the simulator's process, which imports the test's module for itself."""
    body = inspect.unwrap(getattr(importlib.import_module(module), name))
    run_script(engine, partial(body, **arguments), out)


def _run_on_rtl(
    engine: str,
    scenario: Scenario,
    stalls: float,
    task: Callable[[Engine, OnProgress], object],
    out: Path,
) -> None:
    simulator, _, models = engine.partition("-")
    config = replace(scenario.nic.config, trace=True)
    rtl_hosts = tuple(sorted(set(scenario.nic.rtl_hosts)))
    design = Design(simulator, _verilog(config), Wrapper(config, len(rtl_hosts), models == "stock"))
    if design not in _simulators or not _simulators[design].alive:
        built = build(design, out / outputs.BUILD_LOG)
        _simulators[design] = Simulator(design, built, out / outputs.SIMULATOR_LOG)
        atexit.register(_simulators[design].close)
    try:
        _simulators[design].run(Job(scenario, rtl_hosts, out, task, stalls))
    except JobFailed as failure:
        report = f"{failure}\nThe traces and the capture are in {out}"
    else:
        return
    pytest.fail(report, pytrace=False)


_verilog: Callable[[NicConfig], Path] = cache(cached_verilog)
