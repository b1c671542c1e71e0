"""Place and route the core on an ECP5, for the clock rate that it reaches."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mrc_driver.config import NicConfig
from mrc_fpga.errors import ToolError
from mrc_fpga.modules import TOP, read_modules
from mrc_fpga.synthesis import nextpnr

HARNESS = "harness"
DEVICE = "LFE5UM5G-85F-8"
_DEVICE_OPTIONS = ("--um5g-85k", "--package", "CABGA381", "--speed", "8")
_CAPACITY = {"luts": 83_640, "ffs": 83_640, "block_rams": 208}
_BLOCK_RAM_BITS = 18_432


class Routed(NamedTuple):
    fmax_mhz: float
    critical_path: list[str]
    log: str


def check_buffers(config: NicConfig) -> None:
    """Refuse in a moment what plainly cannot be placed, rather than after its synthesis."""
    bits = 8 * config.planes * (config.tx_buffer + config.rx_buffer) + config.qps * 2 * config.mpr
    if bits > _CAPACITY["block_rams"] * _BLOCK_RAM_BITS:
        raise ToolError(
            f"this NIC does not fit the {DEVICE}: its buffers and bitmaps alone need {bits:,} bits"
            " of RAM. Take preset tiny, or leave out routing with --seeds 0"
        )


def check_area(used: Mapping[str, Any]) -> None:
    for resource, most in _CAPACITY.items():
        if used[resource] > most:
            raise ToolError(
                f"this NIC does not fit the {DEVICE}: it needs {used[resource]:,g} {resource}"
                f" of {most:,}. Leave out routing with --seeds 0"
            )


def with_harness(black_box: str) -> str:
    """The core has more ports than a package has pins, so a register stands at each.

    Inputs come from one shift register and outputs are summed into another. That times the
    paths through the ports too, and lets no logic be optimised away.
    """
    used = {"input": 0, "output": 0}
    connections = [".clk(clk)"]
    for direction, width, name in read_modules(black_box)[TOP].ports:
        if name != "clk":
            connections.append(f".{name}({direction}s[{used[direction]} +: {width}])")
            used[direction] += width
    return f"""{black_box}
module {HARNESS}(input clk, input serial_in, output serial_out);
  reg [{used["input"] - 1}:0] inputs;
  wire [{used["output"] - 1}:0] outputs;
  reg [{used["output"] - 1}:0] sum;
  always @(posedge clk) begin
    inputs <= (inputs << 1) | serial_in;
    sum <= (sum >> 1) ^ outputs;
  end
  assign serial_out = sum[0];
  {TOP} core({", ".join(connections)});
endmodule
"""


def route(netlist: Path, seed: int, target_mhz: int) -> Routed:
    with tempfile.TemporaryDirectory(dir=netlist.parent, prefix=".") as name:
        options = ("--seed", str(seed), "--freq", str(target_mhz), "--lpf-allow-unconstrained")
        report = nextpnr.run(netlist, Path(name), *_DEVICE_OPTIONS, *options)
        log = Path(name, nextpnr.LOG).read_text(encoding="utf-8", errors="replace")
    (clock,) = report["fmax"].values()
    (path,) = (p["path"] for p in report["critical_paths"] if p["from"] == p["to"] != "<async>")
    # Yosys names what it makes after the nearest signal of the source, with cell types added.
    nets = (re.split(r"_(?=[A-Z]{2})|\$|\[", step["net"])[0] for step in path if "net" in step)
    names = [net.removeprefix("core.") for net in dict.fromkeys(nets) if net]
    return Routed(round(clock["achieved"], 2), names, log)
