"""Testing a design against the specification."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from mrc_cli.commands.simulation import Simulator
from mrc_cli.common import BAD_INPUT, FAILED, AsJson, Out, one_message, print_json, stop


def conform(
    sources: Annotated[
        list[Path] | None,
        typer.Argument(help="Your Verilog files. Left out: this NIC, preset tiny.", readable=False),
    ] = None,
    top: Annotated[str | None, typer.Option(metavar="MODULE", help="Your top module.")] = None,
    adapter: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The Python file with your Adapter.", readable=False),
    ] = None,
    attach: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PLANE=INTERFACE", help="Test the adapter's peer through Linux interfaces."
        ),
    ] = None,
    sim: Annotated[
        Simulator, typer.Option(case_sensitive=False, help="The simulator.")
    ] = Simulator.verilator,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TESTS", help="A role, a clause, or a name with wildcards. May be repeated."
        ),
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="Name the tests, and run none.")] = False,
    hang_after: Annotated[
        float,
        typer.Option(metavar="SECONDS", help="Fail a test in which your simulator stands still."),
    ] = 120,
    out: Out = Path("out/conform"),
    as_json: AsJson = False,
) -> None:
    """Run the black-box conformance suite on any MRC design."""
    with one_message():
        from mrc_cli.display import Activity
        from mrc_cocotb.conform import cases, report, runner, targets

        chosen = cases.select(only or ())
        if listing:
            rows = [{"name": c.name, "clause": c.clause, "role": c.role} for c in chosen]
            if as_json:
                return print_json({"version": report.VERSION, "tests": rows})
            return print(*("{clause:9}{role}  {name}".format(**row) for row in rows), sep="\n")
        if not hang_after > 0:
            stop(f"--hang-after must be above 0, not {hang_after:g}", BAD_INPUT)
        given = {"Verilog files": sources, "--top": top, "--adapter": adapter}
        if attach:
            if sources or top or not adapter:
                stop("--attach needs --adapter, and takes no Verilog files or --top", BAD_INPUT)
            open_target = partial(targets.peer_on_interfaces, attach=attach, adapter=adapter)
        elif sources and top and adapter:
            open_target = partial(
                targets.users_design, sources=sources, top=top, adapter=adapter, hang_s=hang_after
            )
        elif any(given.values()):
            missing = " and ".join(name for name, value in given.items() if not value)
            stop(f"a design of your own also needs {missing}", BAD_INPUT)
        else:
            open_target = partial(targets.own_rtl)
        folder = report.prepare(out)
        with Activity() as activity, open_target(sim.value, folder, activity.announce) as target:
            found = runner.run_suite(target, chosen, folder, activity.tested)
        print_json(found.as_json()) if as_json else print(*found.lines(out), sep="\n")
    if not found.counts["pass"] and not found.counts["fail"]:
        stop("nothing was judged: every chosen test was skipped or inconclusive", FAILED)
    raise typer.Exit(FAILED if found.counts["fail"] else 0)


COMMANDS = (conform,)
