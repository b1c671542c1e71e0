"""The datapath in Amaranth's simulator, between models of the engines, host memory and MACs.

The models check the bus rules as they go, and `Bench.run` compares all that came out with the
reference. So a test only says what goes in, and asserts what is special about its story.
"""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from amaranth.hdl import Const, Signal, Value
from amaranth.lib.wiring import In
from amaranth.sim import Simulator
from datapath_frames import WRITES, Fields, decode, encode, random_packet

from mrc_driver.config import MAX_SGES, NicConfig, preset
from mrc_driver.verdict import Verdict
from mrc_rtl import descriptors as d
from mrc_rtl.datapath.datapath import Datapath

SLVERR = 2
RAW_DONE = -1  # in place of a length


def config_for(width: int, planes: int = 1) -> NicConfig:
    base = preset("100g" if width == 512 else "tiny")
    return replace(base, data_width=width, planes=planes)


FAST = replace(preset("200g"), link_gbps=250, clock_mhz=500)
"""The fewest lanes that are built as those of `800g` are."""


def host_bytes(address: int, length: int) -> bytes:
    """What every host memory holds, for reads."""
    blocks = range(address // 64, (address + length + 63) // 64)
    data = b"".join(random.Random(block).randbytes(64) for block in blocks)
    return data[address % 64 :][:length]


class Pins:
    """The ports by name: `now` as they were at the last edge, and the inputs to drive `next`."""

    def __init__(self, dut: Datapath) -> None:
        self.inputs: dict[str, Signal] = {}
        self.outputs: dict[str, Signal] = {}
        for path, member, port in dut.signature.flatten(dut):
            if not isinstance(port, Const):
                side = self.inputs if member.flow == In else self.outputs
                side[".".join(map(str, path))] = Value.cast(port)
        self.now = dict.fromkeys([*self.inputs, *self.outputs], 0)
        self.next: dict[str, int] = {}


@dataclass
class Port:
    """The pins whose names start with `prefix`."""

    pins: Pins
    prefix: str
    _offers: dict[str, tuple[int, ...] | None] = field(default_factory=dict)

    def __getitem__(self, name: str) -> int:
        return self.pins.now[self.prefix + name]

    def drive(self, **values: int) -> None:
        self.pins.next.update({self.prefix + name: int(value) for name, value in values.items()})

    def take(self, channel: str, names: str, ready: bool) -> tuple[int, ...] | None:
        """Act as a sink: what was transferred, if anything. An offer must hold until taken."""
        offer = tuple(self[channel + n] for n in names.split()) if self[channel + "valid"] else None
        assert self._offers.get(channel) in (None, offer), f"{self.prefix}{channel} was withdrawn"
        taken = self[channel + "ready"]
        self._offers[channel] = None if taken else offer
        self.drive(**{channel + "ready": ready})
        return offer if taken else None

    def give(self, channel: str, queue: deque[tuple[int, Fields]], now: int, go: bool) -> None:
        """Act as a source of the items of `queue`, each no sooner than its cycle."""
        if self[channel + "valid"] and not self.pins.now.get(f"{self.prefix}{channel}ready", 1):
            return
        valid = bool(go and queue and queue[0][0] <= now)
        self.drive(**{channel + "valid": valid}, **(queue.popleft()[1] if valid else {}))


class Lane:
    """The MAC and the host memory of one plane, and what is expected there."""

    def __init__(self, bench: "Bench", plane: int) -> None:
        self.bench = bench
        self.axi, self.tx, self.rx = (
            Port(bench.pins, f"{name}.{plane}.") for name in ("axi", "tx", "rx")
        )
        self.read_beats: deque[tuple[int, Fields]] = deque()
        self.responses: deque[tuple[int, Fields]] = deque()
        self.rx_beats: deque[tuple[int, Fields]] = deque()
        self.write_bursts: deque[list[int]] = deque()
        self.write_beats: deque[tuple[int, ...]] = deque()
        self.burst_failed = False
        self.frame = b""
        self.mac_free_at = self.rx_free_at = 0.0

        self.expected_reads: deque[list[int]] = deque()  # the beats of each segment
        self.expected_frames: dict[bool, deque[bytes]] = {True: deque(), False: deque()}
        self.expected_done: deque[int] = deque()
        self.controls_open = 0
        self.in_flight = {True: 0, False: 0}
        self.arriving: deque[tuple[Verdict, Fields, bytes, int | None]] = deque()
        self.expected_packets: dict[Verdict, deque[Any]] = {
            Verdict.REQUEST: deque(),
            Verdict.RESPONSE: deque(),
        }
        self.expected_written: deque[tuple[int, bytes]] = deque()
        self.memory: dict[int, int] = {}

        self.sent: list[tuple[int, bytes]] = []  # with the cycle of the last beat
        self.verdicts: list[Verdict] = []
        self.written: list[tuple[int, bool]] = []  # cycle and error

    def busy(self) -> bool:
        return any(
            [
                *(self.expected_reads, self.expected_done, self.controls_open, self.arriving),
                *(self.expected_written, self.responses, self.write_bursts, self.write_beats),
                *self.expected_frames.values(),
                *self.expected_packets.values(),
            ]
        )

    def _burst(self, address: int, last: int, size: int, kind: int, tag: int) -> list[int]:
        step = self.bench.size
        assert (1 << size, kind, tag, address % step) == (step, 1, 0, 0)
        assert address // 4096 == (address + last * step) // 4096, "a burst crosses 4 KiB"
        return [address + beat * step for beat in range(last + 1)]

    def serve_reads(self, go: Callable[[str], bool]) -> None:
        bench = self.bench
        if request := self.axi.take("ar", "addr len size burst id", go("ar")):
            beats = self._burst(*request)
            segment = self.expected_reads[0]
            assert beats == segment[: len(beats)]
            del segment[: len(beats)]
            if not segment:
                self.expected_reads.popleft()
            for address in beats:
                beat = {
                    "rdata": int.from_bytes(host_bytes(address, bench.size), "little"),
                    "rresp": SLVERR * bench.is_bad(address, 1),
                    "rlast": address == beats[-1],
                }
                self.read_beats.append((bench.cycle + bench.latency, beat))
        self.axi.give("r", self.read_beats, bench.cycle, go("r"))

    def serve_writes(self, go: Callable[[str], bool]) -> None:
        bench = self.bench
        if request := self.axi.take("aw", "addr len size burst id", go("aw")):
            self.write_bursts.append(self._burst(*request))
        if beat := self.axi.take("w", "data strb last", go("w")):
            self.write_beats.append(beat)
        while self.write_bursts and self.write_beats:
            address = self.write_bursts[0].pop(0)
            data, strobes, last = self.write_beats.popleft()
            assert strobes and last == (not self.write_bursts[0])
            for n, byte in enumerate(data.to_bytes(bench.size, "little")):
                if strobes >> n & 1:
                    assert address + n not in self.memory, "a byte was written twice"
                    self.memory[address + n] = byte
            self.burst_failed |= bench.is_bad(address, 1)
            if last:
                response = {"bresp": SLVERR * self.burst_failed}
                self.responses.append((bench.cycle + bench.latency, response))
                self.write_bursts.popleft()
                self.burst_failed = False
        self.axi.give("b", self.responses, bench.cycle, go("b"))

    def serve_mac(self, go: Callable[[str], bool]) -> None:
        bench = self.bench
        assert self.rx["tready"]
        self.rx.give("t", self.rx_beats, bench.cycle, go("rx"))
        assert self.tx["tvalid"] or not self.frame, "a gap inside a frame"
        if beat := self.tx.take("t", "data keep last user", go("tx")):
            data, keep, last, user = beat
            count = keep.bit_length()
            assert keep == (1 << count) - 1 and count and (last or count == bench.size) and not user
            self.frame += data.to_bytes(bench.size, "little")[:count]
            if last:
                heads = {q[0]: q for q in self.expected_frames.values() if q}
                assert self.frame.hex() in [head.hex() for head in heads]
                self.sent.append((bench.cycle, heads[self.frame].popleft()))
                self.frame = b""


@cache
def _simulator(config: NicConfig) -> tuple[Simulator, Pins, list["Bench"]]:
    """Compiling costs more than most tests do, so it is done once, and reset for each."""
    dut = Datapath(config)
    simulator, pins = Simulator(dut), Pins(dut)
    current: list[Bench] = []

    async def models(ctx: Any) -> None:
        pins.now.update(dict.fromkeys(pins.now, 0))
        async for _, _, *values in ctx.tick().sample(*pins.outputs.values()):
            pins.now.update(zip(pins.outputs, values, strict=True))
            current[0].step()
            for name, value in pins.next.items():
                if pins.now[name] != value:
                    pins.now[name] = value
                    ctx.set(pins.inputs[name], value)
            pins.next.clear()

    simulator.add_clock(1e-6)
    simulator.add_process(models)
    return simulator, pins, current


class Bench:
    """Queue packets with `send` and frames with `receive`, then `run`.

    `stall` is the chance that a channel pauses in a cycle. `blocked` holds names of channels
    that pause always: "requests", "responses", "read_fault", or per plane "tx0", "ar1" and so on.
    """

    def __init__(
        self, config: NicConfig, settings: Fields, *, stall: float = 0, latency: int = 3
    ) -> None:
        self._simulator, self.pins, current = _simulator(config)
        current[:] = [self]
        if self.pins.now["core.settings"]:  # an earlier test ran it
            self._simulator.reset()
        self.config, self.size, self.settings = config, config.data_bytes, settings
        self.stall, self.latency = stall, latency
        self.rng = random.Random(config.data_width)
        self.blocked: set[str] = set()
        self.bad_addresses: list[int] = []
        self.allow_overflow = False
        self.cycle = 0
        self.core = Port(self.pins, "core.")
        shared = {name: value for name, value in settings.items() if name != "mac"}
        self.core.drive(settings=d.PORT_SETTINGS.const(shared).as_bits())
        self.core.drive(macs=sum(settings["mac"] << 48 * n for n in range(config.planes)))
        self.lanes = [Lane(self, plane) for plane in range(config.planes)]
        self.packets: deque[tuple[Lane, bool, int]] = deque()
        self._offers: deque[tuple[int, Fields]] = deque()
        self._placements: deque[tuple[int, Fields]] = deque()
        self._expected_faults: list[deque[Fields]] = [deque() for _ in self.lanes]
        self._next_address = 0x7FFF_FFFF_0000
        self.accepted: list[int] = []  # the cycles in which `tx` took a packet

    def is_bad(self, address: int, length: int) -> bool:
        """Whether any of the beats that hold these bytes gives an AXI error."""
        beats = range(address // self.size, (address + length - 1) // self.size + 1)
        return length > 0 and any(bad // self.size in beats for bad in self.bad_addresses)

    def send(
        self, packet: Fields, segments: Sequence[tuple[int, int]] = (), plane: int = 0
    ) -> None:
        lane, transport = self.lanes[plane], packet["transport"]
        is_write = transport["opcode"] in WRITES
        payload = b"".join(host_bytes(*segment) for segment in segments)
        for start, length in segments:
            if length:
                beats = range(start - start % self.size, start + length, self.size)
                lane.expected_reads.append(list(beats))
        if any(self.is_bad(*segment) for segment in segments):
            fault = {"plane": plane, "source_qp": packet["source_qp"], "psn": transport["psn"]}
            self._expected_faults[plane].append(fault)
        else:
            lane.expected_frames[is_write].append(encode(packet, payload, self.settings))
        length = len(payload)
        if is_write:
            lane.expected_done.append(length)
        else:
            lane.controls_open += 1
            segments, length = [(0x1234, 77)], 77  # to be ignored
        listed = [{"address": start, "length": count} for start, count in segments]
        listed += [{}] * (MAX_SGES - len(listed))
        packet = packet | {"source_mac": self.settings["mac"]}
        whole = packet | {"plane": plane, "payload_length": length, "segments": listed}
        if is_write:
            whole |= {"write": transport["ext"]["write"], "transport": transport | {"ext": {}}}
        self.packets.append((lane, is_write, d.ROUTED.const(whole).as_bits()))

    def send_raw(self, start: int, length: int) -> None:
        """A frame of the slow path, on plane 0."""
        lane, beats = self.lanes[0], range(start - start % self.size, start + length, self.size)
        lane.expected_reads.append(list(beats))
        lane.expected_frames[True].append(host_bytes(start, length))
        lane.expected_done.append(RAW_DONE)
        segments = [{"address": start, "length": length}, *[{}] * (MAX_SGES - 1)]
        packet = random_packet(self.rng, raw=1, vlan=1, payload_length=length, segments=segments)
        self.packets.append((lane, True, d.ROUTED.const(packet).as_bits()))

    def receive(
        self,
        frame: bytes,
        *,
        offset: int | None = 0,
        plane: int = 0,
        error: bool = False,
        paced: bool = False,
    ) -> int:
        """Returns the address for its payload, `offset` into a page; with None it is refused.

        Frames come back to back, or if `paced` at the link's rate.
        """
        lane = self.lanes[plane]
        verdict, packet, payload = decode(frame, self.settings)
        self._next_address += 0x4000
        address = self._next_address + (offset or 0)
        verdict = Verdict.MAC_ERROR if error else verdict
        lane.arriving.append((verdict, packet, payload, None if offset is None else address))
        for start in range(0, len(frame), self.size):
            part = frame[start : start + self.size]
            last = start + self.size >= len(frame)
            beat = {
                "tdata": int.from_bytes(part.ljust(self.size, b"\xa5"), "little"),
                "tkeep": (1 << len(part)) - 1,
                "tlast": last,
                "tuser": error if last else self.rng.getrandbits(1),
            }
            due = lane.rx_free_at + self.wire_cycles(start, 0) if paced else 0
            lane.rx_beats.append((2 + int(due), beat))
        if paced:
            lane.rx_free_at += self.wire_cycles(len(frame))
        return address

    def wire_cycles(self, length: int, overhead: int = 24) -> float:
        """The time that a frame has on the link, with FCS, preamble and gap."""
        return (length + overhead) * 8 * self.config.clock_mhz / (1000 * self.config.link_gbps)

    def run_for(self, cycles: int) -> None:
        end = self.cycle + cycles
        while self.cycle < end:
            self._simulator.advance()

    def run_until(self, done: Callable[[], Any], limit: int = 30_000) -> None:
        while not done():
            assert self.cycle < limit, "the datapath is stuck"
            self.run_for(1)

    def run(self) -> None:
        """Until all that was expected has happened, and a little more to see that no more does."""
        self.run_until(lambda: not any(self._pending()))
        self.run_for(30)
        assert not any(self._pending())
        assert not any(lane.memory for lane in self.lanes), "stray bytes were written"

    def _pending(self) -> Iterator[Any]:
        yield from (self.packets, *self._expected_faults, *(lane.busy() for lane in self.lanes))

    def _go(self, name: str) -> bool:
        return name not in self.blocked and (not self.stall or self.rng.random() >= self.stall)

    def step(self) -> None:
        self.cycle += 1
        self._take_packets()
        for plane, lane in enumerate(self.lanes):

            def go(channel: str, plane: int = plane) -> bool:
                return self._go(f"{channel}{plane}")

            lane.serve_reads(go)
            lane.serve_writes(go)
            lane.serve_mac(go)
            self._check_pulses(plane, lane)
        self._offer_packet()
        if fault := self.core.take("read_fault.", "payload", self._go("read_fault")):
            found = d.READ_FAULT.from_bits(fault[0])
            assert found == d.READ_FAULT.const(self._expected_faults[found.plane].popleft())

    def _offer_packet(self) -> None:
        if self.core["tx.valid"] and self.core["tx.ready"]:
            self.accepted.append(self.cycle)
        # The settings need two cycles to reach the checksum.
        if self.packets and not self._offers and self.cycle > 2:
            lane, is_write, bits = self.packets[0]
            if lane.in_flight[is_write] < (d.DATA_DEPTH if is_write else d.CONTROL_DEPTH):
                lane.in_flight[is_write] += 1
                self.packets.popleft()
                self._offers.append((0, {"tx.payload": bits}))
        self.core.give("tx.", self._offers, self.cycle, True)

    def _take_packets(self) -> None:
        for kind, name in ((Verdict.REQUEST, "requests"), (Verdict.RESPONSE, "responses")):
            if taken := self.core.take(f"{name}.", "payload", self._go(name)):
                found = d.RX_PACKET.from_bits(taken[0])
                lane = self.lanes[found.plane]
                packet, payload, address = lane.expected_packets[kind].popleft()
                wanted = d.RX_PACKET.const(packet | {"plane": found.plane})
                differing = [key for key, _ in d.RX_PACKET if found[key] != wanted[key]]
                assert not differing, (packet, found)
                if kind == Verdict.REQUEST:
                    write = bool(payload) and address is not None
                    answer = {"plane": found.plane, "write": write, "address": address or 0}
                    bits = d.PLACEMENT.const(answer).as_bits()
                    self._placements.append((self.cycle + 5, {"placement.payload": bits}))
                    if write:
                        lane.expected_written.append((address, payload))
        self.core.give("placement.", self._placements, self.cycle, self._go("placement"))

    def _check_pulses(self, plane: int, lane: Lane) -> None:
        def pulse(name: str, width: int) -> int | None:
            """The value that follows `valid`, if that is set."""
            bits = self.core[name] >> plane * width & (1 << width) - 1
            return bits >> 1 if bits & 1 else None

        raw_done = self.pins.now[f"slow.{plane}.sent"] & 1  # its `valid`
        if (length := RAW_DONE if raw_done else pulse("data_done", d.DATA_DONE.size)) is not None:
            assert length == lane.expected_done.popleft()
            assert len(lane.expected_frames[True]) <= len(lane.expected_done), "done too early"
            lane.in_flight[True] -= 1
        if pulse("control_done", 1) is not None:
            lane.controls_open -= 1
            assert len(lane.expected_frames[False]) <= lane.controls_open, "done too early"
            lane.in_flight[False] -= 1
        if (code := pulse("verdict", d.RX_VERDICT.size)) is not None:
            verdict = Verdict(code)
            wanted, *rest = lane.arriving.popleft()
            lane.verdicts.append(verdict)
            if self.allow_overflow and verdict == Verdict.NO_BUFFER and rest[1]:
                headers = rest[0] | {"trim": d.Trim.NO_BUFFER, "payload_length": 0}
                verdict, rest = Verdict.REQUEST, [headers, b"", None]
            assert verdict == wanted or (self.allow_overflow and verdict == Verdict.OVERFLOW)
            if verdict in lane.expected_packets:
                lane.expected_packets[verdict].append(rest)
        if (error := pulse("written", d.WRITTEN.size)) is not None:
            address, payload = lane.expected_written.popleft()
            assert bytes(lane.memory.pop(address + n) for n in range(len(payload))) == payload
            assert error == self.is_bad(address, len(payload))
            lane.written.append((self.cycle, bool(error)))
