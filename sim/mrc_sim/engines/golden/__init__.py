"""The golden model as a NIC in the fabric, with the timing that the model itself lacks."""

from mrc_sim.engines.golden.nic import GoldenNic

__all__ = ["GoldenNic"]
