"""Experiments on a healthy fabric."""

from __future__ import annotations

import json
import subprocess
import sys
from statistics import mean

from cluster import plots
from cluster.lab import ROOT, Figure, Figures, Lab, RunFailed, as_rc, load, rc_name

_VICTIM_SEEDS = (1, 2, 3, 4)


def srv6(lab: Lab) -> Figures:
    out = lab.out / "srv6"
    arguments = ["run", str(ROOT / "examples" / "srv6.toml"), "--engine", "rtl", "--out", str(out)]
    done = subprocess.run([sys.executable, "-m", "mrc_cli", *arguments], stdout=sys.stderr)
    if done.returncode:
        raise RunFailed(f"mrc run ended with status {done.returncode}")
    (flow,) = json.loads((out / "result.json").read_text())["flows"]
    yield Figure("One QP on the RTL, steady", flow["steady_gbps"], " Gb/s", least=760)


def permutation(lab: Lab) -> Figures:
    tables, series = load("permutation"), {}
    variants = {"MRC, 1 QP": tables} | {rc_name(qps): as_rc(tables, qps) for qps in (1, 16)}
    variants["MRC on ECMP"] = tables | {"fabric": tables["fabric"] | {"routing": "ecmp"}}
    for n, (name, variant) in enumerate(variants.items()):
        flows = lab.run(f"permutation_{n}", variant).all_flows
        shares = sorted(100 * flow.goodput_gbps / flow.wire_limit_gbps for flow in flows)
        series[name] = range(1, len(shares) + 1), shares
        yield Figure(f"{name}: slowest flow, of the wire limit", shares[0], "%", None if n else 85)
        yield Figure(f"{name}: mean", mean(shares), "%")
    axes = "Flows, slowest first", "Goodput, % of the wire limit"
    plots.lines(lab.plots / "permutation", "Permutation on 64 hosts", *axes, series, marker=".")


def victim(lab: Lab) -> Figures:
    """Over several seeds, because RC's result depends on which paths its QPs draw."""
    tables, series = load("victim"), {}
    variants = {"MRC, 1 QP": tables} | {rc_name(qps): as_rc(tables, qps) for qps in (1, 8)}
    variants[f"{rc_name(8)}, no PFC"] = as_rc(tables, 8, pfc=False)
    for n, (name, variant) in enumerate(variants.items()):
        shares = []
        for seed in _VICTIM_SEEDS:
            both = variant | {"seed": seed}
            alone = lab.run(f"victim_{n}_{seed}_alone", both | {"job": variant["job"][:1]})
            beside = lab.run(f"victim_{n}_{seed}", both)
            shares.append(100 * alone.jobs[0].completion_us / beside.jobs[0].completion_us)
        series[name] = shares
        yield Figure(f"{name}: victim's rate, of alone, worst", min(shares), "%", None if n else 95)
        yield Figure(f"{name}: mean", mean(shares), "%")
    seeds = [f"Seed {seed}" for seed in _VICTIM_SEEDS]
    y = "Victim's rate, % of running alone"
    plots.bars(lab.plots / "victim", "A flow beside a 7:1 incast", y, seeds, series)


def two_jobs(lab: Lab) -> Figures:
    tables = load("two_jobs")
    variants = {"MRC, 1 QP": tables} | {rc_name(qps): as_rc(tables, qps) for qps in (1, 16)}
    series: dict[str, list[float]] = {name: [] for name in variants}
    for n, (name, variant) in enumerate(variants.items()):
        together = lab.run(f"two_jobs_{n}", variant).jobs
        for table, job in zip(variant["job"], together, strict=True):
            (alone,) = lab.run(f"two_jobs_{n}_{job.name}", variant | {"job": [table]}).jobs
            series[name] += [alone.completion_us, job.completion_us]
            slower = 100 * (job.completion_us / alone.completion_us - 1)
            what = f"{name}: job {job.name} slower than alone by"
            yield Figure(what, slower, "%", most=None if n else 5)
    groups = [f"Job {job['name']} {how}" for job in tables["job"] for how in ("alone", "together")]
    y = "Completion time, us"
    plots.bars(lab.plots / "two_jobs", "Two all-reduces on one fabric", y, groups, series)
