"""The load of a plane's links, as a grid: a row for each T0, and a column for each of its ports."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from mrc_sim.result import LinkResult
from mrc_sim.scenario import Scenario
from mrc_sim.scenario.links import LinkName

# Beyond these a cell stands for several links, and shows the busiest.
_MOST_ROWS, _MOST_COLUMNS = 32, 16
_HEADS = {"to_t1": "to T1", "from_t1": "from T1", "to_host": "to host port"}
_COLOURS = [[0, "#f3f6fa"], [0.6, "#f4c66a"], [1, "#c2261d"]]


def _groups(numbers: set[int], most: int) -> dict[int, str]:
    """Each number's label."""
    ordered, size = sorted(numbers), -(-len(numbers) // most) or 1
    runs = (ordered[first : first + size] for first in range(0, len(ordered), size))
    return {n: f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs for n in run}


def heat_maps(
    scenario: Scenario, links: Mapping[LinkName, LinkResult]
) -> dict[str, list[dict[str, Any]]]:
    """A trace for each plane, by the plane's name."""
    per_t0 = scenario.fabric.hosts_per_t0
    ports = {
        name: name.end % per_t0 if name.kind == "to_host" else name.end
        for name in links
        if name.kind in _HEADS
    }
    rows = _groups({name.t0 for name in ports}, _MOST_ROWS)
    columns = {
        kind: _groups({port for name, port in ports.items() if name.kind == kind}, _MOST_COLUMNS)
        for kind in _HEADS
    }
    xs = list(
        dict.fromkeys(f"{_HEADS[k]} {label}" for k in _HEADS for label in columns[k].values())
    )
    ys = list(dict.fromkeys(f"T0 {label}" for label in rows.values()))
    cells: defaultdict[tuple[int, str, str], list[LinkResult]] = defaultdict(list)
    for name, port in ports.items():
        x = f"{_HEADS[name.kind]} {columns[name.kind][port]}"
        cells[name.plane, f"T0 {rows[name.t0]}", x].append(links[name])

    def trace(plane: int) -> dict[str, Any]:
        grid = [
            [max(cells[plane, y, x], key=lambda link: link.load, default=None) for x in xs]
            for y in ys
        ]
        return {
            "type": "heatmap",
            "x": xs,
            "y": ys,
            "z": [[link and round(100 * link.load) for link in row] for row in grid],
            "text": [[link and _described(link) for link in row] for row in grid],
            "hovertemplate": "%{text}<extra></extra>",
            "hoverongaps": False,
            "colorscale": _COLOURS,
            "colorbar": {"ticksuffix": "%", "thickness": 12},
            **{"zmin": 0, "zmax": 100, "xgap": 1, "ygap": 1},
        }

    return {f"plane {plane}": [trace(plane)] for plane in range(scenario.nic.config.planes)}


def _described(link: LinkResult) -> str:
    counts = f"{link.marks} marks, {link.trims} trims, {link.drops} drops"
    return f"{link.name.partition(': ')[2]}: {link.load:.0%}, {counts}"
