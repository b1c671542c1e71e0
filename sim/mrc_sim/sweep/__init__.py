"""`mrc sweep`: a scenario over a grid of values and seeds, on golden NICs."""

from mrc_sim.sweep.grid import Grid, read_grid
from mrc_sim.sweep.run import CSV, PAGE, sweep

__all__ = ["CSV", "PAGE", "Grid", "read_grid", "sweep"]
