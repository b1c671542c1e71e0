"""What the user writes: a declaration of the design, and the calls that a host would make."""

from __future__ import annotations

from collections.abc import Awaitable, Collection, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from typing import Any, NamedTuple

from mrc_driver import Completion

FEATURES = (
    "responder",
    "requestor",
    "trim_nack",
    "service_time",
    "dynamic_mpr",
    "endpoint",
    "srv6",
)


class Region(NamedTuple):
    """Registered memory. `key` is its R_Key, or its local key if peers may not write to it."""

    address: int
    key: int


@dataclass(frozen=True)
class Connection:
    """What the tester, which is the peer, asks of a new QP."""

    peer_mac: int
    peer_ip: IPv4Address | IPv6Address
    peer_qp: int
    peer_psn: int = 0x1234
    """The first PSN that the design receives."""
    first_psn: int = 0x4321
    """The first PSN that the design sends."""
    peer_mpr: int = 128
    """The tester's PSN window, in packets."""
    peer_max_wimm: int = 32
    timeout: int = 24
    """The local ACK timeout is 1.024 us times 2 to this power."""
    retry_linear: int = 7
    retry_exponential: int = 7
    dynamic_mpr: bool = False
    service_time: bool = False
    srv6_paths: tuple[IPv6Address, ...] = ()
    """If there are any, the outer destinations by which the tester is reached."""


class Adapter:
    """Subclass it. Under cocotb any method but `__init__` may be `async`."""

    clock: str = "clk"
    clock_ns: float = 4
    reset: str = "rst"
    reset_level: int = 1
    ports: Sequence[tuple[str, str]] = (("s_axis_rx", "m_axis_tx"),)
    """Per plane, the signal prefixes of the design's input and of its output."""

    features: Collection[str] = ("responder", "requestor")
    patience_us: float = 5
    """The longest that the design takes to act on a frame or a call."""
    mtu: int = 256
    mpr: int = 128
    max_wimm: int = 0
    qps: int = 1

    mac: int | Sequence[int] = 0x02_00_00_00_00_01
    """One for all ports, or one for each."""
    ipv6: str | None = "fd00::1"
    ipv4: str | None = None
    dialect: str = "default"
    bitmap_reversed: bool = False
    p_key: int = 0xFFFF
    control_p_key: int = 0xFFFF
    dscp_no_trim: int = 24
    dscp_trimmable: int | None = 26
    dscp_trimmed: int | None = None
    """By default the dialect's."""
    dscp_trimmed_lasthop: int | None = 46
    dscp_control: int = 48

    def __init__(self, dut: Any) -> None:
        """Called once for each run of the simulator: attach bus models to other ports here."""
        self.dut = dut

    def start(self) -> Awaitable[None] | None:
        """Called before each test, after a reset."""
        return None

    def connect(self, connection: Connection) -> Awaitable[int] | int:
        """Make a QP that is ready to send and receive, and give its number."""
        raise NotImplementedError

    def register(self, data: bytes, remote_write: bool) -> Awaitable[Region] | Region:
        """Register exactly `len(data)` bytes of new memory, which holds `data`."""
        raise NotImplementedError

    def read(self, region: Region, length: int) -> Awaitable[bytes] | bytes:
        """The region's first `length` bytes."""
        raise NotImplementedError

    def post_write(
        self, qp: int, wr_id: int, source: Region, length: int, to: Region, immediate: int | None
    ) -> Awaitable[None] | None:
        """Post a signalled Write of the first `length` bytes of `source`."""
        raise NotImplementedError

    def post_receive(self, qp: int, wr_id: int) -> Awaitable[None] | None:
        raise NotImplementedError

    def poll(self) -> Awaitable[Sequence[Completion]] | Sequence[Completion]:
        """The completions since the last call, of all QPs."""
        raise NotImplementedError
