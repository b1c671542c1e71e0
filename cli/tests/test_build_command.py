"""`mrc build`, short of routing the whole core, which takes too long for a test."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from amaranth.hdl import Shape
from amaranth.lib.wiring import In
from typer.testing import CliRunner

from mrc_cli.main import app
from mrc_fpga import tools
from mrc_fpga.boards import build, ecpix5, trellis
from mrc_fpga.signature import core_signature
from mrc_fpga.synthesis import yosys
from mrc_fpga.synthesis.families import FAMILIES
from mrc_fpga.tools import require

DATA = Path(__file__).parent / "data"
# The board's pins and clocks round a counter, in the place of its logic.
STAND_IN = """
module mrc_ecpix5(input clk100, button_n, uart_rx, rx_clk, rx_ctl, input [3:0] rx_data,
    output uart_tx, link_led_n, phy_reset_n, tx_clk, tx_ctl, output [3:0] tx_data);
  reg [31:0] count;
  always @(posedge rx_clk) count <= count + {clk100, button_n, uart_rx, rx_ctl, rx_data};
  assign {uart_tx, link_led_n, phy_reset_n, tx_clk, tx_ctl, tx_data} = count[31:23];
endmodule
"""


def mrc(*arguments):
    return CliRunner().invoke(app, ["build", *map(str, arguments)])


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)


def test_a_bitstream_is_written_only_if_timing_is_met(tmp_path, monkeypatch):
    netlist = yosys.synthesise(STAND_IN, ecpix5.TOP, FAMILIES["ecp5"])
    monkeypatch.setattr(build, "_core_files", lambda config: {"mrc_nic.v": ""})
    monkeypatch.setattr(trellis, "synthesise", lambda *sources: netlist)
    out = tmp_path / "with space"
    met = mrc("--board", "ecpix5", "--out", out)
    assert met.exit_code == 0, met.output
    assert re.search(r"rx_clk: \d+\.\d MHz, of 125.0 needed", met.stdout)
    assert b"LFE5UM5G-85F" in (out / "mrc_ecpix5.bit").read_bytes()[:100]
    built = json.loads(mrc("--board", "ecpix5", "--out", out, "--json").stdout)
    assert (built["board"], built["bitstream"]) == ("ecpix5", str(out / "mrc_ecpix5.bit"))
    assert built["clocks"]["rx_clk"]["fmax_mhz"] > built["clocks"]["rx_clk"]["needed_mhz"] == 125
    assert built["resources"]["ffs"] == {"used": 32, "available": 83_640}

    too_fast = ecpix5.constraints().replace("125 MHZ", "2000 MHZ")
    monkeypatch.setattr(ecpix5, "constraints", lambda: too_fast)
    missed = mrc("--board", "ecpix5", "--out", out)
    assert missed.exit_code == 1
    assert re.search(r"negative slack: rx_clk reaches .* of 2000.0; no bitstream", missed.stderr)
    left = {path.suffix for path in out.iterdir()}
    assert left == {".v", ".lpf", ".log", ".json"}


def test_the_plls_loop_and_the_phys_straps_reach_nextpnr():
    """No simulation shows either."""
    wrapper = ports_only(ecpix5.CONFIG) + ecpix5.verilog(ecpix5.Ecpix5())
    netlist = yosys.synthesise(wrapper, ecpix5.TOP, FAMILIES["ecp5"])
    pll = yosys.read_module(netlist, ecpix5.TOP)["cells"]["pll"]["attributes"]
    names = "ICP_CURRENT", "LPF_RESISTOR", "MFG_ENABLE_FILTEROPAMP", "MFG_GMCREF_SEL"
    assert [int(pll[name]) for name in names] == [12, 8, 1, 2]
    pulled = re.findall(r'"(.*)" .*PULLMODE=UP', ecpix5.constraints())
    assert {f"rx_data[{n}]" for n in range(4)} <= set(pulled)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("--board", "versa"), "'ecpix5', 'u55c'"),
        (("--board", "u55c", "--seed", "2"), "--seed is for ecpix5"),
        (("--board", "ecpix5", "--seed", "0"), "--seed must be from 1"),
    ],
)
def test_bad_options_get_one_message(tmp_path, arguments, reason):
    result = mrc(*arguments, "--out", tmp_path / "out")
    assert (result.exit_code, reason in result.stderr) == (2, True), result.output
    assert not (tmp_path / "out").exists()


def test_a_missing_tool_is_named_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(tools.shutil, "which", lambda name, path: None if "pack" in name else "x")
    result = mrc("--board", "ecpix5", "--out", tmp_path)
    assert result.exit_code == 2 and "ecppack is not installed" in result.stderr
    assert not list(tmp_path.iterdir())


def ports_only(config):
    """Exporting the whole of `200g` would take most of a minute, and show no more."""
    ports = (
        f"{'input' if m.flow == In else 'output'} [{Shape.cast(m.shape).width - 1}:0] {name}"
        for name, m in core_signature(config).members.items()
    )
    return f"module mrc_nic(input clk, rst, {', '.join(ports)});\nendmodule\n"


@pytest.fixture(scope="module")
def alveo(tmp_path_factory):
    out = tmp_path_factory.mktemp("u55c") / "with space"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "_core_files", lambda config: {"mrc_nic.v": ports_only(config)})
        result = mrc("--board", "U55C", "--out", out)
    assert result.exit_code == 0 and "never been built" in result.stdout, result.output
    return out


def test_the_alveo_wrapper_fits_the_core_and_the_vendors_ports(alveo, tmp_path):
    """Icarus warns of an input left open and of a port of another width."""
    require("icarus")
    others, cmac = (DATA / "amd_stubs.v").read_text().split("// Both")
    cmacs = ("//" + cmac.replace("cmacN", f"cmac{n}") for n in range(2))
    stubs = tmp_path / "stubs.v"
    stubs.write_text("".join([others, *cmacs]))
    sources = stubs, alveo / "mrc_nic.v", alveo / "mrc_u55c.v"
    done = run("iverilog", "-g2005", "-Wportbind", "-tnull", "-s", "mrc_u55c", *sources)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_the_vivado_script_names_only_what_the_wrapper_has(alveo):
    tclsh = Path(sys.executable).with_name("tclsh")
    command = (tclsh if tclsh.exists() else "tclsh", DATA / "vivado_stubs.tcl")
    done = run(*command, alveo / "mrc_u55c.tcl", "0.01")
    assert (done.returncode, done.stderr) == (0, "")
    wrapper = (alveo / "mrc_u55c.v").read_text()
    top = re.search(r"^module mrc_u55c\(.*?^endmodule", wrapper, re.M | re.S)[0]
    ports = set(re.findall(r"^  (?:in|out)put (\w+);", top, re.M))  # all but transceivers' lanes
    assert set(re.findall(r"^port (\w+)", done.stdout, re.M)) == ports
    blocks = set(re.findall(r"^  (mrc_(?!u55c|nic)\w+) \w+ \($", top, re.M))
    assert set(re.findall(r"-module_name (\w+)", done.stdout)) == blocks and len(blocks) == 4
    pins = re.findall(r"^pin (\w+)/(\w+)", done.stdout, re.M)
    assert len(pins) == 3 and all(re.search(rf" {c} \([^;]*\.{p}\(", top) for c, p in pins)
    assert "  reg stage0 " in wrapper and "write_bitstream" in done.stdout

    late = run(*command, alveo / "mrc_u55c.tcl", "-0.01")
    assert late.returncode and "negative setup slack" in late.stderr
    assert "write_bitstream" not in late.stdout
