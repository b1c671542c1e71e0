"""An engine whose RTL hosts are the Verilog under cocotb, each in lockstep with the model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from cocotb.task import resume

from mrc_cocotb.jobs import Job
from mrc_cocotb.models import Models, Stalls
from mrc_cocotb.pins import Pins
from mrc_cocotb.rtl_nic import RtlNic
from mrc_driver import NicConfig
from mrc_sim.engines.engine import Engine
from mrc_sim.fabric.unencoded import Transmit
from mrc_sim.hosts.host import Card
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.lockstep import Lockstep, Mismatch
from mrc_sim.outputs import trace_name


class RtlEngine(Engine):
    """For use from a thread of cocotb's bridge, just after a reset."""

    def __init__(
        self, job: Job, pins: Pins, models: list[Models], config: NicConfig, revision: int
    ) -> None:
        super().__init__(job.scenario, pins.kernel)
        self._job, self._pins, self._models = job, pins, models
        self._nic_config, self._revision = config, revision
        self.congestion = job.congestion
        self._nics: list[RtlNic] = []
        self._checkers: dict[int, Lockstep] = {}
        self._open: list[Lockstep] = []

    def make_card(self, host: int, memory: HostMemory, transmit: Transmit) -> Card:
        job, pins = self._job, self._pins
        if host not in job.rtl_hosts:
            return super().make_card(host, memory, transmit)
        index = len(self._nics)
        models = self._models[index]
        stalls = Stalls(job.stalls, f"stalls {job.scenario.seed} {host}")
        models.begin(memory, self.host_latency_ps, stalls)
        path = job.out / trace_name(host)
        checker = Lockstep(self._nic_config, path, host, self.congestion, self._revision)
        self._checkers[host], self.models[host] = checker, checker.model
        self.limits[host] = checker.limits
        self._open.append(checker)
        self._nics.append(RtlNic(pins, index, host, models, checker, transmit, self.run_until))
        return self._nics[-1]

    def run_until(self, done: Callable[[], object], limit_ps: int) -> bool:
        return resume(self._pins.run_until)(done, limit_ps)

    def writes_pending(self) -> bool:
        return any(nic.writes_pending for nic in self._nics)

    def outstanding(self) -> bool:
        return any(checker.outstanding() for checker in self._open)

    def finish(self, drained: bool) -> None:
        while self._open:
            self._open.pop(0).finish(self._pins.cycle, drained)

    def abandon(self) -> None:
        while self._open:
            with suppress(Mismatch):
                self.finish(drained=False)

    @property
    def events_checked(self) -> int:
        return sum(checker.events_checked for checker in self._checkers.values())
