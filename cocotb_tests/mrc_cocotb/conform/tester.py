"""The tester: it moves frames and time through a thin port layer, and calls the adapter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, NamedTuple, Protocol

from mrc_cocotb.conform.adapter import Adapter
from mrc_cocotb.conform.declaration import describe
from mrc_cocotb.conform.wire import Garbage, Packet, decode, encode
from mrc_driver import Completion
from mrc_driver.dialect import DIALECTS
from mrc_golden.wire.packets import ENDPOINT_QP

TESTER_MAC = 0x02_00_00_00_7E_57
_MOST_FRAMES = 5000
_RESOLUTION_NS = 0.001  # A shorter wait might let no time pass, and so never end.
_PATIENCES_TO_TAKE_A_FRAME = 10


class Failure(Exception):
    """The design broke the rule."""


class Inconclusive(Exception):
    """What the design did was legal, and gave the test no chance."""


class Skipped(Exception):
    """The design lacks an optional feature."""


def tester_address(designs: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """A neighbour of the design's."""
    return type(designs)(int(designs) ^ 0x40)


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failure(otherwise)


def equal(what: str, found: object, *wanted: object) -> None:
    """`found` must be one of the `wanted`."""
    if found not in wanted:
        raise Failure(f"{what} is {_shown(found)}, not {' or '.join(map(_shown, wanted))}")


def _shown(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, int):
        return f"{value:#x}" if value > 9 else f"{value:d}"
    return str(value)


class Frame(NamedTuple):
    time_ns: float
    plane: int
    data: bytes
    from_design: bool = True


class Harness(Protocol):
    """All that the tests need of a simulator, a model or a network interface. Calls block."""

    @property
    def now_ns(self) -> float: ...

    def send(self, plane: int, frame: bytes, limit_ns: float) -> bool:
        """Whether the design has taken all of the frame in that time."""

    def receive(self, limit_ns: float) -> Frame | None:
        """The design's next frame. Time passes only while there is none."""

    def call(self, method: str, *arguments: object) -> Any:
        """Call the adapter."""


class Tester:
    """One test's view of one design. `record` is given every frame, in either direction."""

    def __init__(
        self, harness: Harness, design: type[Adapter], record: Callable[[Frame], object]
    ) -> None:
        self._harness, self._record = harness, record
        self.design, self.dialect = design, DIALECTS[design.dialect]
        declared = design.dscp_trimmed
        self.dscp_trimmed = self.dialect.dscp_trimmed if declared is None else declared
        self.patience_ns = 1000 * design.patience_us
        self.is_remote: bool = getattr(harness, "is_remote", False)
        """A network lies between, so times say little of the design's own."""
        self.heard: list[Packet] = []
        self.other_frames = 0
        self.listeners: dict[int, Callable[[Packet], object]] = {ENDPOINT_QP: lambda _: None}
        """By the tester's QP number."""
        self._completions: list[Completion] = []

    @property
    def now_ns(self) -> float:
        return self._harness.now_ns

    def addresses(self, version: int) -> tuple[IPv4Address | IPv6Address, int]:
        """The tester's IP address, and the design's."""
        theirs = ip_address((self.design.ipv6 if version == 6 else self.design.ipv4) or 0)
        return tester_address(theirs), int(theirs)

    def call(self, method: str, *arguments: object, gives: type = object) -> Any:
        try:
            value = self._harness.call(method, *arguments)
        except Failure:
            raise
        except Exception as error:
            raise Failure(f"the adapter's `{method}` raised {describe(error)}") from None
        if not isinstance(value, gives):
            found = type(value).__name__
            raise Failure(f"the adapter's `{method}` gave {found}, not {gives.__name__}")
        return value

    def completions(self, qp: int) -> list[Completion]:
        """All that this QP of the design has had."""
        polled = self.call("poll", gives=Sequence)
        sound = all(isinstance(completion, Completion) for completion in polled)
        require(sound, "the adapter's `poll` gave something other than `Completion`s")
        self._completions += polled
        require(len(self._completions) <= _MOST_FRAMES, "the design completes without end")
        return [completion for completion in self._completions if completion.qp == qp]

    def frame(self, packet: Packet, keep: int | None = None) -> bytes:
        macs = self.design.mac
        mac = macs if isinstance(macs, int) else macs[packet.plane]
        return encode(packet.but(dest_mac=mac), keep)

    def send(self, packet: Packet | bytes) -> None:
        """Bytes go to the first port."""
        plane, data = (
            (0, packet) if isinstance(packet, bytes) else (packet.plane, self.frame(packet))
        )
        self._record(Frame(self.now_ns, plane, data, from_design=False))
        limit_ns = _PATIENCES_TO_TAKE_A_FRAME * self.patience_ns
        taken = self._harness.send(plane, data, limit_ns)
        require(taken, f"port {plane} did not take a frame within {limit_ns / 1000:g} us")

    def until(self, done: Callable[[], object], limit_ns: float | None = None) -> bool:
        """Whether `done()` comes to hold in that time, which is by default the patience."""
        end_ns = self.now_ns + (self.patience_ns if limit_ns is None else limit_ns)
        while not done():
            left_ns = end_ns - self.now_ns
            frame = self._harness.receive(max(0, min(left_ns, self.patience_ns / 2)))
            if frame:
                self._hear(frame)
            if frame.time_ns > end_ns if frame else left_ns < _RESOLUTION_NS:
                return bool(done())
        return True

    def pause(self, for_ns: float | None = None) -> None:
        self.until(lambda: False, for_ns)

    def _hear(self, frame: Frame) -> None:
        self._record(frame)
        count = len(self.heard) + self.other_frames
        require(count < _MOST_FRAMES, f"the design sends without end: {count:,} frames so far")
        try:
            packet = decode(frame.data, self.dialect.udp_port)
        except Garbage as error:
            raise Failure(
                f"the design sent a bad frame of {len(frame.data)} bytes: {error}"
            ) from None
        if packet is None:
            self.other_frames += 1
            return
        packet = packet.but(plane=frame.plane, time_ns=frame.time_ns)
        ours, theirs = self.addresses(packet.ip)
        equal(f"the destination MAC of {packet}", packet.dest_mac, TESTER_MAC)
        found = [packet.source_ip, packet.dest_ip]
        equal(f"the pair of IP addresses of {packet}", found, [theirs, int(ours)])
        equal(f"the destination QP of {packet}", packet.qp, *self.listeners)
        self.heard.append(packet)
        self.listeners[packet.qp](packet)
