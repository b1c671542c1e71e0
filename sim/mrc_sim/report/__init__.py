"""`report.html`: what a run looked like, in one file that needs no network."""

from mrc_sim.report.page import write_report
from mrc_sim.report.recorder import Recorder

__all__ = ["Recorder", "write_report"]
