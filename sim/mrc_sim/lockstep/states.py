"""The model's QP state, in the fields of the trace ports."""

from mrc_golden.requestor.qp import RequestorQp
from mrc_golden.responder.request import ResponderQp


def requestor_state(qp: RequestorQp) -> dict[str, int]:
    return {
        "state": int(qp.state),
        "next_psn": qp.window.next_psn,
        "cack_psn": qp.window.cack_psn,
        "acked_psn": qp.window.acked_psn,
        "scan_psn": qp.queue.scan_psn,
        "mpr": qp.window.mpr,
        "cwnd": qp.cwnd,
        "inflight": qp.queue.inflight & 0xFFFFFFFF,
        "resend_pending": int(bool(qp.queue.queued)),
        "timer_armed": int(qp.timer_at is not None),
        "timer_at": qp.timer_at or 0,
        "fetched": qp.work.fetched,
        "completed": qp.work.completed,
        "wimm": qp.wimm,
        "evs_bad": qp.evs.bad_count,
        "empty_planes": qp.evs.empty_planes,
        "rtt_peak": qp.rtt.peak,
    }


def responder_state(qp: ResponderQp) -> dict[str, int]:
    return {
        "state": int(qp.state),
        "cack_psn": qp.bitmap.cack_psn,
        "max_rcv": qp.bitmap.max_rcv,
        "low": qp.bitmap.low,
        "ooo_count": qp.bitmap.ooo_count,
        "trigger_cnt": qp.trigger_cnt,
        "rcvd_bytes": qp.rcvd_bytes,
        "msn": qp.bitmap.msn,
        "rqmsn": qp.stash.rqmsn,
        "ack_wanted": int(qp.ack_wanted),
    }
