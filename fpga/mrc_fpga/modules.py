"""Reading modules as Yosys writes them, which is regular enough for patterns."""

import re
from typing import NamedTuple

MODULE = re.compile(r"^module (\\\S+ |\w+)\s*(\(.*?^endmodule\n)", re.MULTILINE | re.DOTALL)
"""Its name, and all that follows the name."""
INSTANCE = re.compile(r"^  (\\\S+ |\w+)(?= +(?:\\\S+ |\w+) +\($)", re.MULTILINE)
"""The name of the module that is instantiated."""
# The inputs of a function are indented further.
_PORT = re.compile(r"^  (input|output) (?:\[(\d+):0\] )?(\\\S+ |\w+);", re.MULTILINE)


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


def ports(module: str) -> list[Port]:
    return [Port(way, int(top or 0) + 1, name) for way, top, name in _PORT.findall(module)]
