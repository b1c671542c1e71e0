"""The planes: hosts under T0 switches, and every T0 linked to every T1 of its plane."""

from __future__ import annotations

import random
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from copy import copy
from functools import lru_cache, partial
from typing import Protocol, runtime_checkable
from zlib import crc32

from mrc_driver import DIALECTS
from mrc_sim.captures.writer import Capture
from mrc_sim.fabric import addressing
from mrc_sim.fabric.addressing import PORT_USID, T0_USID, T1_USID
from mrc_sim.fabric.cabling import Cabling
from mrc_sim.fabric.link_layer import Bridges, Routers
from mrc_sim.fabric.packet import ANY_WRITES, Packet
from mrc_sim.fabric.pfc import Ingress
from mrc_sim.fabric.port import Port, Switching
from mrc_sim.fabric.unencoded import Unencoded
from mrc_sim.kernel import NEVER, NS, US, Kernel
from mrc_sim.scenario import Scenario
from mrc_sim.scenario.links import LinkName, Wires
from mrc_sim.scenario.thresholds import thresholds

_BLOCK = addressing.USID_BLOCK.to_bytes(4)
_T1_FIELD = (1 << addressing.T1_FIELD_BITS) - 1
_ETHERNET = 14
_INJECTED = -1  # in place of a sender
_MIX = 0x9E37_79B9_7F4A_7C15


class Endpoint(Protocol):
    """A NIC, as the fabric sees it."""

    def receive(self, plane: int, frame: bytes) -> None:
        """The last bit of a frame has arrived."""

    def set_link(self, plane: int, up: bool) -> None: ...


@runtime_checkable
class TakesUnencoded(Protocol):
    """An endpoint that can do without a frame's bytes."""

    def receive_unencoded(self, plane: int, packet: Unencoded) -> None: ...


class Meter(Protocol):
    """Follows the data packets to one QP."""

    def sent(self, packet: Packet) -> None: ...

    def lost(self, packet: Packet) -> None: ...

    def arrived(self, packet: Packet, time_ps: int) -> None: ...


