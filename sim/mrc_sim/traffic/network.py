"""Hosts on a fabric: what flows and scripted tests are both run on."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from mrc_driver import EvProfile, MemoryRegion, Nic, QpOptions, QueuePair
from mrc_sim.captures.writer import Capture
from mrc_sim.engines.engine import Engine
from mrc_sim.fabric import Fabric, addressing
from mrc_sim.hosts.host import Card, Host, resolution_ns
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.kernel import NEVER, NS, US
from mrc_sim.scenario import defaults
from mrc_sim.traffic.buffers import Arena
from mrc_sim.traffic.connection import Connection, MrcConnection, Request
from mrc_sim.traffic.meter import QpMeter


class Network:
    """All methods block while simulated time passes, on any engine."""

    def __init__(self, engine: Engine, capture: Capture | None = None) -> None:
        self.engine = engine
        self.scenario = engine.scenario
        self.kernel = engine.kernel
        self.fabric = Fabric(self.scenario, self.kernel, capture)
        self.options = defaults.qp_options(self.scenario)
        self.hosts: dict[int, Host] = {}
        self._arena_regions: dict[tuple[int, bool], MemoryRegion] = {}
        """Of the arenas, by host and by whether peers write to it."""
        self._cards: list[Card] = []
        self._profiles: dict[tuple[int, bool, int], EvProfile] = {}

    @property
    def program_options(self) -> QpOptions:
        """A program is written for a real NIC, so it gets the driver's PSNs and patience."""
        unset = {"first_psn", "retry_exponential"} - self.scenario.nic.model_fields_set
        return replace(self.options, **{name: getattr(QpOptions(), name) for name in unset})

    def plug_in(
        self, indices: Iterable[int], new_memory: Callable[[], HostMemory] = HostMemory
    ) -> list[tuple[int, HostMemory, Card]]:
        """Make all the NICs at once: opening a driver takes simulated time, so it comes after."""
        parts = []
        for index in indices:
            memory = new_memory()
            card = self.engine.make_card(index, memory, partial(self.fabric.send, index))
            self.fabric.attach(index, card)
            parts.append((index, memory, card))
        self._cards = [card for _, _, card in parts]
        return parts

    def open_hosts(self, indices: Iterable[int]) -> None:
        """Call once, first of all."""
        for index, memory, card in self.plug_in(indices):
            self.hosts[index] = Host(index, self.scenario, self.kernel, memory, card)

    def arena(self, index: int, size: int, *, target: bool) -> Arena:
        """A host's one region for sources, or for targets."""
        host = self.hosts[index]
        arena = Arena(host.memory, size)
        region = host.nic.register_memory(arena.address, arena.length, remote_write=target)
        self._arena_regions[index, target] = region
        return arena

    def open_connection(self, request: Request) -> Connection:
        """A new pair of QPs, from one host's source arena to another's target arena."""
        src, dst, regions = request.flow.src, request.flow.dst, self._arena_regions
        keys = regions[src, False].l_key, regions[dst, True].r_key
        connection = MrcConnection(request, self.hosts[src], self.hosts[dst], self.options, *keys)
        self.join(src, connection.qp, dst, connection.peer, shared=True)
        self.fabric.meter(dst, connection.peer.number, QpMeter(request.meter))
        return connection

    def counters(self) -> dict[int, dict[str, int]]:
        return {index: host.nic.counters() for index, host in self.hosts.items()}

    def profile(
        self, src: int, dst: int, *, shared: bool = False, nic: Nic | None = None
    ) -> EvProfile:
        """The EVs that suit the fabric's routing.

        Under SRv6 a `shared` profile leaves the peer's bits to the QP. So a host needs two: for
        the peers on its own T0, and for all others.
        """
        fabric = self.scenario.fabric
        peer_sid = addressing.peer_sid(fabric, src, dst)
        near = bool(peer_sid) and src // fabric.hosts_per_t0 == dst // fabric.hosts_per_t0
        key = src, near, 0 if shared else peer_sid
        if key not in self._profiles:
            mode, evs = addressing.evs(self.scenario, src, dst, peer_sid if shared else 0)
            self._profiles[key] = (nic or self.hosts[src].nic).create_ev_profile(evs, mode)
        return self._profiles[key]

    def join(
        self, a: int, a_qp: QueuePair, b: int, b_qp: QueuePair, *, shared: bool = False
    ) -> None:
        """Connect a QP of host `a` and one of host `b` to each other."""
        for src, ours, dst, theirs in ((a, a_qp, b, b_qp), (b, b_qp, a, a_qp)):
            peer = theirs.address(self.scenario.nic.ip)
            if shared:
                peer = replace(peer, peer_sid=addressing.peer_sid(self.scenario.fabric, src, dst))
            ours.connect(peer, self.profile(src, dst, shared=shared))

    def start(self) -> None:
        """Let set-up end, and make that moment scenario time 0."""
        self.engine.run_until(lambda: not self.engine.writes_pending(), NEVER)
        if self.scenario.fabric.routed:
            # Not for long: a fault may keep a gateway from answering.
            self.advance(self._resolved, resolution_ns(self.scenario) * NS / US)
            self.engine.run_until(lambda: not self.engine.writes_pending(), NEVER)
        self.fabric.start()

    def _resolved(self) -> bool:
        planes = range(self.scenario.nic.config.planes)
        return all(host.nic.ports.next_hop(n) for host in self.hosts.values() for n in planes)

    @property
    def now_us(self) -> float:
        return self.fabric.now_ps / US

    def advance(self, done: Callable[[], object], for_us: float) -> bool:
        """Run until `done()` holds (True), or for that long (False)."""
        return self.engine.run_until(done, self.kernel.now + round(for_us * US))

    def quiet(self) -> bool:
        """Nothing moves."""
        return not self.fabric.in_flight and all(card.idle() for card in self._cards)

    def drain(self) -> None:
        """Run until nothing moves and the model expects nothing more, for a bounded time."""
        limit_us = 100 + 20 * self.options.base_rtt_ns * NS / US
        self.advance(lambda: self.quiet() and not self.engine.outstanding(), limit_us)
