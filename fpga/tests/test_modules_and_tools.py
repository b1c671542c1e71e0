"""The reader of Verilog modules, and the search for programs."""

import os
import sys

import pytest

from mrc_fpga import tools
from mrc_fpga.errors import ToolError, TooOld
from mrc_fpga.modules import read_modules, without_comments

AS_YOSYS_WRITES = r"""module \top.child (a, y);
  input [7:0] a;
  output y;
  reg [7:0] rows [15:0];
  function [3:0] _1_;
    input [3:0] s;
  endfunction
endmodule
module top(clk);
  input clk;
  wire \sub_module.input ;
  \top.child  first (
  );
  \top.child  second (
  );
endmodule
"""
AS_PEOPLE_WRITE = """// module old(input x); endmodule
  module  top (input wire clk, /* input gone, */
\toutput reg [ 31 : 0 ] data, input [1:0]pair);
  wire not_endmodule;  output last;
  endmodule"""


def test_an_export_is_read():
    child, top = read_modules(AS_YOSYS_WRITES).values()
    assert (child.name, child.ram_bits) == ("top.child", 128)
    assert child.ports == [("input", 8, "a"), ("output", 1, "y")]
    assert (top.ports, top.children) == ([("input", 1, "clk")], ["top.child"] * 2)
    assert AS_YOSYS_WRITES.endswith(top.text)
    commented = read_modules("// A module that counts.\n" + AS_YOSYS_WRITES)
    assert list(commented) == ["top.child", "top"]


@pytest.mark.parametrize("text", [AS_PEOPLE_WRITE, AS_PEOPLE_WRITE.removesuffix("endmodule")])
def test_a_users_edit_is_read(text):
    (top,) = read_modules(without_comments(text)).values()
    widths = {port.name: port.bits for port in top.ports}
    assert (top.name, widths) == ("top", {"clk": 1, "data": 32, "pair": 2, "last": 1})


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a program in `system`, which is the whole PATH, or in `env`, beside Python."""
    monkeypatch.setenv("PATH", str(tmp_path / "system"))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "env/python"))

    def install(name, prints=""):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\necho '{prints}'\n")
        path.chmod(0o755)
        return str(path)

    return install


def test_an_environment_that_was_not_activated_comes_first_and_joins_the_path(install):
    install("system/yosys")
    ours = install("env/yosys")
    assert tools.find("yosys") == ours
    assert os.environ["PATH"].startswith(os.path.dirname(ours))


def test_a_native_build_comes_before_yowasps(install):
    assert install("env/yowasp-ecppack") == tools.find("ecppack")
    assert install("system/ecppack") == tools.find("ecppack")


@pytest.mark.parametrize(
    ("tool", "program", "old", "new"),
    [
        ("verilator", "verilator", "Verilator 5.034 2025-02-24", "Verilator 5.036 2025-04-27"),
        ("icarus", "iverilog", "Icarus Verilog version 11.0 (stable)", "Icarus version 12.0"),
        ("nextpnr-ecp5", "nextpnr-ecp5", "nextpnr (Version 0.6-3)", "nextpnr (Version 0.11.1)"),
    ],
)
def test_the_oldest_version_is_held(install, tool, program, old, new):
    install("system/make"), install("system/vvp")
    install(f"system/{program}", old)
    with pytest.raises(TooOld, match=f"is too old: .* take .*/system/{program} off"):
        tools.require(tool)
    install(f"env/{program}", new)
    assert tools.require(tool) == new


def test_a_missing_helper_is_named(install):
    install("system/iverilog", "Icarus Verilog version 12.0")
    with pytest.raises(ToolError, match="vvp is not installed"):
        tools.require("icarus")
