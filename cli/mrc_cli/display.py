"""What the commands show: progress on stderr, and a summary on stdout."""

from __future__ import annotations

import sys
import time
from collections import Counter
from pathlib import Path
from typing import Self

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mrc_sim.result import SUCCESS, FlowResult, Progress, Result

_PLAIN_EVERY_S = 5
_MOST_ROWS = 20
_WIDEST_TABLE = 120
_DATA = {True: Text("ok", "green"), False: Text("WRONG", "red"), None: Text("unchecked")}


def _console(*, stderr: bool = False) -> Console:
    # Paths and messages hold users' text, which must never be read as markup.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


class Activity:
    """A bar on a terminal; elsewhere a line for each step, and one every few seconds."""

    def __init__(self) -> None:
        console = _console(stderr=True)
        self._plain = not console.is_interactive
        self._last_line = time.monotonic()
        self._bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TimeElapsedColumn(),
            console=console,
            transient=True,
        )
        self._task = self._bar.add_task("", total=None)

    def __enter__(self) -> Self:
        if not self._plain:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._plain:
            self._bar.stop()

    def announce(self, step: str) -> None:
        self._bar.update(self._task, description=step)
        if self._plain:
            self._line(step)

    def simulated(self, progress: Progress) -> None:
        text = f"{progress.sim_time_us:,.1f} us simulated, {progress.done:.0%} of the data"
        self._update(text, progress.done)

    def checked(self, share: float) -> None:
        self._update(f"{share:.0%} of the file checked", share)

    def swept(self, done: int, total: int) -> None:
        self._update(f"{done:,} of {total:,} points", done / total)

    def tested(self, done: int, total: int) -> None:
        self._update(f"{done} of {total} tests", done / total)

    def _update(self, text: str, share: float) -> None:
        self._bar.update(self._task, description=text, total=1, completed=min(share, 0.999))
        if self._plain and time.monotonic() - self._last_line >= _PLAIN_EVERY_S:
            self._line(text)

    def _line(self, text: str) -> None:
        self._last_line = time.monotonic()
        print(text, file=sys.stderr, flush=True)


def _table(flows: list[FlowResult]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in ("flow", "status", "data"):
        table.add_column(name, no_wrap=True)
    for name in ("done", "Gb/s", "steady", "packets", "resent", "lost"):
        table.add_column(name, justify="right", no_wrap=True)
    table.add_column("limited by", no_wrap=True)
    for flow in flows:
        shares = flow.limited_by or {}
        cause = max(shares, key=shares.__getitem__, default=None)
        table.add_row(
            f"{flow.src} > {flow.dst}",
            Text(flow.status, "green" if flow.status == SUCCESS else "red"),
            _DATA[flow.data_ok],
            f"{flow.completed:,}",
            f"{flow.goodput_gbps:.2f}",
            f"{flow.steady_gbps:.2f}",
            *(f"{count:,}" for count in (flow.packets, flow.retransmits, flow.data_lost)),
            f"{cause} {shares[cause]:.0%}" if cause else "",
        )
    return table


def show_result(result: Result, out: Path) -> None:
    console, flows = _console(), [flow for _, flow in result.worst_first()[:_MOST_ROWS]]
    # Wrapped lines are better than digits cut off to fit a narrow window.
    console.width = max(console.width, _WIDEST_TABLE)
    console.print(_table(flows))
    if more := len(result.all_flows) - len(flows):
        console.print(f"and {more:,} more flows, none slower")
    for job in result.jobs:
        console.print(f"job {job.name}: {job.status} after {job.completion_us:,.1f} us")
    for error in result.errors[:_MOST_ROWS]:
        console.print(f"\n{error}", soft_wrap=True)
    for finding in result.findings():
        console.print(f"\n{finding}", soft_wrap=True)

    facts = [f"{result.sim_time_us:,.1f} us simulated in {result.wall_s:.1f} s"]
    facts += [f"{count:,} {what}" for what, count in result.fabric.items() if count]
    if result.events_checked or result.mismatches:
        found = "1 mismatch" if result.mismatches else "0 mismatches"
        facts += [f"{result.events_checked:,} events checked", found]
    verdict = Text("OK", "bold green") if result.ok else Text("FAILED", "bold red")
    console.print(Text.assemble("\n", verdict, ": ", ", ".join(facts)), soft_wrap=True)
    console.print(f"Results are in {out}", soft_wrap=True)


def show_sweep(statuses: list[str], kept: int, ok: bool) -> None:
    counts = Counter(statuses)
    facts = [f"{len(statuses):,} points", *(f"{n:,} {status}" for status, n in counts.items())]
    facts += [f"{kept:,} kept from an earlier run"] if kept else []
    verdict = Text("OK", "bold green") if ok else Text("FAILED", "bold red")
    _console().print(Text.assemble(verdict, ": ", ", ".join(facts)), soft_wrap=True)
