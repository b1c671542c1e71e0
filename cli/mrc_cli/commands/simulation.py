"""Running scenarios."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from mrc_cli.common import BAD_INPUT, FAILED, AsJson, Out, one_message, print_json, stop
from mrc_cli.examples import complete_scenario, scenario_path

_SCENARIO = "A TOML file, or the name of one of `mrc examples`."
ScenarioFile = Annotated[Path, typer.Argument(help=_SCENARIO, autocompletion=complete_scenario)]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a scenario's key: fabric.loss=0.01"),
]


class Simulator(StrEnum):
    verilator = "verilator"
    icarus = "icarus"


class Engine(StrEnum):
    golden = "golden"
    rtl = "rtl"


EngineChoice = Annotated[Engine, typer.Option(case_sensitive=False, help="What the NICs are.")]
Check = Annotated[bool, typer.Option("--check", help="Check the RTL in lockstep while it runs.")]


def runs_rtl(engine: Engine, check: bool) -> bool:
    if check and engine is not Engine.rtl:
        stop("--check needs --engine rtl: golden NICs are what it checks against", BAD_INPUT)
    return engine is Engine.rtl


def cosim(
    scenario: Annotated[
        Path | None,
        typer.Argument(
            help=f"{_SCENARIO} Left out: a built-in lossy one.", autocompletion=complete_scenario
        ),
    ] = None,
    settings: Overrides = None,
    sim: Annotated[
        Simulator, typer.Option(case_sensitive=False, help="The simulator.")
    ] = Simulator.verilator,
    verilog: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Your own edit of a `--set trace=true` export."),
    ] = None,
    waves: Annotated[bool, typer.Option("--waves", help="Write a waveform file.")] = False,
    stalls: Annotated[
        float, typer.Option(metavar="SHARE", help="Stall this share of the beats on every bus.")
    ] = 0,
    stock_models: Annotated[
        bool,
        typer.Option("--stock-models", help="Use cocotbext-axi's own, slower bus models."),
    ] = False,
    out: Out = Path("out/cosim"),
    as_json: AsJson = False,
) -> None:
    """Run the RTL under cocotb, in lockstep with the golden model."""
    with one_message():
        from mrc_cli.display import Activity, show_result
        from mrc_sim.scenario import default_scenario, load_scenario

        if not 0 <= stalls <= 1:
            stop(f"--stalls must be from 0 to 1, not {stalls}", BAD_INPUT)
        if scenario:
            loaded = load_scenario(scenario_path(scenario), settings or ())
        else:
            loaded = default_scenario(settings or ())
        from mrc_cocotb.cosim import cosimulate

        with Activity() as activity:
            result = cosimulate(
                loaded,
                out,
                simulator=sim.value,
                verilog=verilog,
                waves=waves,
                stalls=stalls,
                stock=stock_models,
                announce=activity.announce,
                on_progress=activity.simulated,
            )
        print(result.to_json()) if as_json else show_result(result, out)
    raise typer.Exit(0 if result.ok else FAILED)


def run(
    scenario: ScenarioFile,
    settings: Overrides = None,
    engine: EngineChoice = Engine.golden,
    check: Check = False,
    pcap: Annotated[bool, typer.Option("--pcap", help="Write wire.pcapng.")] = False,
    out: Out = Path("out/run"),
    as_json: AsJson = False,
) -> None:
    """Simulate a scenario quickly, on the golden model or with the Verilog as its rtl_hosts."""
    with one_message():
        from mrc_cli.display import Activity, show_result
        from mrc_sim.runner import simulate, simulate_rtl
        from mrc_sim.scenario import load_scenario

        rtl = runs_rtl(engine, check)
        loaded = load_scenario(scenario_path(scenario), settings or ())
        with Activity() as activity:
            if rtl:
                result = simulate_rtl(
                    loaded,
                    out,
                    check=check,
                    pcap=pcap,
                    announce=activity.announce,
                    on_progress=activity.simulated,
                )
            else:
                result = simulate(loaded, out, pcap=pcap, on_progress=activity.simulated)
        print(result.to_json()) if as_json else show_result(result, out)
        if rtl and not check and not as_json:
            print("The RTL was not checked in lockstep: use --check, or `mrc diff` on its traces")
    raise typer.Exit(0 if result.ok else FAILED)


def sweep(
    scenario: ScenarioFile,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE,...", help="One axis of the grid: fabric.loss=0,0.01"
        ),
    ] = None,
    seeds: Annotated[
        str | None, typer.Option(metavar="LIST", help="Such as 1-5,9. Left out: the scenario's.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Local processes. Left out: one per core.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler instead.")
    ] = None,
    out: Out = Path("out/sweep"),
    as_json: AsJson = False,
) -> None:
    """Run a scenario over a grid of values and seeds, into a CSV file and plots."""
    with one_message():
        from mrc_cli.display import Activity, show_sweep
        from mrc_sim import sweep as sweeps
        from mrc_sim.result import SUCCESS

        if jobs is not None and (jobs < 1 or scheduler is not None):
            stop("--jobs must be at least 1, and does not go with --scheduler", BAD_INPUT)
        grid = sweeps.read_grid(scenario_path(scenario), settings or (), seeds)
        with Activity() as activity:
            rows, kept = sweeps.sweep(
                grid, out, jobs=jobs, scheduler=scheduler, on_progress=activity.swept
            )
        statuses = [row["status"] for row in rows]
        ok = set(statuses) == {SUCCESS}
        if as_json:
            print_json({"ok": ok, "points": rows})
        else:
            show_sweep(statuses, kept, ok)
            print(f"Wrote {out / sweeps.CSV} and {out / sweeps.PAGE}")
    raise typer.Exit(0 if ok else FAILED)


COMMANDS = (cosim, run, sweep)
