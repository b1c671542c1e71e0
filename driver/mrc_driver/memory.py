"""Memory regions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mrc_driver.scalars import plain_arguments

Bytes = NDArray[np.uint8]


class Sge(NamedTuple):
    """One entry of a gather list."""

    address: int
    length: int
    l_key: int


@dataclass(eq=False)
class MemoryRegion:
    """Made by `Nic.register_memory`. `address` is virtual: the one that work requests use."""

    address: int
    length: int
    r_key: int
    pd: int
    users: int = field(default=0, repr=False)
    """Work requests that may still read it."""
    was_source: bool = field(default=False, repr=False)

    @property
    def l_key(self) -> int:
        return self.r_key & 0xFFFFFF

    @plain_arguments
    def sge(self, offset: int = 0, length: int | None = None) -> Sge:
        """A part of the region; by default all of it from `offset` on."""
        length = self.length - offset if length is None else length
        return Sge(self.address + offset, length, self.l_key)
