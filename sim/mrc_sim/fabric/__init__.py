"""The network between the NICs: a two-tier Clos per plane, with queues, noise and faults."""

from mrc_sim.fabric.clos import Fabric
from mrc_sim.fabric.packet import Packet

__all__ = ["Fabric", "Packet"]
