"""Area and timing."""

from __future__ import annotations

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from mrc_cli.commands.hardware import UltraRam
from mrc_cli.common import (
    BAD_INPUT,
    AsJson,
    Out,
    Preset,
    Settings,
    chosen_config,
    one_message,
    print_json,
    stop,
)

_MOST_SEEDS = 16
_PATHS_SHOWN = 10


class Family(StrEnum):
    xcup = "xcup"
    ecp5 = "ecp5"


def synth(
    preset: Preset = "800g",
    settings: Settings = None,
    family: Annotated[
        Family, typer.Option(case_sensitive=False, help="UltraScale+, or ECP5.")
    ] = Family.xcup,
    seeds: Annotated[
        int | None,
        typer.Option(metavar="N", help="ECP5: place and route with seeds 1 to N. Left out: 1."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Programs run at once. Left out: one per core.")
    ] = None,
    ultra_ram: UltraRam = False,
    out: Out = Path("out/synth"),
    as_json: AsJson = False,
) -> None:
    """Estimate area and depth with Yosys. For ECP5, also place and route."""
    with one_message():
        from mrc_cli.display import Activity
        from mrc_fpga.cache import write_atomically
        from mrc_fpga.synthesis.estimate import estimate
        from mrc_sim.outputs import make_folder

        config = chosen_config(preset, settings)
        if seeds is None:
            seeds = int(family is Family.ecp5)
        if seeds and family is not Family.ecp5:
            stop("--seeds needs --family ecp5: no open tool routes UltraScale+", BAD_INPUT)
        if ultra_ram and family is not Family.xcup:
            stop("--ultra-ram needs --family xcup: an ECP5 has no UltraRAM", BAD_INPUT)
        if not 0 <= seeds <= _MOST_SEEDS:
            stop(f"--seeds must be from 0 to {_MOST_SEEDS}, not {seeds}", BAD_INPUT)
        if jobs is not None and jobs < 1:
            stop(f"--jobs must be at least 1, not {jobs}", BAD_INPUT)
        make_folder(out)
        with Activity() as activity:
            report, logs = estimate(
                config,
                family,
                seeds=range(1, seeds + 1),
                jobs=jobs,
                ultra_ram=ultra_ram,
                announce=activity.announce,
            )
        files = {out / f"nextpnr_{seed}.log": log for seed, log in logs.items()}
        write_atomically({**files, out / "synth.json": json.dumps(report, indent=1) + "\n"})
        for stale in set(out.glob("nextpnr_[0-9]*.log")) - set(files):
            stale.unlink()
        if as_json:
            print_json(report)
        else:
            _show(report)
            print(f"Wrote {out / 'synth.json'}")


def _show(report: dict[str, Any]) -> None:
    from mrc_fpga.synthesis.families import FAMILIES

    family = FAMILIES[report["family"]]
    columns = {"luts": "LUTs", "ffs": "FFs", "block_rams": family.block_ram}
    columns |= {"ultra_rams": "URAM", "dsps": "DSP"}
    print(f"{'block':<24}", *(f"{title:>9}" for title in columns.values()))
    for row in (*report["blocks"], report):
        name = row.get("name", "total")
        name += f" x {row['instances']}" if row.get("instances", 1) > 1 else ""
        print(f"{name:<24}", *(f"{row[key]:>9,g}" for key in columns))
    print("\nThe deepest paths, in LUT levels:")
    for path in report["paths"][:_PATHS_SHOWN]:
        print(f"{path['levels']:>3}  {' > '.join([path['start'], *path['via'], path['end']])}")
    print("\nThe deepest paths from a RAM's output, which is slower than a register's:")
    for path in report["after_rams"][:_PATHS_SHOWN]:
        print("{levels:>3}  {ram} ({kind} RAM) > {end}".format(**path))
    print("\nThe largest fan-outs, in pins:")
    for net in report["fan_outs"][:_PATHS_SHOWN]:
        print("{loads:>7,}  {net}".format(**net))
    print(
        f"\nEstimate by {report['tool']} for {family.title}: {report['luts']:,} LUTs,"
        f" {report['ram_bits']:,} bits of RAM, {report['logic_levels']} levels"
    )
    for route in report.get("routes", ()):
        ends = f"{route['critical_path'][0]} > {route['critical_path'][-1]}"
        print(
            f"Routed on {report['device']}, seed {route['seed']}: {route['fmax_mhz']} MHz, {ends}"
        )


COMMANDS = (synth,)
