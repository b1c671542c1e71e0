"""What a NIC that is built without NSCC has in its place."""

from __future__ import annotations

from mrc_golden.congestion.slot import Cause, Feedback
from mrc_golden.shared import Entry


class FixedWindows:
    """The QP keeps the window that its profile had at its start."""

    def __init__(self) -> None:
        self.cwnd = 0

    def update(self, profile: Entry, feedback: Feedback) -> int:
        if feedback.cause is Cause.START:
            self.cwnd = profile.cwnd
        return self.cwnd
