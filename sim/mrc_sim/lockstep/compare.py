"""Two traces against each other, record by record."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from mrc_sim.lockstep.checker import Mismatch
from mrc_sim.lockstep.trace_file import STALL_FIELDS, Record, TraceError, TraceReader
from mrc_sim.lockstep.wording import RECENT_RECORDS, excerpt, first_unequal, summary


def _first_difference(a: Record, b: Record, ignored: set[str]) -> tuple[str, object, object] | None:
    for name in ("kind", *a, *b):
        ours, theirs = a.get(name), b.get(name)
        if ours == theirs or name in ignored:
            continue
        if isinstance(ours, bytes) and isinstance(theirs, bytes):
            at = first_unequal(ours, theirs)
            if at is None:
                return "length of data", len(ours), len(theirs)
            return f"data from byte {at}", excerpt(ours, at), excerpt(theirs, at)
        return name, ours, theirs
    return None


def compare_files(
    first: Path,
    second: Path,
    *,
    ignore_cycles: bool = False,
    progress: Callable[[float], None] = lambda _: None,
) -> int:
    """Raise `Mismatch` at the first difference, or return the number of events in each."""
    ignored = {"n", "crc", "unknown", *STALL_FIELDS} | ({"cycle"} if ignore_cycles else set())
    with closing(TraceReader(first)) as a, closing(TraceReader(second)) as b:

        def differ(where: str, found: tuple[str, object, object], *context: str) -> Mismatch:
            lines = [f"The traces differ in {found[0]} {where}"]
            lines += [f"  {first}: {found[1]}", f"  {second}: {found[2]}", *context]
            return Mismatch("\n".join(lines))

        config, other = a.header(), b.header()
        if found := _first_difference(asdict(config), asdict(other), set()):
            raise differ("of their config", found)
        recent: deque[Record] = deque(maxlen=RECENT_RECORDS)
        count = 0
        # Each ends with its end record, so neither can run out before a difference shows.
        for ours, theirs in zip(a.records(config), b.records(config), strict=True):
            if found := _first_difference(ours, theirs, ignored):
                where = f"at cycle {ours['cycle']} (lines {a.line} and {b.line})"
                title = "The events before it, and then the one from each:"
                raise differ(where, found, title, *map(summary, (*recent, ours, theirs)))
            recent.append(ours)
            count += 1
            if count % 4096 == 0:
                progress(a.share_read)
        if damage := a.damage or b.damage:
            raise TraceError(damage)
        return count
