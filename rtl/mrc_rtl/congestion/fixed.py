"""What a NIC that is built without NSCC has in its place."""

from typing import Any

from amaranth.hdl import Module

from mrc_rtl.congestion.slot import Cause, CongestionControl


class FixedWindows(CongestionControl):
    """Each QP keeps the window that its profile had at its start."""

    def define_steps(self, m: Module, s: Any, profile: Any, feedback: Any) -> None:
        with m.State("ENTER"):
            with m.If(feedback.cause == Cause.START):
                m.d.sync += s.cwnd.eq(profile.cwnd)
            m.next = "DONE"
