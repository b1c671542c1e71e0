"""What the QPs of one NIC share."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from mrc_driver.device import Control
from mrc_driver.dialect import Dialect
from mrc_driver.memory import MemoryRegion
from mrc_driver.peer_lists import PeerLists
from mrc_driver.pool import MemoryPool
from mrc_driver.psn import PsnSpace
from mrc_driver.settings import Settings
from mrc_driver.tables import CongestionTable, ProfileTable
from mrc_driver.timer import Timer


@dataclass(frozen=True)
class Resources:
    """The registers, tables and allocators that a `Nic` lends to its QPs and its controller."""

    control: Control
    settings: Settings
    timer: Timer
    pool: MemoryPool
    psns: PsnSpace
    congestion: CongestionTable
    profiles: ProfileTable
    peers: PeerLists
    dialect: Dialect
    regions: dict[int, MemoryRegion] = field(default_factory=dict)
    """By `l_key`."""
    generations: Counter[int] = field(default_factory=Counter)
    """By context. Ring entries carry it, so that those from before a reset can be dropped."""
