"""Serving NICs to other processes."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from mrc_cli.commands.simulation import Engine, Overrides
from mrc_cli.common import BAD_INPUT, FAILED, AsJson, Out, one_message, stop
from mrc_cli.examples import complete_scenario, scenario_path


def _announce(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def serve(
    scenario: Annotated[
        Path | None,
        typer.Argument(
            help="A TOML file, or the name of one of `mrc examples`. Left out: two tiny NICs.",
            autocompletion=complete_scenario,
        ),
    ] = None,
    settings: Overrides = None,
    engine: Annotated[
        Engine, typer.Option(case_sensitive=False, help="What the NICs are.")
    ] = Engine.golden,
    check: Annotated[
        bool, typer.Option("--check", help="Check the RTL in lockstep while it runs.")
    ] = False,
    socket: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Left out: $MRC_SERVER, or else the user's default."),
    ] = None,
    pcap: Annotated[bool, typer.Option(help="Write wire.pcapng.")] = True,
    out: Out = Path("out/serve"),
    as_json: AsJson = False,
) -> None:
    """Keep NICs running for C and Python programs, as mrc0, mrc1 and so on, until Ctrl-C."""
    with one_message():
        from mrc_cli.display import show_result
        from mrc_driver.served.line import server_path
        from mrc_sim.live import serving
        from mrc_sim.scenario.load import load_served

        if check and engine is not Engine.rtl:
            stop("--check needs --engine rtl: golden NICs are what it checks against", BAD_INPUT)
        loaded = load_served(scenario and scenario_path(scenario), settings or ())
        if loaded.flow or loaded.job:
            _announce("The scenario's flows and jobs are not run: the clients make the traffic")
        result = serving.serve(
            loaded,
            socket or server_path(),
            out,
            rtl=engine is Engine.rtl,
            check=check,
            pcap=pcap,
            announce=_announce,
        )
        print(result.to_json()) if as_json else show_result(result, out)
    raise typer.Exit(0 if result.ok else FAILED)


COMMANDS = (serve,)
