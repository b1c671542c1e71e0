"""The golden model: MRC 1.0 as plain Python, with no I/O and no clock."""
