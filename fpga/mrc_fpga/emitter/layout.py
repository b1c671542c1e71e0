"""Lines of Verilog: their indentation, their width, and the forms that several files share."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from amaranth.hdl import Const

from mrc_fpga.emitter.names import escaped

BREAK = "\v"
"""A space, at which a line that is too long is broken first."""
_WIDTH = 100


def indented(lines: Iterable[str]) -> list[str]:
    return [line if line[:1] in ("", "`") else f"  {line}" for line in lines]


def under(head: str, lines: list[str]) -> list[str]:
    return [f"{head} begin", *indented(lines), "end"]


def simulation_only(lines: list[str]) -> list[str]:
    """Coverage is off, since none of this is the design's logic."""
    off, on = "// verilator coverage_off", "// verilator coverage_on"
    return ["`ifndef SYNTHESIS", off, *lines, on, "`endif"] if lines else []


def listed(items: Iterable[str]) -> list[str]:
    """One to a line, with commas."""
    lines = list(items)
    return indented([f"{line}," for line in lines[:-1]] + lines[-1:])


def declaration(kind: str, name: str, width: int) -> str:
    return f"{kind} [{width - 1}:0] {name}" if width > 1 else f"{kind} {name}"


def attributes(given: Mapping[str, Any]) -> list[str]:
    pairs = ", ".join(f"{escaped(name)} = {literal(value)}" for name, value in given.items())
    return [f"(* {pairs} *)"] if given else []


def literal(value: Any) -> str:
    """Of a parameter or an attribute."""
    if isinstance(value, str):
        for special, escape in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n")):
            value = value.replace(special, escape)
        return f'"{value}"'
    if isinstance(value, float):
        return repr(value)
    if isinstance(value, int) and abs(value) < 1 << 31:
        return str(int(value))
    const: Any = Const.cast(value)
    return f"{len(const)}'{'s' * const.shape().signed}h{const.value % (1 << len(const)):x}"


def wrapped(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        if len(line) <= _WIDTH or '"' in line:
            yield line.replace(BREAK, " ")
            continue
        margin = " " * (len(line) - len(line.lstrip()) + 4)
        for n, arm in enumerate(line.split(BREAK)):
            yield from textwrap.wrap(
                arm,
                _WIDTH,
                initial_indent=margin if n else "",
                subsequent_indent=f"{margin}  ",
                break_long_words=False,
                break_on_hyphens=False,
            )
