"""The figures that say whether the NIC is fit for an FPGA, each against its target.

    python benchmarks/fpga.py [--out DIR] [NAME ...]

Prints tables of docs/results/performance.md, and exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from figures import Figure, Figures, parse_cases, print_head, print_rows
from runs import Run, Runner, make_runner
from targets import each_flow

from mrc_driver.config import PRESETS
from mrc_driver.registers import SQ_DOORBELL
from mrc_fpga.synthesis.estimate import estimate

MOST_LUTS = {"100g": 42_000, "800g": 200_000, "tiny": 28_000}
MOST_REGISTERS = {"tiny": 25_000}


@cache
def synthesised(name: str, **changes: int) -> dict[str, Any]:
    return estimate(replace(PRESETS[name], **changes))[0]


def presets(_: Path) -> Figures:
    for name in PRESETS:
        report = synthesised(name)
        others = "{ffs:,} FFs, {block_rams:g} RAMB36, {ultra_rams} URAM".format(**report)
        yield Figure(f"`{name}`: LUTs, beside {others}", report["luts"], most=MOST_LUTS.get(name))
        if name in MOST_REGISTERS:
            yield Figure(f"`{name}`: registers", report["ffs"], most=MOST_REGISTERS[name])
        yield Figure(f"`{name}`: LUT levels", report["logic_levels"], most=8)


def qps(_: Path) -> Figures:
    few, many = synthesised("100g"), synthesised("100g", qps=4096)
    more_qps = many["config"]["qps"] - few["config"]["qps"]
    state = (many["ram_bits"] - few["ram_bits"]) / 8 / more_qps
    yield Figure("State per QP", state, " B", most=896)
    growth = 100 * (many["luts"] / few["luts"] - 1)
    yield Figure("More LUTs with 4,096 QPs than with 1,024", growth, "%", most=10)
    yield Figure("LUT levels with 4,096 QPs", many["logic_levels"], most=8)
    most = synthesised("100g", qps=16384)
    yield Figure("LUT levels with 16,384 QPs", most["logic_levels"], most=8)


def ecp5(_: Path) -> Figures:
    report, _ = estimate(PRESETS["tiny"], "ecp5", seeds=(1,))
    others = f"{report['ffs']:,} FFs, {report['block_rams']:g} DP16KD"
    yield Figure(f"LUT4s, beside {others}", report["luts"])
    for route in report["routes"]:
        yield Figure(f"Routed, seed {route['seed']}", route["fmax_mhz"], " MHz", 80)


def small_writes(run: Run, _: Runner) -> Figures:
    rate = run.flow["completed"] / (run.flow["finish_us"] - run.flow["start_us"])
    yield Figure("Completed per second, first doorbell to last completion", rate, " million", 60)
    yield Figure("Resends and timeouts", run.flow["retransmits"] + run.counter("timeouts"), most=0)


def latency(run: Run, _: Runner) -> Figures:
    def first(host: int, kind: str, **fields: int) -> int:
        with (run.out / f"host{host}.trace.jsonl").open() as lines:
            wanted = ({"kind": kind} | fields).items()
            return int(next(r["cycle"] for r in map(json.loads, lines) if wanted <= r.items()))

    there = first(0, "tx") - first(0, "reg_write", addr=SQ_DOORBELL.offset)
    back = first(1, "dma_write") - first(1, "rx")
    what = f"Doorbell to wire, {there}, plus wire to memory, {back}"
    yield Figure(what, there + back, " cycles", most=110)


RATES = {
    "slow_host": each_flow(99),
    "two_way": each_flow(97),
    "small_writes": small_writes,
    "latency": latency,
    "qps_4096": each_flow(95),
    "rate_1600g": each_flow(95),
    "one_qp_1600g": each_flow(98),
}


def rate(name: str, out: Path) -> Figures:
    runner = make_runner(["run", "--engine", "rtl", "--check"], out)
    return RATES[name](runner(name), runner)


CASES: dict[str, Callable[[Path], Figures]] = {
    **{name: partial(rate, name) for name in RATES},
    "presets": presets,
    "qps": qps,
    "ecp5": ecp5,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/fpga"))
    arguments = parse_cases(parser, CASES)
    print_head("Case")
    met = [print_rows(name, CASES[name](arguments.out)) for name in arguments.names]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
