"""Verilog export and synthesis."""
