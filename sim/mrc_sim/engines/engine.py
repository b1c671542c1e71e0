"""What moves time forward and supplies the NICs. This one needs no simulator: all are golden."""

from __future__ import annotations

from collections.abc import Callable

from mrc_golden.congestion.nscc import Nscc
from mrc_golden.congestion.slot import Algorithm
from mrc_golden.nic import Model
from mrc_sim.engines.golden import GoldenNic
from mrc_sim.errors import InputError
from mrc_sim.fabric.unencoded import Transmit
from mrc_sim.hosts.host import Card
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.kernel import NS, Kernel
from mrc_sim.limits import Limits
from mrc_sim.scenario import Scenario


def rtl_hosts_of(scenario: Scenario) -> tuple[int, ...]:
    """The hosts that an engine with RTL would run on it. There must be some."""
    if scenario.nic.transport != "mrc":
        raise InputError('nic.transport: the RTL speaks only "mrc"; plain `mrc run` takes this')
    hosts = tuple(host for host in scenario.flow_hosts if host in scenario.nic.rtl_hosts)
    if not hosts:
        raise InputError("nic.rtl_hosts: none of them has a flow, so no RTL would run")
    return hosts


class Engine:
    """Subclasses put RTL in the place of some NICs, and check it in lockstep."""

    congestion: Algorithm = Nscc
    """What fills the model's congestion-control slot. Set it before the first `make_card`."""

    def __init__(self, scenario: Scenario, kernel: Kernel | None = None) -> None:
        self.scenario = scenario
        self.kernel = kernel or Kernel()
        self.host_latency_ps = round(scenario.nic.host_latency_ns * NS)
        self.models: dict[int, Model] = {}
        """By host: its golden NIC, or the model that its RTL is in lockstep with."""
        self.limits: dict[int, Limits] = {}
        """For the same hosts."""

    def make_card(self, host: int, memory: HostMemory, transmit: Transmit) -> Card:
        """Call this for every host before time moves."""
        config = self.scenario.nic.config
        nic = GoldenNic(
            config, self.kernel, memory, transmit, self.host_latency_ps, self.congestion
        )
        self.models[host], self.limits[host] = nic.model, nic.limits
        return nic

    def run_until(self, done: Callable[[], object], limit_ps: int) -> bool:
        """Block until `done()` holds (True) or the kernel's time reaches `limit_ps` (False)."""
        return self.kernel.run_until(done, limit_ps)

    def writes_pending(self) -> bool:
        """Whether a posted register write has yet to take effect."""
        return False

    def outstanding(self) -> bool:
        """Whether the model expects anything more of an RTL NIC."""
        return False

    def finish(self, drained: bool) -> None:
        """End the lockstep. With `drained`, anything outstanding is a mismatch."""

    def abandon(self) -> None:
        """End the lockstep after a failure, without a verdict."""

    @property
    def events_checked(self) -> int:
        return 0
