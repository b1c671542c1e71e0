"""Which model judges the traces of each revision of the NIC."""

from mrc_driver.config import REVISION
from mrc_golden import revision1, revision2
from mrc_golden.nic import Model

UNNAMED = 1
"""The revision of a trace whose header names none."""

MODELS: dict[int, type[Model]] = {1: revision1.Model, 2: revision2.Model, REVISION: Model}

WITHOUT_FENCE = (1, 2)
"""Revisions that lack the `drained` register."""

WITHOUT_SLOW_PATH = (1, 2)

FORMER_WQES = {4096: 2048}
"""By today's size of the pool, the size that earlier releases gave `800g` and `1600g`."""

LOOSELY_DRAINED = {1: 64}
"""Revisions whose benches said `drained` as soon as nothing moved, whatever was still posted.

For them it rules out only work that the NIC could have done for this many cycles.
"""
