"""A proof that exported Verilog has the logic of Amaranth's own netlist."""
