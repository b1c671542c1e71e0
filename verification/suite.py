"""The checks that coverage and mutation measure, on `tiny`: tests of ours and random cases."""

from __future__ import annotations

import importlib
import inspect
import itertools
import lzma
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mrc_cocotb.conform import own_nic
from mrc_cocotb.conform.case import Verdict
from mrc_cocotb.conform.cases import CASES
from mrc_driver import preset
from mrc_sim.engines.verilated.engine import VerilatedEngine
from mrc_sim.lockstep import check_file
from mrc_sim.scenario import Scenario
from mrc_sim.traffic.script import Script
from verification import cases
from verification.regression import run_case

CONFIG = preset("tiny")
BANKED = {"banks": 2, "data_width": 128}
"""Changes to `tiny` that give it what only faster NICs have: banks, and overlapped stages."""
DIRECTED = Path(__file__).parents[1] / "cocotb_tests" / "tests"
RELEASED = Path(__file__).parents[1] / "sim" / "tests" / "data" / "released"


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Path, Path], object]
    """Takes a folder for the traces and the compiled NIC. Raises if the check fails."""
    optional: bool = False
    """It was written for another build, and counts only if this one passes it."""


def suite(seeds: int, changes: Mapping[str, int] | None = None) -> list[Check]:
    """The shortest come first, since most faults show at once. `changes` are to the build."""

    def run(case: cases.Case) -> Callable[[Path, Path], object]:
        nic = case.tables["nic"] | {"parameters": dict(changes or {})}
        return partial(run_case, replace(case, tables=case.tables | {"nic": nic}))

    plain = {"nic": {"preset": "tiny", "mtu": 256}, "fabric": {"link_delay_ns": 50, "loss": 0.03}}
    first = Check("a short case", run(cases.Case(0, plain, steps=8)))
    drawn = [replace(cases.draw(seed, "tiny"), steps=12) for seed in range(2, 2 + seeds // 2)]
    drawn += [cases.draw(seed, "tiny") for seed in range(seeds)]
    random = [Check(f"seed {c.seed}, {c.steps} steps", run(c)) for c in drawn]
    return [first, *random[:20], *conformance(changes), *directed(changes=changes), *random[20:]]


def other_builds() -> list[Check]:
    """What `tiny` cannot show: a window that changes its size, and features that are left out."""
    nic = cases.builds()["drawn1"][0] | {"mtu": 256}
    tables = {"nic": nic, "fabric": {"link_delay_ns": 50}}
    actions = {"write": 1, "registers": 1}
    # Only some seeds draw a QP with dynamic MPR.
    drawn = [cases.Case(seed, tables, steps=80, actions=actions) for seed in range(4)]
    drawn += [cases.draw(seed, "lean") for seed in range(4)]
    return [Check(f"case {n} of others", partial(_run_own_build, c)) for n, c in enumerate(drawn)]


def _run_own_build(case: cases.Case, out: Path, _: Path) -> None:
    run_case(case, out)


def released_traces() -> list[Check]:
    """The model also judges earlier revisions, which only their stored traces can show."""
    return [Check(p.name, partial(_check_stored, p)) for p in sorted(RELEASED.glob("*.jsonl.xz"))]


def _check_stored(packed: Path, out: Path, _: Path) -> None:
    # Not named as a host's trace, so that it hits no cover point of today's RTL.
    (trace := out / "stored.jsonl").write_bytes(lzma.decompress(packed.read_bytes()))
    check_file(trace)


def soaks() -> list[Check]:
    """Too long to be run for every group of mutants."""
    return list(directed("soaks.py"))


def _changed(scenario: Scenario, changes: Mapping[str, int] | None) -> Scenario:
    if not changes:
        return scenario
    parameters = type(scenario.nic).model_validate({"preset": "tiny", "parameters": dict(changes)})
    nic = scenario.nic.model_copy(update={"parameters": parameters.parameters})
    return scenario.model_copy(update={"nic": nic})


def conformance(changes: Mapping[str, int] | None = None) -> list[Check]:
    """The tests of `mrc conform` that apply to `tiny`, in lockstep."""
    names = [name for name, case in CASES.items() if not case.excuse(own_nic.OwnNic)]
    scenario = _changed(own_nic.scenario(), changes)
    return [Check(name, partial(_run_conformance, scenario, name), bool(changes)) for name in names]


def _run_conformance(scenario: Scenario, name: str, out: Path, library: Path) -> None:
    with closing(VerilatedEngine(scenario, library, out, True, 0)) as engine:
        outcome = own_nic.run_on_engine(name, engine, lambda _: None)
    if outcome.verdict is not Verdict.PASS:
        raise AssertionError(f"{outcome.verdict}: {outcome.reason}")


def directed(files: str = "test_*.py", changes: Mapping[str, int] | None = None) -> Iterator[Check]:
    """Every `@scripted` test that runs on Verilator, here on the compiled loop, which is faster."""
    if str(DIRECTED) not in sys.path:
        sys.path.append(str(DIRECTED))
    for path in sorted(DIRECTED.glob(files)):
        for name, test in vars(importlib.import_module(path.stem)).items():
            if name.startswith("test_") and hasattr(test, "scenario"):
                for arguments in _cases(test):
                    if (
                        arguments.pop("engine") == "verilator"
                        and test.scenario.nic.config == CONFIG
                    ):
                        label = f"{name}{list(arguments.values()) or ''}"
                        scenario = _changed(test.scenario, changes)
                        run = partial(_run_directed, scenario, test, arguments)
                        yield Check(label[:120], run, bool(changes))


def _cases(test: Any) -> Iterator[dict[str, Any]]:
    axes = []
    for mark in (mark for mark in test.pytestmark if mark.name == "parametrize"):
        names, values = mark.args
        if isinstance(names, str):
            names, values = [names], [[value] for value in values]
        axes.append([dict(zip(names, row, strict=True)) for row in values])
    for parts in itertools.product(*axes):
        yield {name: value for part in parts for name, value in part.items()}


def _run_directed(
    scenario: Scenario, test: Any, arguments: dict[str, Any], out: Path, library: Path
) -> None:
    with closing(VerilatedEngine(scenario, library, out, True, test.stalls)) as engine:
        script = Script(engine)
        inspect.unwrap(test)(script, **arguments)
        script.end()
