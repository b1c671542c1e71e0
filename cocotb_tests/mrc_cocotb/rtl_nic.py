"""One instance of the Verilog, with the face of a NIC, reporting all it does to a checker."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from mrc_cocotb.channels import memory_buses
from mrc_cocotb.models import Models
from mrc_cocotb.monitors import Burst, FrameMonitor, ReadMonitor, WriteMonitor
from mrc_cocotb.pins import Pins
from mrc_sim.errors import Violation
from mrc_sim.hosts.memory import OKAY
from mrc_sim.kernel import NEVER
from mrc_sim.scenario.timing import wire_bytes

# Clearing the largest tables after reset takes some 16,000 cycles.
REGISTER_TIMEOUT_CYCLES = 100_000

Wait = Callable[[Callable[[], object], int], bool]


class Checker(Protocol):
    def pin(self, cycle: int, kind: str, **fields: Any) -> None: ...

    def port(self, cycle: int, name: str, value: int) -> None: ...


class RtlNic:
    """`wait(done, limit_ps)` must block while the simulator runs."""

    def __init__(
        self,
        pins: Pins,
        nic: int,
        host: int,
        models: Models,
        checker: Checker,
        transmit: Callable[[int, bytes], None],
        wait: Wait,
    ) -> None:
        self._pins, self._nic, self._host = pins, nic, host
        self._models, self._checker, self._transmit, self._wait = models, checker, transmit, wait
        config = pins.wrapper.config
        self._links = (1 << config.planes) - 1
        self._ps_per_byte = 8000 / config.link_gbps
        self._ps_per_beat = self._ps_per_byte * config.data_bytes
        self._frame_start_ps = [0] * config.planes
        self._wire_free_ps = [0] * config.planes
        self._frames_due = 0
        self.irq = False
        self._accesses: deque[tuple[int, int | None]] = deque()
        self._access_cycle = self._read_value = 0
        self._accepted: dict[str, int] = {}
        self._bursts: list[ReadMonitor | WriteMonitor] = []
        self._sending: list[FrameMonitor] = []
        self._offers: defaultdict[str, deque[int]] = defaultdict(deque)
        """By channel, the cycle in which each burst or frame under way was first offered."""
        self._ring_answered = 0
        pins.handlers += self._handlers()
        self._watchdog()

    def write32(self, offset: int, value: int) -> None:
        self._queue(offset, value)

    def read32(self, offset: int) -> int:
        self._queue(offset, None)
        self._wait(lambda: not self._accesses, NEVER)
        return self._read_value

    def receive(self, plane: int, frame: bytes, bad: bool = False) -> None:
        """`bad` sets tuser, as a MAC does on a wrong FCS."""
        self._frames_due += 1
        self._soon(self._models.send_frame, plane, frame, bad)

    def set_link(self, plane: int, up: bool) -> None:
        self._links = self._links & ~(1 << plane) | up << plane
        self._pins.writes[self._pins.signal(self._nic, "link_next")] = self._links

    def stall(self, channel: str, cycles: int) -> None:
        """Let no beat pass for a while on a channel such as `tx0`, `data1_w` or `ring_ar`."""
        self._models.hold(channel, self._pins.cycle + 1 + cycles)

    @property
    def writes_pending(self) -> bool:
        return bool(self._accesses)

    def idle(self) -> bool:
        """Nothing is under way on any bus."""
        return not (
            self._accesses
            or self._frames_due
            or any(monitor.busy for monitor in self._bursts)
            or any(monitor.words for monitor in self._sending)
        )

    def _soon(self, fn: Callable[..., object], *args: object) -> None:
        # Callers may be on the driver's thread, and only cocotb's may touch the simulator.
        self._pins.kernel.at(self._pins.kernel.now, fn, *args)

    def _report(self, kind: str, **fields: Any) -> None:
        self._checker.pin(self._pins.cycle, kind, **fields)

    def _violation(self, what: object) -> Violation:
        return Violation(f"host {self._host}, cycle {self._pins.cycle}: {what}")

    def _handlers(self) -> list[Callable[[], None]]:
        pins, nic, wrapper = self._pins, self._nic, self._pins.wrapper
        link, irq = pins.reader(nic, "link_up"), pins.reader(nic, "irq")
        handlers: dict[str, Callable[[], None]] = {
            "broken": self._broken,
            "link": lambda: self._report("link", up=link()),
            "irq": lambda: self._irq_changed(irq()),
        }
        for name in wrapper.traces:
            read = pins.reader(nic, f"trace_{name}")
            handlers[f"trace_{name}"] = partial(self._traced, name, read)
        for name, listener in self._listeners().items():
            handlers[name] = partial(self._handshake, self._models.handshake(name), listener)
        return [handlers[event] for event in wrapper.events]

    def _listeners(self) -> dict[str, Callable[[int], None]]:
        """Who takes each channel's beats."""
        config, channels = self._pins.wrapper.config, self._pins.wrapper.channels
        listeners: dict[str, Callable[[int], None]] = {
            "axil_aw": partial(self._write_accepted, "addr", 0xFFFF),
            "axil_w": partial(self._write_accepted, "value", 0xFFFF_FFFF),
            "axil_b": self._write_answered,
            "axil_ar": partial(self._accepted.__setitem__, "read"),
            "axil_r": self._read_answered,
        }
        for bus, plane in zip(memory_buses(config), (None, *range(config.planes)), strict=True):
            ar, r, aw, w, b = (f"{bus}_{name}" for name in ("ar", "r", "aw", "w", "b"))
            serve, finished = partial(self._models.serve_read, bus), partial(self._read, ar, plane)
            reads = ReadMonitor(channels[ar], channels[r], serve, finished)
            written, answered = partial(self._written, bus, plane), partial(self._answered, plane)
            writes = WriteMonitor(channels[aw], channels[w], written, answered)
            listeners |= {ar: self._timed(ar, reads.address), r: reads.data}
            listeners |= {aw: self._timed(aw, writes.address), w: writes.data, b: writes.response}
            self._bursts += [reads, writes]
        for plane in range(config.planes):
            tx, rx = f"tx{plane}", f"rx{plane}"
            self._sending.append(FrameMonitor(channels[tx], partial(self._sent, plane)))
            listeners[tx] = partial(self._sending_beat, plane, tx, self._timed(tx, lambda _: None))
            listeners[rx] = FrameMonitor(channels[rx], partial(self._received, plane)).data
        return listeners

    def _timed(self, channel: str, listener: Callable[[int], None]) -> Callable[[int], None]:
        """`listener`, after noting since when the beat has been offered."""
        offers, waited = self._offers[channel], self._pins.reader(self._nic, f"{channel}_waited")

        def timed(beat: int) -> None:
            offers.append(self._pins.cycle - waited())
            listener(beat)

        return timed

    def _handshake(self, take: Callable[[], int], listener: Callable[[int], None]) -> None:
        try:
            listener(take())
        except Violation as error:
            raise self._violation(error) from None

    def _traced(self, name: str, read: Callable[[], int]) -> None:
        self._checker.port(self._pins.cycle, name, read())

    def _irq_changed(self, level: int) -> None:
        self.irq = bool(level)
        self._report("irq", level=level)

    def _broken(self) -> None:
        bits = self._pins.reader(self._nic, "broken")()
        broken = [what for bit, (what, _) in enumerate(self._pins.wrapper.rules) if bits >> bit & 1]
        raise self._violation("; ".join(broken))

    # Registers: one access at a time, in order.

    def _queue(self, offset: int, value: int | None) -> None:
        self._accesses.append((offset, value))
        if len(self._accesses) == 1:
            self._access_cycle = self._pins.cycle
            self._soon(self._begin_access)

    def _begin_access(self) -> None:
        offset, value = self._accesses[0]
        self._access_cycle = self._pins.cycle
        if value is None:
            self._models.read_register(offset)
        else:
            self._models.write_register(offset, value)

    def _watchdog(self) -> None:
        pins = self._pins
        if self._accesses and pins.cycle - self._access_cycle > REGISTER_TIMEOUT_CYCLES:
            offset, since = self._accesses[0][0], self._access_cycle
            raise self._violation(f"register {offset:#x} has not answered since cycle {since}")
        pins.kernel.at(
            pins.kernel.now + REGISTER_TIMEOUT_CYCLES // 8 * pins.period_ps, self._watchdog
        )

    def _write_accepted(self, field: str, mask: int, beat: int) -> None:
        self._accepted[field] = beat & mask
        if len(self._accepted) == 2:
            self._report("reg_write", addr=self._accepted["addr"], value=self._accepted["value"])

    def _write_answered(self, response: int) -> None:
        self._end_access({"addr", "value"}, response, "s_axil_b")

    def _read_answered(self, beat: int) -> None:
        response, self._read_value = divmod(beat, 1 << 32)
        offset = self._end_access({"read"}, response, "s_axil_r")
        self._report("reg_read", addr=offset, value=self._read_value)

    def _end_access(self, needed: set[str], response: int, channel: str) -> int:
        if set(self._accepted) != needed:
            raise Violation(f"{channel}valid rose with no request to answer")
        self._accepted.clear()
        offset, _ = self._accesses.popleft()
        if response != OKAY:
            raise Violation(f"{channel}resp is {response} for register {offset:#x}")
        if self._accesses:
            self._begin_access()
        return offset

    # Host memory. `plane` is None for the ring bus.

    def _read(self, ar: str, plane: int | None, at: int, data: bytes, error: bool) -> None:
        offered = self._offers[ar].popleft()
        if plane is None:
            self._report("ring_read", addr=at, data=data, error=error, offered=offered)
        else:
            self._report("dma_read", plane=plane, addr=at, data=data, error=error, offered=offered)

    def _written(self, bus: str, plane: int | None, burst: Burst, at: int, data: bytes) -> None:
        offered, answered = self._offers[f"{bus}_aw"].popleft(), self._ring_answered
        if plane is None:
            self._report("ring_write", addr=at, data=data, offered=offered, answered=answered)
        else:
            self._report("dma_write", plane=plane, addr=at, data=data, offered=offered)
        self._models.serve_write(bus, burst, at, data)

    def _answered(self, plane: int | None, error: bool) -> None:
        if plane is None:
            self._ring_answered = self._pins.cycle
        else:
            self._report("dma_done", plane=plane, error=error)

    # The MACs. A transmitting one takes each beat in the cycle in which its first bit is due.

    def _sending_beat(
        self, plane: int, channel: str, begun: Callable[[int], None], beat: int
    ) -> None:
        pins, monitor = self._pins, self._sending[plane]
        if not monitor.words:
            begun(beat)
            self._frame_start_ps[plane] = max(pins.kernel.now, self._wire_free_ps[plane])
        monitor.data(beat)
        if monitor.words:
            due_ps = self._frame_start_ps[plane] + int(len(monitor.words) * self._ps_per_beat)
        else:
            due_ps = self._wire_free_ps[plane]
        self._models.hold(channel, due_ps // pins.period_ps)

    def _sent(self, plane: int, frame: bytes, bad: bool) -> None:
        kernel = self._pins.kernel
        if bad:
            raise Violation(f"m_axis_tx{plane}_tuser marks the NIC's own frame as bad")
        self._report("tx", plane=plane, data=frame, offered=self._offers[f"tx{plane}"].popleft())
        self._models.take_frame(plane, frame)
        end_ps = self._frame_start_ps[plane] + round(wire_bytes(len(frame)) * self._ps_per_byte)
        self._wire_free_ps[plane] = end_ps = max(end_ps, kernel.now)
        self._frames_due += 1
        kernel.at(end_ps, self._left_port, plane, frame)

    def _left_port(self, plane: int, frame: bytes) -> None:
        self._frames_due -= 1
        self._transmit(plane, frame)

    def _received(self, plane: int, frame: bytes, bad: bool) -> None:
        self._frames_due -= 1
        self._report("rx", plane=plane, data=frame, bad=bad)
