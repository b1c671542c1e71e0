"""Running variants of an experiment's scenario, and the figures taken from them."""

from __future__ import annotations

import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from statistics import mean
from typing import Any

import figures

from mrc_sim.result import Result
from mrc_sim.runner import simulate
from mrc_sim.scenario import Scenario, parse_scenario

ROOT = Path(__file__).parents[2]
Tables = dict[str, Any]


class Figure(figures.Figure):
    def measured(self) -> str:
        return f"{round(self.value, 1):g}"


Figures = Iterator[Figure]


class RunFailed(Exception):
    """A run from which no figure can be taken."""


class Lab:
    def __init__(self, out: Path, plots: Path) -> None:
        self.out, self.plots = out, plots
        self._done: dict[Scenario, Result] = {}

    def run(self, label: str, tables: Mapping[str, Any], *, may_fail: bool = False) -> Result:
        """Wrong data is never allowed."""
        scenario = parse_scenario(tables)
        if scenario in self._done:
            return self._done[scenario]
        result = simulate(scenario, self.out / label)
        print(f"{label}: {result.wall_s:.0f} s", file=sys.stderr, flush=True)
        if result.errors or not (result.ok or may_fail):
            raise RunFailed(f"the run failed: see {self.out / label / 'result.json'}")
        self._done[scenario] = result
        return result


def load(name: str) -> Tables:
    return tomllib.loads((ROOT / "examples" / "experiments" / f"{name}.toml").read_text())


def as_rc(tables: Tables, qps: int, *, pfc: bool = True) -> Tables:
    """The same jobs on the baseline."""
    return tables | {
        "nic": tables["nic"] | {"transport": "rc"},
        "fabric": tables["fabric"] | {"routing": "ecmp", "trimming": False, "pfc": pfc},
        "job": [job | {"qps": qps} for job in tables["job"]],
    }


def rc_name(qps: int) -> str:
    return f"RC, {qps} QP{'s' * (qps > 1)}"


def total_gbps(result: Result) -> list[float]:
    """Of all flows, by bin."""
    bins = zip_longest(*(flow.gbps_by_bin for flow in result.all_flows), fillvalue=0.0)
    return [sum(rates) for rates in bins]


def rate(result: Result, start_us: float, end_us: float) -> float:
    return mean(total_gbps(result)[int(start_us // result.bin_us) : int(end_us // result.bin_us)])


def busy_until_us(result: Result) -> float:
    """Until then, every flow still had data to fill its ports."""
    return min(flow.finish_us for flow in result.all_flows) - 40


def timeline(result: Result, until_us: float) -> tuple[Sequence[float], Sequence[float]]:
    rates = total_gbps(result)[: int(until_us // result.bin_us)]
    return [(n + 0.5) * result.bin_us for n in range(len(rates))], rates
