"""One plane's receive path."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from mrc_driver.verdict import Verdict
from mrc_rtl.datapath.buses import axi4_write_signature, axis_signature
from mrc_rtl.datapath.headers import MAX_EXTENSION, MAX_REQUEST
from mrc_rtl.datapath.rx_checker import PARSED, FrameChecker
from mrc_rtl.datapath.rx_row_parser import FINDINGS
from mrc_rtl.datapath.rx_row_queue import QUEUED_ROW, RowQueue
from mrc_rtl.datapath.rx_slots import FrameSlots
from mrc_rtl.datapath.rx_writer import DESTINATION, STORED, PayloadWriter
from mrc_rtl.datapath.words import NARROW, delayed, registered
from mrc_rtl.descriptors import PORT_SETTINGS, RX_VERDICT, SLOW_LANE, WRITTEN, Trim
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import assign, copy, view
from mrc_rtl.lib.ram import apart
from mrc_rtl.lib.streams import Fifo

REQUESTS_STORED = 64
"""From arrival until the payload starts to leave, so including those that the responder has."""


def packets_queued(width: int) -> int:
    """Requests, and as many responses. On 64 bits they come hardly faster than they are taken."""
    return 16 if width == NARROW else 32


def used_bits(parsed: Any, *, response: bool) -> Any:
    """The part of a packet's headers that its engine reads. The rest needs no RAM or logic."""
    fields = parsed.fields
    both = [fields[n] for n in ("ipv6", "source_ip", "opcode", "dest_qp", "psn", "ack_req", "rtx")]
    if response:
        return Cat(*both, fields.extension)
    names = ("source_mac", "label", "source_port", "ce", "udp_length", "ts")
    extension = fields.extension[8 * (MAX_EXTENSION - MAX_REQUEST) :]
    return Cat(*both, *(fields[n] for n in names), extension, parsed.trim, parsed.payload_length)


def _queue(
    m: Module, checker: FrameChecker, port: Any, no_buffer: Value, *, response: bool
) -> Fifo | RowQueue:
    """Leads from the checker's packet to `port`. The caller drives its `i.valid`."""
    width, name = len(checker.data), "response_queue" if response else "request_queue"
    queue: Fifo | RowQueue
    if width == NARROW:
        m.submodules[name] = queue = RowQueue(packets_queued(width), responses=response)
        packet = queue.i.payload
        m.d.comb += [queue.row.eq(checker.row), *copy(packet, checker.findings, FINDINGS.members)]
        wiring.connect(m, queue.o, wiring.flipped(port))
    else:
        packet = view(PARSED, f"to_{name}")
        kept = used_bits(packet, response=response)
        m.submodules[name] = queue = Fifo(len(kept), packets_queued(width))
        m.d.comb += [
            packet.fields.eq(checker.fields),
            queue.i.payload.eq(kept),
            used_bits(port.payload, response=response).eq(queue.o.payload),
            port.valid.eq(queue.o.valid),
            queue.o.ready.eq(port.ready),
        ]
    m.d.comb += copy(packet, checker, ("trim", "payload_length"))
    with m.If(no_buffer):
        m.d.comb += assign(packet, trim=Trim.NO_BUFFER, payload_length=0)
    return queue


