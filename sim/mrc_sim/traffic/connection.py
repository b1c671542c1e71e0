"""A connected pair of QPs, as traffic sees it, and MRC's on the driver."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from mrc_driver import Completion, NicConfig, QpOptions, Sge, Status
from mrc_driver.config import MAX_WIMM
from mrc_sim.hosts.host import Host
from mrc_sim.scenario import Flow
from mrc_sim.traffic.buffers import Buffer
from mrc_sim.traffic.meter import FlowMeter


@dataclass(frozen=True)
class Request:
    """What a connection is wanted for."""

    flow: Flow
    depth: int
    """Messages outstanding at most."""
    sharers: int
    """QPs at the busier of the two hosts."""
    meter: FlowMeter
    sent: Callable[[Completion], None]
    received: Callable[[Completion], None]


def wimm_share(config: NicConfig, sharers: int) -> int:
    """The `max_wimm` of each of that many QPs."""
    return min(MAX_WIMM, 1 << (config.stash // sharers).bit_length() - 1)


class Connection(Protocol):
    number: int
    """The sender's QP."""

    def write(self, number: int, source: Buffer, target: Buffer, more: bool) -> None:
        """Post a message. Its number is the work request's id, and any immediate value.

        With `more`, another follows at once, and its doorbell may serve both.
        """


class MrcConnection:
    """The sender's `qp` and the receiver's `peer`, which the network then joins."""

    def __init__(
        self,
        request: Request,
        sender: Host,
        receiver: Host,
        options: QpOptions,
        l_key: int,
        r_key: int,
    ) -> None:
        self._request, flow = request, request.flow
        self._l_key, self._r_key = l_key, r_key
        self._immediate = flow.op == "write_imm"
        self.qp = sender.nic.create_qp(sender.cq, options, send_depth=request.depth)
        self.number = self.qp.number
        if self._immediate:
            self.peer = receiver.nic.create_qp(
                receiver.cq,
                replace(options, max_wimm=wimm_share(receiver.nic.config, request.sharers)),
                send_depth=1,
                recv_depth=2 * request.depth,
                recv_cq=receiver.receive_cq,
            )
            for number in range(min(flow.count, self.peer.recv_depth)):
                self.peer.post_receive(number)
        else:
            self.peer = receiver.nic.create_qp(receiver.cq, options, send_depth=1)
        sender.listeners[self.qp.number] = request.sent
        receiver.listeners[self.peer.number] = self._received

    def write(self, number: int, source: Buffer, target: Buffer, more: bool) -> None:
        self.qp.post_write(
            Sge(source.address, source.length, self._l_key),
            target.address,
            self._r_key,
            wr_id=number,
            immediate=number if self._immediate else None,
            more=more,
        )

    def _received(self, completion: Completion) -> None:
        self._request.received(completion)
        following = completion.wr_id + self.peer.recv_depth
        if completion.status is Status.SUCCESS and following < self._request.flow.count:
            self.peer.post_receive(following)
