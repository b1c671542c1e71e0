"""An open NIC and the resources made from it."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from ipaddress import IPv4Address, IPv6Address

from mrc_driver import registers
from mrc_driver.commands import Op
from mrc_driver.config import FIRST_QP, MAX_MTU
from mrc_driver.controller import Controller, Event
from mrc_driver.cq import Completion, CompletionQueue, Ring, ring_log_size
from mrc_driver.device import Control, Device, DriverError, Numbers
from mrc_driver.entropy import Ev, EvMode, auto_evs
from mrc_driver.memory import MemoryRegion
from mrc_driver.pool import MemoryPool
from mrc_driver.profile import EvProfile
from mrc_driver.psn import PsnSpace
from mrc_driver.qp import QueuePair
from mrc_driver.qp_options import QpOptions
from mrc_driver.rings import EVENT_CQ, MAX_RING
from mrc_driver.scalars import plain, plain_arguments
from mrc_driver.tables import CongestionTable, Stash, stash_share
from mrc_driver.timer import RegisterTimer, Timer

_EVENT_LOG_SIZE = 10
# Memory that the NIC may be using is held for this many host latencies, and at least 100 us.
_HOLD_LATENCIES = 100


class Nic:
    """The driver for one device, which must be fresh from reset.

    `host_latency_ns` sizes the lanes' backlog. `settings` overrides registers by name. A `seed`
    makes keys and EVs repeat from run to run, as a simulation needs; without one they are random.
    `port_mask_shift` is the bit that port 1 takes in port status updates, and `port_report_ns` the
    time between their repeats. A simulator gives its own `timer`, to save reads of a register.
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
        port_mask_shift: int = 0,
        port_report_ns: float = 1e6,
        timer: Timer | None = None,
    ) -> None:
        if not 1000 <= port_report_ns <= 1e11:
            raise DriverError(f"port_report_ns must be from 1 us to 100 s, not {port_report_ns}")
        self.device = device
        self.control = Control(device)
        self.config = config = self.control.config
        self.mac = mac
        self._ips: dict[int, IPv4Address | IPv6Address] = {}
        try:
            self._ips |= {4: IPv4Address(ipv4)} if ipv4 is not None else {}
            self._ips |= {6: IPv6Address(ipv6)} if ipv6 is not None else {}
        except ValueError as error:
            raise DriverError(f"bad IP address: {error}") from None
        self._seed = secrets.randbits(32) if seed is None else seed
        self._settings = {r.name: r.reset for r in registers.SETTINGS} | {
            "mac": mac,
            "ipv4": int(self._ips.get(4, 0)),
            "ipv6": int(self._ips.get(6, 0)),
            # One packet on the wire, one being read, and enough to cover the read's latency.
            "tx_backlog": min(round(host_latency_ns * config.link_gbps / 8) + 2 * MAX_MTU, 1 << 17),
            "burst": 2 * config.planes,
            "coalesce": 1,
            # A write is slow once it has waited four packet times beyond the usual latency.
            "penalty_start": round((host_latency_ns + 32 * MAX_MTU / config.link_gbps) / 128) + 4,
        }
        for name, value in (settings or {}).items():
            if name not in self._settings:
                raise DriverError(f"no setting is called {name!r}")
            self._settings[name] = plain(value)
        for register in registers.SETTINGS:
            if self._settings[register.name] != register.reset:
                self.control.set(register, self._settings[register.name])

        self.qps: dict[int, QueuePair] = {}
        self.regions: dict[int, MemoryRegion] = {}
        self._contexts = Numbers("QPs", range(config.qps))
        self._mrs = Numbers("memory regions", range(config.mrs))
        self._cqs = Numbers("completion queues", range(EVENT_CQ + 1, config.cqs))
        self._profiles = Numbers("EV profiles", range(config.profiles))
        self.timer = timer or RegisterTimer(self.control)
        hold_ns = round(_HOLD_LATENCIES * max(host_latency_ns, 1000))
        self.pool = MemoryPool(device, self.timer, hold_ns)
        self.psns = PsnSpace(self._seed << 48 | mac, self.timer)
        self.congestion_table = CongestionTable(self.control)
        self._generations: Counter[int] = Counter()
        self._keys_made = 0
        self._stash = Stash(config.stash)
        self._own_cqs: set[CompletionQueue] = set()
        self._live_profiles: set[EvProfile] = set()
        self.profile_users: Counter[int] = Counter()
        self._auto: EvProfile | None = None
        self.controller = Controller(self, port_mask_shift, round(port_report_ns))
        self.events: Ring[Event] = Ring(
            self.control, self.pool, EVENT_CQ, _EVENT_LOG_SIZE, self.controller.decode
        )

    def ip(self, version: int) -> IPv4Address | IPv6Address:
        if version not in self._ips:
            raise DriverError(f"this NIC was opened without an IPv{version} address")
        return self._ips[version]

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
        self.controller.tend()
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
        self.regions[region.l_key] = region
        return region

    def deregister_memory(self, region: MemoryRegion) -> None:
        """Once this returns, no write from a peer lands in the region."""
        if self.regions.get(region.l_key) is not region:
            raise DriverError("this region is not registered with this NIC")
        if region.users:
            raise DriverError(
                f"{region.users} unfinished work requests read this region;"
                " poll their completions or reset their QPs first"
            )
        self.control.command(Op.SET_MR, region.r_key % self.config.mrs)
        self.control.fence()
        del self.regions[region.l_key]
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
        evs: Sequence[Ev],
        mode: EvMode = EvMode.UDP,
        *,
        backups: int | None = None,
        min_active: int | None = None,
    ) -> EvProfile:
        """Load a list of EVs: your own (EXPLICIT), or from `auto_evs` or `generated_evs`.

        By default a quarter of each port's are backups, and a sixteenth of all stay active.
        """
        profile = EvProfile(self.control, mode, evs, backups, min_active)
        if mode in (EvMode.SRV6, EvMode.SRV6_SRH):
            self.ip(6)
        profile.load(self._profiles.take(), swapped=bool(self.setting("ev_swap")))
        self._live_profiles.add(profile)
        return profile

    def check_profile(self, profile: EvProfile) -> None:
        if profile not in self._live_profiles:
            raise DriverError("this profile is destroyed, or belongs to another NIC")

    def destroy_ev_profile(self, profile: EvProfile) -> None:
        self.check_profile(profile)
        if profile is self._auto or self.profile_users[profile.number]:
            raise DriverError("this profile is in use; reset or close its QPs first")
        self._live_profiles.remove(profile)
        profile.destroyed = True
        self._profiles.give_back(profile.number)

    def auto_profile(self) -> EvProfile:
        """The profile of QPs that are given none: as many ECMP EVs as the NIC holds."""
        if self._auto is None:
            ports = range(1, self.config.planes + 1)
            evs = auto_evs(ports, self.config.evs, self._seed + self.mac)
            self._auto = self.create_ev_profile(evs)
        return self._auto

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
            qp = QueuePair(self, context, (cq, recv_cq), log_size, recv_depth, pd, options, base)
        if recv_depth:
            recv_cq.report_always()
        cq.send_entries += sends
        recv_cq.receive_entries += receives
        self._stash.take(base, share)
        self.qps[qp.number] = qp
        return qp

    def destroy_qp(self, qp: QueuePair) -> None:
        if self.qps.get(qp.number) is not qp:
            raise DriverError(f"QP {qp.number} is closed, or belongs to another NIC")
        qp.release()
        del self.qps[qp.number]
        qp.send_cq.send_entries -= qp.send_depth
        qp.recv_cq.receive_entries -= _receive_entries(qp.recv_depth)
        self._stash.give_back(qp.stash_base, qp.stash_share)
        self._contexts.give_back(qp.number - FIRST_QP)

    def generation(self, context: int, *, advance: bool = False) -> int:
        self._generations[context] += advance
        return self._generations[context] % 128

    def owner(self, cqe: dict[str, int]) -> QueuePair | None:
        """The QP that an entry is about, unless it has been reset since."""
        qp = self.qps.get(cqe["qp"])
        return qp if qp and qp.peer and qp.generation == cqe["generation"] else None

    def _completions(self, cq: int, cqe: dict[str, int]) -> Iterable[Completion]:
        qp = self.owner(cqe)
        return qp.complete(cqe) if qp and cq in (qp.send_cq.number, qp.recv_cq.number) else ()


def _receive_entries(recv_depth: int) -> int:
    """One more than the receives: the entry that reports their flush."""
    return recv_depth + 1 if recv_depth else 0


def _check_pd(pd: int) -> None:
    if not 0 <= pd < 1 << 16:
        raise DriverError(f"pd must be from 0 to 65535, not {pd}")
