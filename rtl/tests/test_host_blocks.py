"""Corners of the host interface that the driver and the benches do not reach."""

import random

import pytest
from amaranth.hdl import Cat
from amaranth.sim import Simulator

from mrc_driver import preset, registers
from mrc_driver.verdict import Verdict
from mrc_rtl.host.completions import Completions
from mrc_rtl.host.counters import Counters
from mrc_rtl.host.fence import Fence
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


@pytest.mark.parametrize("asking", [0.02, 1])
def test_counters_miss_nothing_at_full_rate_however_often_they_are_read(asking):
    dut, rng = Counters(preset("800g")), random.Random(1)
    names, planes = list(registers.COUNTERS), len(dut.verdicts)

    async def bench(ctx):
        ctx.set(dut.counts, {name: name != "tx_acks" for name in names})
        ctx.set(dut.verdicts, [{"valid": 1, "verdict": Verdict.RUNT}] * planes)
        cycle, asked = 0, {}
        while cycle < 1200:
            # The step's register, and for a verdict one more.
            wanted = {"drop_runt": planes * (cycle - 1), "tx_slow": cycle, "tx_acks": 0}
            name, ask = rng.choice(list(wanted)), cycle % 2 and rng.random() < asking
            ctx.set(dut.ask, bool(ask))
            ctx.set(dut.number, names.index(name))
            if ask:
                asked[cycle + Counters.LATENCY] = wanted[name]
            if cycle in asked:
                assert ctx.get(dut.value) == asked[cycle]
            await ctx.tick()
            cycle += 1
        assert len(asked) > 5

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


def test_the_fence_waits_for_a_write_and_a_slow_frame_of_the_same_cycle():
    dut = Fence(preset("tiny"))

    async def pulse(ctx, port, value):
        ctx.set(port, value)
        await ctx.tick()
        ctx.set(port, 0)
        await ctx.tick().repeat(4)
        return ctx.get(dut.drained)

    async def bench(ctx):
        ctx.set(dut.queued, {"plane": 1, "payload_length": 64})
        await pulse(ctx, Cat(dut.queued.data, dut.raw), 0b101)
        ends = (dut.payload_read, 0b10)
        assert [await pulse(ctx, *step) for step in ((dut.start, 1), ends, ends)] == [0, 0, 1]

    run(dut, bench)
