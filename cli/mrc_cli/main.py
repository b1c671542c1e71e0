"""The `mrc` command."""

import io
import sys
from typing import Annotated

import typer

from mrc_cli.commands import (
    checks,
    conform,
    hardware,
    libmrc,
    newcomer,
    serve,
    simulation,
    synthesis,
)

app = typer.Typer(
    help="An open NIC for MRC: generate its Verilog, simulate it, check it against the model.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (hardware, simulation, serve, libmrc, checks, conform, synthesis, newcomer):
    for command in group.COMMANDS:
        app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"mrc-nic {version('mrc-nic')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None: ...


def main() -> None:
    # Users' text may hold what the terminal's encoding cannot.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="mrc")
