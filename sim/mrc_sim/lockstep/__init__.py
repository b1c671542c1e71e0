"""Traces of the RTL, and their check against the golden model."""

from mrc_sim.lockstep.checker import Mismatch
from mrc_sim.lockstep.compare import compare_files
from mrc_sim.lockstep.session import Lockstep, check_file
from mrc_sim.lockstep.trace_file import TraceError

__all__ = ["Lockstep", "Mismatch", "TraceError", "check_file", "compare_files"]
