"""The `mrc` command."""

import typer

from mrc_cli.commands import checks, hardware, simulation, synthesis

app = typer.Typer(
    help="An open NIC for MRC: generate its Verilog, simulate it, check it against the model.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (hardware, simulation, checks, synthesis):
    for command in group.COMMANDS:
        app.command()(command)


def main() -> None:
    app(prog_name="mrc")
