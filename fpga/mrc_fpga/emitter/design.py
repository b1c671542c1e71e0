"""A whole design as one file, in which equal modules are written once."""

from __future__ import annotations

import re
import sys
import textwrap
from typing import Any

from amaranth.lib import wiring

from mrc_fpga.emitter.labels import Label
from mrc_fpga.emitter.memories import mark_for_ultra_ram
from mrc_fpga.emitter.module import ModuleWriter
from mrc_fpga.emitter.names import Names
from mrc_fpga.emitter.scope import Scope
from mrc_fpga.netlist import elaborate

_HEADER = "// Generated from Amaranth by mrc-nic.\n`timescale 1ns / 1ps\n"


class Written:
    """The text, and for the proof of it, what became of each module of the netlist."""

    def __init__(
        self, component: wiring.Component[Any], top: str, *, ultra_ram: bool = False
    ) -> None:
        self.module_of: dict[Scope, str] = {}
        self.state_of: dict[Scope, list[Label]] = {}
        self._names = Names()
        self._name_of_text: dict[tuple[str, str], str] = {}
        scopes: dict[str, Scope] = {}
        for name, design in elaborate(component, top).items():
            if ultra_ram:
                mark_for_ultra_ram(design.netlist)
            scopes[name] = Scope(design, 0, scopes)
        self._roots = {scope: name for name, scope in scopes.items()}
        self._write(scopes[top], top)
        modules = sorted(self._name_of_text.items(), key=lambda item: item[1])
        texts = (f"{comment}module {name}{body}" for (comment, body), name in modules)
        self.text = "\n".join([_HEADER, *texts])

    def _write(self, scope: Scope, path: str) -> None:
        for name, _, child, *_ in scope.instances:
            if isinstance(child, Scope) and child not in self.module_of:
                self._write(child, self._roots.get(child, f"{path}_{name.rstrip('_')}"))
        writer = ModuleWriter(scope, self.module_of.__getitem__)
        text = _comment(scope.origin), writer.body()
        if text not in self._name_of_text:
            self._name_of_text[text] = self._names.claim(path)
        self.module_of[scope], self.state_of[scope] = self._name_of_text[text], writer.state


def _comment(origin: Any) -> str:
    """The first paragraph of the class's docstring, or else of its file's, and where that is."""
    kind = type(origin)
    source = sys.modules.get(kind.__module__)
    file = kind.__module__.replace(".", "/") + (
        "/__init__.py" if hasattr(source, "__path__") else ".py"
    )
    summary = re.split(r"\n\s*\n", (kind.__doc__ or (source and source.__doc__) or "").strip())[0]
    lines = [*textwrap.wrap(" ".join(summary.split()), 96), f"Source: {kind.__name__} in {file}"]
    return "".join(f"// {line}\n" for line in lines)
