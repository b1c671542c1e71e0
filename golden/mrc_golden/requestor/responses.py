"""What a running QP makes of a SACK, a NACK or a transport ACK from its peer."""

from __future__ import annotations

from mrc_driver.profile import EvState
from mrc_driver.rings import Status
from mrc_golden.congestion.slot import Cause, Feedback
from mrc_golden.requestor.qp import TAIL_PROBE, RequestorQp
from mrc_golden.requestor.retransmission_queue import Loss, Record, exhausted
from mrc_golden.serial import PSN_MASK, psn_diff
from mrc_golden.wire.packets import Ack, Mark, Nack, Packet, Reason, Sack, Syndrome

# 6.2.4: a NAK fails the work request, as in RC. Sequence and RNR NAKs do not exist in MRC.
_NAK_STATUS: dict[int, Status] = {
    Syndrome.INVALID_REQUEST: Status.REM_INV_REQ_ERR,
    Syndrome.ACCESS_ERROR: Status.REM_ACCESS_ERR,
    Syndrome.OPERATION_ERROR: Status.REM_OP_ERR,
}
_REASONS = frozenset(Reason)


def take(qp: RequestorQp, packet: Packet, plane: int, now: int) -> None:
    """Act on a response, and count it as taken or dropped."""
    header = packet.header
    if isinstance(header, Sack):
        counter = _sack(qp, header, packet, plane, now) and "rx_sacks"
    elif isinstance(header, Nack):
        counter = _nack(qp, header, packet, plane, now) and "rx_nacks"
    else:
        assert isinstance(header, Ack)
        counter = _ack(qp, header, packet.psn, now) and "rx_acks"
    qp.shared.counters[counter or "drop_response_psn"] += 1


def _sack(qp: RequestorQp, sack: Sack, packet: Packet, plane: int, now: int) -> bool:
    """Take a SACK. Returns False if it is dropped."""
    window, queue = qp.window, qp.queue
    if qp.is_stale(sack.cack_psn):
        return False
    qp.answered(now)
    qp.planes.heard_from(plane)
    marked = sack.m == Mark.SKIP_ONCE
    # 7.5.4: software should hear of an mpr of 0.
    if qp.options.dynamic_mpr and not sack.mpr:
        qp.shared.counters["rx_mpr_zero"] += 1
    # 8.4: only a rise of rcvd_bytes counts, in units of 256.
    acked = max(psn_diff(sack.rcvd_bytes, qp.rcvd_bytes), 0) << 8
    if acked:
        qp.rcvd_bytes = sack.rcvd_bytes
        queue.received(acked)
    feedback = Feedback(
        Cause.SACK,
        now,
        qp.inflight_for_feedback(),
        min(acked, (1 << 24) - 1),
        ecn=marked,
        penalty=sack.rcv_cwnd_pen,
        restore=bool(sack.restore_cwnd),
    )

    # 7.5.2.2: ack_psn_offset names the packet that caused the SACK.
    cause = queue.records.get(sack.cack_psn + sack.ack_psn_offset & PSN_MASK)
    laggard = qp.planes.is_laggard(plane)
    # Policy: a probe mostly takes a path that is in doubt, so it says little of the plane.
    if marked and not sack.pr:
        qp.planes.queue_long(plane)
    elif not sack.pr:
        qp.planes.queue_short(plane)
    if sack.pr:
        sent = witness = _probe_reply(qp, sack, now)
    else:
        witness = _cause(qp, sack, cause, packet.rtx, now)
        sent = cause.sent if cause and packet.rtx == (cause.resends > 0) else None
    sample = qp.rtt.sample(now, packet.tx_timestamp or 0, sent)
    # Policy: a probe is small and may be on a bad path, so its RTT is not the data's.
    if sample and not sack.pr:
        qp.rtt.note(sample.rtt)
        # Policy: a slow plane's delay is for its brake, and not for the window.
        feedback.rtt = None if laggard else sample.rtt
    if cause is None and not acked and not sack.pr:
        qp.rtt.overtaken()
    full_size = cause is not None and cause.size > cause.message.mtu
    feedback.short = not (full_size and sample and sample.sound)

    if window.is_outstanding(sack.cack_psn):
        queue.advance(sack.cack_psn)
        # 7.5.4: a new mpr counts only if it was negotiated and cack_psn advances.
        if qp.options.dynamic_mpr and sack.mpr:
            qp.set_mpr(sack.mpr)
    # 7.5.5.5: the bitmap starts at cack_psn + sack_offset.
    queue.mark_arrived(sack.cack_psn + sack.sack_offset & PSN_MASK, sack.sack_bitmap)
    # 6.2.3, 7.4.5: find losses early, but allow for reordering. `witness` is when a packet that has
    # arrived was sent.
    if witness is not None:
        tolerance = qp.rtt.reordering(qp.options, sample, bool(sack.pr), window.half_used)
        loss = Loss.EXCUSED if qp.strained else Loss.INFERRED
        if lost := queue.infer_losses(witness - tolerance, loss):
            qp.shared.counters["fast_losses"] += 1
            # Policy, against 8.3: what a slow plane loses, or only delays, is for its brake and not
            # for the window.
            sizes = (r.size for r in lost if not qp.planes.is_laggard(qp.evs.plane_of(r.ev)))
            feedback.lost = min(sum(sizes), (1 << 24) - 1)
    qp.feed(feedback)
    return True


