"""Area, depth and clock rate of an export, by Yosys and nextpnr."""
