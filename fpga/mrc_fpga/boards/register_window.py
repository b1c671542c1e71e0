"""From a PCIe bridge's wide AXI4 master to the core's registers."""

from __future__ import annotations

from typing import Any

from amaranth.hdl import Cat, Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from mrc_driver.registers import ADDRESS_BITS
from mrc_rtl.host.registers import AXI_LITE
from mrc_rtl.lib.block import Block

_WORDS = 16

WIDE_AXI = wiring.Signature(
    {
        **{
            f"{channel}{name}": Out(bits)
            for channel in ("aw", "ar")
            for name, bits in {"id": 4, "addr": 64, "len": 8, "size": 3, "valid": 1}.items()
        },
        **{f"{channel}ready": In(1) for channel in ("aw", "w", "ar")},
        **{"wdata": Out(32 * _WORDS), "wstrb": Out(4 * _WORDS), "wlast": Out(1), "wvalid": Out(1)},
        **{"bid": In(4), "bresp": In(2), "bvalid": In(1), "bready": Out(1)},
        **{"rid": In(4), "rdata": In(32 * _WORDS), "rresp": In(2), "rlast": In(1)},
        **{"rvalid": In(1), "rready": Out(1)},
    }
)


class RegisterWindow(Block):
    """INCR bursts to single words, in order. Only words with all four strobes are written.

    A stock width converter would also pass on the words with no strobes, each for a few cycles.
    """

    def __init__(self) -> None:
        super().__init__({"wide": In(WIDE_AXI), "axil": Out(AXI_LITE)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.d.comb += [self.axil.wstrb.eq(0xF), self.axil.bready.eq(1), self.axil.rready.eq(1)]
        for channel in ("aw", "w", "ar"):
            with m.If(getattr(self.axil, f"{channel}ready")):
                m.d.sync += getattr(self.axil, f"{channel}valid").eq(0)
        self._writes(m)
        self._reads(m)
        return m

    def _writes(self, m: Module) -> None:
        wide, axil = self.wide, self.axil
        address, step = Signal(ADDRESS_BITS), Signal(7)
        left, word = Signal(_WORDS), Signal(range(_WORDS))
        whole = Cat(wide.wstrb.word_select(n, 4).all() for n in range(_WORDS))
        m.d.comb += axil.awaddr.eq(Cat(word, address[6:]) << 2)
        with m.FSM(name="write"):
            with m.State("ADDRESS"):
                m.d.comb += wide.awready.eq(1)
                m.d.sync += [address.eq(wide.awaddr), step.eq(1 << wide.awsize)]
                m.d.sync += wide.bid.eq(wide.awid)
                with m.If(wide.awvalid):
                    m.next = "BEAT"
            with m.State("BEAT"), m.If(wide.wvalid):
                m.d.sync += left.eq(whole)
                m.next = "CHOOSE"
            with m.State("CHOOSE"):
                for n in reversed(range(_WORDS)):
                    with m.If(left[n]):
                        m.d.sync += word.eq(n)
                m.d.sync += left.eq(left & (left - 1))
                m.next = "BEAT_DONE"
                with m.If(left.any()):
                    m.next = "WRITE"
            with m.State("WRITE"):
                m.d.sync += [axil.awvalid.eq(1), axil.wvalid.eq(1)]
                m.d.sync += axil.wdata.eq(wide.wdata.word_select(word, 32))
                m.next = "WRITING"
            with m.State("WRITING"), m.If(axil.bvalid):
                m.next = "CHOOSE"
            with m.State("BEAT_DONE"):
                m.d.comb += wide.wready.eq(1)
                m.d.sync += address.eq(address + step)
                m.next = "BEAT"
                with m.If(wide.wlast):
                    m.next = "RESPOND"
            with m.State("RESPOND"):
                m.d.comb += wide.bvalid.eq(1)
                with m.If(wide.bready):
                    m.next = "ADDRESS"

    def _reads(self, m: Module) -> None:
        """Reading a register changes nothing, so a beat is filled to its end."""
        wide, axil = self.wide, self.axil
        address, within_beat, beats = Signal(ADDRESS_BITS), Signal(6), Signal(8)
        m.d.comb += [axil.araddr.eq(address & ~3), wide.rlast.eq(beats == 0)]
        with m.FSM(name="read"):
            with m.State("ADDRESS"):
                m.d.comb += wide.arready.eq(1)
                m.d.sync += [address.eq(wide.araddr), within_beat.eq((1 << wide.arsize) - 1)]
                m.d.sync += [wide.rid.eq(wide.arid), beats.eq(wide.arlen)]
                with m.If(wide.arvalid):
                    m.next = "READ"
            with m.State("READ"):
                m.d.sync += axil.arvalid.eq(1)
                m.next = "READING"
            with m.State("READING"), m.If(axil.rvalid):
                m.d.sync += wide.rdata.word_select(address[2:6], 32).eq(axil.rdata)
                with m.If((~address & within_beat)[2:6].any()):
                    m.d.sync += address.eq(address + 4)
                    m.next = "READ"
                with m.Else():
                    m.next = "RESPOND"
            with m.State("RESPOND"):
                m.d.comb += wide.rvalid.eq(1)
                with m.If(wide.rready):
                    m.d.sync += [beats.eq(beats - 1), address.eq((address | within_beat) + 1)]
                    m.next = "READ"
                    with m.If(wide.rlast):
                        m.next = "ADDRESS"
