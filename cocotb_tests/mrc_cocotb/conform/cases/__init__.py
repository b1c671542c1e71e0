"""The tests. A test's name states its rule. None fails a design for passing over a SHOULD."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from mrc_cocotb.conform.case import Case
from mrc_cocotb.conform.cases import (
    completions,
    endpoints,
    immediates,
    placement,
    recovery,
    refusals,
    requests,
    sacks,
    trimming,
)
from mrc_sim.errors import InputError

_RESPONDER = (placement, refusals, sacks, trimming, immediates, endpoints)
_REQUESTOR = (requests, completions, recovery)
_ALL = [c for file in _RESPONDER + _REQUESTOR for c in vars(file).values() if isinstance(c, Case)]

CASES = {
    case.name: case for case in sorted(_ALL, key=lambda c: [int(n) for n in c.clause.split(".")])
}
"""By name, in the order of their clauses."""


def select(patterns: Sequence[str]) -> list[Case]:
    """Those that any pattern matches, or all. One is a role, a clause, or a name with wildcards."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = {
            name
            for name, case in CASES.items()
            if fnmatchcase(name, pattern)
            or pattern == case.role
            or f"{case.clause}.".startswith(f"{pattern}.")
        }
        if not found:
            raise InputError(f"no test matches {pattern!r}; `mrc conform --list` names them all")
        chosen |= found
    return [case for name, case in CASES.items() if name in chosen or not patterns]
