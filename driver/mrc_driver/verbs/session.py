"""What the objects of one open device share: its NIC, its events and the clock for waits."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Protocol

from mrc_driver.config import NicConfig
from mrc_driver.cq import Backlog
from mrc_driver.device import Numbers
from mrc_driver.events import Event, ProbeAnswered
from mrc_driver.nic import Nic
from mrc_driver.profile import EvProfile
from mrc_driver.qp_options import QpAddress, QpOptions
from mrc_driver.scalars import plain, plain_arguments
from mrc_driver.verbs.resource import Resource

_EVENTS_KEPT = 1 << 16
_PROBES_AT_ONCE = 16  # a lane queues no more control packets than this


class Clock(Protocol):
    """Real time for a board; a simulation's own, which passes only in `advance`, otherwise."""

    @property
    def now_us(self) -> float: ...

    def advance(self, done: Callable[[], object], for_us: float) -> bool:
        """Wait until `done()` holds (True), or for that long (False)."""


class WallClock:
    @property
    def now_us(self) -> float:
        return time.perf_counter() * 1e6

    def advance(self, done: Callable[[], object], for_us: float) -> bool:
        end_us = self.now_us + for_us
        while True:
            # Read first, so that the last look at the device is taken after the deadline.
            late = self.now_us >= end_us
            if done():
                return True
            if late:
                return False


class Session(Resource):
    """The base of `Context`: the part that its PDs, CQs, MRs and QPs use, and that makes none."""

    @plain_arguments
    def __init__(
        self,
        nic: Nic,
        *,
        options: QpOptions | None = None,
        ip_version: int = 6,
        clock: Clock | None = None,
        timeout_us: float = 10e6,
    ) -> None:
        super().__init__(f"the device at {nic.ip(ip_version)}")
        self.nic, self.options, self.ip_version = nic, options or QpOptions(), ip_version
        self.clock, self.timeout_us = clock or WallClock(), timeout_us
        self.pd_numbers = Numbers("protection domains", range(1, 1 << 16))
        self.events: Backlog[Event] = Backlog()
        self._probes: dict[int, int | None] = {}

    def query_device(self) -> NicConfig:
        return self.nic.config

    def get_async_events(self) -> list[Event]:
        """QP failures, and changes of ports and of EVs, since the last call. Never waits."""
        self.check_open()
        self._collect()
        return self.events.take()

    def probe_ev(
        self,
        peer: QpAddress,
        profile: EvProfile,
        evs: Iterable[int],
        *,
        dscp: int | None = None,
        timeout_us: float | None = None,
    ) -> list[int | None]:
        """Probe each of the profile's `evs` once. Returns its RTT in ns, or None for no answer.

        The default wait is four of the base RTTs in `options`.
        """
        self.check_open()
        evs = list(evs)
        profile.check(*evs)
        timeout_us = 4 * self.options.base_rtt_ns / 1000 if timeout_us is None else timeout_us
        rtts: list[int | None] = []
        for first in range(0, len(evs), _PROBES_AT_ONCE):
            batch = evs[first : first + _PROBES_AT_ONCE]
            self._probes = {self.nic.controller.probe(peer, profile, n, dscp): None for n in batch}
            self.nic.control.fence()
            self.wait_for(lambda: None not in self._probes.values(), timeout_us)
            rtts += self._probes.values()
        return rtts

    def sleep(self, us: float) -> None:
        self.wait_for(lambda: False, us)

    def wait_for(self, done: Callable[[], object], timeout_us: float) -> bool:
        """The driver acts on port changes only while it takes events, so every wait takes them."""
        self.check_open()

        def look() -> object:
            self._collect()
            return done()

        return self.clock.advance(look, plain(timeout_us))

    def _collect(self) -> None:
        for event in self.nic.poll_events():
            if isinstance(event, ProbeAnswered) and event.id in self._probes:
                self._probes[event.id] = event.rtt_ns
            else:
                self.events.extend([event])
                self.events.take(max(0, len(self.events) - _EVENTS_KEPT))

    def _release(self) -> None:
        """The `Device` stays open: it is its maker's to close."""
