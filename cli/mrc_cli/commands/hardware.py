"""From the RTL to files for an FPGA."""

from __future__ import annotations

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from mrc_cli.common import (
    BAD_INPUT,
    FAILED,
    AsJson,
    Out,
    Preset,
    Settings,
    chosen_config,
    one_message,
    print_json,
    stop,
)

_MOST_SEED = (1 << 31) - 1
UltraRam = Annotated[
    bool, typer.Option("--ultra-ram", help="Mark tables of 4,096 rows or more for UltraRAM.")
]


class Board(StrEnum):
    ecpix5 = "ecpix5"
    u55c = "u55c"


def verilog(
    preset: Preset = "800g",
    settings: Settings = None,
    prefix: Annotated[
        str, typer.Option(metavar="NAME", help="Put NAME before every module's name.")
    ] = "",
    ultra_ram: UltraRam = False,
    prove: Annotated[
        bool, typer.Option("--prove", help="First prove the text equal to Amaranth's netlist.")
    ] = False,
    out: Out = Path("out/verilog"),
    as_json: AsJson = False,
) -> None:
    """Write mrc_nic.v, with a C header, SystemRDL, constraints, a FuseSoC core and a page."""
    with one_message():
        from mrc_cli.display import Activity
        from mrc_fpga import export
        from mrc_fpga.errors import NotEquivalent
        from mrc_sim.outputs import make_folder

        config = chosen_config(preset, settings)
        export.top_name(prefix)
        make_folder(out)
        try:
            with Activity() as activity:
                activity.announce("Exporting and proving" if prove else "Exporting")
                text = export.verilog(config, prefix, ultra_ram=ultra_ram, proved=prove)
                files = export.write_files(config, text, out, prefix)
        except NotEquivalent as error:
            stop(f"{error}; nothing was written", FAILED)
        if as_json:
            print_json({"config": vars(config), "files": files, "proved": prove})
            return
        if prove:
            print("Proved every module equivalent to Amaranth's netlist")
        for first, second in zip(files[::2], files[1::2], strict=True):
            print(f"Wrote {first} and {second}")


def build(
    board: Annotated[Board, typer.Option(case_sensitive=False, help="The board.")],
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="ecpix5: nextpnr's seed. Left out: 1.")
    ] = None,
    out: Out = Path("out/build"),
    as_json: AsJson = False,
) -> None:
    """Build a bitstream for the ECPIX-5, or write a Vivado project's files for the Alveo U55C."""
    with one_message():
        from mrc_cli.display import Activity
        from mrc_fpga.boards.build import build_ecpix5, write_u55c
        from mrc_fpga.boards.trellis import TimingError
        from mrc_sim.outputs import make_folder

        if seed is not None and board is not Board.ecpix5:
            stop(f"--seed is for ecpix5: Vivado places and routes {board}", BAD_INPUT)
        if seed is not None and not 1 <= seed <= _MOST_SEED:
            stop(f"--seed must be from 1 to {_MOST_SEED}, not {seed}", BAD_INPUT)
        make_folder(out)
        try:
            with Activity() as activity:
                if board is Board.ecpix5:
                    built = build_ecpix5(out, seed or 1, activity.announce)
                else:
                    built = write_u55c(out, activity.announce)
        except TimingError as error:
            stop(error, FAILED)
        if as_json:
            print_json({"board": board, **built})
        elif board is Board.ecpix5:
            _show_bitstream(built)
        else:
            print(f"Wrote the files of a Vivado project to {out}, and no bitstream.")
            print("This design has never been built. To try:")
            print(f"  vivado -mode batch -source {shlex.quote(str(built['script']))}")


def _show_bitstream(built: dict[str, Any]) -> None:
    for name, title in {"luts": "LUT4s", "ffs": "registers", "block_rams": "block RAMs"}.items():
        print("{used:,} of {available:,} {0}".format(title, **built["resources"][name]))
    for name, clock in built["clocks"].items():
        print("{0}: {fmax_mhz:.1f} MHz, of {needed_mhz:.1f} needed".format(name, **clock))
    print(f"Wrote {built['bitstream']}")


COMMANDS = (verilog, build)
