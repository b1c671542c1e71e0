"""From a scenario and the command line to the points of a sweep, all checked."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from mrc_sim.errors import InputError
from mrc_sim.scenario import Scenario, ScenarioError
from mrc_sim.scenario.load import parse_runnable, read_tables
from mrc_sim.scenario.overrides import put, split_setting, toml_value

MAX_POINTS = 100_000


@dataclass(frozen=True)
class Point:
    values: tuple[Any, ...]
    """One for each key of the grid."""
    scenario: Scenario


@dataclass(frozen=True)
class Grid:
    name: str
    keys: list[str]
    points: list[Point]


def shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def read_grid(path: Path, settings: Sequence[str], seeds: str | None) -> Grid:
    """`settings` are like `fabric.loss=0,0.01`, and `seeds` like `1-5,9`."""
    tables = read_tables(path)
    axes: dict[str, list[Any]] = {}
    for key, values in map(_axis, settings):
        if key in axes:
            raise InputError(f"--set {key} is given twice")
        axes[key] = values
    chosen = [tables.get("seed", 1)] if seeds is None else _seeds(seeds)
    if (size := len(chosen) * prod(map(len, axes.values()))) > MAX_POINTS:
        raise InputError(f"the grid has {size:,} points; the limit is {MAX_POINTS:,}")

    points = []
    for *values, seed in product(*axes.values(), chosen):
        changed = deepcopy(tables) | {"seed": seed}
        changes = dict(zip(axes, values, strict=True))
        for key, value in changes.items():
            put(changed, key, value)
        try:
            scenario = parse_runnable(changed)
        except ScenarioError as error:
            where = "".join(f", {key} = {value!r}" for key, value in changes.items())
            raise ScenarioError(f"{path}{where}: {error}") from None
        points.append(Point(tuple(values), scenario))
    return Grid(path.name, list(axes), points)


def _axis(setting: str) -> tuple[str, list[Any]]:
    key, text = split_setting(setting, "KEY=VALUE,... such as fabric.loss=0,0.01")
    if key == "seed":
        raise InputError("--set seed: give seeds with --seeds")
    values = toml_value(f"[{text}]")
    if not isinstance(values, list):
        values = [toml_value(part.strip()) for part in text.split(",")]
    if len(set(map(shown, values))) < len(values) or not values:
        raise InputError(f"--set {key}: give each value once")
    return key, values


def _seeds(text: str) -> list[int]:
    seeds: dict[int, None] = {}
    for part in text.split(","):
        found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part.strip())
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span:
            raise InputError(f"--seeds takes numbers and ranges such as 1-5,9, not {part!r}")
        if len(seeds) + len(span) > MAX_POINTS:
            raise InputError(f"--seeds: a grid has at most {MAX_POINTS:,} points")
        seeds |= dict.fromkeys(span)
    return list(seeds)
