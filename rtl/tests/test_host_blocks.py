"""Corners of the host interface that the driver and the benches do not reach."""

import pytest
from amaranth.sim import Simulator

from mrc_driver import preset, registers
from mrc_rtl.host.completions import Completions
from mrc_rtl.host.registers import Registers

OKAY, SLVERR = 0, 2


def run(dut, bench):
    simulator = Simulator(dut)
    simulator.add_clock(1e-6)
    simulator.add_testbench(bench)
    simulator.run()


def test_a_write_without_all_its_strobes_does_nothing():
    dut = Registers(preset("tiny"))
    axil = dut.axil

    async def bench(ctx):
        ctx.set(axil.bready, 1)
        ctx.set(axil.awaddr, registers.HOP_LIMIT.offset)
        seen = []
        for strobes in (0b0001, 0b0000, 0b1111, 0b1110):
            ctx.set(axil.wstrb, strobes)
            ctx.set(axil.wdata, 100 + strobes)
            for valid in (1, 0):
                ctx.set(axil.awvalid, valid)
                ctx.set(axil.wvalid, valid)
                (response,) = (
                    await ctx.tick()
                    .sample(axil.bresp)
                    .until(axil.awready if valid else axil.bvalid)
                )
            seen.append((response, ctx.get(dut.settings.hop_limit)))
        assert seen == [(SLVERR, 64), (OKAY, 64), (OKAY, 115), (SLVERR, 115)]

    run(dut, bench)


@pytest.mark.parametrize("delay", range(9))
def test_irq_rises_anew_for_an_interrupt_that_comes_with_a_clear(delay):
    dut = Completions(preset("tiny"), 1)

    async def bench(ctx):
        ctx.set(dut.link, 3)
        ctx.set(dut.interrupt, 1)
        await ctx.tick().repeat(20)
        ctx.set(dut.irq_clear.valid, 1)
        levels = ""
        for cycle in range(14):
            ctx.set(dut.interrupt, cycle == delay)
            if ctx.get(dut.irq_clear.ready):
                cleared = cycle
            *_, taken, irq = await ctx.tick().sample(dut.irq_clear.ready, dut.irq)
            if taken:
                ctx.set(dut.irq_clear.valid, 0)
            levels += str(irq)
        assert 0 < cleared < 8 and "10" in levels
        assert levels.endswith("1") == (delay >= cleared)

    run(dut, bench)
