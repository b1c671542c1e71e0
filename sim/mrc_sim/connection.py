"""A connected pair of QPs, as traffic sees it, and MRC's on the driver."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from mrc_driver import Completion, Sge, Status
from mrc_driver.config import MAX_WIMM
from mrc_sim.buffers import Buffer
from mrc_sim.meter import FlowMeter, QpMeter
from mrc_sim.scenario import Flow

if TYPE_CHECKING:
    from mrc_sim.network import Network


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


class Connection(Protocol):
    number: int
    """The sender's QP."""

    def write(self, number: int, source: Buffer, target: Buffer, more: bool) -> None:
        """Post a message. Its number is the work request's id, and any immediate value.

        With `more`, another follows at once, and its doorbell may serve both.
        """


class MrcConnection:
    def __init__(self, network: Network, request: Request) -> None:
        self._request, flow = request, request.flow
        sender, receiver = network.hosts[flow.src], network.hosts[flow.dst]
        self._l_key = network.arena_regions[flow.src, False].l_key
        self._r_key = network.arena_regions[flow.dst, True].r_key
        self._immediate = flow.op == "write_imm"
        self._qp = sender.nic.create_qp(sender.cq, network.options, send_depth=request.depth)
        self.number = self._qp.number
        if self._immediate:
            stash_share = 1 << (receiver.nic.config.stash // request.sharers).bit_length() - 1
            self._peer = receiver.nic.create_qp(
                receiver.cq,
                replace(network.options, max_wimm=min(MAX_WIMM, stash_share)),
                send_depth=1,
                recv_depth=2 * request.depth,
                recv_cq=receiver.receive_cq,
            )
            for number in range(min(flow.count, self._peer.recv_depth)):
                self._peer.post_receive(number)
        else:
            self._peer = receiver.nic.create_qp(receiver.cq, network.options, send_depth=1)
        network.join(flow.src, self._qp, flow.dst, self._peer, shared=True)
        sender.listeners[self._qp.number] = request.sent
        receiver.listeners[self._peer.number] = self._received
        network.fabric.meter(flow.dst, self._peer.number, QpMeter(request.meter))

    def write(self, number: int, source: Buffer, target: Buffer, more: bool) -> None:
        self._qp.post_write(
            Sge(source.address, source.length, self._l_key),
            target.address,
            self._r_key,
            wr_id=number,
            immediate=number if self._immediate else None,
            more=more,
        )

    def _received(self, completion: Completion) -> None:
        self._request.received(completion)
        following = completion.wr_id + self._peer.recv_depth
        if completion.status is Status.SUCCESS and following < self._request.flow.count:
            self._peer.post_receive(following)
