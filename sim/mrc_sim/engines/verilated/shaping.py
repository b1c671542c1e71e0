"""The export, in the form that Verilator makes the fastest model of. The logic is the same."""

from __future__ import annotations

import re
from collections import Counter

from mrc_fpga.errors import InputError
from mrc_fpga.modules import TOP, Module, Port, read_modules, without_comments

RISING, BOTH = "@(posedge clk)", "@(edge clk)"


def sources(verilog: str, planes: int) -> dict[str, str]:
    """Verilator's input files by name, in its order. The top module is `mrc_top`."""
    modules = read_modules(verilog)
    return {
        "lanes.vlt": _shared_code(modules, planes),
        "mrc_top.v": _on_both_edges(_top(modules[TOP].ports)),
        "mrc_nic.v": _on_both_edges(verilog),
    }


def _on_both_edges(verilog: str) -> str:
    """A cycle then takes one evaluation and not two. A block left out would run at half speed."""
    text = verilog.replace(RISING, BOTH)
    if other := re.search(r"@\s*\(\s*(pos|neg)edge\b[^)]*\)", without_comments(text)):
        raise InputError(f"the RTL engine runs only blocks on {RISING}, not on {other[0]}")
    return text


def _shared_code(modules: dict[str, Module], planes: int) -> str:
    """One copy of the code for a module that every plane has, and for the banks.

    Verilator merges the instances' code only if it is equal, and it is not if it reads the
    parent's signals. It leaves an input alone that C++ might write.
    """
    lines = ["`verilator_config"]
    for module, count in Counter(c for m in modules.values() for c in m.children).items():
        if count == planes > 1 or (count > 1 and module == "mrc_nic_bank"):
            lines.append(f'no_inline -module "{module}"')
            lines += [
                f'public_flat_rw -module "{module}" -var "{name}"'
                for direction, _, name in modules[module].ports
                if direction == "input" and name != "clk"
            ]
    if planes > 1 and not any("no_inline" in line for line in lines) and len(modules) > 1:
        raise InputError("the Verilog has no module that is instantiated once for each plane")
    return "\n".join([*lines, ""])


def _top(nic_ports: list[Port]) -> str:
    """The NIC behind a register on each input, so that its logic is evaluated once a cycle."""
    body, pins = [], []
    for port in nic_ports:
        name = port.name
        body.append(port.declaration)
        if port.direction == "input" and name != "clk":
            body.append(f"reg {port.range}{name}_now = 0;")
            body.append(f"always @(posedge clk) {name}_now <= {name};")
            pins.append(f".{name}({name}_now)")
        else:
            pins.append(f".{name}({name})")
    head = f"module mrc_top({', '.join(port.name for port in nic_ports)});"
    return "\n".join([head, *body, f"mrc_nic nic({', '.join(pins)});", "endmodule", ""])
