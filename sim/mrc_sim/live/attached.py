"""One simulated NIC whose planes are Linux interfaces."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

from mrc_driver import Completion, QpAddress, QpOptions
from mrc_driver.congestion import AssumedRtt
from mrc_driver.events import Ip
from mrc_sim.captures.writer import Capture
from mrc_sim.engines.engine import Engine
from mrc_sim.errors import InputError
from mrc_sim.fabric import Fabric, Packet
from mrc_sim.fabric.clos import Endpoint
from mrc_sim.fabric.packet import WRITES
from mrc_sim.fabric.unencoded import Unencoded
from mrc_sim.hosts.host import CardDevice
from mrc_sim.kernel import Kernel
from mrc_sim.live.interfaces import Interface, link_changes
from mrc_sim.live.ledger import Ledger
from mrc_sim.live.pace import Pace, StirringCard
from mrc_sim.live.shared_memory import SharedMemory
from mrc_sim.live.site import Site, WallTimer, by_plane
from mrc_sim.live.station import Demand, Station
from mrc_sim.scenario import Scenario
from mrc_sim.scenario.timing import WIRE_OVERHEAD
from mrc_sim.traffic.meter import QpMeter
from mrc_sim.traffic.network import Network

SLOWDOWN = 100
"""The NIC's time passes at least this much slower than real time."""
_RTT_NS = AssumedRtt(100_000)  # so 10 ms of real time
_RETRY_EXPONENTIAL = 8
_MOST_WAITING = 1024  # frames, on all planes together
_AT_ONCE = 64
_HEADERS = {4: 72, 6: 92}  # of the longest Write, from its IP header to its iCRC


class _Wires(Fabric):
    """In the fabric's place. Frames come in at the NIC's link rate."""

    def __init__(self, scenario: Scenario, kernel: Kernel, capture: Capture | None) -> None:
        super().__init__(scenario, kernel, capture)
        self.interfaces: dict[int, Interface] = {}
        self.meters: dict[tuple[bytes, int], QpMeter] = {}
        self._free_ps = [0] * scenario.nic.config.planes
        self._gbps, self._waiting = scenario.nic.config.link_gbps, 0

    @property
    def in_flight(self) -> int:
        return self._waiting

    def meter_to(self, destination: bytes, qpn: int) -> QpMeter | None:
        return self.meters.get((destination, qpn))

    def send(self, host: int, plane: int, frame: bytes | Unencoded) -> None:
        data = frame.frame if isinstance(frame, Unencoded) else frame
        packet = self._note(Packet(host, plane, data, max(0, self.now_ps)), "tx")
        for hook in self.hooks:
            hook(packet)
        if plane in self.interfaces:
            self.interfaces[plane].write(data)

    def take(self, plane: int, nic: Endpoint) -> None:
        """Read what has come on that plane."""
        for _ in range(_AT_ONCE):
            if not (frame := self.interfaces[plane].read()):
                return
            if self._waiting == _MOST_WAITING:
                self.counts.dropped += 1
                continue
            self._waiting += 1
            duration_ps = (len(frame) + WIRE_OVERHEAD) * 8000 // self._gbps
            self._free_ps[plane] = max(self._free_ps[plane], self._kernel.now) + duration_ps
            self._kernel.at(self._free_ps[plane], self._deliver, plane, frame, nic)

    def _deliver(self, plane: int, frame: bytes, nic: Endpoint) -> None:
        self._waiting -= 1
        self._note(Packet(0, plane, frame, self.now_ps), "rx")
        nic.receive(plane, frame)

    def _note(self, packet: Packet, direction: str) -> Packet:
        if self._capture:
            self._capture.write(0, packet.plane, direction, packet.time_ps, packet.frame)
        key = packet.destination, packet.dest_qp if packet.opcode in WRITES else -1
        if meter := self.meters.get(key):
            meter.sent(packet)
            meter.arrived(packet, packet.time_ps)
        return packet


def software_options(scenario: Scenario, options: QpOptions) -> QpOptions:
    """A software peer answers in milliseconds, and stalls for longer. The NIC measures the rest."""
    nic = scenario.nic
    given = nic.retry_exponential
    return replace(
        options,
        base_rtt_ns=_RTT_NS,
        timeout_ns=nic.timeout_us and 1000 * nic.timeout_us,
        probe_interval_ns=None,
        congestion=options.congestion if nic.cc == "fixed" else None,
        retry_exponential=_RETRY_EXPONENTIAL if given is None else given,
    )


