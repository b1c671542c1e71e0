"""From the RTL to files for an FPGA."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from mrc_cli.common import BAD_INPUT, Out, one_message, stop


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
    with one_message():
        from mrc_cli.display import Activity
        from mrc_driver import config
        from mrc_sim.outputs import make_folder

        for setting in settings or ():
            if "=" not in setting:
                stop(f"--set takes NAME=VALUE, not {setting!r}", BAD_INPUT)
        changes = dict(setting.split("=", 1) for setting in settings or ())
        chosen = config.preset(preset).with_settings(changes)
        make_folder(out)
        with Activity() as activity:
            activity.announce("Exporting")
            from mrc_fpga.export import export

            export(chosen, out)
        print(f"Wrote {out / 'mrc_nic.v'} and {out / 'mrc_nic_regs.h'}")


COMMANDS = (verilog,)
