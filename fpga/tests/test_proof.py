"""The proof that the export is equivalent to Amaranth's netlist: that it holds, and can fail."""

from dataclasses import replace

import pytest
from amaranth.hdl import Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out
from typer.testing import CliRunner

from mrc_cli.main import app
from mrc_driver import preset
from mrc_fpga.emitter import expressions
from mrc_fpga.emitter.design import Written
from mrc_fpga.errors import InputError, NotEquivalent
from mrc_fpga.modules import TOP, read_modules
from mrc_fpga.proof.prove import prove
from mrc_rtl.lib.ram import FreeList
from mrc_rtl.nic import MrcNic
from mrc_sim.engines.verilated import shaping


@pytest.fixture(scope="module")
def block():
    """It has a register, a child, and a memory in the child."""
    return Written(FreeList(16), "top")


def test_the_text_as_written_is_equivalent(block):
    assert prove(block) == 2


@pytest.mark.parametrize(
    ("right", "wrong", "says"),
    [
        ("fresh + 5'h1", "fresh + 5'h3", r"top differs .* fresh\[\d\]:next"),
        ("reg [4:0] fresh = 5'h0", "reg [4:0] fresh = 5'h1", r"fresh\[0\]:start"),
        ("if (rst) fresh <= 5'h0;", "", r"fresh\[\d\]:next"),
        ("if (rst) fresh <= 5'h0;", "if (rst) fresh <= 5'hx;", r"fresh\[\d\]:next"),
        ("posedge clk", "negedge clk", r"fresh\[0\]:start"),
        ("posedge clk", "posedge rst", ":clock"),
        (".rst(rst)", ".rst(1'h0)", r"used\.rst"),
        ("  top_used used", "  other used", "top differs .* used"),
        ("module top_used", "module other", "top_used is missing"),
        ("storage [15:0]", "storage [7:0]", "top_used differs .* storage"),
        ("] <= i__payload", "] <= ~i__payload", "storage:write0:data"),
        (") storage[", ") storage[~", "storage:write0:address"),
        ("<= storage[", "<= storage[~", "storage:read.*:address"),
        ("assign take__valid =", "wire unused =", "no driver"),
    ],
)
def test_a_planted_change_is_found(block, right, wrong, says):
    assert right in block.text
    with pytest.raises(NotEquivalent, match=says):
        prove(block, block.text.replace(right, wrong))


class NoBits(wiring.Component):
    """As a build with one bank has, where others have the bank's number."""

    word: In(4)
    part: Out(2)
    last: Out(1)

    def elaborate(self, platform):
        m = Module()
        m.d.comb += self.part.eq(self.word.word_select(self.word[:0], 2))
        m.d.comb += self.last.eq(self.word[0] & self.word[:0].all())
        return m


def test_values_of_no_bits_are_proved_too():
    assert prove(Written(NoBits(), "top")) == 1


@pytest.mark.parametrize("faulty", [False, True])
def test_the_command_writes_only_what_it_has_proved(faulty, tmp_path, monkeypatch):
    monkeypatch.setattr("mrc_fpga.signature.MrcNic", MrcNic)  # the page still lists the NIC's ports
    monkeypatch.setattr("mrc_rtl.nic.MrcNic", lambda config: FreeList(16))
    if faulty:
        monkeypatch.setitem(expressions._SYMBOLS, "+", "-")
    done = CliRunner().invoke(app, ["verilog", "--preset", "tiny", "--prove", "--out", tmp_path])
    assert done.exit_code == faulty, done.output
    assert ("mrc_nic differs" if faulty else "Proved every module") in done.output
    assert any(tmp_path.iterdir()) != faulty


def test_the_engine_refuses_a_block_that_it_would_not_clock():
    head = "module mrc_nic(clk); input clk; reg a, b; always @(posedge clk) a <= !a;"
    with pytest.raises(InputError, match=r"not on @\(posedge a\)"):
        shaping.sources(f"{head} always @(posedge a) b <= !b; endmodule", 1)


@pytest.mark.long
def test_the_export_of_tiny_and_the_engines_form_of_it_are_equivalent():
    """Yosys cannot read a block on both edges, which is all that the engine changes."""
    config = replace(preset("tiny"), trace=True)
    written = Written(MrcNic(config), TOP)
    shaped = shaping.sources(written.text, config.planes)["mrc_nic.v"]
    assert shaping.RISING not in shaped
    text = shaped.replace(shaping.BOTH, shaping.RISING)
    assert text == written.text
    assert prove(written, text) == len(read_modules(text))
