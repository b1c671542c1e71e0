"""Which model judges the traces of each revision of the NIC."""

from mrc_driver.config import REVISION
from mrc_golden import revision1
from mrc_golden.nic import Model

UNNAMED = 1
"""The revision of a trace whose header names none."""

MODELS: dict[int, type[Model]] = {1: revision1.Model, REVISION: Model}

LOOSELY_DRAINED = {1: 64}
"""Revisions whose benches said `drained` as soon as nothing moved, whatever was still posted.

For them it rules out only work that the NIC could have done for this many cycles.
"""
