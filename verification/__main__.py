"""The commands of docs/results/verification.md."""

from __future__ import annotations

import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from mrc_cli.common import BAD_INPUT, FAILED, Out, one_message, stop
from mrc_driver.config import PRESETS
from mrc_sim.captures import check_capture
from mrc_sim.lockstep import Mismatch
from mrc_sim.outputs import CAPTURE, make_folder
from mrc_sim.runner import simulate
from mrc_sim.scenario import parse_scenario
from verification import cases, churn, cover, crowds, mutation, regression, suite

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

Seeds = Annotated[int, typer.Option(min=1, max=1_000_000, help="How many.")]
First = Annotated[int, typer.Option(min=0, help="The first seed.")]
Build = Annotated[str | None, typer.Option(help="Use only this build, such as tiny.")]
Jobs = Annotated[int, typer.Option(min=1, help="Processes.")]
CORES = os.cpu_count() or 1


class Kind(StrEnum):
    EXERCISE = "exercise"
    CROWD = "crowd"
    CHURN = "churn"


_DRAW: dict[Kind, Callable[[int, str | None], cases.Case]] = {
    Kind.EXERCISE: cases.draw,
    Kind.CROWD: crowds.draw,
    Kind.CHURN: churn.draw,
}


def _check_build(build: str | None) -> None:
    if build not in (None, *cases.builds()):
        stop(f"--build takes one of {', '.join(cases.builds())}, not {build!r}", BAD_INPUT)


def _conclude(counts: Counter[str]) -> None:
    failures = counts.pop("failures", 0)
    figures = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())
    print(f"{'FAILED' if failures else 'OK'}: {failures} failures; {figures}")
    raise typer.Exit(FAILED if failures else 0)


@app.command()
def regress(
    seeds: Seeds = 1100,
    only: Annotated[Kind | None, typer.Option(help="Run this kind of case on every seed.")] = None,
    first: First = 0,
    build: Build = None,
    jobs: Jobs = CORES,
    out: Out = Path("out/regress"),
) -> None:
    """Random builds, traffic, faults, stalls, resets and register writes, in lockstep.

    Every tenth seed also draws a crowd, and connections that come and go.
    """
    _check_build(build)
    with one_message():
        kinds = [only] if only else list(Kind)
        if build not in (None, *PRESETS):
            if only not in (None, Kind.EXERCISE):
                stop(f"--only {only} runs on presets, not on {build}", BAD_INPUT)
            kinds = [Kind.EXERCISE]
        drawn = [
            _DRAW[kind](seed, build)
            for seed in range(first, first + seeds)
            for kind in kinds
            if only or kind is Kind.EXERCISE or seed % 10 == 0
        ]
        _conclude(regression.regress(drawn, out, jobs))


@app.command()
def bad_frames(
    seeds: Seeds = 90,
    first: First = 0,
    build: Build = None,
    jobs: Jobs = CORES,
    out: Out = Path("out/bad-frames"),
) -> None:
    """The same bench, with bad frames as nearly all of its stimulus."""
    _check_build(build)
    with one_message():
        drawn = [cases.bad_frames(seed, build) for seed in range(first, first + seeds)]
        _conclude(regression.regress(drawn, out, jobs))


@app.command()
def replay(case: Path, out: Out = Path("out/replay")) -> None:
    """Run a saved case again."""
    with one_message():
        loaded = cases.Case.load(case)
        make_folder(out)
        try:
            counts = regression.run_case(loaded, out)
        except (Mismatch, AssertionError) as error:
            stop(error, FAILED)
        _conclude(counts)


@app.command()
def coverage(
    seeds: Annotated[int, typer.Option(min=0, help="Random cases among the checks.")] = 60,
    out: Out = Path("out/coverage"),
) -> None:
    """Measure the test plan, the Verilog's lines and toggles, and the model's branches."""
    with one_message():
        make_folder(out)
        checks = [*suite.soaks(), *suite.suite(seeds)]
        others = [*suite.other_builds(), *suite.released_traces()]
        met = cover.report(cover.measure(checks, others, out))
    print(f"What was missed is listed in {out}")
    raise typer.Exit(0 if met else FAILED)


@app.command()
def mutate(
    mutants: Annotated[int, typer.Option(min=1, max=2000, help="How many.")] = 220,
    seed: Annotated[int, typer.Option(min=0, help="Of the choice of mutants.")] = 2,
    seeds: Annotated[int, typer.Option(min=0, help="Random cases among the checks.")] = 100,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the last run's survivors and new checks.")
    ] = False,
    stored: Annotated[
        bool, typer.Option("--stored", help="Score the last run's results again.")
    ] = False,
    banked: Annotated[
        bool, typer.Option("--banked", help="Give `tiny` two banks and 128-bit buses.")
    ] = False,
    out: Out = Path("out/mutate"),
) -> None:
    """Plant faults in the exported Verilog of `tiny`, and count those that the checks catch."""
    with one_message():
        make_folder(out)
        if not stored:
            changes = suite.BANKED if banked else {}
            config = suite.CONFIG.with_settings({name: str(x) for name, x in changes.items()})
            mutation.measure(config, suite.suite(seeds, changes), mutants, seed, out, resume)
        met = mutation.report(mutation.load(out))
    raise typer.Exit(0 if met else FAILED)


@app.command()
def prove(
    names: Annotated[list[str] | None, typer.Argument(help="Left out: all.")] = None,
    depth: Annotated[int | None, typer.Option(min=1, help="Instead of each one's own.")] = None,
    out: Out = Path("out/prove"),
) -> None:
    """Run the formal proofs, and the covers which show that they are not empty."""
    from verification.formal import solver
    from verification.formal.proofs import PROOFS

    if unknown := set(names or ()) - set(PROOFS):
        stop(f"there is no proof {unknown.pop()!r}; choose from {', '.join(PROOFS)}", BAD_INPUT)
    failures = 0
    with one_message():
        for name in names or PROOFS:
            began = sum(os.times()[:4])
            claim, failure = solver.prove(PROOFS[name], out / name, depth)
            how = "by induction" if claim.induction else f"for {depth or claim.depth} cycles"
            verdict = f"FAILED in {failure} (see {out / name})" if failure else f"holds {how}"
            print(
                f"{name}: {claim.says}: {verdict}; {sum(os.times()[:4]) - began:.0f} s", flush=True
            )
            failures += bool(failure)
    raise typer.Exit(FAILED if failures else 0)


@app.command()
def check_speed() -> None:
    """Time `mrc check` on a lossy capture of 4 KiB packets."""
    flow = {"src": 0, "dst": 1, "bytes": 1 << 20, "count": 40, "qps": 4}
    scenario = parse_scenario({"fabric": {"loss": 0.01, "jitter_ns": 500}, "flow": [flow]})
    with one_message(), tempfile.TemporaryDirectory(prefix="mrc-") as folder:
        simulate(scenario, Path(folder), pcap=True)
        began = time.process_time()
        with check_capture(Path(folder, CAPTURE)) as report:
            rate = report.frames / (time.process_time() - began)
    print(f"{report.frames:,} frames at {rate:,.0f} a second; {report.violation_count} violations")
    raise typer.Exit(FAILED if report.violation_count else 0)


if __name__ == "__main__":
    app(prog_name="python -m verification")
