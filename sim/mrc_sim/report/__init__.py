"""`report.html`: what a run looked like, in one file that needs no network."""

from mrc_sim.report.page import write_report
from mrc_sim.report.recorder import Details, Recorder, Sender, slowest_qps

__all__ = ["Details", "Recorder", "Sender", "slowest_qps", "write_report"]
