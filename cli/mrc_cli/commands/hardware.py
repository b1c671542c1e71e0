"""From the RTL to files for an FPGA."""

from __future__ import annotations

from pathlib import Path

from mrc_cli.common import Out, Preset, Settings, chosen_config, one_message


def verilog(
    preset: Preset = "800g", settings: Settings = None, out: Out = Path("out/verilog")
) -> None:
    """Write mrc_nic.v and mrc_nic_regs.h."""
    with one_message():
        from mrc_cli.display import Activity
        from mrc_sim.outputs import make_folder

        config = chosen_config(preset, settings)
        make_folder(out)
        with Activity() as activity:
            activity.announce("Exporting")
            from mrc_fpga.export import export

            export(config, out)
        print(f"Wrote {out / 'mrc_nic.v'} and {out / 'mrc_nic_regs.h'}")


COMMANDS = (verilog,)
