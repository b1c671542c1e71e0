"""Makes each port of a fabric, with the rate, the delay and the faults of its link."""

from __future__ import annotations

from collections.abc import Callable

from mrc_sim.fabric.faults import FaultMap
from mrc_sim.fabric.packet import Packet
from mrc_sim.fabric.pfc import LosslessPort
from mrc_sim.fabric.port import Port, Switching
from mrc_sim.kernel import NS
from mrc_sim.scenario import Fault, Scenario
from mrc_sim.scenario.links import LinkName, Wire, Wires


class Cabling:
    def __init__(self, scenario: Scenario, wires: Wires, shared: Switching) -> None:
        self._spec, self._wires, self._shared = scenario.fabric, wires, shared
        self._faults = FaultMap(scenario.fault)
        self.ports: dict[LinkName, tuple[Wire, Port]] = {}
        """Those that a frame may have reached."""

    def timing(self, wire: Wire, into_switch: bool = True) -> tuple[float, int]:
        """A port's time per byte, and its delay."""
        delay_ns = wire.delay_ns + self._spec.switch_latency_ns * into_switch
        return 8000 / wire.gbps, round(delay_ns * NS)

    def is_plain(self, host: int, plane: int) -> bool:
        """Whether a host's link is like its tier. It then needs no port: the NIC paces itself."""
        same = self._wires.host(host, plane) == self._wires.host_tier
        return same and not self._faults.from_host(host, plane)

    def make(self, name: LinkName, arrive: Callable[[Packet, int], None], far_end: int) -> Port:
        kind, plane, t0, end = name
        where = (end, plane) if kind.endswith("host") else (plane, t0, end)
        wire = self._wires.host(end, plane) if kind.endswith("host") else self._wires.t1(*where)
        faults: list[Fault] = getattr(self._faults, kind)(*where)
        last_hop = kind == "to_host"
        ps_per_byte, delay_ps = self.timing(wire, not last_hop)
        if kind == "from_host" and wire.gbps == self._wires.host_tier.gbps:
            ps_per_byte = 0
        port = (LosslessPort if self._spec.pfc else Port)(
            self._shared,
            name,
            arrive,
            far_end,
            faults,
            ps_per_byte,
            delay_ps,
            last_hop=last_hop,
            marks=self._spec.mark_last_hop or not last_hop,
        )
        self.ports[name] = wire, port
        return port
