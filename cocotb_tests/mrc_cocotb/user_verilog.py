"""A first look at a user's own Verilog, to refuse the wrong file before compiling it."""

from __future__ import annotations

import re
from pathlib import Path

from mrc_cocotb.wrapper import Wrapper
from mrc_fpga.modules import TOP, read_modules, without_comments
from mrc_sim.errors import InputError


def check_ports(path: Path, wrapper: Wrapper, preset: str) -> None:
    try:
        top = read_modules(without_comments(path.read_text("utf-8-sig", "replace"))).get(TOP)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    advice = f"start from `mrc verilog --preset {preset} --set trace=true`"
    if not top:
        raise InputError(f"{path} has no module mrc_nic; {advice}")
    if not re.search(r"\btrace_valid\b", top.body):
        raise InputError(f"{path} has no trace ports; {advice}")

    def differs(what: str, found: int, wanted: int) -> InputError:
        return InputError(
            f"{path} has {what} {found}, and the scenario's preset {preset} has {wanted}; {advice}"
        )

    planes = len(set(re.findall(r"\bm_axis_tx\d+_tvalid\b", top.body)))
    if planes != wrapper.config.planes:
        raise differs("planes =", planes, wrapper.config.planes)
    widths = {port.name: port.bits for port in top.ports}
    for port, width, _ in wrapper.ports:
        if widths.get(port, width) != width:
            raise differs(f"{port} of width", widths[port], width)
