"""A first look at a user's own Verilog, to refuse the wrong file before compiling it."""

from __future__ import annotations

import re
from pathlib import Path

from mrc_cocotb.wrapper import Wrapper
from mrc_sim.errors import InputError

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_TOP = re.compile(r"\bmodule\s+mrc_nic\b(.*?)(?:\bendmodule\b|\Z)", re.S)
_VECTOR = re.compile(r"\b(?:input|output)\s+(?:wire\s+|reg\s+)?\[\s*(\d+)\s*:\s*0\s*\]\s*(\w+)")


def check_ports(path: Path, wrapper: Wrapper, preset: str) -> None:
    try:
        top = _TOP.search(_COMMENT.sub("", path.read_text(errors="replace")))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    advice = f"start from `mrc verilog --preset {preset} --set trace=true`"
    if not top:
        raise InputError(f"{path} has no module mrc_nic; {advice}")
    if not re.search(r"\btrace_valid\b", top[1]):
        raise InputError(f"{path} has no trace ports; {advice}")

    def differs(what: str, found: int, wanted: int) -> InputError:
        return InputError(
            f"{path} has {what} {found}, and the scenario's preset {preset} has {wanted}; {advice}"
        )

    planes = len(set(re.findall(r"\bm_axis_tx\d+_tvalid\b", top[1])))
    if planes != wrapper.config.planes:
        raise differs("planes =", planes, wrapper.config.planes)
    widths = {name: int(high) + 1 for high, name in _VECTOR.findall(top[1])}
    for port, width, _ in wrapper.ports:
        if widths.get(port, width) != width:
            raise differs(f"{port} of width", widths[port], width)
