"""The exported Verilog as a Verilator library, clocked by a C++ loop: `mrc run --engine rtl`."""

from mrc_sim.verilated.engine import simulate_rtl

__all__ = ["simulate_rtl"]
