"""What holds each QP of a NIC back, read from the model after each of the QP's steps."""

from __future__ import annotations

from collections.abc import Callable

from mrc_driver.commands import QpState
from mrc_driver.config import MPR_UNIT
from mrc_golden.requestor.qp import RequestorQp
from mrc_golden.serial import PSN_MASK

CAUSES = ("port", "cwnd", "mpr", "wimm", "host", "recovery")
PORT, CWND, MPR, WIMM, HOST, RECOVERY = range(len(CAUSES))
_NO_WORK, _ENDED = len(CAUSES), len(CAUSES) + 1


def cause_of(qp: RequestorQp) -> int:
    """Why the QP is not sending its next new packet right now."""
    if qp.state is not QpState.RUNNING:
        return _ENDED
    queue, window, work = qp.queue, qp.window, qp.work
    if queue.queued or qp.unanswered or qp.solicit_ack:
        return RECOVERY
    if not work.unsent:
        if work.posted - work.completed & 0xFFFF == len(work.sent):
            cause = _NO_WORK
        else:
            cause = WIMM if 0 < qp.options.max_wimm <= qp.wimm else HOST
    elif window.next_psn - window.cack_psn & PSN_MASK > window.mpr * MPR_UNIT:
        cause = MPR
    elif qp.cwnd <= queue.inflight or qp.pacer.until is not None:
        return CWND
    elif qp.wimm < qp.options.max_wimm or not qp.wimm:
        return PORT
    elif (message := work.unsent[0]).immediate and window.next_psn == message.first_psn:
        cause = WIMM
    else:
        return PORT
    # These wait for the oldest packet. If that one was lost, the loss is the cause.
    oldest = queue.records.get(window.cack_psn + 1 & PSN_MASK)
    return RECOVERY if oldest and oldest.resends else cause


class _Account:
    __slots__ = ("cause", "since", "times")

    def __init__(self, cause: int, now: int) -> None:
        self.cause, self.since, self.times = cause, now, [0] * (_ENDED + 1)


class Limits:
    """`clock` may count in any unit. A lane reads at most `lane_bytes` of host memory ahead."""

    def __init__(self, clock: Callable[[], int], lane_bytes: int) -> None:
        self._clock, self.lane_bytes = clock, lane_bytes
        self._accounts: dict[int, _Account] = {}

    def note(self, qp: RequestorQp) -> None:
        cause, account = cause_of(qp), self._accounts.get(qp.context)
        if account is None:
            if cause < _NO_WORK:
                self._accounts[qp.context] = _Account(cause, self._clock())
        elif cause != account.cause:
            now, before = self._clock(), account.cause
            # A wait that ends in finding a loss, or in giving up, was a wait for that packet.
            if cause in (RECOVERY, _ENDED) and before not in (PORT, HOST, _ENDED):
                before = RECOVERY
            elif before == _NO_WORK:
                before = HOST
            account.times[before] += now - account.since
            account.cause, account.since = cause, now

    def times(self, context: int) -> list[int]:
        """By cause. The wait for the last acknowledgement is left out: nothing is held then."""
        if (account := self._accounts.get(context)) is None:
            return [0] * len(CAUSES)
        times = list(account.times)
        times[account.cause] += self._clock() - account.since
        return times[: len(CAUSES)]
