"""An engine whose RTL hosts are NICs of the compiled loop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mrc_fpga import tools
from mrc_fpga.export import cached_verilog
from mrc_sim import outputs
from mrc_sim.engines.engine import Engine
from mrc_sim.engines.verilated.build import build
from mrc_sim.engines.verilated.card import VerilatedNic
from mrc_sim.engines.verilated.library import Loop, unpack_actions
from mrc_sim.fabric.unencoded import Transmit
from mrc_sim.hosts.host import Card
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.lockstep import Lockstep, Mismatch
from mrc_sim.scenario import Scenario

_BATCH_CYCLES = 256  # of trace, written and checked together


def open_engine(
    scenario: Scenario, out: Path, check: bool, announce: Callable[[str], None] = lambda _: None
) -> VerilatedEngine:
    """Clear `out` for the traces, and compile the scenario's NIC unless the cache has it."""
    tools.require("verilator")
    out, config = outputs.prepare(out), replace(scenario.nic.config, trace=True)
    announce(f"Exporting preset {scenario.nic.preset}")
    library = build(config, cached_verilog(config), out / outputs.BUILD_LOG, announce)
    return VerilatedEngine(scenario, library, out, check)


class VerilatedEngine(Engine):
    """Cycle N is the rising edge at N periods of kernel time; 0 is the first without reset."""

    def __init__(
        self, scenario: Scenario, library: Path, out: Path, check: bool, stalls: float = 0
    ) -> None:
        super().__init__(scenario)
        self._stalls = stalls
        self._config = config = replace(scenario.nic.config, trace=True)
        self._out, self._check = out, check
        self._period_ps = 2 * round(500_000 / config.clock_mhz)
        self._loop = Loop(library, self._period_ps, self.host_latency_ps, config.link_gbps)
        self._nics: list[VerilatedNic] = []
        self._traces: list[Lockstep] = []
        self._records: dict[int, int] = {}  # fetched so far, for each trace that is open
        self._batch_end = _BATCH_CYCLES

    def close(self) -> None:
        try:
            self.abandon()
        finally:
            self._loop.close()

    def make_card(self, host: int, memory: HostMemory, transmit: Transmit) -> Card:
        if host not in self.scenario.nic.rtl_hosts:
            return super().make_card(host, memory, transmit)
        index, config = len(self._nics), self._config
        nic = VerilatedNic(self._loop, index, host, config.planes, memory, transmit, self.run_until)
        nic.set_stalls(self._stalls, self.scenario.seed % 2**32 << 20 | host)
        self._nics.append(nic)
        self._traces.append(Lockstep(config, self._out / outputs.trace_name(host), host))
        self._records[index] = 0
        if self._check:
            self.models[host], self.limits[host] = self._traces[-1].model, self._traces[-1].limits
        return nic

    def run_until(self, done: Callable[[], object], limit_ps: int) -> bool:
        kernel, loop, period = self.kernel, self._loop, self._period_ps
        kernel.run_to(kernel.now)
        while not done():
            if kernel.now >= limit_ps:
                return False
            until = min(-(-min(kernel.next_time, limit_ps) // period), self._batch_end)
            if actions := loop.run(until):
                for kind, due_ps, index, plane, value, data in unpack_actions(actions):
                    nic = self._nics[index]
                    nic.actions_due += 1
                    kernel.at(due_ps, nic.act, kind, plane, value, data)
            kernel.run_to(loop.cycle * period)
            if loop.cycle >= self._batch_end:
                self._batch_end += _BATCH_CYCLES
                for index in list(self._records):
                    self._fetch(index)
        return True

    def _fetch(self, index: int) -> None:
        text, count = self._loop.fetch_trace(index)
        # Taken out meanwhile, for a mismatch closes the trace.
        before = self._records.pop(index)
        self._traces[index].lines(text, count - before, check=self._check)
        self._records[index] = count

    def writes_pending(self) -> bool:
        return any(nic.accesses for nic in self._nics)

    def outstanding(self) -> bool:
        return self._check and any(self._traces[index].outstanding() for index in self._records)

    def finish(self, drained: bool) -> None:
        for index in sorted(self._records):
            self._fetch(index)
            del self._records[index]
            self._traces[index].finish(self._loop.cycle, drained)

    def abandon(self) -> None:
        while self._records:
            with suppress(Mismatch):
                self.finish(drained=False)

    @property
    def events_checked(self) -> int:
        return sum(trace.events_checked for trace in self._traces)
