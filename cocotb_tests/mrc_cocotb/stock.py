"""The far end of a NIC's buses, played by cocotbext-axi's own models, unchanged.

They are slow on wide buses, and their memory answers without latency.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import Any

import cocotb
from cocotbext import axi  # type: ignore[import-untyped]

from mrc_cocotb.channels import memory_buses
from mrc_cocotb.models import Stalls
from mrc_cocotb.monitors import Burst
from mrc_cocotb.pins import Pins
from mrc_sim.errors import Violation
from mrc_sim.hosts.memory import HostMemory


class _Target:
    """Host memory as an AxiSlave wants it. The slave answers SLVERR to any exception."""

    def __init__(self) -> None:
        self.memory = HostMemory()

    async def read(self, address: int, length: int) -> bytes:
        return self.memory.read(address, length)

    async def write(self, address: int, data: bytes) -> None:
        self.memory.write(address, data)


class StockModels:
    def __init__(self, pins: Pins, nic: int) -> None:
        self._pins, self._nic = pins, nic
        self._target = _Target()
        self._stalls = Stalls(0, "")
        self._held_to: dict[str, int] = {}
        top, config = pins.top, pins.wrapper.config
        # The models log every transaction.
        logging.getLogger(f"cocotb.{top._name}").setLevel(logging.WARNING)

        def attach(model: Any, bus: Any, prefix: str, **options: Any) -> Any:
            return model(bus.from_prefix(top, f"nic{nic}_{prefix}"), top.clk, top.rst, **options)

        self._host = attach(axi.AxiLiteMaster, axi.AxiLiteBus, "s_axil")
        self._ends = _ends("axil", self._host)
        for bus in memory_buses(config):
            slave = attach(axi.AxiSlave, axi.AxiBus, f"m_axi_{bus}", target=self._target)
            self._ends |= _ends(bus, slave)
        for plane in range(config.planes):
            tx, rx = f"tx{plane}", f"rx{plane}"
            self._ends[tx] = attach(axi.AxiStreamSink, axi.AxiStreamBus, f"m_axis_{tx}")
            self._ends[rx] = attach(axi.AxiStreamSource, axi.AxiStreamBus, f"s_axis_{rx}")
        for name, end in self._ends.items():
            end.set_pause_generator(self._pauses(name))
        # The sources start their payloads at X, which would hide an X of the NIC's own making.
        for channel in pins.wrapper.channels.values():
            for field, _ in channel.fields if channel.to_nic else ():
                pins.signal(nic, channel.prefix + field).value = 0

    def begin(self, memory: HostMemory, latency_ps: int, stalls: Stalls) -> None:
        self._target.memory, self._stalls = memory, stalls
        self._held_to.clear()

    def clear(self) -> None:
        # Some of the models keep their queues through a reset.
        for end in self._ends.values():
            end.clear()

    def handshake(self, channel: str) -> Callable[[], int]:
        return self._pins.reader(self._nic, f"{channel}_beat")

    def hold(self, channel: str, cycle: int) -> None:
        self._held_to[channel] = max(cycle, self._held_to.get(channel, 0))

    def write_register(self, address: int, value: int) -> None:
        cocotb.start_soon(self._host.write_dword(address, value))

    def read_register(self, address: int) -> None:
        cocotb.start_soon(self._host.read_dword(address))

    def serve_read(self, bus: str, burst: Burst) -> None:
        """The slave has seen the request for itself."""

    def serve_write(self, bus: str, burst: Burst, address: int, data: bytes) -> None:
        """The slave has seen the data for itself."""

    def send_frame(self, plane: int, frame: bytes, bad: bool) -> None:
        self._ends[f"rx{plane}"].send_nowait(axi.AxiStreamFrame(frame, tuser=int(bad)))

    def take_frame(self, plane: int, frame: bytes) -> None:
        # The monitor sees a handshake half a cycle before the sink does.
        kernel = self._pins.kernel
        kernel.at(kernel.now + self._pins.period_ps, self._compare, plane, frame)

    def _compare(self, plane: int, frame: bytes) -> None:
        sink = self._ends[f"tx{plane}"]
        if sink.empty() or bytes(sink.recv_nowait().tdata) != frame:
            raise Violation(f"m_axis_tx{plane}: cocotbext-axi's sink did not see the same frame")

    def _pauses(self, channel: str) -> Iterator[bool]:
        while True:
            yield from [True] * self._stalls.cycles()
            yield self._pins.cycle + 2 < self._held_to.get(channel, 0)


def _ends(bus: str, model: Any) -> dict[str, Any]:
    halves = dict.fromkeys(("aw", "w", "b"), model.write_if)
    halves |= dict.fromkeys(("ar", "r"), model.read_if)
    return {f"{bus}_{name}": getattr(half, f"{name}_channel") for name, half in halves.items()}
