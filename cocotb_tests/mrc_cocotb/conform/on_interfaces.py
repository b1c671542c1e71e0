"""The harness for a peer on Linux interfaces, in real time."""

from __future__ import annotations

import queue
import select
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from ipaddress import ip_address
from time import monotonic_ns
from typing import Any

from mrc_cocotb.conform.adapter import Adapter
from mrc_cocotb.conform.case import Outcome
from mrc_cocotb.conform.cases import CASES
from mrc_cocotb.conform.declaration import describe
from mrc_cocotb.conform.tester import TESTER_MAC, Frame, tester_address
from mrc_driver.ports.link import Link
from mrc_sim.errors import InputError
from mrc_sim.live.interfaces import Interface

_MOST_WAITING = 10_000
_HEADERS = 160  # at most, with SRv6


class InterfaceHarness:
    """A thread reads the interfaces, so that the peer can resolve us during an adapter's call."""

    is_remote = True

    def __init__(self, design: type[Adapter], names: Sequence[str]) -> None:
        self._design, self._start_ns = design, monotonic_ns()
        self._frames: queue.Queue[Frame] = queue.Queue(_MOST_WAITING)
        theirs = [ip_address(ip) for ip in (design.ipv4, design.ipv6) if ip]
        self._link = Link(TESTER_MAC, map(tester_address, theirs))
        with ExitStack() as stack:
            self._ports = [stack.enter_context(closing(Interface(name))) for name in names]
            for port in self._ports:
                if port.mtu < design.mtu + _HEADERS:
                    raise InputError(f"{port.name} needs an MTU of {design.mtu + _HEADERS}")
            try:
                self._adapter = design(None)
            except Exception as error:
                raise InputError(f"the adapter cannot be made: {describe(error)}") from None
            self._ended, end = map(stack.enter_context, socket.socketpair())
            reader = threading.Thread(target=self._read, daemon=True)
            reader.start()
            stack.callback(reader.join)
            stack.callback(end.close)
            self.close = stack.pop_all().close

    def run(self, job: object, on_progress: Callable[[Any], object]) -> Outcome:
        return CASES[str(job)].run(self, self._design, on_progress)

    def _read(self) -> None:
        macs = self._design.mac
        files = [self._ended.fileno(), *(port.fileno() for port in self._ports)]
        while files[0] not in (ready := select.select(files, [], [])[0]):
            for plane, port in enumerate(self._ports):
                if port.fileno() not in ready or not (frame := port.read()):
                    continue
                theirs = macs if isinstance(macs, int) else macs[plane]
                if answer := self._link.hear(frame).answer:
                    port.write(answer)
                elif int.from_bytes(frame[6:12]) == theirs and not self._frames.full():
                    self._frames.put(Frame(self.now_ns, plane, frame))

    @property
    def now_ns(self) -> float:
        return monotonic_ns() - self._start_ns

    def send(self, plane: int, frame: bytes, limit_ns: float) -> bool:
        self._ports[plane].write(frame)
        return True

    def receive(self, limit_ns: float) -> Frame | None:
        try:
            return self._frames.get(timeout=limit_ns / 1e9)
        except queue.Empty:
            return None

    def call(self, method: str, *arguments: object) -> Any:
        value = getattr(self._adapter, method)(*arguments)
        # What the last test's QPs sent before `start` ended them is not this test's.
        while method == "start" and not self._frames.empty():
            self._frames.get()
        return value
