"""Experiments in which something breaks."""

from __future__ import annotations

from functools import partial
from statistics import mean

from cluster import plots
from cluster.lab import (
    Figure,
    Figures,
    Lab,
    Tables,
    as_rc,
    busy_until_us,
    load,
    rate,
    rc_name,
    timeline,
)
from mrc_sim.result import Result
from mrc_sim.scenario import parse_scenario, transfers
from mrc_sim.scenario.timing import wire_limit_gbps

_LOSS_PERCENT = (0, 0.1, 0.5, 1, 2, 5)
_SETTLING_US = 400
_TIME, _RATE = "Time, us", "Goodput, Gb/s"


def loss(lab: Lab) -> Figures:
    tables, series = load("loss"), {}
    # PFC cannot help against random loss, and would only lengthen the timeout.
    variants = {"MRC, 1 QP": tables, rc_name(8): as_rc(tables, 8, pfc=False)}
    for n, (name, variant) in enumerate(variants.items()):
        rates = []
        for percent in _LOSS_PERCENT:
            fabric = variant["fabric"] | {"loss": percent / 100}
            (flow,) = lab.run(f"loss_{n}_{percent}", variant | {"fabric": fabric}).all_flows
            rates.append(flow.steady_gbps)
            yield Figure(f"{name}: steady at {percent}% loss", flow.steady_gbps, " Gb/s")
        series[name] = _LOSS_PERCENT, rates
    axes = "Frames lost, %", "Steady rate, Gb/s"
    plots.lines(lab.plots / "loss", "Random loss at 8 x 100 Gb/s", *axes, series, marker="o")


def _all_reduce(name: str, title: str, lab: Lab) -> Figures:
    tables = load(name)
    scenario = parse_scenario(tables)
    healthy = lab.run(f"{name}_healthy", tables | {"fault": []})
    hit = lab.run(name, tables, may_fail=True)
    posted = sum(flow.qps * flow.count for flow, *_ in transfers(scenario))
    completed = sum(flow.completed for flow in hit.all_flows)
    yield Figure("Completions failed or missing", posted - completed, most=0)
    yield Figure("Slower by", 100 * (hit.sim_time_us / healthy.sim_time_us - 1), "%", most=5)
    yield Figure("That is", hit.sim_time_us - healthy.sim_time_us, " us")
    yield Figure("Data packets lost", sum(flow.data_lost for flow in hit.all_flows))
    series = {
        label: timeline(result, result.sim_time_us)
        for label, result in (("With the faults", hit), ("Healthy", healthy))
    }
    spans = [span for fault in scenario.fault for span in fault.spans_us()]
    plots.lines(lab.plots / name, title, _TIME, "Goodput of all hosts, Gb/s", series, faults=spans)


flaps = partial(_all_reduce, "flaps", "Links flap during all-reduce")
reboots = partial(_all_reduce, "reboots", "Four T1s reboot during all-reduce")


def _recovery_us(result: Result, at_us: float, gbps: float) -> float:
    """From the fault to the end of the last bin below that rate."""
    bins = zip(*timeline(result, busy_until_us(result)), strict=True)
    low = [time + result.bin_us / 2 for time, seen in bins if time > at_us and seen < gbps]
    return max(low, default=at_us) - at_us


def gray(lab: Lab) -> Figures:
    tables = load("gray")
    at_us, result = tables["fault"][0]["at_us"], lab.run("gray", tables)
    flows, before = result.all_flows, rate(result, 30, at_us)
    times, rates = timeline(result, busy_until_us(result))
    yield Figure(
        "QPs that lost a packet", 100 * sum(f.data_lost > 0 for f in flows) / len(flows), "%"
    )
    yield Figure("Data packets lost", sum(flow.data_lost for flow in flows))
    lowest = min(gbps for time, gbps in zip(times, rates, strict=True) if time > at_us)
    yield Figure("Lowest rate, of before", 100 * lowest / before, "%")
    yield Figure("Back above 99% for good after", _recovery_us(result, at_us, 0.99 * before), " us")
    (counts,) = result.t1_packets.values()
    usual = mean(counts[3 : int(at_us // result.bin_us)])
    busy = [time for time, count in zip(times, counts, strict=False) if count > usual / 4]
    yield Figure(
        "The T1 gets under a quarter of its load after", busy[-1] + result.bin_us / 2 - at_us, " us"
    )
    series = {
        "Goodput of all flows": (times, [100 * gbps / before for gbps in rates]),
        "Data sent towards the gray T1": (times, [100 * n / usual for n in counts[: len(times)]]),
    }
    y = "% of before the fault"
    plots.lines(lab.plots / "gray", "A gray T1", _TIME, y, series, faults=[(at_us, None)])


def port(lab: Lab) -> Figures:
    tables = load("port")
    at_us, result = tables["fault"][0]["at_us"], lab.run("port", tables)
    until_us = busy_until_us(result)
    share = 100 * rate(result, at_us + 100, until_us) / rate(result, 30, at_us)
    yield Figure("Rate from 100 us after the fault, of before", share, "%", least=85)
    series = {"MRC, 1 QP": timeline(result, until_us)}
    title = "One port of eight is lost"
    plots.lines(lab.plots / "port", title, _TIME, _RATE, series, faults=[(at_us, None)])


def planes(lab: Lab) -> Figures:
    tables = load("planes")
    at_us, (flow,), lefts = tables["fault"][0]["at_us"], tables["flow"], range(1, 9)
    plane_gbps = wire_limit_gbps(parse_scenario(tables)) / 8
    slow = {"kind": "slow", "target": "plane:0", "gbps": 50, "at_us": at_us}
    cases: dict[str, list[tuple[float, list[Tables]]]] = {
        "Whole planes lost": [
            (left, [{"target": f"plane:{plane}", "at_us": at_us} for plane in range(left, 8)])
            for left in lefts
        ],
        "Five faults at once": [(6, tables["fault"])],
        "One plane at half rate": [(7.5, [slow])],
    }
    series = {}
    for case, (name, points) in enumerate(cases.items()):
        rates = []
        for left, faults in points:
            # About the same time at every rate, for the fewest packets.
            flows = [flow | {"count": round(4 + 8 * left)}]
            result = lab.run(f"planes_{case}_{left}", tables | {"fault": faults, "flow": flows})
            rates.append(rate(result, at_us + _SETTLING_US, busy_until_us(result)))
            what = f"{name}, {left} left: of their wire limit"
            yield Figure(what, 100 * rates[-1] / left / plane_gbps, "%")
            if case == 0 and left <= 3:
                yield Figure(
                    "Above 80% of that for good after",
                    _recovery_us(result, at_us, 0.8 * rates[-1]),
                    " us",
                )
        series[name] = [left for left, _ in points], rates
    limit = lefts, [left * plane_gbps for left in lefts]
    title = "Rate against planes left"
    plots.lines(lab.plots / "planes", title, "Planes left", _RATE, series, marker="o", limit=limit)
