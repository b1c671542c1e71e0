"""A clock that is no whole number of MHz, as Ethernet MACs have."""

from dataclasses import replace

import pytest
from amaranth.sim import Simulator

from mrc_driver import ConfigError, preset
from mrc_rtl.host.registers import Registers
from mrc_sim.devices import open_devices


@pytest.mark.parametrize(("mhz", "cycles"), [(156.25, 20), (322.265625, 165)])
def test_the_rtl_counts_ticks_exactly(mhz, cycles):
    """In that many cycles, a whole number of ticks pass."""
    block = Registers(replace(preset("tiny"), clock_mhz=mhz))

    async def bench(ctx):
        for lap in range(1, 20):
            await ctx.tick().repeat(cycles)
            assert ctx.get(block.now) * 128 == lap * cycles * 1000 / mhz

    simulator = Simulator(block)
    simulator.add_clock(1e-6 / mhz)
    simulator.add_testbench(bench)
    simulator.run()


def test_the_driver_reads_the_clock_back():
    with open_devices(1, on="golden", nic={"parameters": {"clock_mhz": 322.265625}}) as (device,):
        assert device.query_device().clock_mhz == 322.265625


def test_a_clock_is_read_from_text_or_refused():
    tiny = preset("tiny")
    assert repr(tiny.with_settings({"clock_mhz": "200.0"})) == repr(tiny)
    for text, words in (("fast", "a number"), ("24.9", "from 25"), ("156.2", "cannot carry")):
        with pytest.raises(ConfigError, match=words):
            tiny.with_settings({"clock_mhz": text})
