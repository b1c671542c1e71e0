"""The router's rate and order. Lockstep checks the addresses that it adds."""

import random

import pytest
from amaranth.sim import Simulator

from mrc_driver import preset
from mrc_rtl.router import Router


def routed(name: str, stall: float, cycles: int = 120) -> list[tuple[int, int]]:
    """The source and number of each packet that came out, while both sources always offered."""
    dut, rng, found = Router(preset(name)), random.Random(1), []

    async def bench(ctx):
        sent = [0, 0]
        for _ in range(cycles):
            for n, source in enumerate(dut.i):
                ctx.set(source.valid, 1)
                ctx.set(source.payload.packet.dscp, n)
                ctx.set(source.payload.packet.transport.psn, sent[n])
            ctx.set(dut.o.ready, rng.random() >= stall)
            if ctx.get(dut.o.valid & dut.o.ready):
                found.append((ctx.get(dut.o.payload.dscp), ctx.get(dut.o.payload.transport.psn)))
            sent = [
                count + ctx.get(source.ready) for count, source in zip(sent, dut.i, strict=True)
            ]
            await ctx.tick()

    simulator = Simulator(dut)
    simulator.add_clock(1e-6)
    simulator.add_testbench(bench)
    simulator.run()
    return found


@pytest.mark.parametrize(
    ("name", "stall", "least"),
    [("800g", 0, 118), ("800g", 0.5, 40), ("tiny", 0, 39), ("tiny", 0.5, 25)],
)
def test_writes_and_replies_take_turns_at_full_rate_and_none_is_lost(name, stall, least):
    found = routed(name, stall)
    assert len(found) >= least
    assert found == [(n % 2, n // 2) for n in range(len(found))]
