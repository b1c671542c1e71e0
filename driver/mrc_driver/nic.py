"""An open NIC and the resources made from it."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from ipaddress import IPv4Address, IPv6Address

from mrc_driver import registers
from mrc_driver.commands import Op
from mrc_driver.config import FIRST_QP
from mrc_driver.controller import NODE_EVENTS, Controller
from mrc_driver.cq import Completion, CompletionQueue, Ring, ring_log_size
from mrc_driver.device import Control, Device, DriverError, Numbers
from mrc_driver.dialect import Dialect, dialect_of
from mrc_driver.entropy import Ev, EvMode
from mrc_driver.events import Event
from mrc_driver.memory import MemoryRegion
from mrc_driver.peer_lists import PeerLists
from mrc_driver.pool import MemoryPool
from mrc_driver.ports import PORT_EVENTS, Ports
from mrc_driver.profile import EvProfile
from mrc_driver.psn import PsnSpace
from mrc_driver.qp import QueuePair
from mrc_driver.qp_options import QpOptions
from mrc_driver.resources import Resources
from mrc_driver.rings import EVENT_CQ, MAX_RING
from mrc_driver.scalars import plain_arguments
from mrc_driver.settings import Settings
from mrc_driver.tables import CongestionTable, ProfileTable, Stash, stash_share
from mrc_driver.timer import RegisterTimer, Timer

_EVENT_LOG_SIZE = 10
# Memory that an older NIC may be using is held for this many host latencies, and at least 100 us.
_HOLD_LATENCIES = 100


class Nic:
    """The driver for one device, which must be fresh from reset.

    `host_latency_ns` sizes the lanes' backlog. `settings` overrides registers by name. A `seed`
    makes keys and EVs repeat from run to run, as a simulation needs; without one they are random.
    `dialect` chooses among the disputed readings of MRC; `settings`, `port_mask_shift` and
    `port_report_ns` override it. A simulator gives its own `timer`, to save reads of a register.
    """

    @plain_arguments
    def __init__(
        self,
        device: Device,
        *,
        mac: int,
        ipv4: IPv4Address | str | None = None,
        ipv6: IPv6Address | str | None = None,
        host_latency_ns: float = 1000,
        settings: Mapping[str, int] | None = None,
        seed: int | None = None,
        port_mask_shift: int | None = None,
        port_report_ns: float | None = None,
        timer: Timer | None = None,
        dialect: str | Dialect = "default",
    ) -> None:
        self.dialect = dialect = dialect_of(dialect)
        port_mask_shift = dialect.port_mask_shift if port_mask_shift is None else port_mask_shift
        port_report_ns = dialect.port_report_ns if port_report_ns is None else port_report_ns
        settings = {**dialect.settings, **(settings or {})}
        if port_mask_shift not in range(25):
            raise DriverError(f"port_mask_shift must be from 0 to 24, not {port_mask_shift}")
        if not 1000 <= port_report_ns <= 1e11:
            raise DriverError(f"port_report_ns must be from 1 us to 100 s, not {port_report_ns}")
        self.device = device
        self.control = Control(device)
        self.config = config = self.control.config
        self._settings = Settings(self.control, mac, ipv4, ipv6, host_latency_ns, settings)
        self.mac = mac
        self._seed = secrets.randbits(32) if seed is None else seed

        self.qps: dict[int, QueuePair] = {}
        self._contexts = Numbers("QPs", range(config.qps))
        self._mrs = Numbers("memory regions", range(config.mrs))
        self._cqs = Numbers("completion queues", range(EVENT_CQ + 1, config.cqs))
        profiles = Numbers("EV profiles", range(config.profiles))
        self._profiles = ProfileTable(self.control, self._settings, profiles, self._seed)
        timer = timer or RegisterTimer(self.control)
        hold_ns = round(_HOLD_LATENCIES * max(host_latency_ns, 1000))
        self.pool = MemoryPool(device, timer, 0 if self.control.fences_reads else hold_ns)
        self._resources = Resources(
            self.control,
            self._settings,
            timer,
            self.pool,
            PsnSpace(self._seed << 48 | mac, timer),
            CongestionTable(self.control),
            self._profiles,
            PeerLists(self.control),
            dialect,
        )
        self._regions = self._resources.regions
        self._keys_made = 0
        self._stash = Stash(config.stash)
        self._own_cqs: set[CompletionQueue] = set()
        self.controller = Controller(self._resources, port_mask_shift, round(port_report_ns))
        self.ports = Ports(self._resources, self.controller)
        self.events: Ring[Event] = Ring(
            self.control, self.pool, EVENT_CQ, _EVENT_LOG_SIZE, self._events
        )

    def ip(self, version: int) -> IPv4Address | IPv6Address:
        return self._settings.ip(version)

    def setting(self, name: str) -> int:
        return self._settings[name]

    def counters(self) -> dict[str, int]:
        return {name: self.control.get(r) for name, r in registers.COUNTERS.items()}

    def poll_events(self) -> list[Event]:
        """Take the NIC's events. Port status is passed on and acted on only during this call."""
        self.tend()
        return self.events.ready.take() if self.events.ready else []

    def tend(self) -> None:
        """Act on events and do what is due. The events stay for `poll_events`."""
        self.events.collect()
        self.ports.tend()
        self.events.ready.extend(self.controller.tend())
        self.pool.tend()

    def clear_irq(self) -> None:
        """Lower `irq`. Do this first; then poll the rings, and arm them again."""
        self.control.set(registers.IRQ_CLEAR, 0)

    @plain_arguments
    def register_memory(
        self,
        bus_address: int,
        length: int,
        *,
        remote_write: bool = False,
        pd: int = 0,
        address: int | None = None,
    ) -> MemoryRegion:
        """Register contiguous memory, to be known by `address`: its bus address by default."""
        address = bus_address if address is None else address
        if (
            length < 1
            or min(address, bus_address) < 0
            or max(address, bus_address) + length > 2**64
        ):
            raise DriverError(f"a region of {length} bytes at {address:#x} is empty or wraps")
        _check_pd(pd)
        index = self._mrs.take()
        # The rest of the key changes with each use, so that a stale key misses a reused entry.
        self._keys_made += 1
        tag = (self._seed + self._keys_made) * 0x9E3779B1
        region = MemoryRegion(address, length, (tag * self.config.mrs + index) & 0xFFFFFFFF, pd)
        self.control.command(
            Op.SET_MR,
            index,
            start=address,
            last=address + length - 1,
            offset=(bus_address - address) % 2**64,
            key=region.r_key,
            pd=pd,
            local_read=True,
            remote_write=remote_write,
        )
        self.control.fence()
        self._regions[region.l_key] = region
        return region

    def deregister_memory(self, region: MemoryRegion) -> None:
        """Once this returns, no write from a peer lands in the region, and no read is under way."""
        if self._regions.get(region.l_key) is not region:
            raise DriverError("this region is not registered with this NIC")
        if region.users:
            raise DriverError(
                f"{region.users} unfinished work requests read this region;"
                " poll their completions or reset their QPs first"
            )
        self.control.command(Op.SET_MR, region.r_key % self.config.mrs)
        self.control.fence()
        del self._regions[region.l_key]
        self._mrs.give_back(region.r_key % self.config.mrs)

    @plain_arguments
    def create_cq(self, size: int = 1024) -> CompletionQueue:
        log_size = ring_log_size("a completion queue", size)
        with self._cqs.taking() as number:
            decode = partial(self._completions, number)
            cq = CompletionQueue(self.control, self.pool, number, log_size, decode)
        self._own_cqs.add(cq)
        return cq

    def destroy_cq(self, cq: CompletionQueue) -> None:
        self._check_cq(cq)
        if cq.send_entries or cq.receive_entries:
            raise DriverError("this completion queue is in use; destroy its QPs first")
        self._own_cqs.remove(cq)
        cq.closed = True
        self.pool.give_back(cq.address, in_use=cq.awaits_writes)
        self._cqs.give_back(cq.number)

    def _check_cq(self, cq: CompletionQueue) -> None:
        if cq not in self._own_cqs:
            raise DriverError("this completion queue is destroyed, or belongs to another NIC")

    @plain_arguments
    def create_ev_profile(
        self,
        evs: Sequence[Ev] | None = None,
        mode: EvMode = EvMode.UDP,
        *,
        backups: int | None = None,
        min_active: int | None = None,
    ) -> EvProfile:
        """Load a list of EVs: your own (EXPLICIT), or from `auto_evs` or `generated_evs`.

        By default a quarter of each port's are backups, and a sixteenth of all stay active.
        The profile is ONLINE, or with no list INIT.
        """
        return self._profiles.create(evs, mode, backups, min_active)

    def check_profile(self, profile: EvProfile) -> None:
        self._profiles.check(profile)

    def destroy_ev_profile(self, profile: EvProfile) -> None:
        self._profiles.destroy(profile)

    def auto_profile(self) -> EvProfile:
        """The profile of QPs that are given none: as many ECMP EVs as the NIC holds."""
        return self._profiles.auto()

    @plain_arguments
    def create_qp(
        self,
        cq: CompletionQueue,
        options: QpOptions | None = None,
        *,
        send_depth: int = 256,
        recv_depth: int = 0,
        recv_cq: CompletionQueue | None = None,
        pd: int = 0,
    ) -> QueuePair:
        options, recv_cq = options or QpOptions(), recv_cq or cq
        self._check_cq(cq)
        self._check_cq(recv_cq)
        options.check(self.config)
        _check_pd(pd)
        log_size = ring_log_size("send_depth", send_depth)
        if not 0 <= recv_depth <= MAX_RING or bool(recv_depth) != bool(options.max_wimm):
            raise DriverError(f"recv_depth (up to {MAX_RING}) and max_wimm must be set together")
        sends, receives = 1 << log_size, _receive_entries(recv_depth)
        cq.check_room(sends, receives if recv_cq is cq else 0)
        recv_cq.check_room(0, receives)
        share = stash_share(options.max_wimm)
        base = self._stash.find(share)
        with self._contexts.taking() as context:
            qp = QueuePair(
                self._resources,
                self.controller,
                context,
                (cq, recv_cq, self.events),
                log_size,
                recv_depth,
                pd,
                options,
                base,
            )
        if recv_depth:
            recv_cq.report_always()
        cq.send_entries += sends
        recv_cq.receive_entries += receives
        self._stash.take(base, share)
        self.qps[qp.number] = qp
        return qp

    def set_max_wimm(self, qp: QueuePair, max_wimm: int) -> None:
        """Change the option of a QP in INIT, as OCP's API does on the way to RTR."""
        options = replace(qp.options, max_wimm=max_wimm)
        options.check(self.config)
        self._stash.give_back(qp.stash_base, qp.stash_share)
        try:
            share = stash_share(max_wimm)
            qp.stash_base, qp.stash_share, qp.options = self._stash.find(share), share, options
        finally:
            self._stash.take(qp.stash_base, qp.stash_share)

    def destroy_qp(self, qp: QueuePair) -> None:
        if self.qps.get(qp.number) is not qp:
            raise DriverError(f"QP {qp.number} is closed, or belongs to another NIC")
        qp.release()
        del self.qps[qp.number]
        qp.send_cq.send_entries -= qp.send_depth
        qp.recv_cq.receive_entries -= _receive_entries(qp.recv_depth)
        self._stash.give_back(qp.stash_base, qp.stash_share)
        self._contexts.give_back(qp.number - FIRST_QP)

    def _owner(self, cqe: dict[str, int]) -> QueuePair | None:
        """The QP that an entry is about, unless it has been reset since."""
        qp = self.qps.get(cqe["qp"])
        return qp if qp and qp.peer and qp.generation == cqe["generation"] else None

    def _completions(self, cq: int, cqe: dict[str, int]) -> Iterable[Completion]:
        qp = self._owner(cqe)
        return qp.complete(cqe) if qp and cq in (qp.send_cq.number, qp.recv_cq.number) else ()

    def _events(self, cqe: dict[str, int]) -> Iterable[Event]:
        if cqe["kind"] in PORT_EVENTS:
            self.ports.decode(cqe)
        if cqe["kind"] in NODE_EVENTS:
            return self.controller.decode(cqe)
        qp = self._owner(cqe)
        return (qp.decode_event(cqe),) if qp else ()


def _receive_entries(recv_depth: int) -> int:
    """One more than the receives: the entry that reports their flush."""
    return recv_depth + 1 if recv_depth else 0


def _check_pd(pd: int) -> None:
    if not 0 <= pd < 1 << 16:
        raise DriverError(f"pd must be from 0 to 65535, not {pd}")
