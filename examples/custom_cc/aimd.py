"""A third congestion-control algorithm, in the model and in the RTL.

The window loses an eighth on a mark or a loss, and otherwise gains 1/32 of what was acknowledged,
up to the profile's `cwnd`.
"""

from typing import Any

from amaranth.hdl import Module, Mux

from mrc_golden.congestion.slot import Cause, Feedback
from mrc_golden.shared import Entry
from mrc_rtl.congestion import slot

LEAST = 4096


class AimdModel:
    def __init__(self) -> None:
        self.cwnd = 0

    def update(self, profile: Entry, feedback: Feedback) -> int:
        if feedback.cause is Cause.START:
            self.cwnd = profile.cwnd
        elif feedback.ecn or feedback.lost:
            self.cwnd = max(self.cwnd - self.cwnd // 8, LEAST)
        else:
            self.cwnd = min(self.cwnd + feedback.acked // 32, profile.cwnd)
        return self.cwnd


class AimdRtl(slot.CongestionControl):
    def define_steps(self, m: Module, s: Any, profile: Any, feedback: Any) -> None:
        with m.State("ENTER"):
            less, more = s.cwnd - s.cwnd[3:], s.cwnd + feedback.acked[5:]
            with m.If(feedback.cause == slot.Cause.START):
                m.d.sync += s.cwnd.eq(profile.cwnd)
            with m.Elif(feedback.ecn | (feedback.lost != 0)):
                m.d.sync += s.cwnd.eq(Mux(less < LEAST, LEAST, less))
            with m.Else():
                m.d.sync += s.cwnd.eq(Mux(more > profile.cwnd, profile.cwnd, more))
            m.next = "DONE"
