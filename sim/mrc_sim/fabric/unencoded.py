"""A golden NIC's packet that crosses the fabric as a value. Its bytes are made only if read.

Only the common packets do: Writes, SACKs and ACKs, without encapsulation or a VLAN tag.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import lru_cache
from operator import attrgetter, itemgetter

from mrc_driver.config import MAX_FRAME
from mrc_golden.wire import formats as f
from mrc_golden.wire import packets
from mrc_golden.wire.encode import encode
from mrc_sim.fabric.packet import ECN_CE, Packet

_ETHERNET, _ICRC = 14, 4
_WRITE_HEADERS = f.METH.size + f.TSETH.size + f.RETH.size
_EXTENSION_BYTES: dict[int, int] = {
    **dict.fromkeys(packets.WRITES, _WRITE_HEADERS),
    **dict.fromkeys(packets.WITH_IMMEDIATE, _WRITE_HEADERS + f.IMMDT.size),
    packets.Opcode.SACK: f.SETH.size,
    packets.Opcode.ACK: f.AETH.size,
}
_UDP_BYTES = {opcode: f.UDP_BTH.size + size + _ICRC for opcode, size in _EXTENSION_BYTES.items()}
_IDENTITY = itemgetter("udp_port", "p_key", "control_p_key")

_AFTER_ROUTE = attrgetter(*(field.name for field in fields(packets.Packet)[1:]))

_Addressing = tuple[int, int, int, bytes, bytes]


class Unencoded(Packet):
    """Has the fields that `Packet` would read from the frame. The fabric adds when and where."""

    __slots__ = ("_identity", "_settings")

    def __init__(
        self, value: packets.Packet, settings: Mapping[str, int], addressing: _Addressing
    ) -> None:
        self.value, self._settings, self._frame = value, settings, b""
        self._identity = _IDENTITY(settings)
        self.delay_ps, self.held = 0, None
        self.dropped = self.corrupt = self.trimmed = False
        self.opcode, self.dest_qp = value.opcode, value.dest_qp
        self.psn, self.rtx, self.dest_mac = value.psn, value.rtx, value.route.dest_mac
        self.outer = self.inner = _ETHERNET
        self.udp, self.ev, self.traffic_class, self.destination, self.flow_key = addressing
        self.payload_bytes = payload = len(value.payload)
        value.udp_length = _UDP_BYTES[value.opcode] + payload + -payload % 4
        self.length = self.udp + value.udp_length

    @property
    def frame(self) -> bytes:
        if self.value and not self._frame:
            self._frame = encode(self.value, self._settings)
        return self._frame

    def mark(self) -> None:
        if not (value := self.value):
            return super().mark()
        # A copy, since the fabric may have duplicated the packet.
        self.value, self._frame = packets.Packet(_marked(value.route), *_AFTER_ROUTE(value)), b""
        self.traffic_class |= ECN_CE
        return None

    def value_for(self, settings: Mapping[str, int]) -> packets.Packet | None:
        """The packet, if it is unchanged and a NIC with these registers would take it as it is."""
        if (value := self.value) is None:
            return None
        route = value.route
        taken = (
            route.dest_mac == settings["mac"]
            and route.dest_ip == settings["ipv6" if route.ipv6 else "ipv4"]
            and self._identity == _IDENTITY(settings)
            and route.dscp not in (settings["dscp_trimmed"], settings["dscp_trimmed_lasthop"])
            and not settings["ev_swap"]
            and self.length <= MAX_FRAME
        )
        return value if taken else None


Transmit = Callable[[int, bytes | Unencoded], None]
"""How a NIC hands over a frame, with its plane, when the last bit has left the port."""


def for_the_wire(packet: packets.Packet, settings: Mapping[str, int]) -> bytes | Unencoded:
    """`settings` must never change, for the bytes may be made later."""
    if (
        packet.opcode in _UDP_BYTES
        and not settings["ev_swap"]
        and (addressing := _addressing(packet.route, settings["udp_port"]))
    ):
        return Unencoded(packet, settings, addressing)
    return encode(packet, settings)


@lru_cache(maxsize=1 << 14)
def _marked(route: packets.Route) -> packets.Route:
    return route._replace(ecn=ECN_CE)


@lru_cache(maxsize=1 << 14)
def _addressing(route: packets.Route, udp_port: int) -> _Addressing | None:
    """None if switches need the bytes, or if the frame cannot hold all of the route."""
    label, port = divmod(route.entropy, 1 << 16)
    if route.encapsulation or route.vlan or (not route.ipv6 and (label or route.dest_ip >> 32)):
        return None
    header, size = (f.IPV6, 16) if route.ipv6 else (f.IPV4, 4)
    destination = route.dest_ip.to_bytes(size)
    flow_key = label.to_bytes(2) if route.ipv6 else b""
    flow_key += route.source_ip.to_bytes(size) + destination + (port << 16 | udp_port).to_bytes(4)
    traffic_class = route.dscp << 2 | route.ecn
    return _ETHERNET + header.size, route.entropy, traffic_class, destination, flow_key
