"""What the server needs of a NIC, be it simulated or a card."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from mrc_driver import Completion, CompletionQueue, EvProfile, Nic, QpAddress, QpOptions, QueuePair
from mrc_driver.config import MAX_MTU
from mrc_driver.device import Numbers
from mrc_driver.events import Ip
from mrc_driver.vfio.iommu import Pin


class ClientMemory(Protocol):
    """How the NIC and the clients reach each other's memory."""

    def file_of(self, address: int) -> int:
        """The memfd behind what `Device.alloc` gave. It stays the memory's."""

    def map_process(
        self, memory: int, address: int, length: int, writable: bool
    ) -> tuple[int, Pin | None]:
        """The bus address of a client's bytes. `memory` is its open /proc/self/mem."""

    def unmap(self, address: int) -> None: ...


class Route(NamedTuple):
    """What a program does not know of the way to its peer."""

    mac: int
    profile: EvProfile | None = None
    peer_sid: int = 0


@dataclass(eq=False)
class Station:
    """One served device."""

    nic: Nic
    memory: ClientMemory
    options: QpOptions
    ip_version: int
    route: Callable[[Ip], Route | None]
    """None while the peer's MAC address is being resolved."""
    on_connect: Callable[[int, QpAddress], None] = lambda qp, peer: None
    on_completion: Callable[[Ip, Completion], None] = lambda peer, completion: None
    settled: Callable[[QueuePair, float], bool] = lambda qp, posted_us: True
    """Whether work that was posted at that time, and that has no completion, must have ended."""
    largest_mtu: int = MAX_MTU
    pds: Numbers = field(default_factory=lambda: Numbers("protection domains", range(1, 1 << 16)))


class Demand(NamedTuple):
    """What the clients need of time."""

    working: bool
    """A work request is under way, or a client sleeps."""
    connected: bool
    due_us: float
    """When the first wait ends, on the clock of waits."""
    awaited: list[CompletionQueue]
    """The rings on which a client waits for an entry."""


class World(Protocol):
    """The NICs, and what moves their time."""

    stations: list[Station]
    files: dict[int, Callable[[], None]]
    """Whom to call when each of these can be read."""
    wait_us: float
    """A Python client's default `timeout_us`."""

    @property
    def now_us(self) -> float: ...

    @property
    def waited_us(self) -> float:
        """The clock of waits: `now_us`, plus the real time in which that stood still."""

    def step(self, demand: Demand) -> float | None:
        """Let a little time pass. Returns the seconds that the server may sleep, or None."""
