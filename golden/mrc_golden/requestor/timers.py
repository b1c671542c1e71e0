"""A QP's timers: retransmission, the tail probe, pacing, and rounds of path probes."""

from __future__ import annotations

from mrc_driver.rings import Status
from mrc_golden.congestion.slot import Cause, Feedback
from mrc_golden.requestor.qp import RequestorQp
from mrc_golden.requestor.retransmission_queue import Loss, exhausted
from mrc_golden.serial import PSN_MASK, TIME_MASK, due, earlier


def next_deadline(qp: RequestorQp) -> int | None:
    """The earliest time at which `expire` has work, if any."""
    first = None
    for at in (qp.timer_at, qp.tail_at, qp.rounds.at, qp.pacer.until):
        if at is not None:
            first = at if first is None else earlier(first, at)
    return first


def expire(qp: RequestorQp, now: int) -> None:
    """Act on each of the QP's timers that is due."""
    if due(qp.tail_at, now):
        qp.tail_expired()
    if due(qp.pacer.until, now):
        qp.pacer.until = None
    if due(qp.rounds.at, now):
        qp.rounds.at = None
        # Policy: an idle QP probes nothing. Nor does one that hears nothing at all, as a lost probe
        # would then say nothing about its path.
        if (qp.work.sent or qp.work.unsent or qp.rounds.receiving) and not qp.unanswered:
            qp.rounds.begin()
    if due(qp.timer_at, now):
        qp.timer_at = None
        qp.evs.empty_planes = 0  # the controller may have restored their EVs
        if qp.window.unacked:
            _retransmission_timer(qp, now)


def _retransmission_timer(qp: RequestorQp, now: int) -> None:
    """7.4.1: queue a resend of each packet whose wait is over, and set the timer anew."""
    options, queue = qp.options, qp.queue
    qp.timer_at = now + qp.rtt.timeout(options, 0) & TIME_MASK
    lost, any_missing, any_in_flight = 0, False, False
    oldest = qp.window.cack_psn + 1 & PSN_MASK
    for psn, record in queue.missing(oldest):
        any_missing = True
        if psn in queue.queued:
            continue
        # Policy: if nothing at all comes back, the first timeout stands for the whole window, which
        # saves a sweep for each packet.
        if not due(record.expires, now) and not (lost and qp.unanswered and not record.resends):
            qp.timer_at = earlier(qp.timer_at, record.expires) if any_in_flight else record.expires
            any_in_flight = True
            if not record.resends or qp.has_backlog:
                break  # every later packet was first sent later, or can wait for the next sweep
        elif exhausted(options, record.resends):
            return qp.fail(Status.RETRY_EXC_ERR)  # 7.4.2
        else:
            lost += queue.declare_lost(psn, Loss.TIMED_OUT)
            if psn == oldest:
                qp.rtt.timed_out()
    qp.unblocked = any_missing and not any_in_flight
    if any_in_flight and qp.has_backlog:
        # Policy: while resends wait, sweep only four times per timeout. A sweep at each packet's
        # deadline would crowd the resends out.
        qp.timer_at = now + (qp.rtt.timeout(options, 0) >> 2) & TIME_MASK
    if lost:
        qp.shared.counters["timeouts"] += 1
        qp.feed(Feedback(Cause.TIMER, now, lost=min(lost, (1 << 24) - 1)))
    if any_missing or qp.solicit_ack:
        return None

    # 7.2.1: all has arrived, but only a transport ACK completes it. Policy: resend the newest
    # packet, since a duplicate draws one (6.3.1).
    expires = qp.sent_at + qp.rtt.timeout(options, qp.ack_retries) & TIME_MASK
    if not due(expires, now):
        qp.timer_at = expires
    elif exhausted(options, qp.ack_retries):
        qp.fail(Status.RETRY_EXC_ERR)
    else:
        qp.shared.counters["timeouts"] += 1
        qp.solicit_ack, qp.ack_retries = True, min(qp.ack_retries + 1, 31)
    return None
