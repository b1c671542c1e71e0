"""An open NIC and the resources made from it."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from ipaddress import IPv4Address, IPv6Address

from mrc_driver import registers
from mrc_driver.commands import Op
from mrc_driver.config import FIRST_QP, MAX_MTU
from mrc_driver.congestion import CongestionProfile
from mrc_driver.controller import Controller, Event
from mrc_driver.cq import Completion, CompletionQueue, Ring, ring_log_size
from mrc_driver.device import Control, Device, DriverError, Numbers
from mrc_driver.entropy import Ev, EvMode, auto_evs
from mrc_driver.memory import MemoryRegion
from mrc_driver.profile import EvProfile
from mrc_driver.qp import QueuePair, State, stash_share
from mrc_driver.qp_options import QpOptions
from mrc_driver.rings import EVENT_CQ, MAX_RING

_EVENT_LOG_SIZE = 10


class Nic:
    """The driver for one device, which must be fresh from reset.

    `host_latency_ns` sizes the lanes' backlog. `settings` overrides registers by name. A `seed`
    makes keys and EVs repeat from run to run, as a simulation needs; without one they are random.
    `port_mask_shift` is the bit that port 1 takes in port status updates.
    """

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
    ) -> None:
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
            self._settings[name] = value
        for register in registers.SETTINGS:
            if self._settings[register.name] != register.reset:
                self.control.set(register, self._settings[register.name])

        self.qps: dict[int, QueuePair] = {}
        self.regions: dict[int, MemoryRegion] = {}
        self._contexts = Numbers("QPs", range(config.qps))
        self._mrs = Numbers("memory regions", range(config.mrs))
        self._cqs = Numbers("completion queues", range(EVENT_CQ + 1, config.cqs))
        self._profiles = Numbers("EV profiles", range(config.profiles))
        self._ccs: dict[tuple[tuple[str, int], ...], int] = {}
        self._generations: Counter[int] = Counter()
        self._keys_made = 0
        self._stash_used = 0
        self._own_cqs: set[CompletionQueue] = set()
        self._live_profiles: set[EvProfile] = set()
        self._auto: EvProfile | None = None
        self.controller = Controller(self, port_mask_shift)
        self.events: Ring[Event] = Ring(
            self.control, EVENT_CQ, _EVENT_LOG_SIZE, self.controller.decode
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
        return self.events.poll()

    def clear_irq(self) -> None:
        """Lower `irq`. Do this first; then poll the rings, and arm them again."""
        self.control.set(registers.IRQ_CLEAR, 0)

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

    def create_cq(self, size: int = 1024) -> CompletionQueue:
        log_size = ring_log_size("a completion queue", size)
        with self._cqs.taking() as number:
            cq = CompletionQueue(self.control, number, log_size, self._completions)
        self._own_cqs.add(cq)
        return cq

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
        if profile is self._auto or any(qp.profile is profile for qp in self.qps.values()):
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

    def cc_profile(self, profile: CongestionProfile) -> int:
        """The table entry that holds these parameters. Equal profiles share one."""
        fields = profile.fields()
        key = tuple(fields.items())
        if key not in self._ccs:
            held = {qp.cc for qp in self.qps.values()}
            number = next((n for n in range(self.config.profiles) if n not in held), None)
            if number is None:
                raise DriverError(f"all {len(self._ccs)} congestion-control profiles are in use")
            self.control.command(Op.SET_CC, number, **fields)
            self._ccs = {old: n for old, n in self._ccs.items() if n != number} | {key: number}
        return self._ccs[key]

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
        if not {cq, recv_cq} <= self._own_cqs:
            raise DriverError("this completion queue belongs to another NIC")
        options.check(self.config)
        _check_pd(pd)
        log_size = ring_log_size("send_depth", send_depth)
        if not 0 <= recv_depth <= MAX_RING or bool(recv_depth) != bool(options.max_wimm):
            raise DriverError(f"recv_depth (up to {MAX_RING}) and max_wimm must be set together")
        self._check_room([(cq, 1 << log_size, False), (recv_cq, recv_depth, True)])
        if recv_depth:
            recv_cq.report_always()
        share = stash_share(options.max_wimm)
        base = self._find_stash(share)
        with self._contexts.taking() as context:
            qp = QueuePair(self, context, (cq, recv_cq), log_size, recv_depth, pd, options, base)
        self._stash_used |= (1 << share) - 1 << base
        self.qps[qp.number] = qp
        return qp

    def destroy_qp(self, qp: QueuePair) -> None:
        if self.qps.get(qp.number) is not qp:
            raise DriverError(f"QP {qp.number} is closed, or belongs to another NIC")
        qp.reset()
        qp.state = State.CLOSED
        del self.qps[qp.number]
        self._stash_used &= ~((1 << stash_share(qp.options.max_wimm)) - 1 << qp.stash_base)
        self._contexts.give_back(qp.number - FIRST_QP)

    def next_generation(self, context: int) -> int:
        self._generations[context] += 1
        return self._generations[context] % 128

    def owner(self, cqe: dict[str, int]) -> QueuePair | None:
        """The QP that an entry is about, unless it has been reset since."""
        qp = self.qps.get(cqe["qp"])
        return qp if qp and qp.generation == cqe["generation"] else None

    def _completions(self, cqe: dict[str, int]) -> Iterable[Completion]:
        qp = self.owner(cqe)
        return qp.complete(cqe) if qp else ()

    def _check_room(self, new: list[tuple[CompletionQueue, int, bool]]) -> None:
        """A receive completion cannot wait for room, so its ring must never be able to fill."""
        queues = new + [(qp.send_cq, qp.send_depth, False) for qp in self.qps.values()]
        queues += [(qp.recv_cq, qp.recv_depth, True) for qp in self.qps.values()]
        for cq, _, _ in new:
            users = [(depth, receives) for on, depth, receives in queues if on is cq and depth]
            # One more for each receive queue: the entry that reports its flush.
            needed = sum(depth + receives for depth, receives in users)
            if needed > cq.size and any(receives for _, receives in users):
                raise DriverError(
                    f"a completion queue that takes receives must hold all that its QPs can post:"
                    f" {needed} entries, and this one has {cq.size}"
                )

    def _find_stash(self, share: int) -> int:
        for base in range(0, self.config.stash, share or 1):
            if not self._stash_used >> base & (1 << share) - 1:
                return base
        raise DriverError(f"all {self.config.stash} stash entries are in use; lower max_wimm")


def _check_pd(pd: int) -> None:
    if not 0 <= pd < 1 << 16:
        raise DriverError(f"pd must be from 0 to 65535, not {pd}")
