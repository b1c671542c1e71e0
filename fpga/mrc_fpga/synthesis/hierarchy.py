"""The modules of an export, and the blocks that they are synthesised in."""

from __future__ import annotations

from collections.abc import Iterator

from mrc_fpga.modules import TOP, read_modules

_SMALL = 6_000  # characters: not worth the seconds that Yosys takes to start
_REPEATED = tuple(f"{TOP}_{name}" for name in ("tx_lane", "rx_lane", "bank"))


class Hierarchy:
    """A block is the top, a large child of it, a lane or a requestor bank.

    Each is synthesised once and alone, so eight planes take no longer than one.
    """

    def __init__(self, verilog: str) -> None:
        self._modules = modules = read_modules(verilog)
        self._texts = {name: module.text for name, module in modules.items()}
        self._children = {
            name: [child for child in module.children if child in modules]
            for name, module in modules.items()
        }
        large = (n for n in self._children[TOP] if len(self._texts[n]) > _SMALL)
        names = {TOP, *large, *(n for n in _REPEATED if n in self._texts)}
        self.blocks = sorted(names, key=lambda name: -sum(map(len, self._sources(name, names))))
        """The largest first."""

    def sources(self) -> dict[str, str]:
        """Each block's Verilog, in which the others are black boxes."""
        blocks = set(self.blocks)
        return {b: "\n".join(dict.fromkeys(self._sources(b, blocks))) for b in self.blocks}

    def black_box(self, module: str) -> str:
        text = self._texts[module]
        header = text[: text.index(");\n") + 3]
        declarations = "".join(f"  {port.declaration}\n" for port in self._modules[module].ports)
        return f"(* blackbox *) {header}{declarations}endmodule\n"

    def _sources(self, module: str, blocks: set[str]) -> Iterator[str]:
        yield self._texts[module]
        for child in self._children[module]:
            if child in blocks:
                yield self.black_box(child)
            else:
                yield from self._sources(child, blocks)

    def ram_bits(self, module: str = TOP) -> int:
        """As declared, before any is rounded up to the RAMs of a device."""
        return self._modules[module].ram_bits + sum(map(self.ram_bits, self._children[module]))
