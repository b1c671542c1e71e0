"""A serial port: 8 data bits, no parity, 1 stop bit."""

from __future__ import annotations

from typing import Any

from amaranth.hdl import Cat, Module, Signal
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out

from mrc_rtl.lib.block import Block

_FRAME_BITS = 10


class Uart(Block):
    """A bit lasts `divisor` cycles, at least 4. `rx` must be synchronous."""

    def __init__(self, divisor: int) -> None:
        self._divisor = divisor
        super().__init__(
            {
                "rx": In(1),
                "tx": Out(1, init=1),
                "received": Out(stream.Signature(8, always_ready=True)),
                "send": In(stream.Signature(8)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        self._receive(m)
        self._transmit(m)
        return m

    def _receive(self, m: Module) -> None:
        timer, left = Signal(range(self._divisor)), Signal(range(_FRAME_BITS + 1))
        before, byte = Signal(), self.received.payload
        m.d.sync += [self.received.valid.eq(0), timer.eq(timer - 1), before.eq(self.rx)]
        with m.If(left == 0):
            # An edge, not a level: the end of a break is no start bit.
            with m.If(before & ~self.rx):
                m.d.sync += [left.eq(_FRAME_BITS), timer.eq(self._divisor // 2 - 1)]
        with m.Elif(timer == 0):
            m.d.sync += [left.eq(left - 1), timer.eq(self._divisor - 1)]
            with m.If(left == 1):
                m.d.sync += self.received.valid.eq(self.rx)
            with m.Elif((left == _FRAME_BITS) & self.rx):  # a glitch
                m.d.sync += left.eq(0)
            with m.Else():
                m.d.sync += byte.eq(Cat(byte[1:], self.rx))

    def _transmit(self, m: Module) -> None:
        timer, left = Signal(range(self._divisor)), Signal(range(_FRAME_BITS + 1))
        bits = Signal(8)
        m.d.comb += self.send.ready.eq(left == 0)
        m.d.sync += timer.eq(timer - 1)
        with m.If(left == 0):
            with m.If(self.send.valid):
                m.d.sync += [self.tx.eq(0), bits.eq(self.send.payload)]
                m.d.sync += [left.eq(_FRAME_BITS), timer.eq(self._divisor - 1)]
        with m.Elif(timer == 0):
            m.d.sync += Cat(self.tx, bits).eq(Cat(bits, 1))
            m.d.sync += [left.eq(left - 1), timer.eq(self._divisor - 1)]
