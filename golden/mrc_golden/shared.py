"""What all parts of the model have in common: tables, registers, counters and the way out."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple, Protocol

from mrc_driver import registers
from mrc_driver.commands import ARGUMENTS, Op
from mrc_driver.config import NicConfig
from mrc_golden.wire.packets import Packet, Route

Entry = SimpleNamespace
"""One table entry, with the fields of its layout in `mrc_driver.commands`."""


class IllegalStep(Exception):
    """The model was asked to take a step that its state does not allow."""


class Segment(NamedTuple):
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


class Table(defaultdict[int, Entry]):
    def __init__(self, op: Op) -> None:
        super().__init__(lambda: Entry(**ARGUMENTS[op].unpack(0)))


class Shared:
    def __init__(self, config: NicConfig, outputs: Outputs) -> None:
        self.config = config
        self.out = outputs
        self.settings = {register.name: register.reset for register in registers.SETTINGS}
        self.counters: Counter[str] = Counter()
        self.tables = {op: Table(op) for op in Op if op.name.startswith("SET_")}
        self.paths = self.tables[Op.SET_PATH]
        self._evs, self._ev_rows = self.tables[Op.SET_EV], self.tables[Op.SET_EV_ROW]
        self._rows = config.rows
        self.requestor_errors: deque[int] = deque()
        """QPs whose responder has yet to learn that their requestor failed."""
        self.notes: deque[tuple[int, bool]] = deque()
        """From the responder to the requestor: a QP, and whether it failed or is receiving."""

    def ev_row(self, profile: int, row: int) -> Entry:
        return self._ev_rows[profile % self.config.profiles * self._rows + row]

    def source_ip(self, ipv6: int) -> int:
        return self.settings["ipv6" if ipv6 else "ipv4"]

    def route(self, path: Entry, ev: int, dscp: int, ecn: int) -> Route:
        """The way to a path's peer over one EV of its profile."""
        entry = self._evs[path.profile % self.config.profiles * self.config.evs + ev]
        return Route(
            path.dest_mac,
            self.settings["mac"],
            path.ipv6,
            self.source_ip(path.ipv6),
            path.dest_ip,
            dscp,
            ecn,
            entry.entropy,
            entry.encapsulation,
            entry.outer_dest,
            entry.srh_segment,
        )

    def region(self, key: int, key_bits: int, pd: int, address: int, length: int) -> Entry | None:
        """The memory region that `key` names, if the bytes lie within it."""
        mr = self.tables[Op.SET_MR][key % self.config.mrs]
        named = mr.key % (1 << key_bits) == key and mr.pd == pd
        return mr if named and mr.start <= address and address + length - 1 <= mr.last else None


def from_peer(path: Entry, packet: Packet) -> bool:
    return (packet.route.ipv6, packet.route.source_ip) == (path.ipv6, path.dest_ip)


def mtu_of(path: Entry) -> int:
    return 256 << min(int(path.log_mtu), 4)
