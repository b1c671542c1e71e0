"""From byte ranges to AXI bursts."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from mrc_rtl.datapath import buses
from mrc_rtl.descriptors import SEGMENT
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import held

BURST = data.StructLayout({"address": buses.ADDRESS_WIDTH, "len": 8, "last": 1, "mark": 1})


def burst_boundary(width: int) -> int:
    """Bursts end at multiples of this many bytes, which keeps both of AXI's limits."""
    return min(buses.BOUNDARY, buses.MAX_BURST_BEATS * width // 8)


def drive_address(m: Module, axi: Any, channel: str, address: Any, length: Any, width: int) -> None:
    """Drive all of the "ar" or "aw" channel but its handshake. `length` is in beats, less one."""
    values = {
        "addr": address,
        "len": length,
        "size": exact_log2(width // 8),
        "burst": buses.BURST_INCR,
        "cache": buses.CACHE_BUFFERABLE_MODIFIABLE,
        "prot": buses.PROT_NONSECURE_DATA,
    }
    m.d.comb += [getattr(axi, channel + name).eq(value) for name, value in values.items()]


class BurstSplitter(wiring.Component):  # type: ignore[type-arg]
    """Cover each segment, which must not be empty, with bursts of whole beats.

    They carry the `mark` that came with it.

    Latency: 2 cycles. Throughput: 1 burst per cycle, and 1 more cycle per segment.
    """

    i: Any
    mark: Signal
    o: Any

    def __init__(self, width: int) -> None:
        self._width = width
        super().__init__(
            {"i": In(stream.Signature(SEGMENT)), "mark": In(1), "o": Out(stream.Signature(BURST))}
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        low, high = exact_log2(self._width // 8), exact_log2(burst_boundary(self._width))
        segment = self.i.payload

        busy = Signal()
        marked = Signal(reset_less=True)
        burst = held(m, self.o.payload, "burst")
        block = Signal(buses.ADDRESS_WIDTH - high, reset_less=True)
        passed = Signal(14 - high, reset_less=True)  # boundaries, since `block`
        first_beat = Signal(high - low, reset_less=True)
        last_beat = Signal(14 - low, reset_less=True)  # from the start of `block`
        last = named(m, last_beat[high - low :] == passed)

        m.d.comb += self.i.ready.eq(~busy)
        with m.If(self.o.ready):
            m.d.sync += self.o.valid.eq(0)
        with m.If(~busy):
            m.d.sync += [
                busy.eq(self.i.valid),
                marked.eq(self.mark),
                passed.eq(0),
                Cat(first_beat, block).eq(segment.address[low:]),
                last_beat.eq((segment.address[:high] + segment.length - 1)[low:]),
            ]
        with m.Elif(self.o.ready | ~self.o.valid):
            m.d.sync += [
                self.o.valid.eq(1),
                burst.address.eq(Cat(Const(0, low), first_beat, block + passed)),
                burst.len.eq((Mux(last, last_beat, -1)[: high - low] - first_beat)[: high - low]),
                burst.last.eq(last),
                burst.mark.eq(marked),
                busy.eq(~last),
                passed.eq(passed + 1),
                first_beat.eq(0),
            ]
        return m
