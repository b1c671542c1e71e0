"""A scenario's `[expect]` table, held against its result."""

from __future__ import annotations

from dataclasses import replace

from mrc_sim.result import Expectation, Result
from mrc_sim.scenario.model import Expect

_TOTAL = "total_"


def with_expectations(result: Result, expect: Expect) -> Result:
    """A key is `min_` or `max_`, perhaps `total_`, and the name of a flow's figure."""
    flows, found = result.worst_first(), []
    for key, limit in expect.model_dump(exclude_none=True).items():
        side, _, figure = key.partition("_")
        values = [(getattr(flow, figure.removeprefix(_TOTAL)), name) for name, flow in flows]
        if figure.startswith(_TOTAL):
            measured, where = sum(value for value, _ in values), "all flows"
        else:
            measured, name = (min if side == "min" else max)(values)
            where = f"flow {name}"
        met = measured >= limit if side == "min" else measured <= limit
        found.append(Expectation(key, limit, measured, met, where))
    return replace(result, expect=found, ok=result.ok and all(one.met for one in found))
