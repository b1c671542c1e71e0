"""Checking what a NIC did."""

from __future__ import annotations

import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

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


class DmaLength(StrEnum):
    message = "message"
    packet = "packet"
    either = "either"


class Spdcid(StrEnum):
    requestor = "requestor"
    responder = "responder"
    either = "either"


def diff(
    trace: Annotated[Path, typer.Argument(help="A hostN.trace.jsonl file.")],
    other: Annotated[
        Path | None, typer.Argument(help="A second trace, to compare with instead of the model.")
    ] = None,
    ignore_cycles: Annotated[
        bool, typer.Option("--ignore-cycles", help="With two traces: let their cycles differ.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check a stored trace against the golden model, or against another trace."""
    with one_message():
        from mrc_cli.display import Activity
        from mrc_sim.lockstep import Mismatch, TraceError, check_file, compare_files

        if ignore_cycles and not other:
            stop("--ignore-cycles needs two traces", BAD_INPUT)
        try:
            with Activity() as activity:
                if other:
                    events = compare_files(
                        trace, other, ignore_cycles=ignore_cycles, progress=activity.checked
                    )
                else:
                    events = check_file(trace, progress=activity.checked)
        except Mismatch as mismatch:
            print_json({"ok": False, "mismatch": str(mismatch)}) if as_json else print(mismatch)
            raise typer.Exit(FAILED) from None
        except TraceError as error:
            stop(error, BAD_INPUT)
        if as_json:
            return print_json({"ok": True, "events": events})
        print(f"OK: {events:,} events {'compared' if other else 'checked'}, 0 mismatches")


def check(
    capture: Annotated[Path, typer.Argument(help="A pcap or pcapng file, gzipped or not.")],
    as_json: AsJson = False,
    dialect: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="default, spec or dpdk. The other options override it."),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 if the verdict is inconclusive, too.")
    ] = False,
    udp_port: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="May be repeated. Left out: 4791 and 4971."),
    ] = None,
    trimmed_dscp: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="Of trimmed packets; may be repeated. Left out: 44 and 46."),
    ] = None,
    mpr: Annotated[
        int | None,
        typer.Option(metavar="PACKETS", help="The PSN window. Left out: as SACKs say, or 4096."),
    ] = None,
    ev_swap: Annotated[
        bool, typer.Option("--ev-swap", help="EV[31:16] is the source port, not the flow label.")
    ] = False,
    bitmap_reversed: Annotated[
        bool, typer.Option("--bitmap-reversed", help="A SACK's bitmap starts at its top bit.")
    ] = False,
    dma_length: Annotated[
        DmaLength | None,
        typer.Option(case_sensitive=False, help="What a RETH's length is of. Left out: either."),
    ] = None,
    spdcid: Annotated[
        Spdcid, typer.Option(case_sensitive=False, help="Whose QP spdcid is.")
    ] = Spdcid.either,
    p_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Require this P_Key in control packets.")
    ] = None,
    complete: Annotated[
        bool | None,
        typer.Option(
            "--complete/--partial",
            show_default=False,
            help="Whether the capture has all packets of its QPs. Left out: judged from it.",
        ),
    ] = None,
) -> None:
    """Check a capture of any MRC implementation against the specification."""
    with one_message():
        from mrc_cli.capture_report import show_report
        from mrc_cli.display import Activity
        from mrc_driver import DIALECTS
        from mrc_sim.captures import Readings, check_capture

        if dialect is not None and (dialect := dialect.strip().lower()) not in DIALECTS:
            stop(f"--dialect takes one of {', '.join(DIALECTS)}, not {dialect!r}", BAD_INPUT)
        try:
            key = None if p_key is None else int(p_key, 0)
        except ValueError:
            stop(f"--p-key takes a number such as 0xFFFF, not {p_key!r}", BAD_INPUT)
        for option, values, low, high in (
            ("--udp-port", udp_port or (), 1, 0xFFFF),
            ("--trimmed-dscp", trimmed_dscp or (), 0, 63),
            ("--mpr", (mpr,), 128, 4096),
            ("--p-key", (key,), 0, 0xFFFF),
        ):
            for value in values:
                if value is not None and not low <= value <= high:
                    stop(f"{option} must be from {low} to {high}, not {value}", BAD_INPUT)
        base = Readings.of(dialect) if dialect else Readings()
        readings = replace(
            base,
            udp_ports=tuple(udp_port or base.udp_ports),
            trimmed_dscps=tuple(trimmed_dscp or base.trimmed_dscps),
            ev_swap=ev_swap or base.ev_swap,
            bitmap_reversed=bitmap_reversed,
            dma_length=dma_length.value if dma_length else base.dma_length,
            spdcid=spdcid.value,
            p_key=key,
            mpr=mpr,
            complete=complete,
        )
        with Activity() as activity:
            report = check_capture(capture, readings, activity.checked)
        with report:
            report.write_json(sys.stdout) if as_json else show_report(report)
    failed = report.verdict != "ok" if strict else report.violation_count
    raise typer.Exit(FAILED if failed else 0)


def dissector(out: Out = Path("out/dissector")) -> None:
    """Write mrc.lua, a dissector for Wireshark and tshark."""
    with one_message():
        from importlib.resources import files

        _write(out / "mrc.lua", (files("mrc_sim.captures") / "mrc.lua").read_text())


def monitor(
    preset: Preset = "800g", settings: Settings = None, out: Out = Path("out/verilog")
) -> None:
    """Write mrc_trace_monitor.v, with which your own Verilog bench writes a trace."""
    with one_message():
        from mrc_sim.lockstep.monitor import FILE_NAME, monitor_verilog

        _write(out / FILE_NAME, monitor_verilog(chosen_config(preset, settings)))


def _write(path: Path, text: str) -> None:
    from mrc_fpga.cache import write_atomically
    from mrc_sim.outputs import make_folder

    make_folder(path.parent)
    write_atomically({path: text})
    print(f"Wrote {path}")


COMMANDS = (diff, check, dissector, monitor)
