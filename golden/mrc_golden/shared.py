"""What all parts of the model have in common: tables, registers, counters and outputs."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from mrc_driver import registers
from mrc_driver.commands import ARGUMENTS, Encapsulation, Op
from mrc_driver.config import NicConfig
from mrc_golden.wire.packets import Packet, Route

_MOST_ROUTES = 1024


class Entry:
    """One table entry, with the fields of its layout in `mrc_driver.commands`. Never changed."""

    def __init__(self, **fields: int) -> None:
        for name, value in fields.items():
            setattr(self, name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class IllegalStep(Exception):
    """The model was asked to take a step that its state does not allow."""


class Segment(NamedTuple):
    """A run of bytes in host memory."""

    address: int
    length: int


class Command(NamedTuple):
    op: Op
    context: int
    argument: Entry


class Outputs(Protocol):
    """What the model asks of the world. Answers come back later, as inputs."""

    def send(self, plane: int, packet: Packet, payload: Sequence[Segment]) -> None:
        """Read the payload from host memory and transmit the packet."""

    def place(self, plane: int, address: int, payload: bytes) -> None:
        """Write to host memory, and then call `Commit.written`."""

    def read_ring(self, address: int) -> None:
        """Read one work request, and then call `Requestor.ring_data`."""

    def write_ring(self, address: int, entry: bytes) -> None: ...

    def send_frame(self, plane: int, frame: Segment) -> None:
        """Read a frame from host memory, transmit it, and then call `SlowPath.sent`."""

    def place_frame(self, plane: int, address: int, frame: bytes) -> None:
        """Write to host memory, and then call `SlowPath.written`."""


class Table(defaultdict[int, Entry]):
    """The entries that one `SET_` command writes, by index. An unwritten entry is all zeros."""

    def __init__(self, op: Op) -> None:
        super().__init__(lambda: Entry(**ARGUMENTS[op].unpack(0)))


class Shared:
    """The state that the host sets, and the queues between the requestor and the responder."""

    def __init__(self, config: NicConfig, outputs: Outputs) -> None:
        self.config = config
        self.out = outputs
        self.settings = {register.name: register.reset for register in registers.SETTINGS}
        self.counters: defaultdict[str, int] = defaultdict(int)
        self.tables = {op: Table(op) for op in Op if op.name.startswith("SET_")}
        self.paths = self.tables[Op.SET_PATH]
        self._evs, self._ev_rows = self.tables[Op.SET_EV], self.tables[Op.SET_EV_ROW]
        self._regions = self.tables[Op.SET_MR]
        self._ports = self.tables[Op.SET_PORT]
        self._rows, self._evs_per_plane = config.rows, config.evs_per_plane
        self.port_settings = [dict(self.settings)] * config.planes
        """By plane, the settings with its own `mac`. Each is replaced, and never changed."""
        self.routes: dict[tuple[Entry, int, int, int], Route] = {}
        """A cache for `route`, emptied whenever a register or a table changes."""
        self.requestor_errors: deque[int] = deque()
        """QPs whose responder has yet to learn that their requestor failed."""
        self.notes: deque[tuple[int, bool]] = deque()
        """News for the requestor: a QP whose responder has failed (True) or is receiving."""

    def update_ports(self) -> None:
        """Call after a setting or a port has changed."""
        settings, macs = (
            dict(self.settings),
            (self._ports[n].mac for n in range(self.config.planes)),
        )
        self.port_settings[:] = [settings | {"mac": mac} if mac else settings for mac in macs]

    def link(self, plane: int, dest_mac: int) -> tuple[int, int, int]:
        """The destination, source and VLAN tag of a frame on that plane.

        11.5: each port has its own MAC address, and may have its own next hop.
        """
        port = self._ports[plane]
        return port.next_hop or dest_mac, port.mac or self.settings["mac"], port.vlan

    def ev_row(self, profile: int, row: int) -> Entry:
        return self._ev_rows[profile % self.config.profiles * self._rows + row]

    def route(self, path: Entry, ev: int, dscp: int, ecn: int) -> Route:
        """The addresses and entropy of a packet to a path's peer, on one EV of its profile."""
        key = path, ev, dscp, ecn
        if (route := self.routes.get(key)) is None:
            if len(self.routes) == _MOST_ROUTES:
                self.routes.clear()
            route = self.routes[key] = self._route(*key)
        return route

    def _route(self, path: Entry, ev: int, dscp: int, ecn: int) -> Route:
        entry = self._evs[path.profile % self.config.profiles * self.config.evs + ev]
        # 7.4.3: the EV gives the UDP port and flow label, or under SRv6 the outer destination and
        # SRH. Policy: the QP adds the bits that name its peer, so that one profile serves many
        # peers.
        peer = path.peer_sid if path.has_peer_sid else 0
        # 9.2: an SRH either holds further uSIDs or copies the outer destination.
        further = entry.encapsulation == Encapsulation.SRH_FURTHER
        dest_mac, source_mac, vlan = self.link(ev // self._evs_per_plane, path.dest_mac)
        return Route(
            dest_mac,
            source_mac,
            path.ipv6,
            self.settings["ipv6" if path.ipv6 else "ipv4"],
            path.dest_ip,
            dscp,
            ecn,
            entry.entropy,
            entry.encapsulation if self.config.srv6 else Encapsulation.PLAIN,
            entry.outer_dest | (0 if further else peer),
            entry.srh_segment | peer,
            vlan,
        )

    def region(self, key: int, key_bits: int, pd: int, address: int, length: int) -> Entry | None:
        """The memory region that `key` names, if the bytes lie within it."""
        mr = self._regions[key % self.config.mrs]
        named = mr.key % (1 << key_bits) == key and mr.pd == pd
        return mr if named and mr.start <= address and address + length - 1 <= mr.last else None


def from_peer(path: Entry, packet: Packet) -> bool:
    """Whether a packet comes from the address that the QP is connected to.

    Policy: anything else is dropped, so that a stranger cannot fail the QP or complete its work.
    """
    return bool(packet.route.source_ip == path.dest_ip and packet.route.ipv6 == path.ipv6)


def mtu_of(path: Entry) -> int:
    return 256 << path.log_mtu if path.log_mtu < 4 else 4096
