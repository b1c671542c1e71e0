"""The responder: the steps that commands, doorbells, errors and requests cause."""

from __future__ import annotations

from collections import defaultdict, deque

from mrc_driver.commands import Op, QpState
from mrc_driver.config import FIRST_QP
from mrc_golden.responder.commit import Commit, Kind, Pending
from mrc_golden.responder.request import Request, ResponderQp
from mrc_golden.responder.sack_bitmap import SackBitmap
from mrc_golden.responder.stash import Stash
from mrc_golden.serial import PSN_MASK
from mrc_golden.shared import Command, Shared, from_peer
from mrc_golden.wire.packets import (
    ENDPOINT_QP,
    Opcode,
    Packet,
)

COMMANDS = (Op.SET_MR, Op.START_RESPONDER, Op.FAIL_QP, Op.RESET_QP, Op.SEND_ENDPOINT)


class Responder:
    """The responder halves of all QPs, and the inputs that wait for them.

    Each public method is one step, and returns the context that it concerned, if any.
    """

    new_request, new_stash = Request, Stash

    def __init__(self, shared: Shared, commit: Commit) -> None:
        self._shared, self._commit = shared, commit
        self._options = shared.tables[Op.SET_RESPONDER]
        self.qps: defaultdict[int, ResponderQp] = defaultdict(ResponderQp)
        self.commands: deque[Command] = deque()
        self.doorbells: deque[dict[str, int]] = deque()
        self.requests: list[deque[Packet]] = [deque() for _ in range(shared.config.planes)]

    def command(self) -> int | None:
        op, context, argument = self.commands.popleft()
        if op is Op.SEND_ENDPOINT:
            plane = argument.ev % self._shared.config.evs // self._shared.config.evs_per_plane
            self._commit.queue.append(Pending(Kind.ENDPOINT_SEND, 0, plane=plane, options=argument))
        elif op is Op.START_RESPONDER and self.qps[context].state is QpState.RESET:
            # 7.5: cack_psn and max_rcv_psn start one before the first PSN.
            bitmap = SackBitmap(argument.psn - 1 & PSN_MASK, argument.msn - 1 & PSN_MASK)
            stash = self.new_stash(argument.msn & 0xFFFF)
            self.qps[context] = ResponderQp(QpState.RUNNING, bitmap, stash)
        elif op is Op.FAIL_QP:
            self._fail(context)
        elif op is Op.RESET_QP:
            self.qps[context] = ResponderQp()
        self._commit.queue.append(Pending(Kind.RESET if op is Op.RESET_QP else Kind.FENCE, context))
        return None if op in (Op.SET_MR, Op.SEND_ENDPOINT) else context

    def requestor_error(self) -> int:
        context = self._shared.requestor_errors.popleft()
        self._fail(context)
        return context

    def commit_error(self) -> int:
        context = self._commit.errors.popleft()
        if self._fail(context):
            self._shared.notes.append((context, True))
        return context

    def doorbell(self) -> int:
        doorbell = self.doorbells.popleft()
        qp = self.qps[doorbell["queue"]]
        if qp.state is QpState.RUNNING:
            qp.stash.posted = doorbell["index"]
        return doorbell["queue"]

    def request(self, plane: int, now: int) -> int | None:
        shared, packet = self._shared, self.requests[plane].popleft()
        context = packet.dest_qp - FIRST_QP
        # 7.3: an endpoint request comes to QP 2, and needs no connection.
        if packet.dest_qp == ENDPOINT_QP and packet.opcode == Opcode.ENDPOINT_REQUEST:
            self._commit.queue.append(Pending(Kind.ENDPOINT_ANSWER, 0, now, plane, packet))
            return None
        if not 0 <= context < shared.config.qps:
            shared.counters["drop_request_qp"] += 1
            return None
        if self.qps[context].state is not QpState.RUNNING:
            shared.counters["drop_request_qp"] += 1
        elif not from_peer(shared.paths[context], packet):
            shared.counters["drop_request_source"] += 1
        else:
            qp = self.qps[context]
            self.new_request(shared, self._commit, qp, context, packet, plane, now).answer()
        return context

    def _fail(self, context: int) -> bool:
        return self.qps[context].fail(context, self._options[context], self._commit)
