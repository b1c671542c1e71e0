"""Checking what a NIC did."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from mrc_cli.common import BAD_INPUT, FAILED, one_message, stop


def diff(trace: Annotated[Path, typer.Argument(help="A hostN.trace.jsonl file.")]) -> None:
    """Check a stored trace against the golden model, with no simulator."""
    with one_message():
        from mrc_cli.display import Activity
        from mrc_sim.lockstep import Mismatch, TraceError, check_file

        try:
            with Activity() as activity:
                events = check_file(trace, progress=activity.checked)
        except Mismatch as mismatch:
            print(mismatch)
            raise typer.Exit(FAILED) from None
        except TraceError as error:
            stop(error, BAD_INPUT)
        print(f"OK: {events:,} events checked, 0 mismatches")


COMMANDS = (diff,)
