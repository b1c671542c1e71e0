"""The calls of a C program, which works the rings itself. The driver follows it in them."""

from __future__ import annotations

import errno
import socket
from itertools import count
from typing import Annotated, Any

from pydantic import Field

from mrc_driver import DriverError, PortsChanged, QpFailed, State, Status
from mrc_driver.events import Event
from mrc_driver.memfd import forbid_writers
from mrc_driver.rings import INDEX_MODULUS, MAX_RING
from mrc_driver.served.line import Message, encode
from mrc_sim.live import qp_attributes
from mrc_sim.live.calls import Flag, Refusal, Reply, call, own
from mrc_sim.live.holdings import HeldCq, HeldQp, Holdings

_Depth = Annotated[int, Field(ge=0, le=MAX_RING)]
_Index = Annotated[int, Field(ge=0, lt=INDEX_MODULUS)]


def _offer(to: socket.socket, message: Message) -> bool:
    """False if the client has not read the earlier ones, or has closed its end."""
    try:
        return bool(to.send(encode(message), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL))
    except OSError:
        return False


class RingCalls:
    def __init__(self, held: Holdings) -> None:
        self._held = held
        self._events = held.take_socket() if held.files else None
        self._channel_numbers = count(1)

    def close(self) -> None:
        if self._events:
            self._events.close()

    def hear(self, event: Event, ports_before: frozenset[int]) -> None:
        if isinstance(event, QpFailed):
            self._tell_failure(event.qp, event.status)
        elif isinstance(event, PortsChanged) and event.peer is None and self._events:
            for port in sorted(event.ports ^ ports_before):
                _offer(self._events, {"event": "port", "port": port, "up": port in event.ports})

    def _tell_failure(self, qp: int, status: Status) -> None:
        attributes = self._held.qps[qp].attributes
        # A program that moved its QP to ERR knows of it.
        if self._events and attributes.get("state") in ("RTR", "RTS"):
            attributes["state"] = "ERR"
            _offer(self._events, {"event": "qp_failed", "qp": qp, "status": int(status)})

    def tend(self) -> None:
        held = self._held
        for number, ring in held.cqs.items():
            if not ring.lent:
                continue
            for completion in held.take(ring.cq):
                # Before RTS there is no requestor, which is what reports a failure.
                if completion.status and not held.qps[completion.qp].attributes["sending"]:
                    self._tell_failure(completion.qp, completion.status)
            if ring.armed and ring.cq.unreleased:
                ring.armed = not _offer(held.channels[ring.channel], {"cq": number})

    def _qp(self, number: int) -> HeldQp:
        return self._held.qp(number, lent=True)

    @call(errno.ENOMEM)
    def create_channel(self) -> Message:
        held = self._held
        if len(held.channels) == held.nic.config.cqs:
            raise DriverError(f"a client has at most {held.nic.config.cqs} completion channels")
        channel, number = held.take_socket(), next(self._channel_numbers)
        held.channels[number] = channel
        return {"channel": number}

    @call(errno.EBUSY)
    def destroy_channel(self, channel: int) -> None:
        own(self._held.channels, "channel", channel)
        if any(cq.channel == channel for cq in self._held.cqs.values()):
            raise DriverError(f"channel {channel} is in use; first destroy its CQs")
        self._held.channels.pop(channel).close()

    @call(errno.ENOMEM)
    def create_cq(self, size: Annotated[int, Field(ge=1, le=MAX_RING)], channel: int) -> Message:
        held = self._held
        if channel:
            own(held.channels, "channel", channel)
        # Always the largest: the ring must hold all that its QPs can post, and verbs programs
        # size it for what they leave unpolled. Pages that are never written cost nothing.
        cq = held.nic.create_cq(MAX_RING)
        held.cqs[cq.number] = HeldCq(cq, lent=True, channel=channel)
        forbid_writers(file := held.station.memory.file_of(cq.address))
        return {"cq": cq.number, "size": cq.size, "index": cq.lend(), "file": file}

    @call(errno.ENOMEM)
    def create_qp(
        self, pd: int, send_cq: int, recv_cq: int, send_depth: _Depth, recv_depth: _Depth
    ) -> Message:
        held = self._held
        cqs = held.cq(send_cq, lent=True), held.cq(recv_cq, lent=True)
        options = qp_attributes.first_options(held.station, recv_depth)
        made = held.add_qp(pd, cqs, options, max(1, send_depth), recv_depth)
        made.attributes = qp_attributes.defaults(held.station, recv_depth)
        file = held.station.memory.file_of(made.qp.send_queue.address)
        reply = {"qp": made.qp.number, "send_depth": made.qp.send_depth, "file": file}
        return reply | qp_attributes.position(made.qp)

    @call()
    def modify_qp(self, qp: int, **changes: Any) -> Reply:
        return qp_attributes.modify(self._held, self._qp(qp), changes)

    @call()
    def query_qp(self, qp: int) -> Message:
        held = self._qp(qp)
        return held.attributes | ({"state": "ERR"} if held.qp.state is State.ERROR else {})

    @call(answered=False)
    def ring_sq(self, qp: int, index: _Index) -> None:
        held = self._qp(qp)
        if held.attributes["state"] == "ERR":
            if not held.qp.peer:
                return
            qp_attributes.start_sending(held, held.attributes)
        if not held.attributes["sending"]:
            raise Refusal(errno.EINVAL, f"QP {qp} is not in RTS")
        held.qp.adopt(index)
        self._held.posted(held.qp)

    @call()
    def ring_rq(self, qp: int, count: _Depth) -> None:
        held = self._qp(qp)
        if held.attributes["state"] == "ERR" and not held.qp.peer:
            return
        for left in reversed(range(count)):
            held.qp.post_receive(more=bool(left))

    @call(answered=False)
    def ring_cq(self, cq: int, index: _Index, arm: Flag = False) -> None:
        ring = self._held.cq(cq, lent=True)
        ring.cq.release(index)
        ring.armed |= bool(arm and ring.channel)
