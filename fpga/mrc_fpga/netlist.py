"""From an Amaranth component to Amaranth's own netlist of it.

That netlist is private to Amaranth, whose version is pinned for this reason.
"""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

from amaranth.hdl import ClockSignal, Const, Instance, ResetSignal, Value
from amaranth.lib import wiring

# Amaranth's type stubs leave these out.
nir: Any = import_module("amaranth.hdl._nir")
_ir: Any = import_module("amaranth.hdl._ir")

Bits = tuple[int, ...]
"""Nets, lowest bit first. Nets 0 and 1 are the constants."""


class Design(NamedTuple):
    netlist: Any
    fragments: dict[tuple[str, ...], Any]
    """By path: what each module, memory and instance was elaborated to."""


class _Platform:
    """Elaborates a repeated component once, as a design of its own."""

    def __init__(self, top: str) -> None:
        self._top = top
        self.designs: dict[str, Design] = {}

    def add(self, component: wiring.Component[Any], name: str) -> None:
        ways = {wiring.In: _ir.PortDirection.Input, wiring.Out: _ir.PortDirection.Output}
        listed = [(port, value, ways[flow]) for port, flow, value in ports(component)]
        design = _ir.Fragment.get(component, self).prepare(ports=listed, hierarchy=(name,))
        fragments = {info.name: fragment for fragment, info in design.fragments.items()}
        self.designs[name] = Design(_ir.build_netlist(design), fragments)

    def get_repeated(self, name: str, component: wiring.Component[Any]) -> Instance:
        """An instance of module `name`. All components given that name must be equal."""
        module = f"{self._top}.{name}"
        if module in self.designs:
            # It is used, by proxy: spare the user Amaranth's warning that it was not.
            component._MustUse__silence = True
        else:
            self.add(component, module)
        pins: list[Any] = [("i", "clk", ClockSignal()), ("i", "rst", ResetSignal())]
        for port, flow, value in ports(component):
            pins.append(("i" if flow == wiring.In else "o", port, value))
        return Instance(module, *pins)


def ports(component: wiring.Component[Any]) -> Iterator[tuple[str, wiring.Flow, Value]]:
    for path, member, value in component.signature.flatten(component):
        # A constant, such as the `ready` of a stream that is always ready, needs no port.
        # Nor does an empty payload, and Verilog has no way to declare one.
        if not isinstance(value, Const) and len(Value.cast(value)):
            yield "__".join(map(str, path)), member.flow, Value.cast(value)


def elaborate(component: wiring.Component[Any], name: str) -> dict[str, Design]:
    """By name: the design of each repeated component, and last that of the whole."""
    platform = _Platform(name)
    platform.add(component, name)
    return platform.designs


def outputs(cell: int, width: int, start: int = 0) -> Bits:
    """The nets that the cell of this index drives."""
    first = (cell << 16) + start
    return tuple(range(first, first + width))


def constant(value: int, width: int) -> Bits:
    return tuple(value >> bit & 1 for bit in range(width))


def value_of(bits: Bits) -> int | None:
    """None unless all are constant."""
    return None if any(net > 1 for net in bits) else sum(net << n for n, net in enumerate(bits))


def is_run(bits: Bits) -> bool:
    """Whether they are neighbouring outputs of one cell."""
    return bits[0] > 1 and bits == tuple(range(bits[0], bits[0] + len(bits)))
