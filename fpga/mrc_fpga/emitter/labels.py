"""The names that the source gives to groups of nets: signals, their fields and their states."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from mrc_fpga.emitter.names import Names, snake_case
from mrc_fpga.netlist import Bits, is_run

_Path = tuple[str | int, ...]


class States(NamedTuple):
    """The named values of an enum or of a state machine."""

    kind: str
    width: int
    names: tuple[tuple[int, str], ...]


class Member(NamedTuple):
    name: str
    low: int
    high: int


@dataclass(eq=False)
class Label:
    wish: str
    """The name that it would like. For a field, only the last part."""
    nets: Bits
    fields: list[Label] = field(default_factory=list)
    """Lowest first, and with no gap or overlap."""
    states: States | None = None
    members: tuple[Member, ...] = ()
    """Of a union: the fields of all its variants."""
    name: str = ""

    def walk(self) -> Iterator[Label]:
        yield self
        for part in self.fields:
            yield from part.walk()

    def copy(self, wish: str) -> Label:
        return replace(self, wish=wish, fields=[x.copy(x.wish) for x in self.fields], name="")

    def member_at(self, low: int, high: int) -> Member | None:
        """None too if two variants have a field there, since either name could mislead."""
        found = [member for member in self.members if member[1:] == (low, high)]
        return found[0] if len(found) == 1 else None

    def christen(self, names: Names, prefix: str = "") -> Label:
        """Give it and its fields their identifiers, unless they have them."""
        self.name = self.name or names.claim(prefix + self.wish)
        for part in self.fields:
            part.christen(names, f"{self.name}__" if self.name[0] != "\\" else f"{self.wish}__")
        return self

    def split(self, cuts: set[int], start: int = 0) -> Iterator[Label]:
        """Itself, or its fields if one of these bit positions lies inside it."""
        if self.fields and any(start < cut < start + len(self.nets) for cut in cuts):
            for part in self.fields:
                yield from part.split(cuts, start)
                start += len(part.nets)
        else:
            yield self


def label_of(netlist: Any, signal: Any, wish: str) -> Label:
    found = netlist.signal_fields.get(signal, {})
    children: dict[_Path, list[_Path]] = {}
    for path in found:
        if path and found[path].value:
            children.setdefault(path[:-1], []).append(path)

    def build(path: _Path, wish: str, nets: Bits) -> Label:
        parts = [build(p, str(p[-1]), tuple(found[p].value)) for p in children.get(path, ())]
        # A lone field adds only a second name.
        tiled = len(parts) > 1 and tuple(net for part in parts for net in part.nets) == nets
        if len(parts) > 1 and not tiled:
            members = (member for part in parts for member in _members(part, nets, ""))
            return Label(wish, nets, members=tuple(members))
        return Label(wish, nets, parts if tiled else [], _enum(found.get(path)))

    label = build((), wish, tuple(netlist.signals[signal]))
    label.states = label.states or _machine(signal)
    return label


def _members(label: Label, union: Bits, prefix: str) -> Iterator[Member]:
    if label.fields:
        for part in label.fields:
            yield from _members(part, union, f"{prefix}{label.wish}__")
    elif is_run(union):  # or else it only repeats other signals
        low = label.nets[0] - union[0]
        yield Member(prefix + label.wish, low, low + len(label.nets))


def _enum(found: Any) -> States | None:
    if found is None or not found.enum_variants:
        return None
    kind = snake_case((found.enum_name or "enum").rpartition(".")[2])
    width = len(found.value)
    names = sorted((value % (1 << width), name) for value, name in found.enum_variants.items())
    return States(kind, width, tuple(names))


def _machine(signal: Any) -> States | None:
    """`m.FSM` leaves the names of its states only in a decoder, which gives `NAME/number`."""
    if not (signal.decoder and signal.name.endswith("_state") and len(signal) <= 16):
        return None
    names = []
    with suppress(KeyError):
        for value in range(1 << len(signal)):
            names.append((value, signal.decoder(value).rpartition("/")[0] or str(value)))
    return States(signal.name.removesuffix("_state"), len(signal), tuple(names))
