"""The cocotb bench for the exported Verilog."""
