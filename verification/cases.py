"""One run of the regression: drawn from a seed, or read from the file that a failure left."""

from __future__ import annotations

import json
import random
import tomllib
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from mrc_driver import NicConfig
from mrc_driver.config import MTUS, OPTIONAL
from mrc_sim.errors import InputError
from mrc_sim.scenario import Scenario, parse_scenario

ACTIONS = {
    "write": 10,
    "stream": 2,
    "flood": 1,
    "careless_write": 3,
    "bad_frames": 2,
    "reset": 1,
    "deny": 1,
    "registers": 1,
    "regions": 1,
    "endpoint": 1,
    "stall": 1,
    "bus_error": 1,
    "interrupt": 1,
    "slow_frames": 2,
}
"""The methods of `Exercise` that a case draws from, with their usual weights."""

_PRESET_WEIGHTS = {"tiny": 56, "100g": 3, "800g": 1, "1600g": 1}
_DRAWN_SHAPES = ((1, 128, 1, 14), (4, 64, 4, 12), (2, 256, 2, 10))
"""Planes, data_width, banks and weight."""


@cache
def builds() -> dict[str, tuple[dict[str, Any], int]]:
    """Keys of a scenario's `nic`, and their weight. Each takes minutes to compile, so few."""
    pool: dict[str, tuple[dict[str, Any], int]]
    pool = {name: ({"preset": name}, weight) for name, weight in _PRESET_WEIGHTS.items()}
    for number, (planes, width, banks, weight) in enumerate(_DRAWN_SHAPES):
        rng = random.Random(f"build {number}")

        def size(low: int, high: int, rng: random.Random = rng, least: bool = not number) -> int:
            # The first has the smallest tables and pools that can be built.
            return 1 << (low if least else rng.randint(low, high))

        mpr = size(7, 10)
        parameters = {
            "planes": planes,
            "data_width": width,
            "banks": banks,
            "link_gbps": width // 8,
            "clock_mhz": rng.randint(130, 260),
            "qps": banks * size(2, 5),
            "mpr": mpr,
            "evs": planes * size(1, 6),
            "profiles": size(1, 4),
            "mrs": size(1, 8),
            "cqs": size(1, 6),
            "wqes": banks * size(3, 5),
            "pages": banks * mpr // 8 * size(0, 1),
            "stash": size(5, 9),
            "tx_buffer": size(14, 16),
            "rx_buffer": size(14, 16),
        }
        pool[f"drawn{number}"] = ({"preset": "tiny", "parameters": parameters}, weight)
    lean = {"planes": 1, "evs": 8, **dict.fromkeys(OPTIONAL, False)}  # much like the ECPIX-5's
    pool["lean"] = ({"preset": "tiny", "cc": "fixed", "parameters": lean}, 6)
    return pool


