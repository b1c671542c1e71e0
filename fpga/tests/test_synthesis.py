"""The counting of area and depth, on designs whose answers are known."""

import random

import pytest
from amaranth.hdl import Cat, Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from mrc_driver import preset
from mrc_fpga import tools
from mrc_fpga.emitter.design import Written
from mrc_fpga.errors import ToolError
from mrc_fpga.export import convert
from mrc_fpga.synthesis import route, yosys
from mrc_fpga.synthesis.families import FAMILIES
from mrc_fpga.synthesis.graph import Graph
from mrc_fpga.synthesis.hierarchy import Hierarchy
from mrc_rtl.host.completions import Completions
from mrc_rtl.lib.ram import Ram

# An XOR of 6 and then a 32-bit sum, across two blocks; and an output that nothing uses.
DESIGN = """\
module mrc_nic(clk, a, b, y);
  input clk;
  input [35:0] a;
  input [31:0] b;
  output y;
  reg [7:0] table_ [63:0];
  reg result;
  wire odd;
  mrc_nic_tx_lane lane (
    .a(a), .odd(odd), .spare()
  );
  always @(posedge clk) result <= |(({31'b0, odd} + b) >> 31);
  assign y = result;
endmodule
module mrc_nic_tx_lane(a, odd, spare);
  input [35:0] a;
  output odd;
  output spare;
  assign odd = ^a[5:0];
  assign spare = &a;
endmodule
"""


def netlists(hierarchy, family):
    return yosys.synthesise_all(hierarchy.sources(), FAMILIES[family])


def test_a_path_is_followed_across_blocks_and_a_carry_chain_is_one_level():
    hierarchy = Hierarchy(DESIGN)
    modules = {b: yosys.read_module(path, b) for b, path in netlists(hierarchy, "xcup").items()}
    graph = Graph(modules, "mrc_nic", FAMILIES["xcup"])
    deepest = graph.paths()[0]
    # The XOR, the adder's LUT, and its chain.
    assert (deepest.levels, deepest.start) == (3, "a")
    assert graph.area()["mrc_nic_tx_lane"]["luts"] == 1
    assert graph.area()["mrc_nic"]["ffs"] == 1
    assert hierarchy.ram_bits() == 512


class Lookup(wiring.Component):
    """A row goes through an XOR of 6. `fill` enables 40 registers."""

    row: In(12)
    entry: In(40)
    fill: In(1)
    odd: Out(1)
    copy: Out(40)

    def elaborate(self, platform):
        m = Module()
        table = Ram(m, "contexts", 24, 4096, block=True)  # which UltraRAM must override
        table.write(self.row, self.entry)
        found = table.read(self.entry[28:])
        m.d.sync += self.odd.eq(found[:6].xor())
        with m.If(self.fill):
            m.d.sync += self.copy.eq(Cat(self.entry[:22], found[6:]))
        return m


@pytest.mark.parametrize("kind", ["block", "ultra"])
def test_a_large_table_its_paths_and_the_largest_fan_out_are_named(kind):
    text = Written(Lookup(), "top", ultra_ram=kind == "ultra").text
    module = yosys.read_module(yosys.synthesise(text, "top", FAMILIES["xcup"]), "top")
    graph = Graph({"top": module}, "top", FAMILIES["xcup"])
    assert graph.area()["top"]["ultra_rams"] == (kind == "ultra")
    ((levels, *names),) = graph.after_rams()
    # UltraRAM cannot start its output at zero, which costs a gate.
    assert names == ["contexts", kind, "odd"] and 1 <= levels <= 1 + (kind == "ultra")
    assert (40, "fill") in graph.fan_outs(3) and "clk" not in dict(map(reversed, graph.fan_outs(3)))


def test_linked_blocks_are_placed_and_routed():
    hierarchy = Hierarchy(DESIGN)
    parts = netlists(hierarchy, "ecp5")
    harness = route.with_harness(hierarchy.black_box("mrc_nic"))
    parts[route.HARNESS] = yosys.synthesise(harness, route.HARNESS, FAMILIES["ecp5"])
    routed = route.route(yosys.link(parts, route.HARNESS), seed=1, target_mhz=80)
    assert 80 < routed.fmax_mhz < 600
    assert routed.critical_path


def test_reset_brings_a_one_hot_engine_to_its_first_step_from_any_state():
    """Yosys drops the initial value of a state register that it encodes anew."""
    verilog = convert(Completions(preset("tiny"), 2), "block")
    block = yosys.read_module(yosys.synthesise(verilog, "block", FAMILIES["ecp5"]), "block")
    cells, steps = block["cells"].values(), block["netnames"]["step_state"]["bits"]
    luts = {c["connections"]["Z"][0]: c for c in cells if c["type"] == "LUT4"}
    flops = [c["connections"] for c in cells if c["connections"].get("Q", [0])[0] in steps]
    assert len(flops) == 4
    rng = random.Random(1)

    def value(net, known):
        if net not in known and net in luts:
            pins = (luts[net]["connections"][pin][0] for pin in "ABCD")
            row = sum(value(pin, known) << n for n, pin in enumerate(pins))
            known[net] = int(luts[net]["parameters"]["INIT"], 2) >> row & 1
        return known.setdefault(net, rng.getrandbits(1))

    for state in range(16):
        known = {"0": 0, "1": 1, block["ports"]["rst"]["bits"][0]: 1}
        known |= {flop["Q"][0]: state >> n & 1 for n, flop in enumerate(flops)}
        after = {
            flop["Q"][0]
            for flop in flops
            if value(flop["DI"][0], known) and not value(flop["LSR"][0], known)
        }
        assert after == {steps[0]}


def test_a_missing_tool_is_named(monkeypatch):
    monkeypatch.setattr(tools.shutil, "which", lambda *_, **__: None)
    with pytest.raises(ToolError, match="yosys is not installed"):
        tools.find("yosys")
