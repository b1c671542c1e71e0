"""Memories, in the forms from which synthesis tools infer RAM."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from mrc_fpga.emitter import layout
from mrc_fpga.emitter.expressions import Reader, number, part
from mrc_fpga.emitter.labels import Label
from mrc_fpga.emitter.logic import Logic
from mrc_fpga.emitter.scope import Scope
from mrc_fpga.netlist import Bits, nir, outputs

# An UltraRAM has 4,096 rows of 72 bits. A table that fills under a quarter is better in block RAM.
_ULTRA_ROWS, _ULTRA_BITS = 4096, 4096 * 18


class Memory:
    def __init__(
        self, scope: Scope, index: int, logic: Logic, label_for: Callable[[Bits], Label]
    ) -> None:
        self._logic, self._cell, self.name = logic, scope.cells[index], scope.memories[index]
        ports = {n: c for n, c in scope.cells.items() if getattr(c, "memory", None) == index}
        self._writes = {n: c for n, c in ports.items() if isinstance(c, nir.SyncWritePort)}
        self._reads = {
            label_for(outputs(n, port.width)): port
            for n, port in ports.items()
            if n not in self._writes
        }
        self.clocked = {x: isinstance(port, nir.SyncReadPort) for x, port in self._reads.items()}
        """For the data of each read port, whether it is a register."""
        self._block = scope.names.claim(f"clear_{self.name}")
        self._row = scope.names.claim(f"{self.name}_index")

    def lines(self, read: Reader) -> Iterator[str]:
        cell, name = self._cell, self.name
        yield from layout.attributes(cell.attributes)
        yield f"reg [{cell.width - 1}:0] {name} [{cell.depth - 1}:0];"
        yield from self._contents()
        for port in self._writes.values():
            row = self._row_at(port, read)
            body = [
                f"if ({read((enable,), name)}) {part(row, cell.width, low, high)} <= "
                f"{read(tuple(port.data)[low:high], name)};"
                for enable, low, high in _lanes(port)
            ]
            yield from layout.under(self._always(port, read), body)
        for label, port in self._reads.items():
            if self.clocked[label]:
                yield from layout.under(self._always(port, read), self._read(label, port, read))
            else:
                yield f"assign {label.name} = {self._row_at(port, read)};"
        yield ""

    def _contents(self) -> list[str]:
        """Zeros only keep X out of simulation: the NIC wipes by itself what must start as zero.

        Synthesis tools would unroll the loop, which takes Yosys minutes for the larger memories.
        """
        cell, name, row = self._cell, self.name, self._row
        if any(cell.init):
            values = (number(value % (1 << cell.width), cell.width) for value in cell.init)
            return layout.under("initial", [f"{name}[{n}] = {x};" for n, x in enumerate(values)])
        loop = f"for ({row} = 0; {row} < {cell.depth}; {row} = {row} + 1)"
        body = [f"integer {row};", loop, f"  {name}[{row}] = {number(0, cell.width)};"]
        return layout.simulation_only(
            [f"initial begin : {self._block}", *layout.indented(body), "end"]
        )

    def _read(self, data: Label, port: Any, read: Reader) -> list[str]:
        body = [f"{data.name} <= {self._row_at(port, read)};"]
        for write in (self._writes[n] for n in port.transparent_for):
            same = self._logic.make("==", tuple(port.addr), tuple(write.addr))
            for enable, low, high in _lanes(write):
                passes = read(self._logic.make("&", (enable,), same), data.name)
                value = read(tuple(write.data)[low:high], self.name)
                body.append(f"if ({passes}) {part(data.name, port.width, low, high)} <= {value};")
        return body if port.en == 1 else layout.under(f"if ({read((port.en,), data.name)})", body)

    def _row_at(self, port: Any, read: Reader) -> str:
        address = read(tuple(port.addr) or (0,), self.name)
        # Icarus would let a sum that is an index keep its carry.
        return (
            f"{self.name}[{{{address}}}]"
            if " " in address and address[0] != "{"
            else f"{self.name}[{address}]"
        )

    def _always(self, port: Any, read: Reader) -> str:
        return f"always @({port.clk_edge}edge {read((port.clk,), 'clock')})"


def mark_for_ultra_ram(netlist: Any) -> None:
    """UltraRAM has neither initial contents nor a read without a clock."""
    unclocked = {cell.memory for cell in netlist.cells if isinstance(cell, nir.AsyncReadPort)}
    for index, cell in enumerate(netlist.cells):
        if not isinstance(cell, nir.Memory) or index in unclocked or any(cell.init):
            continue
        if cell.depth >= _ULTRA_ROWS and cell.depth * cell.width >= _ULTRA_BITS:
            cell.attributes = {**cell.attributes, "ram_style": "ultra"}


def _lanes(port: Any) -> Iterator[tuple[int, int, int]]:
    """Each enable of a write port, and the bits that it is for."""
    low = 0
    for enable, group in groupby(port.en):
        high = low + len(list(group))
        yield enable, low, high
        low = high