def _cause(qp: RequestorQp, sack: Sack, record: Record | None, rtx: bool, now: int) -> int | None:
    """Note the packet that caused a SACK. Returns when it was sent, if that is certain."""
    if record is None:
        return None
    record.arrived = True
    # 8.4: rtx tells the first transmission from one resend, but not two resends apart.
    if record.resends != rtx:
        return None
    # 9.3.1: m = 1 puts the EV in SKIP, and m = 2 makes it ASSUMED_BAD.
    # 9.3.2: we know the EV, and so the plane, from our record and not from the echo.
    if sack.m == Mark.NONE:
        qp.evs.came_through(record.ev)
    elif sack.m == Mark.SKIP_ONCE:
        qp.evs.skip_once(record.ev)
    elif sack.m == Mark.ALWAYS_SKIP and qp.evs.retire(record.ev):
        qp.ev_changed(record.ev, EvState.ASSUMED_BAD, now)
    return record.sent


def _probe_reply(qp: RequestorQp, sack: Sack, now: int) -> int | None:
    """Take a probe's answer. Returns when the probe was sent, if it is the latest tail probe."""
    probe_id = sack.ack_psn_offset & 0xFFFF  # 7.4.6
    serial, ev = probe_id >> 8 & 0x7F, probe_id % qp.shared.config.evs
    if probe_id & TAIL_PROBE:
        return qp.tail_sent if serial == qp.tail_serial else None
    # 9.3.1: m = 0 or 1 speaks for the EV. With m = 2 the probe stays unanswered, so the next round
    # counts it as lost.
    if serial == qp.rounds.serial and sack.m != Mark.ALWAYS_SKIP:
        if sack.m == Mark.SKIP_ONCE:
            qp.evs.skip_once(ev)
        if qp.evs.is_bad(ev):
            qp.rounds.fruitless = 0
        if qp.evs.answered(ev):
            qp.ev_changed(ev, EvState.GOOD, now)
    return None


def _nack(qp: RequestorQp, nack: Nack, packet: Packet, plane: int, now: int) -> bool:
    """Take a NACK. Returns False if it is dropped."""
    psn = nack.nack_psn
    # 7.4.4: this reason fails the QP, and the six others ask for a resend.
    if nack.reason == Reason.UNEXP_EVENT:
        if qp.window.is_unacked(psn):
            qp.fail(Status.REM_OP_ERR, psn)
        return qp.window.is_unacked(psn)
    record = qp.queue.records.get(psn)
    if nack.reason not in _REASONS or record is None:
        return False
    # 7.4.4: a packet known to have arrived need not be resent. Policy: nor one that is queued or
    # was resent since, or one loss would cost two retries.
    if record.arrived or psn in qp.queue.queued or packet.rtx != (record.resends > 0):
        return False
    # 7.4.4: each NACK is a retry, and the QP fails at once when none is left.
    if exhausted(qp.options, record.resends):
        qp.fail(Status.RETRY_EXC_ERR)
        return True
    qp.answered(now)
    # 9.3.1: a trim puts the EV in SKIP, unless it was on the last hop.
    if nack.reason == Reason.TRIMMED:
        qp.evs.skip_once(record.ev)
    # 8.5: the packet's size and RTT go to congestion control.
    lost = qp.queue.declare_lost(psn, Loss.NACKED)
    if trimmed := nack.reason in (Reason.TRIMMED, Reason.TRIMMED_LASTHOP):
        qp.planes.queue_long(plane)
    feedback = Feedback(Cause.NACK, now, qp.inflight_for_feedback(), lost=lost, trimmed=trimmed)
    if sample := qp.rtt.sample(now, packet.tx_timestamp or 0, record.sent):
        # What was NACKed came as a header alone, for part of its way at least.
        feedback.rtt, feedback.short = sample.rtt, True
    qp.feed(feedback)
    return True


def _ack(qp: RequestorQp, ack: Ack, psn: int, now: int) -> bool:
    """Take a transport ACK or NAK. Returns False if it is dropped."""
    window = qp.window
    is_ack = ack.syndrome >> 5 & 3 == 0
    if not window.is_unacked(psn):
        return is_ack and psn_diff(psn, window.next_psn) < 0
    # Policy: a NAK acknowledges nothing, since earlier packets may still be missing.
    if not is_ack:
        qp.fail(_NAK_STATUS.get(ack.syndrome, Status.BAD_RESP_ERR), psn)
        return True
    # 7.2.1: an ACK may stand for a SACK of the same packets.
    if window.is_outstanding(psn):
        qp.queue.advance(psn)
    window.acked_psn = psn
    qp.answered(now)
    qp.ack_retries, qp.solicit_ack = 0, False
    return True
