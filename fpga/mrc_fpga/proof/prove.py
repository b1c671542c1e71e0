"""Yosys reads both forms of every module, and its ABC proves their logic equal."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mrc_fpga import tools
from mrc_fpga.emitter.design import Written
from mrc_fpga.emitter.scope import Scope
from mrc_fpga.errors import NotEquivalent, ToolError
from mrc_fpga.proof.cut import Cut
from mrc_fpga.proof.reference import plain, rtlil

PROGRAMS = ("yosys", "yosys-abc")
_PROCESSES = "proc -norom -noopt"
_READ = f"""\
read_verilog -nomem2reg export.v
{_PROCESSES}
setattr -set keep 1 t:$dff t:$adff; opt_clean; memory_collect; write_json export.json
design -reset
read_rtlil reference.il
chformal -remove; delete t:$print
{_PROCESSES}
# Amaranth's simulator starts a read port at zero, though its netlist leaves that open.
setundef -zero -params t:$memrd_v2
memory_collect; memory_nordff; dffunmap; write_json reference.json
"""
# ABC proves two multipliers equal only if they are built alike, and so equally wide.
_TO_GATES = "opt_clean; check -assert; wreduce t:$mul; aigmap; techmap; aigmap; setundef -zero"


def prove(written: Written, verilog: str | None = None) -> int:
    """That `verilog`, or else the text of `written`, is equivalent. Gives the number of modules."""
    for program in PROGRAMS:
        tools.require(program)
    scopes = {f"module{n}": scope for n, scope in enumerate(written.module_of)}
    faults: list[str] = []
    with tempfile.TemporaryDirectory(prefix="mrc-") as name:
        folder = Path(name)
        references = (rtlil(written, scope, key) for key, scope in scopes.items())
        _write(folder / "reference.il", references)
        _write(folder / "export.v", [written.text if verilog is None else verilog])
        _yosys([_READ], folder)
        ours, theirs = (_modules(folder / f"{form}.json") for form in ("export", "reference"))
        for key, scope in scopes.items():
            module = written.module_of[scope]
            if module not in ours:
                faults.append(f"{module} is missing")
                continue
            cuts = _cuts(written, scope, ours[module], theirs[key])
            if fault := _difference(*cuts, folder):
                faults.append(f"{module} differs from its source in {fault}")
    if faults:
        raise NotEquivalent("; ".join(dict.fromkeys(faults)))
    return len(set(written.module_of.values()))


def _cuts(written: Written, scope: Scope, ours: Any, theirs: Any) -> tuple[Cut, Cut]:
    children = {
        instance.name: [port for port, pin in instance.pins.items() if pin.direction == "output"]
        for instance in scope.instances
    }
    state = [plain(label.name) for label in written.state_of[scope]]
    return Cut(ours, state, children, is_reference=False), Cut(
        theirs, state, children, is_reference=True
    )


def _difference(ours: Cut, theirs: Cut, folder: Path) -> str | None:
    for key in sorted(ours.facts.keys() | theirs.facts.keys()):
        if ours.facts.get(key) != theirs.facts.get(key):
            return key
    forms = {"ours": ours.module(), "theirs": theirs.module()}
    if not any(port["direction"] == "output" for port in forms["ours"]["ports"].values()):
        return None
    # `check` refuses nets that are really undriven. `write_aiger` says it of some inputs too.
    script = ["logger -nowarn undriven.bit"]
    for form, module in forms.items():
        _write(folder / f"{form}.json", [json.dumps({"modules": {form: module}})])
        script += [
            f"read_json {form}.json; {_TO_GATES}; write_aiger -symbols {form}.aig; design -reset"
        ]
    try:
        _yosys(script, folder)
    except ToolError as error:
        return f"a net with no driver or with two ({error})"
    verdict = tools.run("yosys-abc", "-q", "cec -T 300 ours.aig theirs.aig", cwd=folder)
    if "Networks are equivalent" in verdict:
        return None
    if found := re.search(r"(?:Output|outputs:) +([^\s,]+?):?\s", verdict):
        return found[1]
    return f"a way that ABC could not settle: {verdict.strip()[-200:]}"


def _write(path: Path, texts: Iterable[str]) -> None:
    path.write_text("\n".join(texts), encoding="utf-8")


def _yosys(script: list[str], folder: Path) -> None:
    _write(folder / "script.ys", script)
    tools.run("yosys", "-q", "script.ys", cwd=folder)


def _modules(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))["modules"]
