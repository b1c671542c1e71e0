"""Pins the private name of Amaranth's that `lib.bits.drive` uses.

`drive` appends to `Module._top_comb_statements`, so that a helper called inside an `If` or a step
drives its signal always. Amaranth 0.5 has no public way to do that in the same module: `m.d.comb`
gates each bit with the enclosing conditions, and a submodule changes the exported hierarchy.
"""

from amaranth.hdl import Module, Signal
from amaranth.sim import Simulator

from mrc_rtl.lib.bits import drive

CHANGED = "Amaranth has changed Module._top_comb_statements: rewrite mrc_rtl.lib.bits.drive"


def test_drive_ignores_the_conditions_around_it():
    m, source, enable, driven, gated = Module(), Signal(8), Signal(), Signal(8), Signal(8)
    assert hasattr(m, "_top_comb_statements"), CHANGED
    with m.If(enable):
        drive(m, driven, source)
        m.d.comb += gated.eq(source)

    async def bench(context):
        context.set(source, 0xA5)
        assert context.get(gated) == 0, "m.d.comb is no longer gated, so drive is not needed"
        assert context.get(driven) == 0xA5, CHANGED

    simulator = Simulator(m)
    simulator.add_testbench(bench)
    simulator.run()
