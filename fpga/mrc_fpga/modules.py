"""Reading the modules of a Verilog file: an export, or a user's edit of one."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

TOP = "mrc_nic"

_NAME = r"(\\\S+ |\w+)"
# Each starts with a word, and looks behind it only then: that searches many times faster.
_HEAD = re.compile(rf"module(?<!\Smodule)\s+{_NAME}\s*")
_END = re.compile(r"endmodule(?<![\w.]endmodule)\b\n?")
_NOT_PORTS = re.compile(r'function(?<!\Sfunction)\s.*?endfunction|"[^"\n]*"', re.DOTALL)
_PORT = re.compile(
    rf"(?<![^\s(,;])(input|output)\s+(?:(?:wire|reg)\s+)?(?:\[\s*(\d+)\s*:\s*0\s*\]\s*)?{_NAME}"
)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
# These two know only the forms that the export and Yosys write.
_INSTANCE = re.compile(rf"^  {_NAME}(?= +(?:\\\S+ |\w+) +\($)", re.MULTILINE)
_MEMORY = re.compile(r"^  reg \[(\d+):0\] \S+ +\[(\d+):0\];", re.MULTILINE)


class Port(NamedTuple):
    direction: str
    bits: int
    name: str

    @property
    def range(self) -> str:
        """As it stands before the name in a declaration."""
        return f"[{self.bits - 1}:0] " if self.bits > 1 else ""

    @property
    def declaration(self) -> str:
        return f"{self.direction} {self.range}{self.name};"


@dataclass(frozen=True)
class Module:
    name: str
    """Without the backslash and space of an escaped identifier."""
    body: str
    """All that follows the name, `endmodule` included."""

    @property
    def text(self) -> str:
        return f"module {self.name}{self.body}"

    @cached_property
    def ports(self) -> list[Port]:
        found = _PORT.findall(_NOT_PORTS.sub("", self.body))
        return [Port(direction, int(top or 0) + 1, name) for direction, top, name in found]

    @cached_property
    def children(self) -> list[str]:
        """The name of each instance's module."""
        return [_plain(name) for name in _INSTANCE.findall(self.body)]

    @property
    def ram_bits(self) -> int:
        """Of its own memories, as they are declared."""
        return sum((int(bit) + 1) * (int(row) + 1) for bit, row in _MEMORY.findall(self.body))


def read_modules(verilog: str) -> dict[str, Module]:
    """By name, in the file's order. Take a user's comments out first."""
    modules, at = {}, 0
    while head := _HEAD.search(verilog, at):
        # The export's own comments, one before each module, may hold the word.
        if "//" in verilog[verilog.rfind("\n", 0, head.start()) + 1 : head.start()]:
            at = head.start() + 1
            continue
        end = _END.search(verilog, head.end())
        name, at = _plain(head[1]), end.end() if end else len(verilog)
        modules[name] = Module(name, verilog[head.end() : at])
    return modules


def without_comments(verilog: str) -> str:
    return _COMMENT.sub("", verilog)


def _plain(identifier: str) -> str:
    return identifier.removeprefix("\\").strip()
