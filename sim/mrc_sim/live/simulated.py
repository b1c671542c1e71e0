"""A scenario's hosts as served devices, on its fabric."""

from __future__ import annotations

import errno
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from mrc_driver import Completion, Nic, QpAddress
from mrc_driver.config import FIRST_QP
from mrc_driver.events import Ip
from mrc_sim.captures.writer import Capture
from mrc_sim.engines.engine import Engine
from mrc_sim.fabric import addressing
from mrc_sim.hosts.host import KernelTimer, open_card
from mrc_sim.live.calls import Refusal
from mrc_sim.live.ledger import Ledger
from mrc_sim.live.pace import Pace, StirringCard
from mrc_sim.live.shared_memory import SharedMemory
from mrc_sim.live.station import Route, Station
from mrc_sim.traffic.meter import QpMeter
from mrc_sim.traffic.network import Network


class SimulatedWorld(Pace):
    def __init__(self, engine: Engine, capture: Capture | None) -> None:
        self.network = network = Network(engine, capture)
        super().__init__(network)
        self._scenario = scenario = engine.scenario
        network.fabric.keeps_t1_times = False
        self.ledger = Ledger(scenario)
        self.files: dict[int, Callable[[], None]] = {}
        self.stations: list[Station] = []
        hosts = range(scenario.fabric.hosts)
        self._hosts = {addressing.host_ip(host, ip): host for host in hosts for ip in (4, 6)}

    def open(self, stack: ExitStack) -> None:
        network, scenario = self.network, self._scenario
        for host, memory, card in network.plug_in(range(scenario.fabric.hosts), SharedMemory):
            assert isinstance(memory, SharedMemory)
            timer = KernelTimer(network.kernel)
            nic = open_card(StirringCard(card, self.stir), memory, host, scenario, timer)
            self.stations.append(
                Station(
                    nic,
                    memory,
                    network.program_options,
                    scenario.nic.ip,
                    partial(self._route, nic, host),
                    partial(self._connected, host),
                    partial(self._completed, host),
                    partial(self.settled, host),
                )
            )
        network.start()
        network.fabric.hooks.append(self.saw_frame)

    def _route(self, nic: Nic, src: int, peer: Ip) -> Route:
        if (dst := self._hosts.get(peer)) is None:
            raise Refusal(errno.EHOSTUNREACH, f"no host of this server has the address {peer}")
        profile = self.network.profile(src, dst, shared=True, nic=nic)
        peer_sid = addressing.peer_sid(self._scenario.fabric, src, dst)
        return Route(addressing.host_mac(dst), profile, peer_sid)

    def _connected(self, host: int, qp: int, peer: QpAddress) -> None:
        """The sender's connecting starts the count: it may write before its peer is ready."""
        if peer.qp < FIRST_QP + self._scenario.nic.config.qps:  # which bounds the table
            dst = self._hosts[peer.ip]
            self.network.fabric.meter(dst, peer.qp, QpMeter(self.ledger.meter(host, dst)))

    def _completed(self, host: int, peer: Ip, completion: Completion) -> None:
        self.ledger.completed(host, self._hosts[peer], completion)
