"""What Yosys's cells for each FPGA family cost, and which of them pass a signal on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Primitive(NamedTuple):
    luts: int = 0
    ffs: int = 0
    block_rams: float = 0
    ultra_rams: int = 0
    dsps: int = 0
    through: tuple[str, ...] = ()
    """Prefixes of the input pins that reach the outputs within a cycle."""
    levels: int = 0
    chain: tuple[str, ...] = ()
    """Carry inputs. Coming from another carry cell, they cost no further level."""
    ram: str = ""
    """For a memory: `lut`, `block` or `ultra`."""


class Family(NamedTuple):
    title: str
    script: str
    block_ram: str
    primitives: Mapping[str, Primitive]


_XILINX = "synth_xilinx -family xcup -nowidelut -abc9 -flatten -noiopad -noclkbuf"
_LATTICE = "synth_ecp5 -nowidelut"
# Yosys would give steps one shifter between them, and so chain paths that never occur together.
_OWN_SHIFTERS = "proc; flatten; opt_expr; opt_clean; wreduce; techmap t:$shl t:$shr"
# An ECP5 tile has one reset and a slice one enable, so a rare one wastes its neighbours.
_FEW_CONTROLS = (
    "dfflegalize -mince 4 -minsrst 48 -cell $_DFF_?_ 01 -cell $_DFFE_??_ 01"
    " -cell $_DFF_?P?_ r -cell $_DFFE_?P??_ r -cell $_SDFF_?P?_ r -cell $_SDFFE_?P??_ r"
)
# An ECP5's LUT RAM has 16 rows, and takes six LUTs for four bits. The widest small memories stay in
# it: they are engines' state, whose read during a write a block RAM would need logic for.
_CLOCKED = "t:$mem_v2 r:RD_CLK_ENABLE=1'b1 %i"
_MORE_BLOCK_RAM = (
    f'setattr -set ram_style "block" {_CLOCKED} r:SIZE>16 %i r:WIDTH>=8 %i'
    f" {_CLOCKED} r:WIDTH>=40 %i r:WIDTH<=128 %i"
)
# nextpnr spends up to four LUTs on the ends of a carry chain, so a short sum is smaller without.
_SHORT_SUMS = "techmap t:$alu r:Y_WIDTH<=12 %i; opt_clean"
_ALL = ("",)
_LUT = Primitive(luts=1, through=_ALL, levels=1)
_FF = Primitive(ffs=1)


def _mapping(net_ps: int, slack_percent: int = 0) -> str:
    """Yosys's own script for ABC, but for the delay of a net, which is several LUTs' and not one's.

    Left as it is, the mapper prefers more levels of smaller LUTs.
    """
    mapper = f"&if,-W,{net_ps}" + (f",-R,{slack_percent}" if slack_percent else "")
    return f"scratchpad -set abc9.script +&scorr;&sweep;&dc2;&dch,-f,-r;{mapper};&mfs"


def _ecp5_script(mapping: str, before_rams: str = "opt_clean") -> str:
    return (
        f"{mapping}; {_LATTICE} -run :coarse; {_OWN_SHIFTERS}; {_LATTICE} -run coarse:map_ram;"
        f" {before_rams}; {_LATTICE} -run map_ram:map_ffs; {_FEW_CONTROLS};"
        f" {_LATTICE} -run map_ffs:check"
    )


def _lut_ram(luts: int, *address: str) -> Primitive:
    return Primitive(luts=luts, through=address, levels=1, ram="lut")


FAMILIES = {
    "xcup": Family(
        "UltraScale+",
        f"{_mapping(2000)}; {_XILINX} -run :coarse; {_OWN_SHIFTERS};"
        f" {_XILINX} -run coarse:map_luts;"
        # Yosys would count a small LUT as part of a large one, and so make many more of them.
        f" setattr -mod -set abc9_lut 1 =LUT?; {_XILINX} -run map_luts:",
        "RAMB36",
        {
            **{f"LUT{inputs}": _LUT for inputs in range(1, 7)},
            "INV": _LUT,
            **dict.fromkeys(("FDRE", "FDSE", "FDCE", "FDPE"), _FF),
            **dict.fromkeys(("CARRY4", "CARRY8"), Primitive(through=_ALL, levels=1, chain=("CI",))),
            **dict.fromkeys(("RAM32M", "RAM64M"), _lut_ram(4, "ADDR")),
            **dict.fromkeys(("RAM32M16", "RAM64M8"), _lut_ram(8, "ADDR")),
            **{f"RAM{64 * n}X1S": _lut_ram(n, "A") for n in (1, 2, 4, 8)},
            **{f"RAM{64 * n}X1D": _lut_ram(2 * n, "A", "DPRA") for n in (1, 2, 4)},
            **dict.fromkeys(("RAM32X16DR8", "RAM64X8SW"), _lut_ram(8, "A")),
            **dict.fromkeys(("SRL16E", "SRLC32E"), _lut_ram(1, "A")._replace(ram="")),
            "RAMB18E2": Primitive(block_rams=0.5, ram="block"),
            "RAMB36E2": Primitive(block_rams=1, ram="block"),
            "URAM288": Primitive(ultra_rams=1, ram="ultra"),
            "DSP48E2": Primitive(dsps=1, through=("A", "B", "C", "D", "PCIN"), levels=1),
        },
    ),
    "ecp5": Family(
        "ECP5",
        _ecp5_script(_mapping(2500)),
        "DP16KD",
        {
            "LUT4": _LUT,
            "TRELLIS_FF": _FF,
            "CCU2C": Primitive(luts=2, through=_ALL, levels=1, chain=("CIN",)),
            "TRELLIS_DPR16X4": _lut_ram(6, "RAD"),
            **dict.fromkeys(("DP16KD", "PDPW16KD"), Primitive(block_rams=1, ram="block")),
            "MULT18X18D": Primitive(dsps=1, through=("A", "B"), levels=1),
        },
    ),
}

SMALL_ECP5 = FAMILIES["ecp5"]._replace(
    script=_ecp5_script(_mapping(2500, 100), f"{_MORE_BLOCK_RAM}; {_SHORT_SUMS}")
)
"""For a core with a slow clock: fewer LUTs, for paths up to twice as long and more RAMs."""
