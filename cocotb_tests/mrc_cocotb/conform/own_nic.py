"""The adapter for this project's NIC, and its harness on any engine: model or RTL in lockstep."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from mrc_cocotb.conform.adapter import FEATURES, Adapter, Connection, Region
from mrc_cocotb.conform.case import Outcome
from mrc_cocotb.conform.cases import CASES
from mrc_cocotb.conform.tester import Frame
from mrc_driver import (
    Completion,
    CompletionQueue,
    Ev,
    EvMode,
    Nic,
    QpAddress,
    QpOptions,
    Sge,
    preset,
)
from mrc_sim.engines.engine import Engine
from mrc_sim.errors import Violation
from mrc_sim.fabric.addressing import host_ip, host_mac
from mrc_sim.fabric.unencoded import Unencoded
from mrc_sim.hosts.host import Host
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.kernel import NEVER, NS, US
from mrc_sim.lockstep import Mismatch
from mrc_sim.scenario import Scenario, parse_scenario
from mrc_sim.scenario.timing import wire_bytes

_TINY = preset("tiny")
_DRAIN_US = 100


def scenario(**nic: object) -> Scenario:
    return parse_scenario({"nic": {"preset": "tiny", "host_latency_ns": 100, **nic}})


class OwnNic(Adapter):
    """`dut` is a `Host`."""

    ports = tuple((f"s_axis_rx{n}", f"m_axis_tx{n}") for n in range(_TINY.planes))
    features = FEATURES
    patience_us = 2
    mpr, max_wimm, qps = _TINY.mpr, 8, _TINY.qps
    mac, ipv4, ipv6 = host_mac(0), str(host_ip(0, 4)), str(host_ip(0, 6))

    def start(self) -> None:
        self._nic: Nic = self.dut.nic
        self._cq: CompletionQueue = self._nic.create_cq()

    def connect(self, connection: Connection) -> int:
        c = connection
        options = QpOptions(
            mtu=self.mtu,
            first_psn=c.first_psn,
            max_wimm=self.max_wimm,
            dynamic_mpr=c.dynamic_mpr,
            service_time=c.service_time,
            base_rtt_ns=2000 * self.patience_us,
            timeout_ns=1024 << c.timeout,
            retry_linear=c.retry_linear,
            retry_exponential=c.retry_exponential,
        )
        qp = self._nic.create_qp(self._cq, options, send_depth=16, recv_depth=16)
        peer = QpAddress(
            c.peer_mac,
            c.peer_ip,
            c.peer_qp,
            c.peer_psn,
            first_msn=1,
            mtu=self.mtu,
            mpr=c.peer_mpr,
            max_wimm=c.peer_max_wimm,
            sack_threshold=0,
            dynamic_mpr=c.dynamic_mpr,
            trim_nack=True,
            service_time=c.service_time,
        )
        evs = [Ev(int(path), 1 + n % len(self.ports)) for n, path in enumerate(c.srv6_paths)]
        qp.connect(peer, self._nic.create_ev_profile(evs, EvMode.SRV6) if evs else None)
        return qp.number

    def register(self, data: bytes, remote_write: bool) -> Region:
        address = self._nic.device.alloc(len(data))
        self._nic.device.write(address, data)
        region = self._nic.register_memory(address, len(data), remote_write=remote_write)
        return Region(address, region.r_key)

    def read(self, region: Region, length: int) -> bytes:
        return self._nic.device.read(region.address, length)

    def post_write(
        self, qp: int, wr_id: int, source: Region, length: int, to: Region, immediate: int | None
    ) -> None:
        sge = Sge(source.address, length, source.key & 0xFFFFFF)
        self._nic.qps[qp].post_write(sge, *to, wr_id=wr_id, immediate=immediate)

    def post_receive(self, qp: int, wr_id: int) -> None:
        self._nic.qps[qp].post_receive(wr_id)

    def poll(self) -> list[Completion]:
        return self._cq.poll()


class _EngineHarness:
    def __init__(self, engine: Engine, design: type[Adapter], idle_hosts: int) -> None:
        self._engine, self._kernel = engine, engine.kernel
        self._frames: deque[Frame] = deque()
        self.card = engine.make_card(0, memory := HostMemory(), self._transmit)
        for host in range(idle_hosts):
            engine.make_card(1 + host, HostMemory(), lambda *_: None)
        self.host = Host(0, engine.scenario, engine.kernel, memory, self.card)
        self._adapter = design(self.host)
        self.broken: Exception | None = None

    @property
    def now_ns(self) -> float:
        return self._kernel.now / NS

    def _transmit(self, plane: int, frame: bytes | Unencoded) -> None:
        data = frame if isinstance(frame, bytes) else frame.frame
        self._frames.append(Frame(self.now_ns, plane, data))

    def send(self, plane: int, frame: bytes, limit_ns: float) -> bool:
        wire_ps = wire_bytes(len(frame)) * 8000 // self._engine.scenario.nic.config.link_gbps
        self.card.receive(plane, frame)
        self._engine.run_until(lambda: False, self._kernel.now + wire_ps)
        return True

    def receive(self, limit_ns: float) -> Frame | None:
        if not self._frames:
            self._engine.run_until(lambda: self._frames, self._kernel.now + round(limit_ns * NS))
        return self._frames.popleft() if self._frames else None

    def call(self, method: str, *arguments: object) -> Any:
        try:
            value = getattr(self._adapter, method)(*arguments)
            if self._engine.writes_pending():
                self._engine.run_until(lambda: not self._engine.writes_pending(), NEVER)
        except (Mismatch, Violation) as error:
            self.broken = error  # The tester would blame the adapter, and the engine cannot go on.
            raise
        return value


def run_on_engine(
    name: str,
    engine: Engine,
    record: Callable[[Any], object],
    design: type[Adapter] = OwnNic,
    idle_hosts: int = 0,
) -> Outcome:
    """Run one test on the engine's host 0. Raises if lockstep or a bus rule fails."""
    harness = _EngineHarness(engine, design, idle_hosts)
    outcome = CASES[name].run(harness, design, record)
    if harness.broken:
        raise harness.broken
    # A test may leave work unacknowledged, which lockstep would not pass as drained.
    for qp in harness.host.nic.qps.values():
        qp.reset()
    limit_ps = engine.kernel.now + _DRAIN_US * US
    engine.run_until(lambda: harness.card.idle() and not engine.outstanding(), limit_ps)
    engine.finish(drained=True)
    return outcome
