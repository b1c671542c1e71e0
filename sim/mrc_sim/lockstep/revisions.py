"""Which model judges the traces of each revision of the NIC."""

from mrc_driver.config import REVISION
from mrc_golden import revision1
from mrc_golden.nic import Model

UNNAMED = 1
"""The revision of a trace whose header names none."""

MODELS: dict[int, type[Model]] = {1: revision1.Model, REVISION: Model}
