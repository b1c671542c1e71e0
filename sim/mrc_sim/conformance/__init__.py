"""`mrc check`: the traffic of any MRC implementation, against the specification."""

from mrc_sim.conformance.check import Report, check_capture
from mrc_sim.conformance.files import CaptureError
from mrc_sim.conformance.rules import RULES, Finding, Readings

__all__ = ["RULES", "CaptureError", "Finding", "Readings", "Report", "check_capture"]
