"""Serving NICs to other processes."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from mrc_cli.commands.simulation import Check, Engine, EngineChoice, Overrides, runs_rtl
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
    engine: EngineChoice = Engine.golden,
    check: Check = False,
    socket: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Left out: $MRC_SERVER, or else the user's default."),
    ] = None,
    attach: Annotated[
        list[str] | None,
        typer.Option(metavar="PLANE=INTERFACE", help="Serve one NIC, on Linux interfaces."),
    ] = None,
    vfio: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Serve the card at this PCI address.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(metavar="IP", help="The address of that one NIC.")
    ] = None,
    gateway: Annotated[
        list[str] | None, typer.Option(metavar="PLANE=IP", help="A plane's router.")
    ] = None,
    mac: Annotated[
        list[str] | None, typer.Option(metavar="PLANE=MAC", help="A plane's MAC address.")
    ] = None,
    vlan: Annotated[
        list[str] | None, typer.Option(metavar="PLANE=ID", help="A plane's VLAN.")
    ] = None,
    tap: Annotated[
        list[str] | None,
        typer.Option(metavar="PLANE=NAME", help="A TAP device for the frames that are not MRC."),
    ] = None,
    pcap: Annotated[bool, typer.Option(help="Write wire.pcapng.")] = True,
    out: Out = Path("out/serve"),
    as_json: AsJson = False,
) -> None:
    """Keep NICs running for C and Python programs, as mrc0, mrc1 and so on, until Ctrl-C."""
    with one_message():
        from mrc_cli.display import show_result
        from mrc_driver.served.line import server_path
        from mrc_driver.vfio.device import VfioDevice
        from mrc_sim.live import serving
        from mrc_sim.live.attached import attached_world
        from mrc_sim.live.card import serve_card
        from mrc_sim.live.simulated import SimulatedWorld
        from mrc_sim.live.site import Site
        from mrc_sim.scenario.load import load_served

        rtl = runs_rtl(engine, check)
        loaded = load_served(scenario and scenario_path(scenario), settings or ())
        if loaded.flow or loaded.job:
            _announce("The scenario's flows and jobs are not run: the clients make the traffic")
        if loaded.expect.model_fields_set:
            _announce("The scenario's [expect] is not checked: it is about its flows")
        path, placing = socket or server_path(), (gateway or (), mac or (), vlan or (), tap or ())
        read_site = partial(Site.read, loaded, address, *placing)
        make_world: serving.MakeWorld = SimulatedWorld
        if vfio and (attach or rtl):
            stop("--vfio serves a card, so it takes neither --attach nor --engine", BAD_INPUT)
        if vfio:
            return serve_card(partial(VfioDevice, vfio), loaded, read_site, path, _announce)
        if attach:
            make_world = attached_world(loaded, attach, read_site, rtl=rtl)
        elif address or any(placing):
            stop("--address, --gateway, --mac, --vlan and --tap need --attach or --vfio", BAD_INPUT)
        result = serving.serve(
            loaded,
            path,
            out,
            rtl=rtl,
            check=check,
            pcap=pcap,
            make_world=make_world,
            announce=_announce,
        )
        print(result.to_json()) if as_json else show_result(result, out)
    raise typer.Exit(0 if result.ok else FAILED)


COMMANDS = (serve,)
