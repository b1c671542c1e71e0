"""The export, put into the form that Verilator makes the fastest model of. The logic is the same.

A construct that is not recognised is left as it is, and is only slower.
"""

from __future__ import annotations

import re
from collections import Counter

from mrc_fpga.modules import TOP, Module, Port, read_modules

_MUX_FUNCTION = re.compile(
    r"^  function \[(?P<top>\d+):0\] (?P<name>\S+) ?;\n"
    r"    input \[\d+:0\] a;\n    input \[\d+:0\] b;\n    input \[(?P<last>\d+):0\] s;\n"
    r"    .*case \(.*\)\n(?:      .*\n)+    endcase\n  endfunction\n"
    r"  assign (?P<result>[^=\n]+) = (?P=name) ?\((?P<arguments>.*)\);$",
    re.M,
)
_LEFT_SHIFT = re.compile(r"^  assign (_\d+_) = [^\n]* << ", re.M)
_ARGUMENT = re.compile(r"\{[^{}]*\}|[^,{} ][^,{}]*")


def sources(verilog: str, planes: int) -> dict[str, str]:
    """Verilator's input files by name, in its order. The top module is `mrc_top`."""
    modules = read_modules(verilog)
    design = "\n".join(_narrow_shifts(module.text) for module in modules.values())
    design = _MUX_FUNCTION.sub(_conditional, design)
    return {
        "lanes.vlt": _shared_code(modules, planes),
        # On both edges, a cycle takes one evaluation and not two.
        "mrc_top.v": _top(modules[TOP].ports).replace("@(posedge clk)", "@(edge clk)"),
        "mrc_nic.v": design.replace("@(posedge clk)", "@(edge clk)"),
    }


def _narrow_shifts(text: str) -> str:
    """Left shifts only as wide as their readers need. One beyond 64 bits is a library call."""
    for name in _LEFT_SHIFT.findall(text):
        tops = [int(top) for top in re.findall(rf" {name}\[(\d+)[:\]]", text)]
        # The other two mentions are its declaration and its assignment.
        if tops and text.count(name) == len(tops) + 2:
            text = re.sub(rf"wire \[\d+:0\] {name};", f"wire [{max(tops)}:0] {name};", text)
    return text


def _conditional(function: re.Match[str]) -> str:
    """Yosys's one-hot multiplexer without its function, whose arguments would all be evaluated."""
    arguments = _ARGUMENT.findall(function["arguments"])
    if len(arguments) != 3:
        return function[0]
    otherwise, choices, select = arguments
    width = int(function["top"]) + 1
    arms = (
        f"{{{select}}}[{n}] ? {{{choices}}}[{n * width} +: {width}] :\n"
        for n in range(int(function["last"]) + 1)
    )
    return f"  assign {function['result']} = {''.join(arms)}{otherwise};"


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
