"""The requestor's half of a QP, and the changes that several kinds of event make to it."""

from __future__ import annotations

from collections import deque

from mrc_driver.commands import Op, QpState
from mrc_driver.config import MPR_UNIT
from mrc_driver.profile import EvState
from mrc_driver.rings import CqeKind, Status
from mrc_golden.completions import Completions
from mrc_golden.congestion.slot import Cause, Controller, Feedback
from mrc_golden.requestor.ev_selection import EvSelection
from mrc_golden.requestor.mpr_window import MprWindow
from mrc_golden.requestor.retransmission_queue import RetransmissionQueue
from mrc_golden.requestor.work_queue import Message, WorkQueue
from mrc_golden.serial import PSN_MASK, TIME_MASK
from mrc_golden.shared import Entry, Shared

TAIL_PROBE = 0x8000
"""In a probe_id, beside a 7-bit serial number in bits 14:8. A path probe has its EV below."""


class RequestorQp:
    def __init__(
        self,
        shared: Shared,
        completions: Completions,
        windows: deque[tuple[int, int]],
        context: int,
    ) -> None:
        self.shared, self.completions, self.context = shared, completions, context
        self._windows = windows
        self.read_tables()
        self.state = QpState.RESET
        self.window = MprWindow()
        self.queue = RetransmissionQueue(self.window)
        self.work = WorkQueue()
        self.evs = EvSelection(shared, context)
        self.wimm = 0
        """Writes with Immediate begun and not yet completed."""

        self._congestion: Controller | None = None
        self.cwnd = self._cwnd_offered = 0
        self.rcvd_bytes = 0
        self.rtt_peak = 0
        """The slowest recent RTT, with 4 fraction bits."""

        self.timer_at: int | None = None
        self.unblocked = False
        """The timer found nothing in flight, so one packet may go whatever cwnd says."""
        self.newest: Message | None = None
        self.sent_at = 0
        self.ack_retries = 0
        self.solicit_ack = False

        self.tail_at: int | None = None
        self.tail_due = False
        self.tail_serial = self.tail_sent = 0

        self.round_at: int | None = None
        self.round_serial = 0
        self.probe_from: int | None = None
        """The next EV to look at, while a round of path probes is under way."""
        self.receiving = self.check_reverse = False

        self.error = Status.WR_FLUSH_ERR
        self.error_psn = 0

    def read_tables(self) -> None:
        self.options = self.shared.tables[Op.SET_REQUESTOR][self.context]
        self.path = self.shared.paths[self.context]

    def start(self, first: Entry, congestion: Controller, now: int) -> None:
        self.state, psn, work = QpState.RUNNING, first.psn, self.work
        work.posted = work.fetched = work.completed = first.index
        work.msn = work.rqmsn = first.msn - 1 & 0xFFFF
        self.window.next_psn = self.work.tail_psn = self.queue.scan_psn = psn
        self.window.cack_psn = self.window.acked_psn = psn - 1 & PSN_MASK
        self.set_mpr(self.options.mpr)
        self.evs = EvSelection(self.shared, self.context)
        self._congestion = congestion
        self.feed(Feedback(Cause.START, now))

    def set_mpr(self, mpr: int) -> None:
        self.window.mpr = min(mpr, self.shared.config.mpr // MPR_UNIT)

    def feed(self, feedback: Feedback) -> None:
        """Tell congestion control. A new window takes effect at a later step."""
        assert self._congestion
        profile = self.shared.tables[Op.SET_CC][self.options.cc % self.shared.config.profiles]
        cwnd = self._congestion.update(profile, feedback)
        if cwnd != self._cwnd_offered or feedback.cause is Cause.START:
            self._cwnd_offered = cwnd
            self._windows.append((self.context, cwnd))

    def inflight_for_feedback(self) -> int:
        return min(max(self.queue.inflight, 0), (1 << 24) - 1)

    def fail(self, status: Status, psn: int | None = None, *, tell_responder: bool = True) -> None:
        """Enter ERROR. The message that holds `psn`, by default the oldest, gets `status`."""
        if self.state is not QpState.RUNNING:
            return
        self.state, self.error = QpState.ERROR, status
        self.error_psn = self.window.acked_psn + 1 & PSN_MASK if psn is None else psn
        self.queue.clear()
        self.timer_at = self.tail_at = self.round_at = self.probe_from = None
        self.shared.counters["qp_errors"] += 1
        self.completions.event(CqeKind.QP_ERROR, self.context, status=status)
        if tell_responder:
            self.shared.requestor_errors.append(self.context)

    def ev_changed(self, ev: int, state: EvState, now: int) -> None:
        self.shared.counters["evs_revived" if state is EvState.GOOD else "evs_retired"] += 1
        if state is EvState.ASSUMED_BAD:
            self.plan_round(now)
        if self.options.ev_events:
            self.completions.event(CqeKind.EV_STATE, self.context, index=ev, value=state.value)

    def plan_round(self, now: int) -> None:
        if self.round_at is None and self.probe_from is None:
            self.round_at = now + self.options.probe_interval & TIME_MASK
