"""What the model expects at the pins, compared byte by byte with what the RTL did."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from mrc_driver import NicConfig
from mrc_driver.rings import CQE, WQE_BYTES
from mrc_golden.congestion.slot import Algorithm
from mrc_golden.shared import Segment
from mrc_golden.wire.encode import encode
from mrc_golden.wire.formats import ETHER_VLAN
from mrc_golden.wire.packets import WRITES, Opcode, Packet
from mrc_sim.lockstep.revisions import MODELS
from mrc_sim.lockstep.wording import excerpt, first_unequal

_T = TypeVar("_T")

RING = -1
"""Stands for a plane where the bus is the rings'."""
BUSES = ("tx", "dma_read", "dma_write", "ring_read", "ring_write")
"""The kinds of record for what the NIC begins by itself."""


class Difference(Exception):
    """The RTL and the model disagree on one thing."""

    def __init__(self, what: str, model: object, rtl: object, qp: int | None = None) -> None:
        super().__init__(what)
        self.what, self.model, self.rtl, self.qp = what, model, rtl, qp
        self.sides = [(what, model, rtl)]


def expect(what: str, model: object, rtl: object, qp: int | None = None) -> None:
    if model != rtl:
        raise Difference(what, model, rtl, qp)


def _expect_bytes(what: str, model: bytes, rtl: bytes, qp: int | None = None) -> None:
    if model != rtl:
        at = first_unequal(model, rtl)
        if at is None:
            raise Difference(f"length of {what}", len(model), len(rtl), qp)
        raise Difference(f"{what}, from byte {at}", excerpt(model, at), excerpt(rtl, at), qp)


@dataclass
class _Raw:
    """A frame of the slow path."""

    payload: bytes = b""
    source_qp = 0


@dataclass
class _Reading:
    packet: Packet | _Raw
    segments: deque[Segment]
    failed: bool = False


@dataclass
class _Lane:
    reading: deque[_Reading] = field(default_factory=deque)
    # Writes, probes and replies each keep their order, and pass each other freely.
    frames: dict[str, deque[Packet | _Raw]] = field(
        default_factory=lambda: {"write": deque(), "probe": deque(), "reply": deque()}
    )
    placing: deque[tuple[int, bytes]] = field(default_factory=deque)
    # The slow path's frames keep their order too, and pass payloads freely.
    placing_frames: deque[tuple[int, bytes]] = field(default_factory=deque)
    bursts: deque[Callable[[int, bool], None] | None] = field(default_factory=deque)
    """Those that are unanswered. A payload's or frame's last has whom to tell."""
    write_failed: bool = False


def _class_of(opcode: int) -> str:
    return "write" if opcode in WRITES else "probe" if opcode == Opcode.PROBE else "reply"


def _opcode_of(frame: bytes) -> int:
    """Of an MRC frame that we sent."""
    head = frame[:160].ljust(160, b"\0")
    at = 18 if int.from_bytes(head[12:14]) == ETHER_VLAN else 14
    if head[at] >> 4 == 6 and head[at + 6] != 17:
        at += 64 if head[at + 6] == 43 else 40
    return head[at + (48 if head[at] >> 4 == 6 else 28)]


