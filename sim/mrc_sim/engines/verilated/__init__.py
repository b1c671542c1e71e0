"""The exported Verilog as a Verilator library, clocked by a C++ loop: `mrc run --engine rtl`."""
