"""When simulated time passes on a server: only as needed, and never faster than real time."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import monotonic, process_time

from mrc_driver import QueuePair
from mrc_sim.fabric.packet import WRITES, Packet
from mrc_sim.hosts.host import Card
from mrc_sim.kernel import NS, US
from mrc_sim.live.station import Demand
from mrc_sim.traffic.network import Network

_SLICE_S = 0.002  # of CPU time, after which clients get their turn
_NAP_S = 0.001
_WAIT_S = 60
_MOST_CREDIT_S = 0.02
_CREEP_PS = US
_CREEP_EVERY_S = 0.02
_CREEP_SLEEPS = 100  # times as long as it ran


class StirringCard:
    """A card whose register writes tell the pace that there may be work."""

    def __init__(self, card: Card, stir: Callable[[], None]) -> None:
        self._card, self._stir = card, stir
        self.read32, self.idle = card.read32, card.idle
        self.receive, self.set_link = card.receive, card.set_link

    def write32(self, offset: int, value: int) -> None:
        self._stir()
        self._card.write32(offset, value)


class Pace:
    """Time runs while there is work, creeps while a QP is connected, and otherwise stands still.

    So a scenario's faults fall into the traffic, however long its programs take to start.
    `slowdown` is the least real time for each unit of simulated time.
    """

    def __init__(self, network: Network, slowdown: float = 1) -> None:
        self._network, self._kernel = network, network.kernel
        self.wait_us = _WAIT_S * 1e6 / slowdown
        self._ps_per_s = 1e12 / slowdown
        self._rtt_ps = round(network.options.base_rtt_ns * NS)
        self._stirred_ps = self._frame_ps = self._kernel.now
        self._sent_ps: dict[tuple[int, int], int] = {}
        """When a host last sent data to a QP of that number."""
        self._credit_ps = self._stood_ps = 0.0
        self._looked_s = self._creep_s = monotonic()
        self._running = False

    def stir(self) -> None:
        """A NIC has had input from outside the simulation."""
        self._stirred_ps = self._kernel.now

    def saw_frame(self, packet: Packet) -> None:
        self._frame_ps = self._kernel.now
        if packet.opcode in WRITES:
            self._sent_ps[packet.src, packet.dest_qp] = packet.time_ps

    @property
    def now_us(self) -> float:
        return self._network.now_us

    @property
    def waited_us(self) -> float:
        standing_s = 0 if self._running else monotonic() - self._looked_s
        return self.now_us + (self._stood_ps + standing_s * self._ps_per_s) / US

    def settled(self, host: int, qp: QueuePair, posted_us: float) -> bool:
        """Each wait of the retry timer is at most one timeout more than all those before it."""
        assert qp.peer
        sent_us = max(posted_us, self._sent_ps.get((host, qp.peer.qp), 0) / US)
        timeout_us = 1.024 * (1 << qp.options.timeout) + 2 * self._rtt_ps / US
        return self.now_us - sent_us > 1.25 * (sent_us - posted_us) + 2 * timeout_us

    def step(self, demand: Demand) -> float | None:
        now_s, now_ps = monotonic(), self._kernel.now
        earned_ps = (now_s - self._looked_s) * self._ps_per_s
        self._stood_ps += 0 if self._running else earned_ps
        self._credit_ps = min(self._credit_ps + earned_ps, _MOST_CREDIT_S * self._ps_per_s)
        self._looked_s = now_s
        # Bounded, since probes of a dead path could keep frames in flight for ever.
        echoing = now_ps - self._stirred_ps < 100 * self._rtt_ps and not self._network.quiet()
        self._running = demand.working or echoing
        left_ps = (demand.due_us - self.waited_us) * US
        if self._running:
            # Longer steps as a silence grows, but no leap past the end of the traffic.
            silence_ps = now_ps - max(self._frame_ps, self._stirred_ps)
            wanted_ps = min(max(self._rtt_ps, silence_ps / 4), max(left_ps + 1, NS))
            if self._credit_ps < min(wanted_ps, _NAP_S * self._ps_per_s):
                return _NAP_S
            self._run(min(wanted_ps, self._credit_ps))
            return 0
        if demand.connected and now_s >= self._creep_s:
            began_s = process_time()
            self._run(min(_CREEP_PS, self._credit_ps))
            self._creep_s = now_s + max(_CREEP_EVERY_S, _CREEP_SLEEPS * (process_time() - began_s))
            return 0
        creep_s = self._creep_s - now_s if demand.connected else math.inf
        sleep_s = max(0, min(creep_s, left_ps / self._ps_per_s))
        return None if sleep_s == math.inf else sleep_s

    def _run(self, for_ps: float) -> None:
        began_ps, end_s = self._kernel.now, monotonic() + _SLICE_S
        self._network.engine.run_until(lambda: monotonic() > end_s, began_ps + math.ceil(for_ps))
        self._credit_ps -= self._kernel.now - began_ps
