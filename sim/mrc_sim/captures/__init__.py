"""Writing captures, and `mrc check`: judging any MRC traffic against the specification."""

from mrc_sim.captures.check import Report, check_capture
from mrc_sim.captures.files import CaptureError
from mrc_sim.captures.rules import RULES, Finding, Readings

__all__ = ["RULES", "CaptureError", "Finding", "Readings", "Report", "check_capture"]
