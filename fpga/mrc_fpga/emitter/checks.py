"""What only simulators see: the source's assertions and prints, and each state as text."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from mrc_fpga.emitter import layout
from mrc_fpga.emitter.expressions import Constants, Reader
from mrc_fpga.emitter.labels import Label
from mrc_fpga.emitter.logic import Logic
from mrc_fpga.emitter.names import Names
from mrc_fpga.emitter.scope import Scope
from mrc_fpga.netlist import nir

CELLS = (nir.SyncProperty, nir.AsyncProperty, nir.SyncPrint, nir.AsyncPrint)
_FORMATS = {"x": "%0h", "X": "%0h", "b": "%0b", "o": "%0o", "c": "%c"}


def assertions(scope: Scope, logic: Logic, read: Reader) -> Iterator[str]:
    """A combinational one is sampled by the module's clock if it has one, as it may glitch."""
    clocked = [cell for cell in scope.cells.values() if hasattr(cell, "clk")]
    clocks = {(cell.clk_edge, cell.clk) for cell in clocked}
    for cell in scope.cells.values():
        if not isinstance(cell, CELLS) or getattr(cell, "kind", None) == "cover":
            continue
        timed = cell if hasattr(cell, "clk") else clocked[0] if len(clocks) == 1 else None
        event = f"({timed.clk_edge}edge {read((timed.clk,), 'clock')})" if timed else "*"
        if hasattr(cell, "test"):
            broken = logic.make("&", (cell.en,), logic.make("~", (cell.test,)))
            start = f"assertion of {PurePath(cell.src_loc[0]).name} failed in %m: "
            action = f"if ({read(broken, 'assertion')}) $fatal(1, {_message(cell, start, read)});"
        else:
            action = f"if ({read((cell.en,), 'message')}) $write({_message(cell, '', read)});"
        yield from (f"always @{event}", f"  {action}")


def _message(cell: Any, text: str, read: Reader) -> str:
    values = []
    for chunk in cell.format.chunks if cell.format else ():
        if isinstance(chunk, str):
            text += chunk.replace("%", "%%")
        else:
            text += _FORMATS.get(chunk.format_desc[-1:], "%0d")
            value = read(tuple(chunk.value) or (0,), "message")
            values.append(f"$signed({value})" if chunk.signed else value)
    return ", ".join([layout.literal(text), *values])


def state_as_text(label: Label, constants: Constants, names: Names) -> list[str]:
    """A wire that a waveform viewer shows as the name of the state, if told that it is ASCII."""
    assert label.states
    wire, function = names.claim(f"{label.name}_name"), names.claim(f"name_of_{label.name}")
    known, longest = constants.of(label.states), max(len(n.encode()) for _, n in label.states.names)
    texts = {known[value]: name for value, name in label.states.names} | {"default": "?"}
    arms = [f"{arm}: {function} = {layout.literal(x.ljust(longest))};" for arm, x in texts.items()]
    value = layout.declaration("input", "value", len(label.nets))
    body = [f"{value};", "case (value)", *layout.indented(arms), "endcase"]
    return [
        f"{layout.declaration('function', function, 8 * longest)};",
        *layout.indented(body),
        "endfunction",
        f"{layout.declaration('wire', wire, 8 * longest)} = {function}({label.name});",
    ]
