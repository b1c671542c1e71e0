"""Running a grid. Each result is kept as it comes, so that a sweep can be resumed."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from importlib.resources import files
from pathlib import Path

from mrc_sim import outputs
from mrc_sim.sweep import pools
from mrc_sim.sweep.grid import Grid
from mrc_sim.sweep.point import COLUMNS, ERROR, Row
from mrc_sim.sweep.tables import csv_text, page_text

CSV, PAGE, POINTS = "sweep.csv", "sweep.html", "points"


def sweep(
    grid: Grid,
    out: Path,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> tuple[list[Row], int]:
    """Fill the folder `out`. Returns each point's row, and how many were kept from before."""
    code = _code_digest()
    names = [
        hashlib.sha256(code + point.scenario.model_dump_json().encode()).hexdigest()[:24]
        for point in grid.points
    ]
    with ExitStack() as stack:
        client = None if scheduler is None else stack.enter_context(pools.dask_client(scheduler))
        outputs.make_folder(out)
        outputs.make_folder(out / POINTS)
        for name in (CSV, PAGE):
            (out / name).unlink(missing_ok=True)
        found = {name: row for name in names if (row := _kept(out / POINTS / f"{name}.json"))}
        kept = sum(name in found for name in names)
        left = {n: p.scenario for n, p in zip(names, grid.points, strict=True) if n not in found}
        total = len(found) + len(left)
        on_progress(len(found), total)
        if client is None:
            pool = pools.in_processes(left, jobs or os.cpu_count() or 1)
        else:
            pool = pools.on_dask(left, client)
        for name, row in stack.enter_context(closing(pool)):
            found[name] = row
            if row["status"] != ERROR:
                _write(out / POINTS / f"{name}.json", json.dumps(row))
            on_progress(len(found), total)
    rows = [found[name] for name in names]
    _write(out / CSV, csv_text(grid, rows))
    _write(out / PAGE, page_text(grid, rows))
    return rows, kept


def _code_digest() -> bytes:
    """A result of other code is not resumed."""
    digest = hashlib.sha256()
    for package in ("mrc_driver", "mrc_golden", "mrc_sim"):
        for source in sorted(Path(str(files(package))).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.digest()


def _kept(path: Path) -> Row | None:
    try:
        row = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return row if isinstance(row, dict) and set(row) == set(COLUMNS) else None


def _write(path: Path, text: str) -> None:
    with outputs.atomic(path) as file:
        file.write(text.encode(errors="replace"))
