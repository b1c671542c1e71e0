"""The `mrc` command. Each subcommand imports what it needs, so that `--help` is quick."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

app = typer.Typer(
    help="An open NIC for MRC: generate its Verilog, simulate it, check it against the model.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Simulator(StrEnum):
    verilator = "verilator"
    icarus = "icarus"


class Engine(StrEnum):
    golden = "golden"
    rtl = "rtl"


Out = Annotated[Path, typer.Option(metavar="DIR", help="The output folder.", readable=False)]


def _stop(message: object, status: int) -> NoReturn:
    print(f"mrc: {message}", file=sys.stderr)
    raise typer.Exit(status)


@contextmanager
def _one_message() -> Iterator[None]:
    """Turn what can go wrong into a message and an exit status."""
    from mrc_driver.config import ConfigError
    from mrc_sim.errors import InputError, Violation

    try:
        yield
    except (InputError, ConfigError) as error:
        _stop(error, BAD_INPUT)
    except Violation as error:
        _stop(error, FAILED)
    except BrokenPipeError:
        raise
    except OSError as error:
        _stop(f"{error.filename}: {error.strerror}" if error.filename else error, BAD_INPUT)
    except KeyboardInterrupt:
        _stop("interrupted", INTERRUPTED)


@app.command()
def verilog(
    preset: Annotated[str, typer.Option(help="tiny, 100g, 200g, 400g or 800g.")] = "800g",
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="Change a parameter, such as planes, data_width, qps, mpr, evs or trace.",
        ),
    ] = None,
    out: Out = Path("out/verilog"),
) -> None:
    """Write mrc_nic.v and mrc_nic_regs.h."""
    with _one_message():
        from mrc_cli.display import Activity
        from mrc_driver import config
        from mrc_sim.outputs import make_folder

        for setting in settings or ():
            if "=" not in setting:
                _stop(f"--set takes NAME=VALUE, not {setting!r}", BAD_INPUT)
        changes = dict(setting.split("=", 1) for setting in settings or ())
        chosen = config.preset(preset).with_settings(changes)
        make_folder(out)
        with Activity() as activity:
            activity.announce("Exporting")
            from mrc_fpga.export import export

            export(chosen, out)
        print(f"Wrote {out / 'mrc_nic.v'} and {out / 'mrc_nic_regs.h'}")


@app.command()
def cosim(
    scenario: Annotated[
        Path | None, typer.Argument(help="A TOML file. Left out: a built-in lossy scenario.")
    ] = None,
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
) -> None:
    """Run the RTL under cocotb, in lockstep with the golden model."""
    with _one_message():
        from mrc_cli.display import Activity, show_result
        from mrc_sim.scenario import default_scenario, load_scenario

        if not 0 <= stalls <= 1:
            _stop(f"--stalls must be from 0 to 1, not {stalls}", BAD_INPUT)
        loaded = load_scenario(scenario) if scenario else default_scenario()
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
        show_result(result, out)
    raise typer.Exit(0 if result.ok else FAILED)


@app.command()
def diff(trace: Annotated[Path, typer.Argument(help="A hostN.trace.jsonl file.")]) -> None:
    """Check a stored trace against the golden model, with no simulator."""
    with _one_message():
        from mrc_cli.display import Activity
        from mrc_sim.lockstep import Mismatch, TraceError, check_file

        try:
            with Activity() as activity:
                events = check_file(trace, progress=activity.checked)
        except Mismatch as mismatch:
            print(mismatch)
            raise typer.Exit(FAILED) from None
        except TraceError as error:
            _stop(error, BAD_INPUT)
        print(f"OK: {events:,} events checked, 0 mismatches")


@app.command()
def run(
    scenario: Annotated[Path, typer.Argument(help="A TOML file.")],
    engine: Annotated[
        Engine, typer.Option(case_sensitive=False, help="What the NICs are.")
    ] = Engine.golden,
    check: Annotated[
        bool, typer.Option("--check", help="Check the RTL in lockstep while it runs.")
    ] = False,
    pcap: Annotated[bool, typer.Option("--pcap", help="Write wire.pcapng.")] = False,
    out: Out = Path("out/run"),
) -> None:
    """Simulate a scenario quickly, on the golden model or with the Verilog as its rtl_hosts."""
    with _one_message():
        from mrc_cli.display import Activity, show_result
        from mrc_sim.runner import simulate
        from mrc_sim.scenario import load_scenario

        if check and engine is not Engine.rtl:
            _stop("--check needs --engine rtl: golden NICs are what it checks against", BAD_INPUT)
        loaded = load_scenario(scenario)
        with Activity() as activity:
            if engine is Engine.rtl:
                from mrc_sim.verilated import simulate_rtl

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
        show_result(result, out)
        if engine is Engine.rtl and not check:
            print("The RTL was not checked in lockstep: use --check, or `mrc diff` on its traces")
    raise typer.Exit(0 if result.ok else FAILED)


@app.command()
def sweep(
    scenario: Annotated[Path, typer.Argument(help="A TOML file.")],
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
) -> None:
    """Run a scenario over a grid of values and seeds, into a CSV file and plots."""
    with _one_message():
        from mrc_cli.display import Activity, show_sweep
        from mrc_sim import sweep as sweeps

        if jobs is not None and (jobs < 1 or scheduler is not None):
            _stop("--jobs must be at least 1, and does not go with --scheduler", BAD_INPUT)
        grid = sweeps.read_grid(scenario, settings or (), seeds)
        with Activity() as activity:
            rows, kept = sweeps.sweep(
                grid, out, jobs=jobs, scheduler=scheduler, on_progress=activity.swept
            )
        ok = show_sweep([row["status"] for row in rows], kept)
        print(f"Wrote {out / sweeps.CSV} and {out / sweeps.PAGE}")
    raise typer.Exit(0 if ok else FAILED)


def main() -> None:
    app(prog_name="mrc")
