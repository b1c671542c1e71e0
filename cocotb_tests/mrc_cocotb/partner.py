"""A golden NIC at the far end of any design's AXI-Stream ports."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import cocotb
from cocotb.simtime import get_sim_time
from cocotb.task import bridge, resume
from cocotb.triggers import RisingEdge
from cocotbext import axi  # type: ignore[import-untyped]

from mrc_driver import Completion, Dialect, NicConfig, QpOptions, preset
from mrc_driver.qp_options import AutoPsn
from mrc_driver.verbs import Context, Cq
from mrc_sim.captures import Readings, Report, check_capture
from mrc_sim.captures.writer import Capture
from mrc_sim.engines.golden import GoldenNic
from mrc_sim.errors import InputError
from mrc_sim.fabric import Packet
from mrc_sim.fabric.unencoded import Unencoded
from mrc_sim.hosts.host import CardDevice, open_nic
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.kernel import NS, US, Kernel

_HOST_LATENCY_NS = 100
_TIMEOUT_US = 5000
_SHOWN = 10


class LinkPartner:
    """Make it inside a cocotb test, and work it through `context`, which has the verbs API.

    `ports` has a pair of signal prefixes per plane: the design's input, and its output. Frames
    carry no FCS, and `tuser` on a last beat marks a bad one. `host` gives it the addresses of
    that host of a scenario. `config` gives the link rate and sizes, by default those of `tiny`.
    `capture` names a pcapng file for all that passes the design's ports, which `check` judges.
    """

    def __init__(
        self,
        dut: Any,
        clock: Any,
        ports: Sequence[tuple[str, str]],
        *,
        reset: Any = None,
        host: int = 1,
        ip_version: int = 6,
        config: NicConfig | None = None,
        options: QpOptions | None = None,
        dialect: str | Dialect = "default",
        capture: str | Path | None = None,
    ) -> None:
        self._readings = replace(Readings.of(dialect), complete=True)
        self._path, self._capture = Path(capture) if capture else None, None
        self._design = int(host == 0)  # its host number in the capture
        if self._path:
            self._capture = Capture(_Appending(self._path))
            self._capture.add_host(self._design, len(ports))
        self._edge, self._thread, self._kernel = RisingEdge(clock), threading.get_ident(), Kernel()
        self._catch_up()
        self.hooks: list[Callable[[Packet], object]] = []
        """Each sees every frame that the partner sends, and may `drop`, `delay` or `replace` it."""
        self._host, memory = host, HostMemory()
        config = replace(config or preset("tiny"), planes=len(ports))
        self._card = GoldenNic(config, self._kernel, memory, self._send, _HOST_LATENCY_NS * NS)

        def attach(model: Any, prefix: str) -> Any:
            # The models log every frame.
            logging.getLogger(f"cocotb.{dut._name}.{prefix}").setLevel(logging.WARNING)
            return model(axi.AxiStreamBus.from_prefix(dut, prefix), clock)

        self._sources = [attach(axi.AxiStreamSource, into) for into, _ in ports]
        sinks = [attach(axi.AxiStreamSink, out_of) for _, out_of in ports]
        for plane, sink in enumerate(sinks):
            cocotb.start_soon(self._listen(plane, sink))
        if reset is not None:
            cocotb.start_soon(_follow_reset(reset, [*self._sources, *sinks]))
        cocotb.start_soon(self._keep_time())
        device = CardDevice(self._card, memory)
        nic = open_nic(device, host, host_latency_ns=_HOST_LATENCY_NS, seed=host, dialect=dialect)
        options = options or QpOptions()
        if isinstance(options.first_psn, AutoPsn):
            # As in a scenario, so that a design or a hook can count on it.
            options = replace(options, first_psn=0)
        self.context = Context(
            nic, options=options, ip_version=ip_version, clock=self, timeout_us=_TIMEOUT_US
        )

    async def wait(
        self, cq: Cq, count: int = 1, timeout_us: float | None = None
    ) -> list[Completion]:
        """`Cq.wait`, for a coroutine. Run other calls that wait through `cocotb.task.bridge`."""
        return await bridge(cq.wait)(count, timeout_us)

    def check(self, **readings: Any) -> Report:
        """Judge the capture so far, as `mrc check --complete` does, and fail on a violation.

        `readings` replace fields of `Readings`. If the design may lose frames, as a link does, pass
        `complete=False`. The report's `verdict` is "ok" or "inconclusive".
        """
        if not self._path:
            raise InputError("LinkPartner.check needs a capture: pass capture=PATH")
        with check_capture(self._path, replace(self._readings, **readings)) as report:
            if report.violation_count:
                first = islice(report.violations(), _SHOWN)
                lines = (f"frame {v.frame}: {v.rule} (clause {v.clause}): {v.text}" for v in first)
                title = f"{self._path} breaks the specification, in {report.violation_count} places"
                raise AssertionError("\n".join([title, *lines]))
        return report

    def _record(self, plane: int, direction: str, frame: bytes, bad: bool = False) -> None:
        if self._capture:
            now_ps = int(get_sim_time("ps"))
            self._capture.write(self._design, plane, direction, now_ps, frame, damaged=bad)

    @property
    def now_us(self) -> float:
        return self._kernel.now / US

    def advance(self, done: Callable[[], object], for_us: float) -> bool:
        if threading.get_ident() == self._thread:
            return bool(done())  # Time cannot pass under a coroutine that does not await.
        return resume(self._advance)(done, self.now_us + for_us)

    async def _advance(self, done: Callable[[], object], end_us: float) -> bool:
        while not done():
            if self.now_us >= end_us:
                return False
            await self._edge
        return True

    def _catch_up(self) -> None:
        self._kernel.run_to(int(get_sim_time("ps")))

    async def _keep_time(self) -> None:
        while True:
            await self._edge
            self._catch_up()

    async def _listen(self, plane: int, sink: Any) -> None:
        while True:
            frame = await sink.recv()
            self._catch_up()
            user = frame.tuser[-1] if isinstance(frame.tuser, list) else frame.tuser
            data, bad = bytes(frame.tdata), bool((user or 0) & 1)
            self._record(plane, "tx", data, bad)
            self._card.receive(plane, data, bad)

    def _send(self, plane: int, frame: bytes | Unencoded) -> None:
        now = self._kernel.now
        packet = Packet(self._host, plane, frame if isinstance(frame, bytes) else frame.frame, now)
        for hook in self.hooks:
            hook(packet)
        if not packet.dropped:
            self._kernel.at(now + packet.delay_ps, self._offer, plane, packet.frame)

    def _offer(self, plane: int, frame: bytes) -> None:
        def sent(beats: Any) -> None:
            if beats.sim_time_end is not None:  # or else a reset has cut it off
                self._record(plane, "rx", frame)

        self._sources[plane].send_nowait(axi.AxiStreamFrame(frame, tx_complete=sent))


class _Appending:
    """A file that is whole after each write, since a partner is never closed."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        try:
            path.write_bytes(b"")
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None

    def write(self, data: bytes, /) -> int:
        with self._path.open("ab") as file:
            return file.write(data)


async def _follow_reset(reset: Any, models: Sequence[Any]) -> None:
    """By its level. The models' own way waits for an edge, and so misses a reset under way."""
    while True:
        for model in models:
            model.assert_reset(reset.value != 0)
        await reset.value_change
