"""On-chip RAM in the place of a host's memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from amaranth.hdl import Const, Elaboratable, Module, Mux, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

_WIDTH = 64
_DECODE_ERROR = 0b11

WORD_PORT = wiring.Signature(
    {"word": Out(21), "read": Out(1), "strobes": Out(8), "w_data": Out(64), "r_data": In(64)}
)
"""Never waits: `r_data` holds the word in the cycle after `read`."""


class HostMemory(Elaboratable):
    """`size` bytes from address 0, for a `WORD_PORT` and 64-bit AXI4 masters with the core's rules.

    Priority is by beat, in that order, so that no burst holds up another master. A master reads
    a beat every 2 cycles and writes one every cycle. Other addresses get DECERR.
    """

    def __init__(self, size: int, port: Any, masters: Sequence[Any]) -> None:
        self._size, self._port, self._masters = size, port, masters

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        ram: Any = Memory(shape=_WIDTH, depth=self._size // 8, init=[])
        m.submodules.ram = ram
        reader, writer, port = ram.read_port(), ram.write_port(granularity=8), self._port
        m.d.comb += [
            reader.addr.eq(port.word),
            port.r_data.eq(reader.data),
            writer.addr.eq(port.word),
            writer.data.eq(port.w_data),
            writer.en.eq(port.strobes),
        ]
        reading, writing = port.read, port.strobes.any()
        for axi in self._masters:
            reading |= self._reads(m, axi, reader, reading)
            writing |= self._writes(m, axi, writer, writing)
        return m

    def _response(self, address: Value) -> Value:
        """No burst crosses 4 KiB, so its first address decides."""
        return Mux(address[(self._size - 1).bit_length() :].any(), _DECODE_ERROR, Const(0, 2))

    def _reads(self, m: Module, axi: Any, ram: Any, taken: Value) -> Signal:
        word, left, response = Signal.like(ram.addr), Signal.like(axi.arlen), Signal(2)
        busy, asking, fetched = Signal(), Signal(), Signal()
        m.d.comb += [
            axi.arready.eq(~busy),
            asking.eq(busy & ~fetched & (~axi.rvalid | axi.rready) & ~taken),
        ]
        m.d.sync += fetched.eq(asking)
        with m.If(axi.arvalid & ~busy):
            m.d.sync += [busy.eq(1), word.eq(axi.araddr[3:]), left.eq(axi.arlen)]
            m.d.sync += response.eq(self._response(axi.araddr))
        with m.If(asking):
            m.d.comb += ram.addr.eq(word)
        with m.If(fetched):
            m.d.sync += [word.eq(word + 1), left.eq(left - 1), busy.eq(left != 0)]
            m.d.sync += [axi.rvalid.eq(1), axi.rlast.eq(left == 0), axi.rresp.eq(response)]
            m.d.sync += axi.rdata.eq(ram.data)
        with m.Elif(axi.rready):
            m.d.sync += axi.rvalid.eq(0)
        return asking

    def _writes(self, m: Module, axi: Any, ram: Any, taken: Value) -> Signal:
        word, busy, storing = Signal.like(ram.addr), Signal(), Signal()
        m.d.comb += [
            axi.awready.eq(~busy & ~axi.bvalid),
            axi.wready.eq(busy & ~taken),
            storing.eq(axi.wvalid & axi.wready),
        ]
        with m.If(axi.awvalid & axi.awready):
            m.d.sync += [busy.eq(1), word.eq(axi.awaddr[3:])]
            m.d.sync += axi.bresp.eq(self._response(axi.awaddr))
        with m.If(storing):
            m.d.comb += [ram.addr.eq(word), ram.data.eq(axi.wdata)]
            m.d.comb += ram.en.eq(Mux(axi.bresp[1], 0, axi.wstrb))
            m.d.sync += [word.eq(word + 1), busy.eq(~axi.wlast), axi.bvalid.eq(axi.wlast)]
        with m.Elif(axi.bready):
            m.d.sync += axi.bvalid.eq(0)
        return storing