class AttachedWorld(Pace):
    """In its results the NIC is host 0, and its peers count from 1 as they are first connected."""

    def __init__(
        self, site: Site, names: Mapping[int, str], engine: Engine, capture: Capture | None
    ) -> None:
        self._site, self._names, self._scenario = site, names, engine.scenario
        self.network = network = Network(engine)
        network.fabric = self._wires = _Wires(engine.scenario, engine.kernel, capture)
        network.options = software_options(engine.scenario, network.program_options)
        super().__init__(network, SLOWDOWN)
        self.ledger = Ledger(engine.scenario)
        self.files: dict[int, Callable[[], None]] = {}
        self.stations: list[Station] = []
        self._timer = WallTimer()
        self._peers: dict[Ip, int] = {}

    def open(self, stack: ExitStack) -> None:
        network, scenario, site = self.network, self._scenario, self._site
        self._changes = stack.enter_context(link_changes())
        for plane, name in self._names.items():
            self._wires.interfaces[plane] = stack.enter_context(closing(Interface(name)))
        ((_, memory, self._card),) = network.plug_in([0], SharedMemory)
        assert isinstance(memory, SharedMemory)
        self._follow_carriers()
        nic = site.open_nic(
            CardDevice(StirringCard(self._card, self.stir), memory), scenario, self._timer
        )
        network.start()
        self.files[self._changes.fileno()] = self._follow_carriers
        self.files |= site.configure(nic, self._names, stack)
        for plane, interface in self._wires.interfaces.items():
            self.files[interface.fileno()] = partial(self._take, plane)
        self.stations.append(
            Station(
                nic,
                memory,
                network.options,
                site.address.version,
                partial(site.route, nic, self._names),
                self._connected,
                self._completed,
                partial(self.settled, 0),
                largest_mtu=scenario.nic.mtu,
            )
        )
        self._wires.hooks.append(self.saw_frame)

    def step(self, demand: Demand) -> float | None:
        return self._timer.sleep_s(super().step(demand))

    def _take(self, plane: int) -> None:
        self.stir()
        self._wires.take(plane, self._card)

    def _follow_carriers(self) -> None:
        with suppress(OSError):  # nothing more, or too much to keep: either way, ask afresh
            while self._changes.recv(1):
                pass
        self.stir()
        for plane in range(self._scenario.nic.config.planes):
            interface = self._wires.interfaces.get(plane)
            self._card.set_link(plane, bool(interface and interface.has_carrier))

    def _connected(self, qp: int, peer: QpAddress) -> None:
        number = self._peers.setdefault(peer.ip, len(self._peers) + 1)
        self._wires.meters[self._site.address.packed, qp] = QpMeter(self.ledger.meter(number, 0))
        self._wires.meters[peer.ip.packed, peer.qp] = QpMeter(self.ledger.meter(0, number))

    def _completed(self, peer: Ip, completion: Completion) -> None:
        self.ledger.completed(0, self._peers[peer], completion)


def attached_world(
    scenario: Scenario, attach: Sequence[str], read_site: Callable[[int], Site], *, rtl: bool
) -> Callable[[Engine, Capture | None], AttachedWorld]:
    """Refuses what is wrong on the command line before any RTL is compiled."""
    planes = scenario.nic.config.planes
    names, site = by_plane("--attach", attach, planes, str), read_site(planes)
    if len(set(names.values())) < len(names):
        raise InputError("--attach: each plane needs an interface of its own")
    for plane in {*site.gateways, *site.macs, *site.vlans, *site.taps} - names.keys():
        raise InputError(f"plane {plane} has settings, but no --attach")
    if rtl and 0 not in scenario.nic.rtl_hosts:
        raise InputError("nic.rtl_hosts: the attached NIC is host 0, which is not among them")
    for name in names.values():
        with closing(Interface(name)) as interface:
            if interface.mtu < (needed := scenario.nic.mtu + _HEADERS[site.address.version]):
                raise InputError(
                    f"{name} has an MTU of {interface.mtu}, and packets need {needed}."
                    " Raise it with `ip link set`, or lower the NIC's: --set nic.mtu=1024"
                )
    return partial(AttachedWorld, site, names)