class Fabric:
    """Carries frames between the attached hosts. Ports come into being on first use."""

    def __init__(self, scenario: Scenario, kernel: Kernel, capture: Capture | None = None) -> None:
        self.hooks: list[Callable[[Packet], object]] = []
        """Each sees every frame as it enters the fabric, and may change its fate."""
        self._scenario = scenario
        self._spec = spec = scenario.fabric
        self._hosts_per_t0, self._t1_per_plane = spec.hosts_per_t0, spec.t1_per_plane
        self._structured = spec.routing == "structured"
        self._noisy = bool(spec.loss or spec.duplicate or spec.corrupt)
        self._kernel = kernel
        self._capture = capture
        self._noise = random.Random(f"noise {scenario.seed}")
        self._salt = self._noise.getrandbits(32)
        self._jitter_ps = round(spec.jitter_ns * NS)
        self._wires = Wires(scenario)
        self._shared = Switching(
            kernel,
            shortest_delay_ps=round(self._wires.shortest_delay_ns * NS),
            levels=thresholds(scenario),
            trimming=spec.trimming,
            trimmed_dscp=DIALECTS[scenario.nic.dialect].dscp_trimmed,
            seed=scenario.seed,
            lost=self._lost,
        )
        self.counts, self._hops = self._shared.counts, self._shared.hops
        self.cabling = Cabling(scenario, self._wires, self._shared)
        self._first_delay_ps = self.cabling.timing(self._wires.host_tier)[1]
        self._ingresses: dict[tuple[int, int], Ingress] = {}
        self._endpoints: dict[int, Endpoint] = {}
        self._take_unencoded: dict[int, TakesUnencoded] = {}
        self._hosts_by_ip: dict[bytes, int] = {}
        self._links = Routers(spec) if spec.routed else Bridges()
        self._macs_by_ip: dict[bytes, int] = {}
        """The destinations that need no closer look. It stays empty in a routed fabric."""
        self._started = not spec.routed
        """Until then, hosts resolve their gateways, and a capture shows that at time 0."""
        self._meters: dict[tuple[bytes, int], Meter] = {}
        self._entered = self._delivered = 0
        self._outages: Counter[tuple[int, int]] = Counter()
        self._from_host: dict[tuple[int, int], Port] = {}
        self._to_host: dict[tuple[int, int], Port] = {}
        self._to_t1: dict[tuple[int, int, int], Port] = {}
        self._from_t1: dict[tuple[int, int, int], Port] = {}
        self.keeps_t1_times = True
        """For `t1_packets`. They grow with the run."""
        self._t1_times: defaultdict[tuple[int, int], array[int]] = defaultdict(lambda: array("q"))
        self._route = self._route_by_usid if spec.routing == "srv6" else self._route_by_address

    def attach(
        self, host: int, endpoint: Endpoint, pause: Callable[[int, bool], None] | None = None
    ) -> None:
        """`pause(plane, paused)` is for a NIC that obeys PFC."""
        planes = self._scenario.nic.config.planes
        self._endpoints[host] = endpoint
        if isinstance(endpoint, TakesUnencoded):
            self._take_unencoded[host] = endpoint
        for version in (4, 6):
            ip = addressing.host_ip(host, version).packed
            self._hosts_by_ip[ip] = host
            if not self._spec.routed:
                self._macs_by_ip[ip] = addressing.host_mac(host)
        if isinstance(self._links, Bridges):
            self._links.attach(host)
        for plane in range(planes):
            if pause and self._spec.pfc:
                timing = self.cabling.timing(self._wires.host(host, plane))
                tell = partial(self._pause_nic, pause, plane)
                self._ingresses[host, plane] = Ingress(self._shared, *timing, tell)
            if not self.cabling.is_plain(host, plane):
                name = LinkName("from_host", plane, host // self._hosts_per_t0, host)
                self._from_host[host, plane] = self.cabling.make(name, self._route, name.t0)
        if self._capture:
            self._capture.add_host(host, planes)

    def _pause_nic(
        self, pause: Callable[[int, bool], None], plane: int, time_ps: int, paused: bool
    ) -> None:
        self._kernel.at2(time_ps, pause, plane, paused)

    def start(self) -> None:
        """Make now scenario time 0."""
        self._shared.origin_ps, self._started = self._kernel.now, True
        for fault in self._scenario.fault:
            kind, numbers = fault.where
            if kind == "port" and fault.kind == "down" and numbers[0] in self._endpoints:
                self._plan_outage(numbers[0], numbers[1], fault.spans_us())

    @property
    def now_ps(self) -> int:
        """Scenario time."""
        return self._kernel.now - self._shared.origin_ps

    @property
    def in_flight(self) -> int:
        return self._entered - self._delivered - self.counts.dropped

    def meter(self, host: int, qpn: int, meter: Meter) -> None:
        self._meters[addressing.host_ip(host, self._scenario.nic.ip).packed, qpn] = meter

    def meter_to(self, destination: bytes, qpn: int) -> Meter | None:
        return self._meters.get((destination, qpn))

    def deepest_queues(self) -> tuple[int, int]:
        """Bytes in the fullest data queue between switches, and in the fullest towards a host."""
        between = (*self._to_t1.values(), *self._from_t1.values())
        return (
            max((port.data_bytes for port in between), default=0),
            max((port.data_bytes for port in self._to_host.values()), default=0),
        )

    def t1_packets(self, plane: int, t1: int, start_us: float = 0, end_us: float = NEVER) -> int:
        """How many data packets the T0s sent towards that T1 in that time."""
        times = self._t1_times.get((plane, t1), ())
        return bisect_left(times, end_us * US) - bisect_left(times, start_us * US)

    def send(self, host: int, plane: int, frame: bytes | Unencoded) -> None:
        """The last bit of a frame has left a host's port."""
        now_ps = self._kernel.now - self._shared.origin_ps
        if isinstance(frame, Unencoded):
            packet: Packet = frame
            packet.src, packet.plane, packet.time_ps = host, plane, now_ps
        else:
            packet = Packet(host, plane, frame, now_ps)
        self._entered += 1
        if self._capture:
            self._capture.write(host, plane, "tx", now_ps * self._started, packet.frame)
        if packet.opcode in ANY_WRITES and (
            meter := self._meters.get((packet.destination, packet.dest_qp))
        ):
            meter.sent(packet)
        for hook in self.hooks:
            hook(packet)
        if packet.dropped:
            self._shared.drop(packet)
        elif (
            packet.dest_mac != self._macs_by_ip.get(packet.destination) or packet.outer != _ETHERNET
        ) and not self._links.admits(packet, self._hosts_by_ip.get(packet.destination)):
            self.counts.wrong_mac += 1
            self._shared.drop(packet)
        elif self._noisy:
            self._launch_with_noise(packet)
        else:
            self._launch(packet)

    def _launch_with_noise(self, packet: Packet) -> None:
        spec, noise = self._spec, self._noise
        if spec.loss and noise.random() < spec.loss:
            self._shared.drop(packet)
            return
        if spec.duplicate and noise.random() < spec.duplicate:
            self._entered += 1
            self.counts.duplicated += 1
            self._launch(copy(packet))
        packet.corrupt = bool(spec.corrupt) and noise.random() < spec.corrupt
        self._launch(packet)

    def inject(self, host: int, plane: int, frame: bytes) -> None:
        """Put any bytes on the last link to a host, past hooks, noise and routing."""
        self._entered += 1
        packet = Packet(_INJECTED, plane, frame, self.now_ps)
        if packet.opcode is None:
            self._arrive(packet, host)
        else:
            self._hops.at2(self._kernel.now, self._down_to_host, packet, host)

    def _launch(self, packet: Packet) -> None:
        time_ps = self._kernel.now + packet.delay_ps
        if self._ingresses and (ingress := self._ingresses.get((packet.src, packet.plane))):
            packet.held = ingress.add
        if self._jitter_ps:
            time_ps += int(self._noise.random() * self._jitter_ps)
        if self._from_host and (port := self._from_host.get((packet.src, packet.plane))):
            self._hops.at2(time_ps, port.put, packet, None)
        else:
            t0 = packet.src // self._hosts_per_t0
            self._hops.at2(time_ps + self._first_delay_ps, self._route, packet, t0)

    def _route_by_address(self, packet: Packet, t0: int) -> None:
        host = self._hosts_by_ip.get(packet.destination)
        if packet.opcode is None:
            self._on_link(packet)
        elif host is None:
            self._shared.drop(packet)
        elif host // self._hosts_per_t0 == t0:
            self._down_to_host(packet, host)
        elif self._structured:
            self._up_to_t1(packet, t0, (packet.ev & _T1_FIELD) % self._t1_per_plane)
        else:
            mixed = _ecmp(packet.flow_key, self._salt + (t0 << 3) + packet.plane)
            self._up_to_t1(packet, t0, mixed * self._t1_per_plane >> 32)

    def _on_link(self, packet: Packet) -> None:
        """A frame that is not UDP goes by its MAC address alone, and skips the T1s."""
        deliveries = self._links.carry(packet)
        self._entered += len(deliveries) - 1
        for host, frame in deliveries:
            self._down_to_host(Packet(packet.src, packet.plane, frame, packet.time_ps), host)

    def _route_by_usid(self, packet: Packet, t0: int) -> None:
        if packet.inner == packet.outer:
            self._route_by_address(packet, t0)
            return
        spec, usid = self._spec, _shift(packet, T0_USID + t0)
        host = t0 * spec.hosts_per_t0 + usid - PORT_USID
        if 0 <= usid - T1_USID < spec.t1_per_plane:
            self._up_to_t1(packet, t0, usid - T1_USID)
        elif 0 <= usid - PORT_USID < spec.hosts_per_t0 and host in self._endpoints:
            self._down_to_host(packet, host)
        else:
            self._shared.drop(packet)

    def _at_t1(self, packet: Packet, t1: int) -> None:
        if packet.inner != packet.outer and self._spec.routing == "srv6":
            t0 = _shift(packet, T1_USID + t1) - T0_USID
            if not 0 <= t0 < self._spec.t0_per_plane:
                self._shared.drop(packet)
                return
        else:
            t0 = self._hosts_by_ip[packet.destination] // self._hosts_per_t0
        key = packet.plane, t0, t1
        if (port := self._from_t1.get(key)) is None:
            port = self._from_t1[key] = self.cabling.make(
                LinkName("from_t1", *key), self._route, t0
            )
        port.put(packet)

    def _up_to_t1(self, packet: Packet, t0: int, t1: int) -> None:
        key = packet.plane, t0, t1
        if (port := self._to_t1.get(key)) is None:
            port = self._to_t1[key] = self.cabling.make(LinkName("to_t1", *key), self._at_t1, t1)
        if packet.opcode in ANY_WRITES and self.keeps_t1_times:
            self._t1_times[packet.plane, t1].append(self._hops.now - self._shared.origin_ps)
        port.put(packet)

    def _down_to_host(self, packet: Packet, host: int) -> None:
        key = host, packet.plane
        if (port := self._to_host.get(key)) is None:
            arrive = self._arrive_routed if self._spec.routed else self._arrive
            name = LinkName("to_host", packet.plane, host // self._hosts_per_t0, host)
            port = self._to_host[key] = self.cabling.make(name, arrive, host)
        port.put(packet)

    def _arrive_routed(self, packet: Packet, host: int) -> None:
        if packet.opcode is not None and packet.src != _INJECTED:
            t0, plane = host // self._hosts_per_t0, packet.plane
            macs = addressing.port_mac(host, plane) << 48 | addressing.gateway_mac(t0, plane)
            packet.carry(macs.to_bytes(12) + packet.frame[12:])
        self._arrive(packet, host)

    def _arrive(self, packet: Packet, host: int) -> None:
        if self._outages and self._outages[host, packet.plane]:
            self._shared.drop(packet)
            return
        now_ps = self._kernel.now - self._shared.origin_ps
        self._delivered += 1
        if packet.trimmed:
            pass  # It has no iCRC that could show a flipped bit.
        elif packet.corrupt:
            self.counts.corrupted += 1
            self._lost(packet)
            packet.flip_covered_bit(self._noise)
        elif packet.opcode in ANY_WRITES and (
            meter := self._meters.get((packet.destination, packet.dest_qp))
        ):
            meter.arrived(packet, now_ps)
        if self._capture:
            self._capture.write(host, packet.plane, "rx", now_ps * self._started, packet.frame)
        if isinstance(packet, Unencoded) and host in self._take_unencoded:
            self._take_unencoded[host].receive_unencoded(packet.plane, packet)
        else:
            self._endpoints[host].receive(packet.plane, packet.frame)

    def _lost(self, packet: Packet) -> None:
        if packet.opcode in ANY_WRITES and (
            meter := self.meter_to(packet.destination, packet.dest_qp)
        ):
            meter.lost(packet)

    def _plan_outage(
        self, host: int, plane: int, spans_us: Iterator[tuple[float, float | None]]
    ) -> None:
        """One at a time, because a port may flap far more often than the run lasts."""
        if span := next(spans_us, None):
            at, origin, (start_us, end_us) = self._kernel.at, self._shared.origin_ps, span
            at(max(self._kernel.now, origin + round(start_us * US)), self._outage, host, plane, 1)
            if end_us is not None:
                end_ps = max(self._kernel.now, origin + round(end_us * US))
                at(end_ps, self._outage, host, plane, -1)
                at(end_ps, self._plan_outage, host, plane, spans_us)

    def _outage(self, host: int, plane: int, change: int) -> None:
        # Counted, because faults on one port may overlap.
        before = self._outages[host, plane]
        self._outages[host, plane] = after = before + change
        if not before or not after:
            self._endpoints[host].set_link(plane, not after)


@lru_cache(maxsize=1 << 14)
def _ecmp(flow_key: bytes, salt: int) -> int:
    """32 bits. A CRC alone is linear, and spreads a run of ports more evenly than switches do."""
    mixed = crc32(flow_key, salt) * _MIX
    return (mixed ^ mixed >> 29) * _MIX >> 32 & 0xFFFF_FFFF


def _shift(packet: Packet, own_usid: int) -> int:
    """The uN step: consume this switch's uSID and return the next, or 0 if it is not ours."""
    frame, at = packet.frame, packet.outer + 24
    if frame[at : at + 6] != _BLOCK + own_usid.to_bytes(2):
        return 0
    packet.carry(b"".join((frame[: at + 4], frame[at + 6 : at + 16], b"\0\0", frame[at + 16 :])))
    return int.from_bytes(frame[at + 6 : at + 8])
