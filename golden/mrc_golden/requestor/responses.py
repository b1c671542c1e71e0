"""What a running QP makes of a SACK, a NACK or a transport ACK from its peer."""

from __future__ import annotations

from mrc_driver.profile import EvState
from mrc_driver.rings import Status
from mrc_golden.congestion.slot import Cause, Feedback
from mrc_golden.requestor.qp import TAIL_PROBE, RequestorQp
from mrc_golden.requestor.retransmission_queue import Loss, Record, exhausted
from mrc_golden.serial import PSN_MASK, psn_diff, stamp_diff
from mrc_golden.wire.packets import Ack, Mark, Nack, Packet, Reason, Sack, Syndrome

_NAK_STATUS: dict[int, Status] = {
    Syndrome.INVALID_REQUEST: Status.REM_INV_REQ_ERR,
    Syndrome.ACCESS_ERROR: Status.REM_ACCESS_ERR,
    Syndrome.OPERATION_ERROR: Status.REM_OP_ERR,
}
_REASONS = frozenset(Reason)


def take(qp: RequestorQp, packet: Packet, plane: int, now: int) -> None:
    header, age = packet.header, stamp_diff(now, packet.tx_timestamp or 0)
    rtt = age if age >= 0 else None
    if isinstance(header, Sack):
        counter = _sack(qp, header, packet.rtx, plane, rtt, now) and "rx_sacks"
    elif isinstance(header, Nack):
        counter = _nack(qp, header, packet.rtx, rtt, now) and "rx_nacks"
    else:
        assert isinstance(header, Ack)
        counter = _ack(qp, header, packet.psn) and "rx_acks"
    qp.shared.counters[counter or "drop_response_psn"] += 1


def _sack(qp: RequestorQp, sack: Sack, rtx: bool, plane: int, rtt: int | None, now: int) -> bool:
    window, queue = qp.window, qp.queue
    if psn_diff(sack.cack_psn, window.next_psn) >= 0:
        return False
    qp.evs.strikes[plane] = 0
    if qp.options.dynamic_mpr and not sack.mpr:
        qp.shared.counters["rx_mpr_zero"] += 1
    acked = max(psn_diff(sack.rcvd_bytes, qp.rcvd_bytes), 0) << 8
    if acked:
        qp.rcvd_bytes = sack.rcvd_bytes
        queue.received(acked)
    # A probe is small and may be on a bad path, so its RTT says nothing about the data's.
    if rtt is not None and not sack.pr:
        qp.rtt_peak = max(rtt << 4, qp.rtt_peak - (qp.rtt_peak - (rtt << 4) >> 5))
    feedback = Feedback(
        Cause.SACK,
        now,
        qp.inflight_for_feedback(),
        min(acked, (1 << 24) - 1),
        rtt=None if sack.pr else rtt,
        ecn=sack.m == Mark.SKIP_ONCE,
        penalty=sack.rcv_cwnd_pen,
        restore=bool(sack.restore_cwnd),
    )

    cause = queue.records.get(sack.cack_psn + sack.ack_psn_offset & PSN_MASK)
    feedback.short = cause is None or cause.size <= cause.message.mtu
    witness = _probe_reply(qp, sack, now) if sack.pr else _cause(qp, sack, cause, rtx, now)
    if window.is_outstanding(sack.cack_psn):
        queue.advance(sack.cack_psn)
        if qp.options.dynamic_mpr and sack.mpr:
            qp.set_mpr(sack.mpr)
    queue.mark_arrived(sack.cack_psn + sack.sack_offset & PSN_MASK, sack.sack_bitmap)
    if witness is not None:
        # The faster this packet was than the slowest of late, the more it may have overtaken.
        spread = 0 if rtt is None else max((qp.rtt_peak >> 4) - rtt, 0)
        tolerance = min(qp.options.reorder + spread, 0x3FFF)
        feedback.lost = queue.infer_losses(witness - tolerance & 0xFFFF)
        qp.shared.counters["fast_losses"] += feedback.lost > 0
        feedback.lost = min(feedback.lost, (1 << 24) - 1)
    qp.feed(feedback)
    return True


def _cause(qp: RequestorQp, sack: Sack, record: Record | None, rtx: bool, now: int) -> int | None:
    """Note the packet that caused a SACK. Returns when it was sent, if that is certain."""
    if record is None:
        return None
    record.arrived = True
    if record.resends != rtx:
        return None
    if sack.m == Mark.SKIP_ONCE:
        qp.evs.skip_once(record.ev)
    elif sack.m == Mark.ALWAYS_SKIP and qp.evs.retire(record.ev):
        qp.ev_changed(record.ev, EvState.ASSUMED_BAD, now)
    return record.sent


def _probe_reply(qp: RequestorQp, sack: Sack, now: int) -> int | None:
    probe_id = sack.ack_psn_offset & 0xFFFF
    serial, ev = probe_id >> 8 & 0x7F, probe_id % qp.shared.config.evs
    if probe_id & TAIL_PROBE:
        return qp.tail_sent if serial == qp.tail_serial else None
    # "Always skip" is left unanswered, so the next round counts it as a lost probe.
    if serial == qp.round_serial and sack.m != Mark.ALWAYS_SKIP:
        if sack.m == Mark.SKIP_ONCE:
            qp.evs.skip_once(ev)
        if qp.evs.answered(ev):
            qp.ev_changed(ev, EvState.GOOD, now)
    return None


def _nack(qp: RequestorQp, nack: Nack, rtx: bool, rtt: int | None, now: int) -> bool:
    psn = nack.nack_psn
    if nack.reason == Reason.UNEXP_EVENT:
        if qp.window.is_unacked(psn):
            qp.fail(Status.REM_OP_ERR, psn)
        return qp.window.is_unacked(psn)
    record = qp.queue.records.get(psn)
    if nack.reason not in _REASONS or record is None:
        return False
    if record.arrived or psn in qp.queue.queued or rtx != (record.resends > 0):
        return False
    if exhausted(qp.options, record.resends):
        qp.fail(Status.RETRY_EXC_ERR)
        return True
    if nack.reason == Reason.TRIMMED:
        qp.evs.skip_once(record.ev)
    lost = qp.queue.declare_lost(psn, Loss.NACKED)
    trimmed = nack.reason in (Reason.TRIMMED, Reason.TRIMMED_LASTHOP)
    qp.feed(Feedback(Cause.NACK, now, qp.inflight_for_feedback(), 0, lost, rtt, trimmed=trimmed))
    return True


def _ack(qp: RequestorQp, ack: Ack, psn: int) -> bool:
    window = qp.window
    is_ack = ack.syndrome >> 5 & 3 == 0
    if not window.is_unacked(psn):
        return is_ack and psn_diff(psn, window.next_psn) < 0
    if not is_ack:
        qp.fail(_NAK_STATUS.get(ack.syndrome, Status.BAD_RESP_ERR), psn)
        return True
    if window.is_outstanding(psn):
        qp.queue.advance(psn)
    window.acked_psn = psn
    qp.ack_retries, qp.solicit_ack = 0, False
    return True
