"""The NIC's ports, grouped into valid/ready channels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from mrc_driver.config import NicConfig

INCR = 1


@dataclass(frozen=True)
class Channel:
    """A handshake and its payload. A *beat* is the payload as one integer, first field lowest."""

    name: str
    """Such as `data0_aw`, `ring_r`, `axil_b`, `tx1` or `rx0`."""
    prefix: str
    """A field's port is this and the field's name; so are `valid` and `ready`."""
    to_nic: bool
    fields: tuple[tuple[str, int], ...]

    @cached_property
    def width(self) -> int:
        return sum(width for _, width in self.fields)

    @property
    def ports(self) -> list[tuple[str, int, bool]]:
        """The name and width of each port, and whether it is an input of the NIC."""
        forward = [*self.fields, ("valid", 1)]
        ports = [(self.prefix + field, width, self.to_nic) for field, width in forward]
        return [*ports, (self.prefix + "ready", 1, not self.to_nic)]

    def shift(self, field: str) -> int:
        names = [name for name, _ in self.fields]
        return sum(width for _, width in self.fields[: names.index(field)])

    def unpack(self, beat: int) -> dict[str, int]:
        values = {}
        for name, width in self.fields:
            values[name] = beat & (1 << width) - 1
            beat >>= width
        return values


def memory_buses(config: NicConfig) -> list[str]:
    return ["ring", *(f"data{plane}" for plane in range(config.planes))]


def channels(config: NicConfig) -> dict[str, Channel]:
    data, lanes = ("data", config.data_width), config.data_bytes
    lite = (("addr", 16), ("prot", 3))
    found = [
        Channel("axil_aw", "s_axil_aw", True, lite),
        Channel("axil_w", "s_axil_w", True, (("data", 32), ("strb", 4))),
        Channel("axil_b", "s_axil_b", False, (("resp", 2),)),
        Channel("axil_ar", "s_axil_ar", True, lite),
        Channel("axil_r", "s_axil_r", False, (("data", 32), ("resp", 2))),
    ]
    burst = (("addr", 64), ("len", 8), ("size", 3), ("burst", 2))
    address = (*burst, ("id", 1), ("lock", 1), ("cache", 4), ("prot", 3))
    for bus in memory_buses(config):
        for name, to_nic, fields in (
            ("aw", False, address),
            ("w", False, (data, ("strb", lanes), ("last", 1))),
            ("b", True, (("resp", 2), ("id", 1))),
            ("ar", False, address),
            ("r", True, (data, ("resp", 2), ("id", 1), ("last", 1))),
        ):
            found.append(Channel(f"{bus}_{name}", f"m_axi_{bus}_{name}", to_nic, fields))
    stream = (data, ("keep", lanes), ("user", 1), ("last", 1))
    for plane in range(config.planes):
        found.append(Channel(f"tx{plane}", f"m_axis_tx{plane}_t", False, stream))
        found.append(Channel(f"rx{plane}", f"s_axis_rx{plane}_t", True, stream))
    return {channel.name: channel for channel in found}
