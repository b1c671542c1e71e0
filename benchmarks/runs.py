"""Runs an example scenario through the command line, and reads its result."""

from __future__ import annotations

import json
import subprocess
import sys
import tomllib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import mean

from figures import Figure, Figures

EXAMPLES = Path(__file__).parent.parent / "examples"
_MEANT_TO_FAIL = ("blackout", "dead_peer", "probe_storm")
_EXPECTED = {
    "min_steady_gbps": ("Rate, {share:.1%} of the wire limit", " Gb/s"),
    "max_finish_us": ("Last flow ends", " us"),
    **dict.fromkeys(("max_retransmits", "max_total_retransmits"), ("Resends", "")),
}


class Run:
    def __init__(self, name: str, out: Path) -> None:
        self.out = out
        self.result = result = json.loads((out / "result.json").read_text())
        self.flows = result["flows"] + [flow for job in result["jobs"] for flow in job["flows"]]
        self.flow = self.flows[0]
        self.steady: float = self.flow["steady_gbps"]
        self.limit: float = self.flow["wire_limit_gbps"]
        faults = tomllib.loads((EXAMPLES / f"{name}.toml").read_text()).get("fault", [{}])
        self.fault_at = faults[0].get("at_us", 0)
        self.healed_at = self.fault_at + faults[0].get("for_us", 0)

    def bins(self, values: list[float], start_us: float, end_us: float) -> list[float]:
        width = self.result["bin_us"]
        return values[int(start_us // width) : int(end_us // width)]

    def rate(self, start_us: float, end_us: float) -> float:
        return mean(self.bins(self.flow["gbps_by_bin"], start_us, end_us))

    def through_t1(self, start_us: float, end_us: float) -> list[float]:
        (counts,) = self.result["t1_packets"].values()
        return self.bins(counts, start_us, end_us)

    @property
    def sending_until(self) -> float:
        """The end of the last bin in which there was still data to fill the ports."""
        return float(self.flow["finish_us"] - 40)

    def counter(self, name: str) -> int:
        return sum(host["counters"][name] for host in self.result["hosts"])


Runner = Callable[..., Run]
"""Takes an example's name, and then any `KEY=VALUE` to set in it."""


def expected(run: Run, _: Runner) -> Figures:
    """The targets that the scenario itself holds."""
    for found in run.result["expect"]:
        what, unit = _EXPECTED[found["key"]]
        side = "least" if found["key"].startswith("min") else "most"
        what = what.format(share=found["measured"] / run.limit)
        yield Figure(what, found["measured"], unit, **{side: found["limit"]})


def make_runner(verb: list[str], folder: Path) -> Runner:
    @cache
    def runner(name: str, *changes: str) -> Run:
        scenario, out = EXAMPLES / f"{name}.toml", folder / ",".join((name, *changes))
        command = [sys.executable, "-m", "mrc_cli", *verb, scenario, "--out", out]
        command += [f"--set={change}" for change in changes]
        done = subprocess.run(command, capture_output=True, text=True)
        # Status 1 may only be a missed expectation, which `expected` shows.
        run = Run(name, out) if done.returncode in (0, 1) else None
        if not run or any(f["status"] != "SUCCESS" for f in run.flows) != (name in _MEANT_TO_FAIL):
            sys.exit(f"{name} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
        if run.result["errors"]:
            sys.exit(f"{name}: {run.result['errors'][0]}")
        return run

    return runner
