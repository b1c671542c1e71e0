"""How revision 1 of the NIC differed from revision 2, so that its traces can still be judged.

It had no pacing, no balance between planes and no waits that follow the RTT. It believed every
echoed timestamp, and held every loss against its EV. It checked less of each request, relied on
the first RQMSN, and answered endpoint requests with no SRv6 header and no service time.
"""

from __future__ import annotations

from collections.abc import Mapping

from mrc_driver import registers
from mrc_driver.commands import ARGUMENTS, Op
from mrc_driver.verdict import Verdict
from mrc_golden import revision2
from mrc_golden.congestion.slot import Cause, Feedback
from mrc_golden.requestor import (
    engine,
    ev_selection,
    plane_balance,
    probe_rounds,
    qp,
    retransmission_queue,
    round_trip,
)
from mrc_golden.requestor.retransmission_queue import Loss
from mrc_golden.requestor.round_trip import Sample
from mrc_golden.responder import commit, endpoints, request, stash
from mrc_golden.responder import engine as responder
from mrc_golden.serial import TIME_MASK, psn_diff, stamp_diff
from mrc_golden.shared import Entry
from mrc_golden.wire import decode
from mrc_golden.wire.packets import Packet

_FIRST_LATER_FIELD = {
    Op.SET_EV_ROW: "reuse",
    Op.SET_CC: "least_cwnd",
    Op.SET_PATH: "has_peer_sid",
    Op.SET_REQUESTOR: "follow_rtt",
    Op.SEND_ENDPOINT: "has_peer_sid",
}
_LATER_REGISTERS = (registers.CONTROL_P_KEY.offset, registers.RESTART_TIMER.offset)
_LAST_INNER_IP_AT = 82  # after a VLAN tag and an SRH of one segment


class _RoundTrip(round_trip.RoundTrip):
    def sample(self, now: int, echo: int, sent: int | None) -> Sample | None:
        rtt = stamp_diff(now, echo)
        return Sample(rtt, sound=True) if rtt >= 0 else None

    def overtaken(self) -> None:
        pass

    def reordering(self, options: Entry, sample: Sample | None, probe: bool, cramped: bool) -> int:
        return min(super().reordering(options, sample, probe, cramped), 0x3FFF)

    def probe_wait(self, options: Entry) -> int:
        return int(options.probe_interval)


class _Queue(retransmission_queue.RetransmissionQueue):
    @staticmethod
    def _before(sent: int, horizon: int) -> bool:
        return stamp_diff(sent, horizon) < 0


class _Planes(plane_balance.PlaneBalance):
    """It counted strikes, but only to let the EVs of a silent plane all go bad."""

    def strike(self, plane: int) -> None:
        self.strikes[plane] = min(self.strikes[plane] + 1, plane_balance.SILENT)

    def queue_long(self, plane: int) -> None:
        pass


class _Evs(ev_selection.EvSelection):
    planes: _Planes

    def _row_may_shrink(self, number: int) -> bool:
        silent = self.planes.strikes[number // self._rows_per_plane] == plane_balance.SILENT
        return silent or super()._row_may_shrink(number)


class _Rounds(probe_rounds.ProbeRounds):
    def end(self, now: int, wait: int, again: bool) -> None:
        self.fruitless = 0
        super().end(now, wait, again)


class _Qp(qp.RequestorQp):
    def make_parts(self) -> None:
        self.queue, self.rtt, self.rounds = _Queue(self.window), _RoundTrip(), _Rounds()
        self.evs = evs = _Evs(self.shared, self.context)
        self.planes = evs.planes = _Planes(self.shared.config.planes)

    def set_window(self, cwnd: int) -> None:
        self.cwnd = cwnd

    def is_stale(self, cack_psn: int) -> bool:
        return psn_diff(cack_psn, self.window.next_psn) >= 0

    @property
    def has_backlog(self) -> bool:
        return False

    def blames_path(self, loss: Loss, plane: int) -> bool:
        return True

    def wrote(self, now: int) -> None:
        self.sent_at, self.unblocked = now, False
        self.tail_at = now + self.options.tail_probe & TIME_MASK

    def tail_expired(self) -> None:
        self.tail_at, self.tail_due = None, self.window.unacked > 0

    def feed(self, feedback: Feedback) -> None:
        feedback.short &= feedback.cause is not Cause.NACK
        super().feed(feedback)


class _Requestor(engine.Requestor):
    new_qp = _Qp


class _Stash(stash.Stash):
    def span_with(self, rqmsn: int) -> int:
        return (rqmsn - self.rqmsn & 0xFFFF) + 1

    def put(self, rqmsn: int, immediate: stash.Immediate) -> None:
        self.held[rqmsn] = immediate


class _Request(request.Request):
    def _probe(self) -> None:
        if self._packet.lost_payload:
            self._shared.counters["drop_trimmed"] += 1
        else:
            super()._probe()

    def _duplicate(self) -> None:
        if not self._packet.lost_payload:
            super()._duplicate()

    def _within(self, dma_length: int, is_of_the_message: bool) -> bool:
        return is_of_the_message or not self._options.check_length


class _Responder(responder.Responder):
    new_request, new_stash = _Request, _Stash


class _Endpoints(endpoints.Endpoints):
    def answer(self, request: Packet, plane: int, service_time: int) -> Packet:
        return super().answer(request, plane, 0)


class _Commit(commit.Commit):
    new_endpoints = _Endpoints


class Model(revision2.Model):
    revision = 0
    """It had no such register, so that reads as 0."""
    new_requestor, new_responder, new_commit = _Requestor, _Responder, _Commit

    @staticmethod
    def decode(frame: bytes, settings: Mapping[str, int]) -> tuple[Verdict, Packet | None]:
        found = decode.locate(frame, settings)
        if isinstance(found, Verdict):
            return found, None
        if found.ip_at > _LAST_INNER_IP_AT:
            return Verdict.FOREIGN, None
        verdict, packet = decode.read(frame, found, settings)
        if packet and packet.lost_payload:
            if len(frame) < found.udp_at + 28:
                return Verdict.MALFORMED, None
            packet.tsr &= packet.tx_timestamp is not None
        return verdict, packet

    def write32(self, offset: int, value: int) -> None:
        op = registers.COMMAND_WORD.unpack(value)["op"] if offset == registers.COMMAND.offset else 0
        if offset not in _LATER_REGISTERS and op != Op.SET_PEER:
            super().write32(offset, value)

    def argument(self, op: Op, mailbox: int) -> Entry:
        if op in _FIRST_LATER_FIELD:
            mailbox %= 1 << ARGUMENTS[op].fields[_FIRST_LATER_FIELD[op]].offset
        return super().argument(op, mailbox)
