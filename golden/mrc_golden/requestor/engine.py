"""The requestor: its queues of inputs, and one step for each kind of event."""

from __future__ import annotations

from collections import deque

from mrc_driver.commands import Op, QpState
from mrc_driver.config import FIRST_QP
from mrc_driver.rings import INDEX_MODULUS, WQE_BYTES, CqeKind, Status
from mrc_golden.completions import Completions
from mrc_golden.congestion.slot import Algorithm
from mrc_golden.requestor import responses
from mrc_golden.requestor.qp import RequestorQp
from mrc_golden.shared import Command, IllegalStep, Shared, from_peer
from mrc_golden.wire.packets import ENDPOINT_QP, Endpoint, Packet

COMMANDS = (Op.START_REQUESTOR, Op.FAIL_QP, Op.RESET_QP)


class Requestor:
    """The requestor halves of all QPs, and the inputs that wait for them.

    A step that takes an input returns the context that it concerned, if any. The steps that a QP
    takes by itself are `fetch` and `complete` here, and those in `sending` and `timers`.
    """

    new_qp = RequestorQp

    def __init__(self, shared: Shared, completions: Completions, algorithm: Algorithm) -> None:
        self._shared, self._completions, self._algorithm = shared, completions, algorithm
        self.qps: dict[int, RequestorQp] = {}
        self.commands: deque[Command] = deque()
        self.doorbells: deque[dict[str, int]] = deque()
        self.responses: list[deque[Packet]] = [deque() for _ in range(shared.config.planes)]
        self.windows: deque[tuple[int, int]] = deque()
        self.read_faults: list[deque[Packet]] = [deque() for _ in range(shared.config.planes)]
        self.fetches: deque[RequestorQp] = deque()
        self.ring_data: deque[bytes | None] = deque()
        """Answers to `read_ring`, in order; None for an AXI error."""

    def qp(self, context: int) -> RequestorQp:
        if context not in self.qps:
            self.qps[context] = self.new_qp(self._shared, self._completions, self.windows, context)
        return self.qps[context]

    def bad_evs(self, context: int, row: int) -> int:
        """The mask of a row's ASSUMED_BAD EVs, which the QP's replies avoid too."""
        qp = self.qp(context)
        return qp.evs.rows[row].bad

    def command(self, now: int) -> int:
        op, context, argument = self.commands.popleft()
        qp = self.qp(context)
        if op is Op.RESET_QP:
            qp.state = QpState.RESET
            del self.qps[context]
        elif op is Op.FAIL_QP:
            qp.fail(Status.WR_FLUSH_ERR, tell_responder=False)
        elif qp.state is QpState.RESET:
            qp.start(argument, self._algorithm(), now)
        return context

    def window(self) -> int:
        """Take a new congestion window from congestion control."""
        context, cwnd = self.windows.popleft()
        if self.qp(context).state is QpState.RUNNING:
            self.qp(context).set_window(cwnd)
        return context

    def note(self, now: int) -> int:
        """Take the responder's news that its half of a QP has failed, or is receiving writes."""
        context, failed = self._shared.notes.popleft()
        qp = self.qp(context)
        if failed:
            qp.fail(Status.WR_FLUSH_ERR, tell_responder=False)
        elif qp.state is QpState.RUNNING:
            qp.rounds.receiving = True
            qp.plan_round(now)
        return context

    def read_fault(self, plane: int) -> int:
        """Take a packet whose payload could not be read. 6.2.4: a local error, as in RC."""
        packet = self.read_faults[plane].popleft()
        qp = self.qp(packet.source_qp - FIRST_QP)
        self._shared.counters["read_faults"] += 1
        if qp.window.is_unacked(packet.psn):
            qp.fail(Status.LOC_PROT_ERR, packet.psn)
        return qp.context

    def response(self, plane: int, now: int) -> int | None:
        """Take a SACK, a NACK, a transport ACK or an endpoint response."""
        shared, packet = self._shared, self.responses[plane].popleft()
        context = packet.dest_qp - FIRST_QP
        # 7.3: an endpoint response comes to QP 2, with the request's id in PSN[15:0].
        # 6.5.2: the requestor works out the round trip.
        if isinstance(packet.header, Endpoint) and packet.dest_qp == ENDPOINT_QP:
            self._completions.event(
                CqeKind.ENDPOINT_REPLY,
                status=packet.route.ipv6,
                address=packet.route.source_ip,
                index=packet.psn & 0xFFFF,
                length=packet.header.op,
                value=now - (packet.tx_timestamp or 0) & 0xFFFF,
            )
            return None
        if not 0 <= context < shared.config.qps:
            shared.counters["drop_response_qp"] += 1
            return None
        qp = self.qp(context)
        if qp.state is not QpState.RUNNING or isinstance(packet.header, Endpoint):
            shared.counters["drop_response_qp"] += 1
        elif not from_peer(qp.path, packet):
            shared.counters["drop_response_source"] += 1
        else:
            responses.take(qp, packet, plane, now)
        return context

    def doorbell(self) -> int:
        doorbell = self.doorbells.popleft()
        qp = self.qp(doorbell["queue"])
        if qp.state is not QpState.RESET:
            qp.work.posted = doorbell["index"]
        return qp.context

    def fetch(self, qp: RequestorQp) -> None:
        """Start to read the next work request from the host's ring."""
        work, options = qp.work, qp.options
        if work.fetched == work.posted:
            raise IllegalStep("it fetched a work request that was not posted")
        slot = work.fetched % (1 << options.sq_log_size)
        work.fetched = (work.fetched + 1) % INDEX_MODULUS
        self.fetches.append(qp)
        self._shared.out.read_ring((options.sq_base & ~63) + slot * WQE_BYTES)

    def wqe(self, now: int) -> int:
        """Take the work request that the oldest `fetch` has read."""
        entry, qp = self.ring_data.popleft(), self.fetches.popleft()
        if qp.state is not QpState.RESET:
            qp.work.add(self._shared, qp.path, qp.options.max_wimm, entry)
            if qp.state is QpState.RUNNING and qp.paths_in_doubt:
                qp.plan_round(now)
        return qp.context

    def outcome(self, qp: RequestorQp) -> Status | None:
        """How the oldest work request ends, if that is known."""
        work, window = qp.work, qp.window
        if work.sent:
            last_psn = work.sent[0].last_psn
            # 7.2.1: only a transport ACK shows success. A SACK shows no more than arrival.
            if not window.is_unacked(last_psn):
                return Status.SUCCESS
            if qp.state is not QpState.ERROR:
                return None
            # Policy: the request that holds the faulty PSN gets the error. Earlier ones without an
            # ACK are flushed, since packets arrive in any order.
            holds_error = window.age(qp.error_psn) >= window.age(last_psn)
            return qp.error if holds_error else Status.WR_FLUSH_ERR
        if not work.unsent:
            return None
        return qp.error if qp.state is QpState.ERROR else work.unsent[0].status or None

    def can_complete(self, qp: RequestorQp) -> bool:
        """Whether `complete` may run. Policy: it waits for room, so a full ring fails no QP."""
        status = self.outcome(qp)
        if status is None:
            return False
        needs_entry = qp.state is QpState.ERROR if status else qp.work.sent[0].signalled
        return not needs_entry or self._completions.has_room(qp.options.cq)

    def complete(self, qp: RequestorQp) -> None:
        """Complete the oldest work request. 6.2.1: requests complete in the order of posting."""
        status, work = self.outcome(qp), qp.work
        if status is None:
            raise IllegalStep("it completed a work request that has no transport ACK")
        if not self.can_complete(qp):
            raise IllegalStep("it completed a work request into a full ring")
        if status and qp.state is QpState.RUNNING:
            return qp.fail(status)
        message = (work.sent or work.unsent).popleft()
        if status or message.signalled:
            cq = qp.options.cq
            self._completions.post(
                cq, CqeKind.SEND, qp.context, status=status, index=work.completed
            )
        work.completed = (work.completed + 1) % INDEX_MODULUS
        if not status:
            qp.wimm -= message.immediate
        elif status is qp.error:
            qp.error = Status.WR_FLUSH_ERR
        return None
