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
from mrc_golden.requestor.pacing import Pacer
from mrc_golden.requestor.plane_balance import PlaneBalance
from mrc_golden.requestor.probe_rounds import ProbeRounds
from mrc_golden.requestor.retransmission_queue import Loss, RetransmissionQueue
from mrc_golden.requestor.round_trip import RoundTrip
from mrc_golden.requestor.work_queue import Message, WorkQueue
from mrc_golden.serial import PSN_MASK, SENT_MASK, TIME_MASK
from mrc_golden.shared import Entry, Shared, mtu_of

TAIL_PROBE = 0x8000
"""Marks the probe_id of a tail probe.

7.4.6: a probe's answer echoes its id. Policy: bits 14:8 hold a serial number and a path probe's
bits 7:0 its EV, so that no table of probes is needed.
"""
STALE = 1 << 14
"""A SACK whose cack_psn is this far behind is dropped.

Policy: it is useless, and may be of an earlier connection.
"""


class RequestorQp:
    """All that the requestor keeps for one QP."""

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
        self.work = WorkQueue()
        self.make_parts()
        self.wimm = 0
        """Writes with Immediate begun and not yet completed."""

        self._congestion: Controller | None = None
        self.cwnd = self._cwnd_offered = 0
        self.rcvd_bytes = 0  # 8.3.1: prev_rcvd_bytes, in units of 256
        self.pacer = Pacer()
        self.heard = True
        """A response has come since the last write was sent."""
        self.answer_by = 0
        self.unanswered = False
        """No response came for a round trip, so the QP sends only what its timers let go."""

        self.timer_at: int | None = None
        """7.4.1: the Local ACK Timeout. One timer stands for the deadlines of all packets."""
        self.unblocked = False
        """The timer found nothing in flight, so one packet may go whatever cwnd says."""
        self.newest: Message | None = None
        self.sent_at = 0
        self.ack_retries = 0
        self.solicit_ack = False
        """The newest packet is to be resent, to draw a transport ACK."""

        self.tail_at: int | None = None
        self.tail_due = False
        self.tail_serial = self.tail_sent = 0

        self.error = Status.WR_FLUSH_ERR
        self.error_psn = 0

    def read_tables(self) -> None:
        self.options = self.shared.tables[Op.SET_REQUESTOR][self.context]
        self.path = self.shared.paths[self.context]

    def make_parts(self) -> None:
        """Make the parts that an older revision replaces with its own."""
        self.queue = RetransmissionQueue(self.window)
        self.evs = EvSelection(self.shared, self.context)
        self.planes = PlaneBalance(self.shared.config.planes)
        self.rtt, self.rounds = RoundTrip(), ProbeRounds()

    def start(self, first: Entry, congestion: Controller, now: int) -> None:
        self.make_parts()  # anew, since the EV profile is known only now
        self.state, psn, work = QpState.RUNNING, first.psn, self.work
        work.posted = work.fetched = work.completed = first.index
        work.msn = work.rqmsn = first.msn - 1 & 0xFFFF
        self.window.next_psn = self.work.tail_psn = self.queue.scan_psn = psn
        # 7.4.4: the window starts one before the first PSN.
        self.window.cack_psn = self.window.acked_psn = psn - 1 & PSN_MASK
        self.set_mpr(self.options.mpr)
        self._congestion = congestion
        self.feed(Feedback(Cause.START, now))

    def set_mpr(self, mpr: int) -> None:
        self.window.mpr = min(mpr, self.shared.config.mpr // MPR_UNIT)

    def set_window(self, cwnd: int) -> None:
        self.cwnd = cwnd
        self.pacer.set_window(cwnd, mtu_of(self.path), self.rtt.latest or self.options.tail_probe)
        # With nothing unacknowledged the last packet may be too long ago for the clock to tell.
        if self.window.unacked or not self.pacer.interval:
            self.pacer.hold_from(self.sent_at)

    def usable_planes(self, ports: int) -> int:
        """The planes of `ports` that have an EV, less those the peer has reported down (7.4.8)."""
        peer_ports: int = self.path.peer_ports
        return ports & peer_ports & ~self.evs.empty_planes

    def is_stale(self, cack_psn: int) -> bool:
        """Whether a SACK's cack_psn is far behind or not yet sent. Modulo 2^24 both look old."""
        return self.window.age(cack_psn) >= STALE

    @property
    def strained(self) -> bool:
        """Whether loss may be on all paths: queues are or were long, or no data has arrived yet."""
        return bool(self.pacer.interval or self.rtt.was_long or not self.rtt.peak)

    @property
    def has_backlog(self) -> bool:
        """Whether resends are waiting to go to a peer that answers."""
        return bool(self.queue.queued) and not self.unanswered

    def blames_path(self, loss: Loss, plane: int) -> bool:
        """Whether a loss shows that its EV is bad.

        9.3.1: the sender must detect bad paths, by any means. Policy: only if later packets got
        through and met no full queue, or congestion and dead peers would retire good EVs.
        """
        congested = self.strained or self.planes.congested >> plane & 1
        return loss is Loss.INFERRED and not congested

    def wrote(self, now: int) -> None:
        """Note that a write was sent. The first after a response starts the wait for the next."""
        self.tail_at = now + self.rtt.tail_wait(self.options) & TIME_MASK
        if self.heard:
            self.answer_by = self.tail_at
        elif now - self.answer_by & SENT_MASK <= SENT_MASK // 2:
            self.unanswered = True
        self.sent_at, self.unblocked, self.heard = now, False, False
        if self.pacer.interval:
            self.pacer.wrote(now, self.shared.settings["mac"])

    def tail_expired(self) -> None:
        """Ask for a tail probe, since nothing was sent for a round trip.

        7.4.6 leaves the use of probes open. Policy: one finds the loss of the last packets, which
        no later SACK would show. Resends that only wait their turn need none.
        """
        waiting = bool(self.queue.queued) and self.queue.inflight <= 0 and self.heard
        self.tail_at, self.tail_due = None, self.window.unacked > 0 and not waiting
        self.unanswered = self.tail_due and not self.heard

    def answered(self, now: int) -> None:
        """Note that a response came from the peer."""
        if self.unanswered and self.paths_in_doubt:
            self.plan_round(now)
        self.heard, self.unanswered = True, False

    @property
    def paths_in_doubt(self) -> bool:
        return bool(self.evs.bad_count or self.planes.silent)

    def feed(self, feedback: Feedback) -> None:
        """Tell congestion control of an event (8.3). A new window takes effect at a later step."""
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
        self.timer_at = self.tail_at = self.pacer.until = None
        self.rounds.at = self.rounds.next_ev = None
        self.shared.counters["qp_errors"] += 1
        self.completions.event(CqeKind.QP_ERROR, self.context, status=status)
        if tell_responder:
            self.shared.requestor_errors.append(self.context)

    def ev_changed(self, ev: int, state: EvState, now: int) -> None:
        """Count a change of an EV's state. 10.2.2: the controller may have an event for it."""
        self.shared.counters["evs_revived" if state is EvState.GOOD else "evs_retired"] += 1
        if state is EvState.ASSUMED_BAD:
            self.rounds.fruitless = 0
            self.plan_round(now)
        if self.options.ev_events:
            self.completions.event(CqeKind.EV_STATE, self.context, index=ev, value=state.value)

    def plan_round(self, now: int) -> None:
        self.rounds.plan(now, self.options.probe_interval)
