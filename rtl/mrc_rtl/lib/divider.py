"""Division, one bit per cycle."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib.wiring import In, Out

from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Block


class Divider(Block):
    """32 bits by 16, unsigned. `busy` is high for the 32 cycles after `start`."""

    def __init__(self) -> None:
        super().__init__(
            {
                "start": In(1),
                "dividend": In(32),
                "divisor": In(16),
                "busy": Out(1),
                "quotient": Out(32),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        divisor = Signal(16, reset_less=True)
        remainder = Signal(16, reset_less=True)
        left = Signal(range(33))
        shifted = Cat(self.quotient[-1], remainder)
        trial = named(m, shifted - divisor)
        m.d.comb += self.busy.eq(left != 0)
        with m.If(self.start):
            m.d.sync += [divisor.eq(self.divisor), self.quotient.eq(self.dividend)]
            m.d.sync += [remainder.eq(0), left.eq(32)]
        with m.Elif(self.busy):
            m.d.sync += [
                remainder.eq(Mux(trial[-1], shifted, trial)),
                self.quotient.eq(Cat(~trial[-1], self.quotient)),
                left.eq(left - 1),
            ]
        return m
