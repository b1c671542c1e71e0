"""A sweep's rows as a CSV file and as a page of plots. Users' text stays text in both."""

from __future__ import annotations

import csv
import io
import json
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from statistics import fmean
from typing import Any

from plotly.offline import get_plotlyjs

from mrc_sim.result import SUCCESS
from mrc_sim.sweep.grid import Grid, shown
from mrc_sim.sweep.point import COLUMNS, MISSED, Row

_PLOTS = {
    "goodput_gbps": "Mean goodput of the flows, Gb/s",
    "slowest_gbps": "Goodput of the slowest flow, Gb/s",
    "sim_time_us": "Time until all flows ended, us",
    "retransmits": "Packets resent",
}
_SCRIPT = """
for (const figure of JSON.parse(document.getElementById("figures").textContent))
  Plotly.newPlot(document.body.appendChild(document.createElement("div")), figure.data,
    figure.layout, {responsive: true, displaylogo: false, showSendToCloud: false});
"""


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _cell(value: object) -> str:
    """A spreadsheet takes some text for a formula, unless an apostrophe comes first."""
    text = shown(value)
    risky = not _is_number(value) and text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if risky else text


def csv_text(grid: Grid, rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*grid.keys, "seed", *COLUMNS])
    for point, row in zip(grid.points, rows, strict=True):
        cells = [*point.values, point.scenario.seed, *(row.get(name, "") for name in COLUMNS)]
        writer.writerow(map(_cell, cells))
    return text.getvalue()


def _figure(grid: Grid, rows: Sequence[Row], column: str) -> dict[str, Any]:
    """The first key against `column`, with a line for each mix of the other keys."""
    across = [(*point.values, point.scenario.seed)[0] for point in grid.points]
    numeric = all(map(_is_number, across))
    lines: defaultdict[str, defaultdict[Any, list[float]]] = defaultdict(lambda: defaultdict(list))
    for point, x, row in zip(grid.points, across, rows, strict=True):
        others = zip(grid.keys[1:], point.values[1:], strict=True)
        # Plotly reads a few HTML tags in names and labels.
        name = escape(", ".join(f"{key} = {shown(value)}" for key, value in others), quote=False)
        samples = lines[name][x if numeric else escape(shown(x), quote=False)]
        if row["status"] in (SUCCESS, MISSED):
            samples.append(row[column])
    data = []
    for name, line in lines.items():
        xs = sorted(line) if numeric else list(line)
        seeds = [line[x] for x in xs]
        spread = {
            "symmetric": False,
            "array": [max(ys) - fmean(ys) if ys else 0 for ys in seeds],
            "arrayminus": [fmean(ys) - min(ys) if ys else 0 for ys in seeds],
        }
        means = [fmean(ys) if ys else None for ys in seeds]
        mode = "lines+markers" if numeric else "markers"
        data.append({"name": name, "x": xs, "y": means, "error_y": spread, "mode": mode})
    x_title = {"text": [*grid.keys, "seed"][0]}
    layout = {
        "title": {"text": _PLOTS[column]},
        "xaxis": {"title": x_title, "type": "linear" if numeric else "category"},
        "yaxis": {"rangemode": "tozero"},
        "showlegend": len(grid.keys) > 1,
    }
    return {"data": data, "layout": layout}


def page_text(grid: Grid, rows: Sequence[Row]) -> str:
    figures = json.dumps([_figure(grid, rows, column) for column in _PLOTS]).replace("<", "\\u003c")
    failed = sum(row["status"] not in (SUCCESS, MISSED) for row in rows)
    title = f"Sweep of {escape(grid.name)}"
    return (
        f'<!doctype html><html lang="en"><head><meta charset="utf-8"><title>{title}</title></head>'
        '<body style="font-family: sans-serif; max-width: 60em; margin: 2em auto">'
        f"<h1>{title}</h1><p>{len(rows):,} points, of which {failed:,} failed and are left out."
        " Each mark is the mean over the seeds, with a bar from the least to the most.</p>"
        f'<script type="application/json" id="figures">{figures}</script>'
        f"<script>{get_plotlyjs()}</script><script>{_SCRIPT}</script></body></html>\n"
    )
