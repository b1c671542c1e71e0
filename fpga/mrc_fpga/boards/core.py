"""The exported core as a cell of a board's top level."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from amaranth.hdl import ClockSignal, Instance, ResetSignal, Signal
from amaranth.lib import wiring

from mrc_driver.config import NicConfig
from mrc_fpga.modules import TOP
from mrc_fpga.signature import core_signature


class Core:
    """`mrc_nic` by name, so that a board uses the very file that `mrc verilog` writes."""

    def __init__(self, config: NicConfig) -> None:
        members = core_signature(config).members
        self.ports = {name: Signal(member.shape, name=name) for name, member in members.items()}
        self._inputs = {name for name, member in members.items() if member.flow == wiring.In}

    def bus(self, prefix: str) -> Any:
        """One bus, with the specification's signal names."""
        ports = {n: port for n, port in self.ports.items() if n.startswith(f"{prefix}_")}
        return SimpleNamespace(**{n.removeprefix(f"{prefix}_"): p for n, p in ports.items()})

    def instance(self) -> Instance:
        ports: list[Any] = [("i", "clk", ClockSignal()), ("i", "rst", ResetSignal())]
        ports += [("i" if n in self._inputs else "o", n, port) for n, port in self.ports.items()]
        return Instance(TOP, *ports)
