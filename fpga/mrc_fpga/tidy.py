"""Make Yosys's Verilog short and readable."""

import re
from collections import Counter

from mrc_fpga.modules import Module, read_modules

_HEADER = "// Generated from Amaranth by mrc-nic.\n`timescale 1ns / 1ps\n"
# Yosys declares a signal of no bits, such as an empty payload, but never refers to it.
_EMPTY_WIRE = re.compile(r"^  wire \[-1:0\] \S+ ?;\n", re.MULTILINE)
# An engine has up to 90 steps, whose decoding would add two levels of logic to most paths.
_STEP = re.compile(r"^  reg \[\d+:0\] step_state\b", re.MULTILINE)
_COMPARISON = re.compile(r"^(  assign \S+ += )([^<>=\n]+) (>=|<=|>) ([^<>=\n]+);$", re.MULTILINE)
_ONE_HOT_CASE = re.compile(
    r"^    case \(s\)\n((?:      .*\n)+)(?=    endcase\n  endfunction)", re.MULTILINE
)
_ARM = re.compile(r"^      \d+'b0*(1?0*):\n +", re.MULTILINE)
_ZERO_ROWS = re.compile(
    r"^  initial begin\n(?:    (\\\S+ |\w+)\[(\d+)\] = (\d+)'[hd]0+;\n)++  end\n", re.MULTILINE
)


def tidy(verilog: str, top: str) -> str:
    """Merge equal modules, name them `top_...`, and clear memories by loops."""
    verilog = _STEP.sub(r'  (* fsm_encoding = "one-hot" *)\n\g<0>', _EMPTY_WIRE.sub("", verilog))
    verilog = _ONE_HOT_CASE.sub(_by_single_bits, _COMPARISON.sub(_by_less_than, verilog))
    modules = read_modules(_ZERO_ROWS.sub(_zero_loop, verilog))
    kept: dict[str, Module] = {}  # by path
    path_of_body: dict[str, str] = {}

    def visit(path: str) -> str:
        """The path of the first module equal to this one, once its children are merged."""
        module = modules[path].with_children(merged)
        first = path_of_body.setdefault(module.body, path)
        kept.setdefault(first, module)
        return first

    def merged(path: str) -> str:
        return f"\\{visit(path)} " if path in modules else path

    visit(top)
    names = _names(sorted(kept), top)
    renamed = (Module(names[path], kept[path].body) for path in sorted(kept))
    return "\n".join([_HEADER, *(m.with_children(lambda p: names.get(p, p)).text for m in renamed)])


def _by_less_than(match: re.Match[str]) -> str:
    """For the other three, Yosys builds a test for equality beside the carry chain."""
    target, left, operator, right = match.groups()
    forms = {">": f"{right} < {left}", ">=": f"!({left} < {right})", "<=": f"!({right} < {left})"}
    return f"{target}{forms[operator]};"


def _by_single_bits(case: re.Match[str]) -> str:
    """Compared as a whole, each arm of a one-hot multiplexer would test all the other bits too."""

    def label(arm: re.Match[str]) -> str:
        return f"      s[{len(arm[1]) - 1}]: " if arm[1] else "      !s: "

    return f"    (* parallel_case *) case (1'b1)\n{_ARM.sub(label, case[1])}"


def _zero_loop(match: re.Match[str]) -> str:
    """Only to keep X out of simulation: the NIC wipes by itself what must start as zero.

    Synthesis tools would unroll the loop, which takes Yosys minutes for the larger memories.
    """
    memory, last_row, width = match.groups()
    block = re.sub(r"\W", "_", memory.strip("\\ "))
    return (
        f"`ifndef SYNTHESIS\n"
        f"  initial begin : clear_{block}\n"
        f"    integer row_;\n"
        f"    for (row_ = 0; row_ <= {last_row}; row_ = row_ + 1) {memory}[row_] = {width}'h0;\n"
        f"  end\n"
        f"`endif\n"
    )


def _names(paths: list[str], top: str) -> dict[str, str]:
    """Plain identifiers from hierarchical paths, numbered where two would be the same."""
    names = {}
    uses: Counter[str] = Counter()
    for path in paths:
        name = re.sub(r"\W+", "_", path) if path != top else top
        uses[name] += 1
        names[path] = name if uses[name] == 1 else f"{name}__{uses[name]}"
    return names
