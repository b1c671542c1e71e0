"""RC NICs on the fabric, in the place of MRC hosts and their driver."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterable
from functools import partial

from mrc_sim.captures.writer import Capture
from mrc_sim.engines.engine import Engine
from mrc_sim.kernel import NS
from mrc_sim.rc.frames import Framer
from mrc_sim.rc.nic import RcNic, Settings
from mrc_sim.rc.requestor import Requestor
from mrc_sim.rc.responder import Responder
from mrc_sim.scenario import defaults
from mrc_sim.traffic.buffers import Arena
from mrc_sim.traffic.connection import Connection, Request
from mrc_sim.traffic.meter import InOrderMeter
from mrc_sim.traffic.network import Network


class RcNetwork(Network):
    def __init__(self, engine: Engine, capture: Capture | None = None) -> None:
        super().__init__(engine, capture)
        nic = self.scenario.nic
        self._settings = Settings(
            planes=nic.config.planes,
            link_gbps=nic.config.link_gbps,
            mtu=nic.mtu,
            first_psn=nic.first_psn,
            latency_ps=engine.host_latency_ps,
            timeout_ps=defaults.rc_timeout_ns(self.scenario) * NS,
            retries=self.options.retry_linear,
            dcqcn=nic.dcqcn,
        )
        self._nics: dict[int, RcNic] = {}
        self._ports = random.Random(f"ports {self.scenario.seed}")
        self._sending: Counter[tuple[int, int]] = Counter()
        self._receiving: Counter[tuple[int, int]] = Counter()

    def open_hosts(self, indices: Iterable[int]) -> None:
        for index in indices:
            nic = RcNic(self._settings, self.kernel, partial(self.fabric.send, index))
            self._nics[index] = nic
            self.fabric.attach(index, nic, nic.pause)

    def arena(self, index: int, size: int, *, target: bool) -> Arena:
        return Arena(self._nics[index].memory, size)

    def open_connection(self, request: Request) -> Connection:
        src, dst, ip = request.flow.src, request.flow.dst, self.scenario.nic.ip
        plane = min(
            range(self._settings.planes),
            key=lambda plane: self._sending[src, plane] + self._receiving[dst, plane],
        )
        self._sending[src, plane] += 1
        self._receiving[dst, plane] += 1
        sender, receiver = self._nics[src], self._nics[dst]
        port = self._ports.randrange(0xC000, 0x10000)
        out = Framer(ip, src, dst, port, receiver.next_qp)
        back = Framer(ip, dst, src, port, sender.next_qp)
        responder = Responder(receiver, plane, back, request.received)
        meter = InOrderMeter(request.meter, self._settings.first_psn)
        self.fabric.meter(dst, responder.number, meter)
        return Requestor(sender, plane, out, request.flow.op == "write_imm", request.sent)

    def counters(self) -> dict[int, dict[str, int]]:
        return {index: dict(nic.counters) for index, nic in self._nics.items()}
