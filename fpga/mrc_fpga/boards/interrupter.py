"""From the core's `irq` to MSIs, by AMD's PCIe bridge (PG194)."""

from __future__ import annotations

from typing import Any

from amaranth.hdl import Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from mrc_rtl.host.registers import AXI_LITE
from mrc_rtl.lib.block import Block

_USER_INT_ENMASK = 0x1000_2004
_CONTROL = wiring.Signature({**AXI_LITE.members, "awaddr": Out(32), "araddr": Out(32)})


class Interrupter(Block):
    """One message whenever `irq` is high and none has been sent since the host last cleared it.

    Its edges would not do: it may fall and rise again while the bridge still holds the request.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "irq": In(1),
                "cleared": In(1),  # the core answers a write to `irq_clear`
                "usr_irq_req": Out(1),
                "usr_irq_ack": In(1),
                "control": Out(_CONTROL),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        unmasked, sent, served = self._unmask(m), Signal(), Signal()
        with m.If(self.usr_irq_req):
            # The bridge wants the request held until both have happened.
            m.d.sync += [sent.eq(sent | self.usr_irq_ack), served.eq(served | self.cleared)]
            m.d.sync += self.usr_irq_req.eq(~(sent & served))
        with m.Else():
            m.d.sync += [self.usr_irq_req.eq(self.irq & unmasked), sent.eq(0), served.eq(0)]
        return m

    def _unmask(self, m: Module) -> Signal:
        """The bridge starts with its interrupts masked, in a register that no BAR reaches."""
        axil, begun, unmasked = self.control, Signal(), Signal()
        m.d.comb += [axil.awaddr.eq(_USER_INT_ENMASK), axil.wdata.eq(1), axil.wstrb.eq(0xF)]
        m.d.comb += axil.bready.eq(1)
        m.d.sync += [
            begun.eq(1),
            axil.awvalid.eq(~begun | axil.awvalid & ~axil.awready),
            axil.wvalid.eq(~begun | axil.wvalid & ~axil.wready),
            unmasked.eq(unmasked | axil.bvalid),
        ]
        return unmasked
