"""All that one client has on its device, and the calls that every kind of client makes."""

from __future__ import annotations

import errno
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from mrc_driver import (
    Completion,
    CompletionQueue,
    DriverError,
    EvProfile,
    MemoryRegion,
    QpAddress,
    QpOptions,
    QueuePair,
    State,
    registers,
)
from mrc_driver.events import Ip
from mrc_driver.served.line import Message
from mrc_sim.live.calls import Flag, Later, Refusal, Unsigned, call, own
from mrc_sim.live.station import Route, Station, World

_RESOLVE_S = 10


@dataclass(eq=False)
class HeldQp:
    qp: QueuePair
    posted_us: float | None = None
    """When its newest work was posted, until that is known to have ended."""
    attributes: Message = field(default_factory=dict)
    """A C program's, as `query_qp` gives them."""


@dataclass(eq=False)
class HeldCq:
    cq: CompletionQueue
    lent: bool
    """The client polls the ring itself."""
    channel: int = 0
    armed: bool = False


class Holdings:
    """`memory` is the client's /proc/self/mem, and `files` those that came with this request."""

    def __init__(self, world: World, station: Station, memory: int, files: list[int]) -> None:
        self.world, self.station, self.nic = world, station, station.nic
        self.files, self._memory = files, memory
        self.pds: dict[int, int] = {}
        self.mrs: dict[int, tuple[MemoryRegion, int]] = {}
        """By `l_key`, with the bus address."""
        self.cqs: dict[int, HeldCq] = {}
        self.qps: dict[int, HeldQp] = {}
        self.profiles: dict[int, EvProfile] = {}
        self.channels: dict[int, socket.socket] = {}

    def close(self) -> None:
        for number in list(self.qps):
            self.destroy_qp(number)
        for number in list(self.cqs):
            self.destroy_cq(number)
        for number in list(self.mrs):
            self.dereg_mr(number)
        for number in list(self.pds):
            self.dealloc_pd(number)
        for profile in self.profiles.values():
            self.nic.destroy_ev_profile(profile)
        for channel in self.channels.values():
            channel.close()
        os.close(self._memory)

    def qp(self, number: int, *, lent: bool) -> HeldQp:
        held = own(self.qps, "QP", number)
        if bool(held.attributes) != lent:
            raise DriverError(f"QP {number} was made for the other kind of client")
        return held

    def cq(self, number: int, *, lent: bool) -> HeldCq:
        held = own(self.cqs, "CQ", number)
        if held.lent != lent:
            raise DriverError(f"CQ {number} was made for the other kind of client")
        return held

    def add_qp(
        self, pd: int, cqs: tuple[HeldCq, HeldCq], options: QpOptions, sends: int, receives: int
    ) -> HeldQp:
        qp = self.nic.create_qp(
            cqs[0].cq,
            options,
            send_depth=sends,
            recv_depth=receives,
            recv_cq=cqs[1].cq,
            pd=own(self.pds, "PD", pd),
        )
        self.qps[qp.number] = HeldQp(qp)
        return self.qps[qp.number]

    def when_routed(self, peer: Ip, then: Callable[[Route], Message]) -> Later:
        deadline = time.monotonic() + _RESOLVE_S

        def ask() -> Message | None:
            if route := self.station.route(peer):
                return then(route)
            if time.monotonic() > deadline:
                raise Refusal(errno.EHOSTUNREACH, f"no next hop for {peer} in {_RESOLVE_S} s")
            return None

        return ask

    def connect(
        self, qp: QueuePair, peer: QpAddress, profile: EvProfile | None, receive_only: bool = False
    ) -> None:
        if (mtu := min(qp.options.mtu, peer.mtu)) > self.station.largest_mtu:
            raise DriverError(f"this device's MTU is {self.station.largest_mtu}, not {mtu}")
        qp.connect(peer, profile, receive_only=receive_only)
        self.station.on_connect(qp.number, peer)

    def posted(self, qp: QueuePair) -> None:
        self.qps[qp.number].posted_us = self.world.now_us

    def take(self, cq: CompletionQueue, limit: int | None = None) -> list[Completion]:
        completions = cq.poll(limit)
        for completion in completions:
            if peer := self.qps[completion.qp].qp.peer:
                self.station.on_completion(peer.ip, completion)
        return completions

    @property
    def connected(self) -> bool:
        return any(held.qp.state is State.RTS for held in self.qps.values())

    @property
    def working(self) -> bool:
        """An unsignalled request has no completion, so only silence shows that it has ended."""
        for held in self.qps.values():
            cq = held.qp.send_cq
            # Work that waits for room in its CQ needs the client, and not time.
            if held.posted_us is None or cq.unreleased >= cq.size:
                continue
            unfinished = held.qp.send_queue.unfinished
            if any(posted.signalled for posted in unfinished):
                return True
            if unfinished and not self.station.settled(held.qp, held.posted_us):
                return True
            held.posted_us = None
        return False

    @call()
    def query_links(self) -> Message:
        return {"links": self.nic.control.get(registers.LINK)}

    @call(errno.ENOMEM)
    def alloc_pd(self) -> Message:
        number = self.station.pds.take()
        self.pds[number] = number
        return {"pd": number}

    @call(errno.EBUSY)
    def dealloc_pd(self, pd: int) -> None:
        own(self.pds, "PD", pd)
        users = [region.pd for region, _ in self.mrs.values()]
        if pd in users or any(held.qp.pd == pd for held in self.qps.values()):
            raise DriverError(f"PD {pd} is in use; first destroy its QPs and regions")
        self.station.pds.give_back(self.pds.pop(pd))

    @call(errno.ENOMEM)
    def reg_mr(
        self, pd: int, address: Unsigned, length: Unsigned, iova: Unsigned, remote_write: Flag
    ) -> Message:
        own(self.pds, "PD", pd)
        if not 0 < length <= 1 << 40 or address + length > 1 << 62 or iova + length > 1 << 64:
            raise Refusal(errno.EINVAL, f"{length} bytes at {address:#x}: 1 byte to 1 TiB fit")
        memory, writable = self.station.memory, bool(remote_write)
        bus, pin = memory.map_process(self._memory, address, length, writable)
        try:
            region = self.nic.register_memory(
                bus, length, remote_write=writable, pd=pd, address=iova
            )
        except DriverError:
            memory.unmap(bus)
            raise
        self.mrs[region.l_key] = region, bus
        reply = {"l_key": region.l_key, "r_key": region.r_key}
        if pin:
            pages = {"pin_address": pin.address, "pin_length": pin.length, "pin_bus": pin.bus}
            reply |= {"file": pin.container, **pages}
        return reply

    @call(errno.EBUSY)
    def dereg_mr(self, l_key: int) -> None:
        region, bus = own(self.mrs, "region with the L_Key", l_key)
        self.nic.deregister_memory(region)
        self.station.memory.unmap(bus)
        del self.mrs[l_key]

    @call(errno.EBUSY)
    def destroy_cq(self, cq: int) -> None:
        self.nic.destroy_cq(own(self.cqs, "CQ", cq).cq)
        del self.cqs[cq]

    @call()
    def destroy_qp(self, qp: int) -> None:
        self.nic.destroy_qp(own(self.qps, "QP", qp).qp)
        del self.qps[qp]

    def take_socket(self) -> socket.socket:
        """The next file of the request, on which the server will send without waiting."""
        with suppress(IndexError, OSError):
            found = socket.socket(fileno=self.files[0])
            del self.files[0]
            if (found.family, found.type) == (socket.AF_UNIX, socket.SOCK_SEQPACKET):
                return found
            found.close()
        raise Refusal(errno.EINVAL, "this call needs one end of a SOCK_SEQPACKET pair")
