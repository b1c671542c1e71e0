"""Runs the example scenarios and holds each result against its target.

    python benchmarks/targets.py [--golden | --sim verilator | --sim icarus] [--out DIR] [NAME ...]

Prints the table of docs/results/performance.md, and exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import mean

from cluster_targets import CLUSTER, beside_golden
from figures import Figure, Figures, parse_cases, print_head, print_rows
from runs import Run, Runner, expected, make_runner


def line_rate(run: Run, runner: Runner) -> Figures:
    yield from expected(run, runner)
    planes = run.flow["plane_packets"]
    yield Figure(
        "Busiest plane over the idlest", 100 * (max(planes) / min(planes) - 1), "%", most=2
    )
    yield Figure("EVs used", run.flow["evs_used"], "", 128)


def share_of(baseline: str, least: float) -> Callable[[Run, Runner], Figures]:
    def figures(run: Run, runner: Runner) -> Figures:
        yield Figure(
            "Of the loss-free rate", 100 * run.steady / runner(baseline).steady, "%", least
        )

    return figures


def loss_fixed(run: Run, runner: Runner) -> Figures:
    yield from share_of("line_rate", 85)(run, runner)
    ratio = run.flow["retransmits"] / run.flow["data_lost"]
    yield Figure("Resends per data packet lost", ratio, "", most=1.3)


def hostile(run: Run, _: Runner) -> Figures:
    yield Figure("Messages completed", sum(flow["completed"] for flow in run.flows), "", 96)


def blackout(run: Run, _: Runner) -> Figures:
    gave_up = run.flow["status"] == "RETRY_EXC_ERR"
    yield Figure("RETRY_EXC_ERR after", run.flow["finish_us"] if gave_up else 1e9, " us", most=5000)
    yield Figure("Writes flushed", run.flow["flushed"], "", 3)


def _rate_100_us_on(run: Run, of: float, least: float, what: str) -> Figure:
    rate = run.rate(run.fault_at + 100, run.fault_at + 150)
    return Figure(f"Rate 100 to 150 us after the fault, of {what}", 100 * rate / of, "%", least)


def t1_down(run: Run, _: Runner) -> Figures:
    width = run.result["bin_us"]
    during = run.through_t1(run.fault_at, run.healed_at)
    last = max(n + 1 for n, packets in enumerate(during) if packets)
    yield Figure("No data through the T1 after", last * width, " us", most=60)
    yield _rate_100_us_on(run, run.limit, 90, "the wire limit")
    after = run.through_t1(run.healed_at, run.sending_until)
    back = min((n + 1 for n, packets in enumerate(after) if packets), default=1e9)
    yield Figure("In use again after healing, within", back * width, " us", most=1000)


def t1_gray(run: Run, _: Runner) -> Figures:
    yield _rate_100_us_on(run, run.limit, 90, "the wire limit")
    before = mean(run.through_t1(10, run.fault_at))
    later = mean(run.through_t1(run.fault_at + 200, run.sending_until))
    yield Figure(
        "Its share of the data from 200 us on, of before", 100 * later / before, "%", most=10
    )


def port_down(run: Run, _: Runner) -> Figures:
    yield _rate_100_us_on(run, run.limit * 7 / 8, 95, "7/8 of the wire limit")
    rate = run.rate(run.healed_at + 200, run.sending_until)
    yield Figure(
        "Rate from 200 us after its return, of the wire limit", 100 * rate / run.limit, "%", 97
    )


def incast(run: Run, _: Runner, least: float = 85) -> Figures:
    # All flows are of one size, so the link carried this much from first doorbell to last ACK.
    gbps = len(run.flows) * min(flow["goodput_gbps"] for flow in run.flows)
    yield Figure("Receiver's link busy with new data", 100 * gbps / run.limit, "%", least)


def incast_trimming(run: Run, runner: Runner) -> Figures:
    yield from incast(run, runner, 90)
    rates = [flow["goodput_gbps"] for flow in run.flows]
    yield Figure("Jain's index", mean(rates) ** 2 / mean(rate**2 for rate in rates), "", 0.95)
    yield Figure("Timeouts", run.counter("timeouts"), "", most=0)


def each_flow(least: float | None = None) -> Callable[[Run, Runner], Figures]:
    def figures(run: Run, _: Runner) -> Figures:
        for flow in run.flows:
            rate = f"{flow['src']} > {flow['dst']}: {flow['steady_gbps']:,.1f} Gb/s"
            share = 100 * flow["steady_gbps"] / run.limit
            yield Figure(f"{rate}, of the wire limit", share, "%", least)

    return figures


CASES: dict[str, Callable[[Run, Runner], Figures]] = {
    "line_rate": line_rate,
    "loss_fixed": loss_fixed,
    "jitter": expected,
    "hostile": hostile,
    "blackout": blackout,
    **dict.fromkeys(("ecmp", "structured", "srv6"), expected),
    "loss_0.1": share_of("ecmp", 97),
    "loss_1": share_of("ecmp", 90),
    "t1_down": t1_down,
    "t1_gray": t1_gray,
    "sender_port_down": port_down,
    "receiver_port_down": port_down,
    "plane_down": port_down,
    "incast_trimming": incast_trimming,
    "incast": incast,
    "t1_slow": expected,
    "many_qps": each_flow(),
    "mtu_2048": each_flow(97),
    "mtu_1024": each_flow(70),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--golden", action="store_true", help="run the model alone, with no RTL")
    parser.add_argument("--sim", help="use `mrc cosim` on this simulator, which is slower")
    parser.add_argument("--out", type=Path, default=Path("out/targets"))
    arguments = parse_cases(parser, [*CASES, *CLUSTER])
    verb = (
        ["cosim", "--sim", arguments.sim]
        if arguments.sim
        else ["run", "--engine", "rtl", "--check"]
    )
    golden = make_runner(["run"], arguments.out / "golden")
    runner = golden if arguments.golden else make_runner(verb, arguments.out)

    def figures(name: str) -> Figures:
        if name in CLUSTER and not arguments.golden:
            return beside_golden(name, runner, golden)
        return (CASES | CLUSTER)[name](runner(name), runner)

    print_head("Scenario")
    met = [print_rows(name, figures(name)) for name in arguments.names]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
