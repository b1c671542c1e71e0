"""The figures that say whether the NIC is fit for an FPGA, each against its target.

    python benchmarks/fpga.py [--out DIR] [PART ...]

Prints tables of docs/performance.md, and exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from targets import Figure, Figures, Run, Runner, each_flow, make_runner

from mrc_driver.config import PRESETS
from mrc_driver.registers import SQ_DOORBELL
from mrc_fpga.synthesis.estimate import estimate

Rows = Iterator[tuple[str, Figure]]
MOST_LUTS = {"100g": 45_000, "800g": 220_000}


@cache
def synthesised(name: str, **changes: int) -> dict[str, Any]:
    return estimate(replace(PRESETS[name], **changes))[0]


def presets(_: Path) -> Rows:
    for name in PRESETS:
        report = synthesised(name)
        others = (
            f"{report['ffs']:,} FFs, {report['block_rams']:g} RAMB36, {report['ultra_rams']} URAM"
        )
        yield name, Figure(f"LUTs, beside {others}", report["luts"], most=MOST_LUTS.get(name))
        yield name, Figure("LUT levels", report["logic_levels"], most=8)


def qps(_: Path) -> Rows:
    few, many = synthesised("100g"), synthesised("100g", qps=4096)
    more_qps = many["config"]["qps"] - few["config"]["qps"]
    state = (many["ram_bits"] - few["ram_bits"]) / 8 / more_qps
    yield "100g", Figure("State per QP", state, " B", most=768)
    growth = 100 * (many["luts"] / few["luts"] - 1)
    yield "100g", Figure("More LUTs with 4,096 QPs than with 1,024", growth, "%", most=10)
    yield "100g", Figure("LUT levels with 4,096 QPs", many["logic_levels"], most=8)


def ecp5(_: Path) -> Rows:
    report, _ = estimate(PRESETS["tiny"], "ecp5", seeds=(1, 2, 3))
    others = f"{report['ffs']:,} FFs, {report['block_rams']:g} DP16KD"
    yield "tiny", Figure(f"LUT4s, beside {others}", report["luts"])
    for route in report["routes"]:
        yield "tiny", Figure(f"Routed, seed {route['seed']}", route["fmax_mhz"], " MHz", 80)


def small_writes(run: Run, _: Runner) -> Figures:
    rate = run.flow["completed"] / (run.flow["finish_us"] - run.flow["start_us"])
    yield Figure("Completed per second, first doorbell to last completion", rate, " million", 30)
    yield Figure("Resends and timeouts", run.flow["retransmits"] + run.counter("timeouts"), most=0)


def latency(run: Run, _: Runner) -> Figures:
    def first(host: int, kind: str, **fields: int) -> int:
        with (run.out / f"host{host}.trace.jsonl").open() as lines:
            wanted = ({"kind": kind} | fields).items()
            return int(next(r["cycle"] for r in map(json.loads, lines) if wanted <= r.items()))

    there = first(0, "tx") - first(0, "reg_write", addr=SQ_DOORBELL.offset)
    back = first(1, "dma_write") - first(1, "rx")
    what = f"Doorbell to wire, {there}, plus wire to memory, {back}"
    yield Figure(what, there + back, " cycles", most=100)


RATES = {
    "slow_host": each_flow(99),
    "two_way": each_flow(97),
    "small_writes": small_writes,
    "latency": latency,
    "qps_4096": each_flow(95),
    "rate_1600g": each_flow(95),
    "one_qp_1600g": each_flow(),
}


def rate(name: str, out: Path) -> Rows:
    runner = make_runner(["run", "--engine", "rtl", "--check"], out)
    for figure in RATES[name](runner(name), runner):
        yield name, figure


PARTS: dict[str, Callable[[Path], Rows]] = {
    **{name: partial(rate, name) for name in RATES},
    **{part.__name__: part for part in (presets, qps, ecp5)},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--out", type=Path, default=Path("out/fpga"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    print("| Of | Figure | Measured | Target |\n|---|---|---|---|")
    missed = False
    for part in arguments.parts or PARTS:
        for name, figure in PARTS[part](arguments.out):
            print(f"| `{name}` | {figure.cells()} |", flush=True)
            missed |= not figure.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