class Pins:
    """Owns the model, and stands where its outputs go."""

    def __init__(self, config: NicConfig, congestion: Algorithm, revision: int) -> None:
        self.model = MODELS[revision](config, self, congestion)
        self._beat = config.data_bytes
        self._lanes = [_Lane() for _ in range(config.planes)]
        self._ring_reads: deque[Segment] = deque()
        self.ring_writes: deque[tuple[int, bytes]] = deque()
        """Completions and events that the host has yet to take."""
        self.cycle = 0
        self.since = {kind: [0] * config.planes for kind in BUSES}
        """By kind of record and plane, the cycle from which on the NIC could have begun one."""

    def empty_lanes(self) -> int:
        """The mask of the lanes that have nothing to send."""
        empty = (not lane.reading and not any(lane.frames.values()) for lane in self._lanes)
        return sum(is_empty << plane for plane, is_empty in enumerate(empty))

    def controls(self, plane: int) -> int:
        frames = self._lanes[plane].frames
        return len(frames["reply"]) + len(frames["probe"])

    def unwritten(self, plane: int) -> int:
        return len(self._lanes[plane].placing)

    def unwritten_frames(self, plane: int) -> int:
        return len(self._lanes[plane].placing_frames)

    def accesses(self) -> dict[str, Sequence[object]]:
        """The reads and the completions that have yet to cross the pins, by name, oldest first."""
        reads = {f"a payload read on plane {n}": lane.reading for n, lane in enumerate(self._lanes)}
        return {**reads, "a work request read": self._ring_reads, "a completion": self.ring_writes}

    def send_frame(self, plane: int, frame: Segment) -> None:
        self._ask("dma_read", plane, self._lanes[plane].reading, _Reading(_Raw(), deque([frame])))

    def place_frame(self, plane: int, address: int, frame: bytes) -> None:
        self._lanes[plane].placing_frames.append((address, frame))

    def send(self, plane: int, packet: Packet, payload: Sequence[Segment]) -> None:
        if packet.opcode in WRITES:
            reading = self._lanes[plane].reading
            self._ask("dma_read", plane, reading, _Reading(packet, deque(payload)))
            self._pass_read(plane)
        else:
            self._ready(plane, packet)

    def _ask(self, kind: str, plane: int, queue: deque[_T], entry: _T) -> None:
        if not queue:
            self.since[kind][plane] = self.cycle
        queue.append(entry)

    def _ready(self, plane: int, packet: Packet | _Raw) -> None:
        frames = self._lanes[plane].frames
        if not any(frames.values()):
            self.since["tx"][plane] = self.cycle
        frames["write" if isinstance(packet, _Raw) else _class_of(packet.opcode)].append(packet)

    def place(self, plane: int, address: int, payload: bytes) -> None:
        self._ask("dma_write", plane, self._lanes[plane].placing, (address, payload))

    def read_ring(self, address: int) -> None:
        self._ask("ring_read", RING, self._ring_reads, Segment(address, WQE_BYTES))

    def write_ring(self, address: int, entry: bytes) -> None:
        self._ask("ring_write", RING, self.ring_writes, (address, entry))

    def _pass_read(self, plane: int) -> None:
        lane = self._lanes[plane]
        while lane.reading and not lane.reading[0].segments:
            done = lane.reading.popleft()
            if not done.failed:
                self._ready(plane, done.packet)
            elif isinstance(done.packet, _Raw):
                self.model.slow_path.sent(plane, error=True)
            else:
                self.model.requestor.read_faults[plane].append(done.packet)

    def saw_dma_read(self, plane: int, addr: int, data: bytes, error: int) -> None:
        lane = self._lanes[plane]
        if not lane.reading:
            raise Difference(f"payload read on plane {plane}", "none", hex(addr))
        reading = lane.reading[0]
        address, length = reading.segments.popleft()
        skip, qp = address % self._beat, reading.packet.source_qp
        expect("address of a payload read", hex(address - skip), hex(addr), qp)
        if len(data) - skip - length >= self._beat or len(data) % self._beat or not data:
            needed = skip + length + -(skip + length) % self._beat
            raise Difference("length of a payload read", f"up to {needed}", len(data), qp)
        part = data[skip : skip + length]
        reading.packet.payload += part
        reading.failed |= bool(error)
        if len(part) < length:
            reading.segments.appendleft(Segment(address + len(part), length - len(part)))
        self._pass_read(plane)

    def saw_tx(self, plane: int, data: bytes) -> int | None:
        """Returns the QP that sent it."""
        opcode, frames = _opcode_of(data), self._lanes[plane].frames
        queue, writes = frames[_class_of(opcode)], frames["write"]
        if writes and isinstance(writes[0], _Raw) and (writes[0].payload == data or not queue):
            queue = writes
        if not queue:
            raise Difference(f"frame on plane {plane}", "none", f"opcode {opcode:#x}")
        packet = queue.popleft()
        if isinstance(packet, _Raw):
            _expect_bytes(f"the host's frame on plane {plane}", packet.payload, data)
            self.model.slow_path.sent(plane, error=False)
            return None
        frame = encode(packet, self.model.shared.settings)
        if frame != data:
            what = f"{Opcode(packet.opcode).name} frame of PSN {packet.psn:#x} on plane {plane}"
            # The iCRC and checksum follow from the rest, so name the EV if that is what differs.
            bare = replace(
                packet, route=packet.route._replace(entropy=~packet.route.entropy & 0xFFFFFFFF)
            )
            other = encode(bare, self.model.shared.settings)
            at = first_unequal(frame, data)
            if at is not None and frame[at] != other[at] and at < len(frame) - 4:
                what = f"EV in the {what}"
            _expect_bytes(what, frame, data, packet.source_qp or None)
        return packet.source_qp or None

    def saw_dma_write(self, plane: int, addr: int, data: bytes) -> bool:
        """Returns whether it was of the slow path."""
        lane = self._lanes[plane]
        slow = bool(lane.placing_frames) and (not lane.placing or lane.placing_frames[0][0] == addr)
        placing = lane.placing_frames if slow else lane.placing
        if not placing:
            raise Difference(f"payload write on plane {plane}", "none", hex(addr))
        address, payload = placing.popleft()
        expect("address of a payload write", hex(address), hex(addr))
        _expect_bytes(f"payload written at {addr:#x}", payload[: len(data)], data)
        if len(data) < len(payload):
            placing.appendleft((address + len(data), payload[len(data) :]))
            lane.bursts.append(None)
        else:
            lane.bursts.append(self.model.slow_path.written if slow else self.model.commit.written)
        return slow

    def saw_dma_done(self, plane: int, error: int) -> None:
        lane = self._lanes[plane]
        if not lane.bursts:
            raise Difference(f"write response on plane {plane}", "none", "one")
        lane.write_failed |= bool(error)
        if written := lane.bursts.popleft():
            written(plane, lane.write_failed)
            lane.write_failed = False

    def saw_ring_read(self, addr: int, data: bytes, error: int) -> None:
        if not self._ring_reads:
            raise Difference("address of a work request read", "none", hex(addr))
        address = self._ring_reads.popleft().address
        skip = address % self._beat
        expect("address of a work request read", hex(address - skip), hex(addr))
        expect("length of a work request read", max(WQE_BYTES, self._beat), len(data))
        self.model.requestor.ring_data.append(None if error else data[skip : skip + WQE_BYTES])

    def saw_ring_write(self, addr: int, data: bytes) -> int | None:
        """Returns the QP that the completion is of."""
        if not self.ring_writes:
            raise Difference("completion", "none", f"one at {addr:#x}")
        address, entry = self.ring_writes.popleft()
        ours, theirs = (CQE.unpack(int.from_bytes(e, "little")) for e in (entry, data))
        qp = ours["qp"] or None
        for name, value in ours.items():
            expect(f"{name} of a completion", value, theirs[name], qp)
        expect("length of a completion", len(entry), len(data), qp)
        expect("address of a completion", hex(address), hex(addr), qp)
        return qp

    def outstanding(self) -> list[str]:
        counts = {
            "work request reads": len(self._ring_reads),
            "completions": len(self.ring_writes),
        }
        for plane, lane in enumerate(self._lanes):
            counts[f"payload reads on plane {plane}"] = len(lane.reading)
            counts[f"payload writes on plane {plane}"] = len(lane.placing) + len(lane.bursts)
            counts[f"frames for the host on plane {plane}"] = len(lane.placing_frames)
            counts[f"frames to send on plane {plane}"] = sum(map(len, lane.frames.values()))
        return [f"{count} {what}" for what, count in counts.items() if count]
