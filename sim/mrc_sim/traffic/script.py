"""Scripted traffic: a network that a test drives step by step, whatever its NICs are."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from mrc_driver import Completion, CompletionOp, CompletionQueue, QueuePair, Sge, Status
from mrc_sim import outputs
from mrc_sim.captures.writer import Capture
from mrc_sim.engines.engine import Engine
from mrc_sim.fabric import Packet
from mrc_sim.hosts.host import Host
from mrc_sim.scenario import defaults
from mrc_sim.traffic.buffers import Arena, Buffer, Pattern
from mrc_sim.traffic.network import Network

ARENA_BYTES = 256 << 20
"""Per host, for the messages of one script. Only the pages that are written cost memory."""


@dataclass(eq=False)
class End:
    """One end of a connection."""

    host: Host
    qp: QueuePair
    peer: End = field(init=False, repr=False)
    completions: list[Completion] = field(default_factory=list, repr=False)
    """All of this QP's so far, receives included."""
    waiting: deque[Message] = field(default_factory=deque, repr=False)


@dataclass(eq=False)
class Message:
    """A source full of seeded bytes and an empty target. Change any field before `post`."""

    end: End
    number: int
    source: Buffer
    target: Buffer
    sges: list[Sge]
    remote_address: int
    r_key: int
    signalled: bool = True
    status: Status | None = None
    """None until it has completed."""
    checked: bool = True
    """Clear this if the test itself changes the source or the target."""

    def post(self, immediate: int | None = None) -> Message:
        self.end.qp.post_write(
            self.sges,
            self.remote_address,
            self.r_key,
            wr_id=self.number,
            immediate=immediate,
            signalled=self.signalled,
        )
        self.end.waiting.append(self)
        return self

    @property
    def untouched(self) -> bool:
        """Whether not one byte of the target has been written."""
        return not any(self.target.read())

    def check(self) -> None:
        if self.status is Status.SUCCESS:
            wrong = self.target.difference_from(self.source)
        else:
            wrong = self.target.damaged_guard()
        if wrong and self.checked:
            raise AssertionError(f"message {self.number} of {self.source.length} bytes: {wrong}")


class Script(Network):
    """Every host of the fabric is open. Checked without being asked: lockstep; that messages
    complete once and in order; and their data and guard bytes, at completion and at the end."""

    def __init__(self, engine: Engine, capture: Capture | None = None) -> None:
        super().__init__(engine, capture)
        self.frames: list[Packet] = []
        """Every frame that a NIC has sent, as it was sent."""
        self.messages: list[Message] = []
        self._pattern = Pattern(self.scenario.seed)
        self.fabric.hooks.append(lambda packet: self.frames.append(copy(packet)))
        self.open_hosts(range(self.scenario.fabric.hosts))
        self._arenas = {n: Arena(host.memory, ARENA_BYTES) for n, host in self.hosts.items()}
        self.regions = {
            n: self.hosts[n].nic.register_memory(arena.address, arena.length, remote_write=True)
            for n, arena in self._arenas.items()
        }
        """Per host, the one that holds its messages."""
        self.start()

    def connect(
        self,
        a: int = 0,
        b: int = 1,
        *,
        send_depth: int = 256,
        recv_depth: int = 0,
        cq: CompletionQueue | None = None,
        pd: int = 0,
        **options: Any,
    ) -> tuple[End, End]:
        """A new connection. `options` replace fields of `QpOptions` at both ends.

        `cq` is for the first end. One from `host.nic.create_cq` is polled only by the test, which
        passes what it gets to `host.deliver`.
        """
        chosen = replace(self.options, **options)
        ends = []
        for host, own_cq in ((self.hosts[a], cq), (self.hosts[b], None)):
            qp = host.nic.create_qp(
                own_cq or host.cq, chosen, send_depth=send_depth, recv_depth=recv_depth, pd=pd
            )
            ends.append(end := End(host, qp))
            host.listeners[qp.number] = partial(self._completed, end)
        first, second = ends
        first.peer, second.peer = second, first
        self.join(a, first.qp, b, second.qp)
        return first, second

    def message(self, end: End, length: int, src_offset: int = 0, dst_offset: int = 0) -> Message:
        """A write from `end` to its peer, not yet posted. Offsets are from a 4 KiB boundary."""
        src, dst = end.host.index, end.peer.host.index
        source = self._arenas[src].take(length, src_offset)
        target = self._arenas[dst].take(length, dst_offset)
        self._pattern.fill(source.memory, source.address, length)
        target.clear()
        sges, r_key = (
            [Sge(source.address, length, self.regions[src].l_key)],
            self.regions[dst].r_key,
        )
        message = Message(end, len(self.messages), source, target, sges, target.address, r_key)
        self.messages.append(message)
        return message

    def write(self, end: End, length: int, src_offset: int = 0, dst_offset: int = 0) -> Message:
        """Make a message and post it, waiting first if the send queue is full."""
        if not end.qp.send_room:
            self.run_until(lambda: end.qp.send_room)
        return self.message(end, length, src_offset, dst_offset).post()

    def drop(self, when: Callable[[Packet], object], times: int | None = 1) -> list[Packet]:
        """Drop the next frames that match, or all with `times=None`. The list fills with them."""
        dropped: list[Packet] = []

        def hook(packet: Packet) -> None:
            if len(dropped) != times and not packet.dropped and when(packet):
                packet.drop()
                dropped.append(packet)

        self.fabric.hooks.append(hook)
        return dropped

    def run_for(self, us: float) -> None:
        self.advance(lambda: False, us)

    def run_until(self, done: Callable[[], object], limit_us: float | None = None) -> None:
        """Fail if `done()` does not come to hold. The default limit outlasts a QP's retries."""
        limit_us = limit_us or self.scenario.limit_us or defaults.retries_ns(self.options) / 1000
        if not self.advance(done, limit_us):
            raise AssertionError(f"still waiting after {limit_us:g} us, at {self.now_us:g} us")

    def wait(self, *messages: Message, limit_us: float | None = None) -> list[Status | None]:
        """Run until these have completed (by default all that are posted); give their statuses."""
        wanted = messages or [
            m for m in self.messages if m.status is not None or m in m.end.waiting
        ]
        for message in wanted:
            self.run_until(partial(_has_completed, message), limit_us)
        return [message.status for message in wanted]

    def end(self) -> None:
        self.drain()
        self.engine.finish(drained=True)
        for message in self.messages:
            message.check()

    def _completed(self, end: End, completion: Completion) -> None:
        end.completions.append(completion)
        # A test may also post on the QP itself, with no Message.
        if completion.op is not CompletionOp.WRITE or not end.waiting:
            return
        while (message := end.waiting.popleft()).number != completion.wr_id:
            if message.signalled or not end.waiting:
                raise AssertionError(f"message {message.number} is next, not {completion}")
            message.status = Status.SUCCESS
            message.check()
        message.status = completion.status
        message.check()


def _has_completed(message: Message) -> bool:
    return message.status is not None


def run_script(engine: Engine, body: Callable[[Script], object], out: Path) -> None:
    """Run `body` and the closing checks. The capture in `out` is kept even if they fail."""
    with (out / outputs.CAPTURE).open("wb") as file:
        script = Script(engine, Capture(file))
        body(script)
        script.end()
