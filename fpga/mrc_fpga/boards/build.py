"""What `mrc build` does for each board."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from importlib import resources
from pathlib import Path

from mrc_driver.config import NicConfig
from mrc_driver.header import c_header
from mrc_fpga import export, tools
from mrc_fpga.boards import ecpix5, trellis, u55c
from mrc_fpga.cache import write_atomically

Announce = Callable[[str], None]


def _core_files(config: NicConfig) -> dict[str, str]:
    return {
        f"{export.TOP}.v": export.cached_verilog(config).read_text(encoding="utf-8"),
        f"{export.TOP}_regs.h": c_header(config),
    }


def build_ecpix5(out: Path, seed: int, announce: Announce) -> list[str]:
    """Sources and bitstream. Returns a summary."""
    for program in trellis.PROGRAMS:
        tools.find(program)
    top, bitstream = ecpix5.TOP, out / f"{ecpix5.TOP}.bit"
    bitstream.unlink(missing_ok=True)  # or it could pass for that of the new sources
    announce("Exporting")
    wrapper, constraints = export.convert(ecpix5.Ecpix5(), top), ecpix5.constraints()
    files = {**_core_files(ecpix5.CONFIG), f"{top}.v": wrapper, f"{top}.lpf": constraints}
    write_atomically({out / name: text for name, text in files.items()})
    announce("Synthesising")
    netlist = trellis.synthesise(top, wrapper, files[f"{export.TOP}.v"])
    # A clock that lost its constraint is held to the highest rate, not to nextpnr's 12 MHz.
    options = (*ecpix5.DEVICE_OPTIONS, "--seed", str(seed), "--freq", str(ecpix5.RGMII_MHZ))
    report = trellis.implement(netlist, constraints, options, bitstream, announce)
    used = {"TRELLIS_COMB": "LUT4s", "TRELLIS_FF": "registers", "DP16KD": "block RAMs"}
    return [
        *(
            "{used:,} of {available:,} {0}".format(title, **report["utilization"][cell])
            for cell, title in used.items()
        ),
        *(
            "{0}: {achieved:.1f} MHz, of {constraint:.1f} needed".format(
                trellis.clock_name(net), **rate
            )
            for net, rate in report["fmax"].items()
        ),
        f"Wrote {bitstream}",
    ]


def write_u55c(out: Path, announce: Announce) -> list[str]:
    """The files of a Vivado project. Returns a summary."""
    announce("Exporting")
    files = {**_core_files(u55c.CONFIG), f"{u55c.TOP}.v": export.convert(u55c.U55c(), u55c.TOP)}
    for name in ("u55c.tcl", "u55c.xdc", "u55c_crossings.xdc"):
        files[f"mrc_{name}"] = (resources.files("mrc_fpga.boards") / name).read_text("utf-8")
    write_atomically({out / name: text for name, text in files.items()})
    script = shlex.quote(str(out / f"{u55c.TOP}.tcl"))
    return [
        f"Wrote the files of a Vivado project to {out}, and no bitstream.",
        "This design has never been built. To try:",
        f"  vivado -mode batch -source {script}",
    ]