@dataclass(frozen=True)
class Case:
    """A scenario, and what is done on it. Only a crowd's has traffic of its own."""

    seed: int
    tables: dict[str, Any]
    stalls: float = 0
    """The share of cycles in which each bus channel pauses."""
    steps: int = 40
    actions: dict[str, int] = field(default_factory=ACTIONS.copy)
    marks: float = 0
    trims: float = 0
    """These two: the share of data frames that the fabric marks and trims, whatever its load."""
    kind: Literal["exercise", "crowd", "churn"] = "exercise"
    defaults: bool = False
    """For a crowd or churn: the driver's QP options, and not those that suit the scenario."""

    def scenario(self) -> Scenario:
        return parse_scenario({**self.tables, "seed": self.seed})

    @property
    def build(self) -> NicConfig:
        return self.scenario().nic.config

    @property
    def has_rtl(self) -> bool:
        return bool(self.scenario().nic.rtl_hosts)

    @property
    def name(self) -> str:
        return f"{'seed' if self.kind == 'exercise' else self.kind}{self.seed}"

    def save(self, path: Path) -> None:
        own = {k: v for k, v in asdict(self).items() if k not in ("seed", "tables")}
        tables = {**self.tables, "stimulus": own}
        lines = [f"# python -m verification replay {path}", f"seed = {self.seed}"]
        for name, table in tables.items():
            for entry in table if isinstance(table, list) else [table]:
                lines += ["", f"[[{name}]]" if isinstance(table, list) else f"[{name}]"]
                lines += [f"{key} = {_toml(value)}" for key, value in entry.items()]
        path.write_text("\n".join([*lines, ""]))

    @classmethod
    def load(cls, path: Path) -> Case:
        try:
            tables = tomllib.loads(path.read_text())
            seed, own = tables.pop("seed"), tables.pop("stimulus")
            return cls(seed, tables, **own)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not a saved case: {error!r}") from None


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def draw(seed: int, build: str | None = None) -> Case:
    """With `build`, on that one of `builds()`."""
    rng = random.Random(f"case {seed}")
    name = rng.choices(list(builds()), [weight for _, weight in builds().values()])[0]
    chosen = builds()[build or name][0]
    config = parse_scenario({"nic": chosen}).nic.config
    hosts, routing = rng.choice([2, 2, 2, 3]), rng.choice(["ecmp", "ecmp", "structured", "srv6"])
    if routing == "srv6" and not config.srv6:
        routing = "structured"

    def sometimes(most: float) -> float:
        return round(most * rng.random() ** 2, 4) * (rng.random() < 0.6)

    nic = chosen | {
        "mtu": rng.choices(MTUS, [12, 3, 2, 1, 1])[0],
        "ip": rng.choice([4, 6]),
        "evs": config.planes * rng.randint(1, min(config.evs_per_plane, 256 // config.planes**2)),
        "host_latency_ns": rng.choice([0, 40, 100, 100, 300, 1000]),
        "rtl_hosts": rng.choice([[0, 1], [0, 1], [0], [1]]),
    }
    fabric = {
        "hosts": hosts,
        "t1_per_plane": rng.randint(1, 4),
        "link_delay_ns": rng.choice([0, 50, 100, 100, 600]),
        "routing": routing,
        "srh": routing == "srv6" and rng.random() < 0.5,
        "trimming": rng.random() < 0.4,
        "loss": sometimes(0.08),
        "corrupt": sometimes(0.03),
        "duplicate": sometimes(0.05),
        "jitter_ns": sometimes(3000),
    }
    faults = [_fault(rng, config, fabric) for _ in range(rng.choice([0, 0, 1, 1, 3]))]
    # Leaving kinds of action out lets the others reach states that they would disturb.
    actions = {name: weight * rng.choice([0, 1, 1, 3]) for name, weight in ACTIONS.items()}
    return Case(
        seed,
        {"nic": nic, "fabric": fabric, "fault": faults},
        stalls=sometimes(0.3),
        actions=actions | {"write": ACTIONS["write"]},
        marks=sometimes(0.5),
        trims=sometimes(0.08),
    )


def bad_frames(seed: int, build: str | None = None) -> Case:
    """A case that is mostly bad frames, beside flows that must complete."""
    return replace(draw(seed, build), steps=60, actions={"write": 1, "bad_frames": 5})


def _fault(rng: random.Random, config: NicConfig, fabric: dict[str, Any]) -> dict[str, Any]:
    plane, t1 = rng.randrange(config.planes), rng.randrange(fabric["t1_per_plane"])
    targets = [f"t1:{plane}:{t1}", f"link:{plane}:{rng.randrange(2)}:{t1}", f"plane:{plane}"]
    targets += [f"port:{rng.randrange(2)}:{plane}"] * 2
    kind = rng.choice([{}, {}, {"kind": "gray", "loss": 0.3}, {"kind": "slow", "gbps": 2.0}])
    when = {"at_us": rng.randrange(60), "for_us": rng.randint(1, 40)}
    return {"target": rng.choice(targets), **when, **kind}
