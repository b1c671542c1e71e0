"""A host: memory, a NIC, and the driver on the two."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol, TypeVar

from mrc_driver import Completion, CompletionQueue, Device, Nic
from mrc_driver.cq import Ring
from mrc_driver.events import Event
from mrc_driver.rings import MAX_RING
from mrc_sim.errors import Violation
from mrc_sim.fabric.addressing import gateway_ip, host_ip, host_mac, port_mac
from mrc_sim.fabric.clos import Endpoint
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.kernel import NEVER, NS, Kernel
from mrc_sim.scenario import Scenario
from mrc_sim.scenario.links import Wires

T = TypeVar("T")


class Card(Endpoint, Protocol):
    """A NIC of any make, between its host and the fabric."""

    def read32(self, offset: int) -> int: ...

    def write32(self, offset: int, value: int) -> None: ...

    def idle(self) -> bool: ...


class CardDevice:
    """The driver's `Device`."""

    def __init__(self, card: Card, memory: HostMemory) -> None:
        self.read32, self.write32 = card.read32, card.write32
        self.alloc, self.free, self._memory = memory.alloc, memory.free, memory
        self.map, self.unmap = memory.map, memory.unmap

    def read(self, address: int, length: int) -> bytes:
        return self._memory.read(int(address), int(length))

    def write(self, address: int, data: bytes) -> None:
        self._memory.write(int(address), data)


class KernelTimer:
    """The driver's `Timer`. It calls `wake` only at times that the driver has asked for.

    Reading the RTL's `time` register would run the simulation from within one of its own events.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._due_ps = kernel, NEVER
        self.wake: Callable[[], object] = lambda: None

    def now_ns(self) -> int:
        return self._kernel.now // NS

    def wake_at(self, time_ns: int) -> None:
        if (due_ps := max(time_ns * NS, self._kernel.now)) < self._due_ps:
            self._due_ps = due_ps
            self._kernel.at(due_ps, self._ring)

    def _ring(self) -> None:
        if self._due_ps == self._kernel.now:
            self._due_ps = NEVER
            self.wake()


def open_nic(device: Device, index: int, **arguments: Any) -> Nic:
    """The driver, with the addresses that the fabric gives that host."""
    return Nic(
        device,
        mac=host_mac(index),
        ipv4=str(host_ip(index, 4)),
        ipv6=str(host_ip(index, 6)),
        **arguments,
    )


def resolution_ns(scenario: Scenario) -> float:
    """Ample time for a gateway's answer, with the announcements that go before the question."""
    fabric = scenario.fabric
    link_ns = Wires(scenario).longest()[0].delay_ns + fabric.switch_latency_ns
    return 2 * (link_ns + fabric.jitter_ns) + 12 * scenario.nic.host_latency_ns + 4000


def open_card(
    card: Card, memory: HostMemory, index: int, scenario: Scenario, timer: KernelTimer
) -> Nic:
    latency_ns, seed = scenario.nic.host_latency_ns, scenario.seed + index
    device = CardDevice(card, memory)
    nic = open_nic(
        device,
        index,
        host_latency_ns=latency_ns,
        seed=seed,
        timer=timer,
        dialect=scenario.nic.dialect,
    )
    timer.wake = nic.tend
    if scenario.fabric.routed:
        nic.ports.retry_ns = resolution_ns(scenario)
        gateway, vlan = gateway_ip(scenario.nic.ip), scenario.fabric.vlan
        for plane in range(nic.config.planes):
            nic.ports.configure(plane, mac=port_mac(index, plane), gateway=gateway, vlan=vlan)
    return nic


class Host:
    """Its rings are polled as soon as the NIC writes to them, like a thread that spins."""

    def __init__(
        self, index: int, scenario: Scenario, kernel: Kernel, memory: HostMemory, card: Card
    ) -> None:
        self.index = index
        self.memory = memory
        self.card = card
        self._kernel = kernel
        timer = KernelTimer(kernel)
        self.nic = open_card(card, memory, index, scenario, timer)
        self.events: list[Event] = []
        timer.wake = lambda: self.events.extend(self.nic.poll_events())
        self.listeners: dict[int, Callable[[Completion], object]] = {}
        """Who takes each QP's completions, by QP number."""
        self.follow(self.nic.events, self.events.append)
        self.cq = self.create_cq()

    @cached_property
    def receive_cq(self) -> CompletionQueue:
        """Large, because a receive completion cannot wait for room."""
        return self.create_cq(MAX_RING)

    def create_cq(self, size: int = 1024) -> CompletionQueue:
        """A queue whose completions go to `listeners`."""
        cq = self.nic.create_cq(size)
        self.follow(cq, self.deliver)
        return cq

    def deliver(self, completion: Completion) -> None:
        self.listeners[completion.qp](completion)

    def follow(self, ring: Ring[T], take: Callable[[T], object]) -> None:
        """From now on, poll the ring after each write to it."""
        due = False

        def poll() -> None:
            nonlocal due
            due = False
            try:
                entries = [] if ring.closed else ring.poll()
            except (IndexError, ValueError):
                raise Violation(
                    f"host {self.index}: ring {ring.number} has an entry that fits no request"
                ) from None
            for entry in entries:
                take(entry)

        def written(address: int, length: int) -> None:
            nonlocal due
            # Not at once: the NIC that is writing must not be entered again through a doorbell.
            if not due:
                due = True
                self._kernel.at(self._kernel.now, poll)

        self.memory.watch(ring.address, ring.ring_bytes, written)
