"""Verilog that people can read, written from Amaranth's netlist."""
