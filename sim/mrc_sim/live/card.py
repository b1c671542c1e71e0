"""A card as the served device. Its time passes by itself, and its interrupt wakes the server."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import monotonic

from mrc_driver import DriverError, QpOptions, read_config
from mrc_driver.vfio.device import VfioDevice
from mrc_sim.errors import InputError, Violation
from mrc_sim.live.listener import claim
from mrc_sim.live.server import Server
from mrc_sim.live.site import Site, WallTimer
from mrc_sim.live.station import Demand, Station
from mrc_sim.scenario import Scenario


class CardWorld:
    wait_us = 60e6

    def __init__(
        self, device: VfioDevice, scenario: Scenario, site: Site, stack: ExitStack
    ) -> None:
        self._device, self._timer, self._began_s = device, WallTimer(), monotonic()
        self._nic = nic = site.open_nic(device, scenario, self._timer)
        planes = range(nic.config.planes)
        self.files = site.configure(nic, planes, stack) | {device.fileno(): self._interrupted}
        options, route = QpOptions(mtu=scenario.nic.mtu), partial(site.route, nic, planes)
        self.stations = [Station(nic, device, options, site.address.version, route)]

    @property
    def now_us(self) -> float:
        return 1e6 * (monotonic() - self._began_s)

    @property
    def waited_us(self) -> float:
        return self.now_us

    def step(self, demand: Demand) -> float | None:
        self._nic.events.arm()
        for cq in demand.awaited:
            cq.arm()
        left_s = max(0, demand.due_us - self.now_us) / 1e6
        return self._timer.sleep_s(None if left_s == math.inf else left_s)

    def _interrupted(self) -> None:
        self._device.take_interrupts()
        self._nic.clear_irq()


def serve_card(
    open_device: Callable[[], VfioDevice],
    scenario: Scenario,
    read_site: Callable[[int], Site],
    path: Path,
    announce: Callable[[str], None],
) -> None:
    """Until a signal comes. The server sees no frame, so there is no capture and no report."""
    claim(path)
    with ExitStack() as stack:
        try:
            device = stack.enter_context(open_device())
            world = CardWorld(device, scenario, read_site(read_config(device.read32).planes), stack)
        except DriverError as error:
            raise InputError(str(error)) from None
        try:
            Server(world, announce).serve(path)
        except DriverError as error:
            raise Violation(str(error)) from None