class RxLane(wiring.Component):  # type: ignore[type-arg]
    """Check frames, queue their headers, and keep payloads until the responder places them.

    Every frame is written to the buffer as it comes, but only a good write's payload stays. So a
    frame without one gets through when the buffer is full, and so do a write's headers, for a NACK.
    With `slow_path`, a frame for the host stays too, unless the buffer is half full. A lane that
    is `far` registers each destination.

    Latency: 10 cycles from a frame's last beat to its verdict, 11 to its packet. On a narrow bus,
    7 to the verdict and 9 to the first row.
    Throughput: 1 beat per cycle.
    """

    settings: Any
    mac: Signal
    slow: Any
    rx: Any
    verdict: Any
    requests: Any
    responses: Any
    destination: Any
    axi: Any
    written: Any

    def __init__(self, width: int, buffer_bytes: int, *, slow_path: bool, far: bool) -> None:
        self._far = far
        self._width, self._buffer_bytes, self._slow_path = width, buffer_bytes, slow_path
        super().__init__(
            {
                "settings": In(PORT_SETTINGS),
                "mac": In(48),
                "slow": In(SLOW_LANE),  # but for `sent`
                "rx": In(axis_signature(width)),
                "verdict": Out(RX_VERDICT),
                "requests": Out(stream.Signature(QUEUED_ROW if width == NARROW else PARSED)),
                "responses": Out(stream.Signature(QUEUED_ROW if width == NARROW else PARSED)),
                "destination": In(stream.Signature(DESTINATION, always_ready=True)),
                "axi": Out(axi4_write_signature(width)),
                "written": Out(WRITTEN),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        width = self._width
        bits = exact_log2(width // 8)
        depth, queued = self._buffer_bytes >> bits, packets_queued(width)

        m.submodules.checker = checker = FrameChecker(width)
        buffer: Any = Memory(shape=width, depth=depth, init=[])
        m.submodules.buffer = buffer
        no_buffer = Signal()
        requests = _queue(m, checker, self.requests, no_buffer, response=False)
        responses = _queue(m, checker, self.responses, no_buffer, response=True)
        m.submodules.stored = stored = Fifo(STORED, REQUESTS_STORED)
        m.submodules.destinations = destinations = Fifo(DESTINATION, REQUESTS_STORED)
        m.submodules.writer = writer = PayloadWriter(width, depth)
        write = buffer.write_port()
        read = buffer.read_port()
        wiring.connect(m, wiring.flipped(self.rx), checker.rx)
        wiring.connect(m, stored.o, writer.stored)
        wiring.connect(m, destinations.o, writer.destinations)
        wiring.connect(m, writer.axi, wiring.flipped(self.axi))

        frame_start = Signal.like(writer.head)
        tail = Signal.like(writer.head)
        lost_beat = Signal()
        full = Signal()
        lost = named(m, lost_beat | full)

        ends = named(m, checker.valid & checker.last)
        slow = checker.for_host if self._slow_path else Const(0)
        payload_start = named(m, Mux(slow, 0, checker.payload_start))
        payload_length = named(m, Mux(slow, checker.length, checker.payload_length))
        has_payload = named(m, (checker.has_payload | slow) & ~lost)
        m.d.comb += no_buffer.eq(checker.has_payload & lost)
        reach = payload_start + payload_length + ((1 << bits) - 1)
        rows = named(m, Mux(has_payload, reach[bits:], 0))
        is_request = named(m, checker.verdict == Verdict.REQUEST)
        is_response = named(m, checker.verdict == Verdict.RESPONSE)
        # A cycle old, which is safe because a Fifo holds one entry more than its depth.
        room = (requests.level < queued) & (stored.level < REQUESTS_STORED)
        request_fits = registered(m, room, "queue_room")
        overflow = is_request & ~request_fits | is_response & ~responses.i.ready
        verdict = Mux(is_request & no_buffer, Verdict.NO_BUFFER, checker.verdict)
        takes_request = named(m, ends & is_request & request_fits)
        takes_slow = Signal()
        accept = named(m, takes_request | takes_slow)

        with m.If(accept):
            m.d.sync += [frame_start.eq(frame_start + rows), tail.eq(frame_start + rows)]
        with m.Elif(ends):
            m.d.sync += tail.eq(frame_start)
        with m.Elif(write.en):
            m.d.sync += tail.eq(tail + 1)

        def at_most_one_row_after(row: Signal) -> Value:
            used = named(m, row - writer.head, len(row))
            return used[-1] | used[:-1].all()

        # `full` is a cycle old, and `tail` gains at most a row in that time.
        with m.If(ends & ~(accept & has_payload)):
            m.d.sync += full.eq(at_most_one_row_after(frame_start))
        with m.Else():
            m.d.sync += full.eq(at_most_one_row_after(tail))
        with m.If(checker.valid):
            m.d.sync += lost_beat.eq(lost & ~checker.last)
        verdict = Mux(overflow, Verdict.OVERFLOW, Mux(takes_slow, Verdict.SLOW, verdict))
        m.d.comb += [
            self.verdict.valid.eq(registered(m, ends, "judged", reset=True)),
            self.verdict.verdict.eq(registered(m, verdict, "judged_as")),
            checker.mac.eq(self.mac),
            checker.settings.eq(self.settings),
            write.en.eq(checker.valid & ~lost),
            write.addr.eq(tail),
            write.data.eq(checker.data),
            requests.i.valid.eq(takes_request),
            responses.i.valid.eq(ends & is_response),
            stored.i.valid.eq(accept),
            stored.i.payload.payload_start.eq(payload_start),
            stored.i.payload.payload_length.eq(payload_length),
            stored.i.payload.last_byte.eq(payload_start[:bits] + payload_length - 1),
            stored.i.payload.slow.eq(slow),
            stored.i.payload.rows.eq(rows),
            # There is room: each destination answers an entry of `stored`, which is as deep.
            destinations.i.valid.eq(
                delayed(m, self.destination.valid, self._far, "placed", reset=True)
            ),
            destinations.i.payload.eq(delayed(m, self.destination.payload, self._far, "crossed")),
            read.en.eq(apart(read, write)),
            read.addr.eq(writer.head),
            writer.row.eq(read.data),
            self.written.eq(writer.written),
        ]
        with m.If(no_buffer):
            m.d.comb += stored.i.payload.payload_length.eq(0)
        if self._slow_path:
            m.submodules.slots = slots = FrameSlots()
            # The other half is for the QPs alone.
            half_free = registered(
                m, named(m, tail - writer.head, len(tail))[-2:] == 0, "half_free"
            )
            m.d.comb += [
                takes_slow.eq(ends & slow & ~lost & request_fits & half_free & slots.room),
                *copy(slots, self.slow, ("open", "base", "consumed")),
                *assign(slots, claim=takes_slow, length=checker.length),
                *assign(slots, taken=writer.slot_taken, written=writer.slot_written),
                writer.slot.eq(slots.address),
            ]
            wiring.connect(m, slots.received, wiring.flipped(self.slow).received)
            # After the register, so that the verdict changes in the very cycle in which it opens.
            with m.If(registered(m, slow & ~takes_slow, "refused") & self.slow.open):
                m.d.comb += self.verdict.verdict.eq(Verdict.NO_SLOT)
        return m
