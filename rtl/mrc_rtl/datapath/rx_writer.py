"""Payload from a lane's receive buffer into host memory."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from mrc_rtl.datapath.bursts import BurstSplitter, burst_boundary, drive_address
from mrc_rtl.datapath.buses import ADDRESS_WIDTH, axi4_write_signature
from mrc_rtl.datapath.packer import Packer
from mrc_rtl.datapath.words import ones_below, registered
from mrc_rtl.descriptors import WRITTEN
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.streams import Fifo

STORED = data.StructLayout(
    {"payload_start": 8, "payload_length": 13, "last_byte": 13, "rows": 11, "slow": 1}
)
"""A request in the buffer. Its rows run from the frame's first beat to its last of payload.

`last_byte` counts from the start of the beat in which the payload begins. A `slow` frame is all
payload, and goes to the next slot of the slow path's ring."""

DESTINATION = data.StructLayout({"write": 1, "address": ADDRESS_WIDTH})

_BEATS_QUEUED = 16
_BURSTS_OUTSTANDING = 128


class PayloadWriter(wiring.Component):  # type: ignore[type-arg]
    """Write or skip each stored request, as its destination says.

    `head` is the oldest row still needed, with one more bit than an address has; the user gives
    its content as `row` a cycle later. AW and W do not wait for each other.

    Latency: 2 cycles from a destination to AW, 7 or 8 to W; 1 from the last B to `written`.
    Throughput: 1 beat per cycle, at most 1 idle cycle per packet, and a packet every 2 cycles.
    """

    stored: Any
    destinations: Any
    head: Signal
    row: Signal
    axi: Any
    written: Any
    slot: Signal
    slot_taken: Signal
    slot_written: Any

    def __init__(self, width: int, depth: int) -> None:
        super().__init__(
            {
                "stored": In(stream.Signature(STORED)),
                "destinations": In(stream.Signature(DESTINATION)),
                "head": Out(exact_log2(depth) + 1),
                "row": In(width),
                "axi": Out(axi4_write_signature(width)),
                "written": Out(WRITTEN),
                "slot": In(ADDRESS_WIDTH),
                "slot_taken": Out(1),
                "slot_written": Out(WRITTEN),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        axi, width = self.axi, len(self.row)
        size = width // 8
        bits = exact_log2(size)

        m.submodules.bursts = bursts = BurstSplitter(width)
        extra = 1  # a register after the buffer's block RAM
        m.submodules.packer = packer = Packer(
            width, exact_log2(burst_boundary(width)), gather=False, extra=extra
        )
        m.submodules.beats = beats = Fifo(
            data.StructLayout({"data": width, "strb": size, "last": 1}), _BEATS_QUEUED
        )
        m.submodules.unanswered = unanswered = Fifo(
            data.StructLayout({"last": 1, "slow": 1}), _BURSTS_OUTSTANDING
        )

        stored = self.stored.payload
        slot = Cat(1, self.slot)
        destination: Any = DESTINATION(named(m, Mux(stored.slow, slot, self.destinations.payload)))
        offered = self.stored.valid & (self.destinations.valid | stored.slow)
        start = named(m, offered & packer.spans.ready & bursts.i.ready)
        next_frame = Signal.like(self.head)
        with m.If(start):
            skipped = Mux(destination.write, stored.payload_start[bits:], stored.rows)
            m.d.sync += [
                self.head.eq(next_frame + skipped),
                next_frame.eq(next_frame + stored.rows),
            ]
        with m.Elif(packer.take):
            m.d.sync += self.head.eq(self.head + 1)

        room = Signal()
        m.d.sync += room.eq(beats.level < _BEATS_QUEUED - Packer.ROWS_IN_FLIGHT - extra)
        at = packer.row.at
        m.d.comb += [
            self.stored.ready.eq(start),
            self.destinations.ready.eq(start & ~stored.slow),
            self.slot_taken.eq(start & stored.slow),
            bursts.mark.eq(stored.slow),
            bursts.i.valid.eq(start & destination.write),
            bursts.i.payload.address.eq(destination.address),
            bursts.i.payload.length.eq(stored.payload_length),
            packer.spans.valid.eq(start & destination.write),
            packer.spans.payload.offset.eq(stored.payload_start),
            packer.spans.payload.last_byte.eq(stored.last_byte),
            packer.spans.payload.first.eq(1),
            packer.spans.payload.last.eq(1),
            packer.spans.payload.position.eq(destination.address),
            packer.take.eq(packer.hungry & room),
            packer.data.eq(registered(m, self.row, "buffer_row")),
            beats.i.valid.eq(packer.row.valid),
            beats.i.payload.data.eq(packer.row.data),
            beats.i.payload.strb.eq(ones_below(at.high, size) & ~ones_below(at.low, size)),
            beats.i.payload.last.eq(at.last | at.index.all()),
            axi.wvalid.eq(beats.o.valid),
            axi.wdata.eq(beats.o.payload.data),
            axi.wstrb.eq(beats.o.payload.strb),
            axi.wlast.eq(beats.o.payload.last),
            beats.o.ready.eq(axi.wready),
            # Only an AW handshake can fill `unanswered`, so `awvalid` never falls before one.
            axi.awvalid.eq(bursts.o.valid & unanswered.i.ready),
            bursts.o.ready.eq(axi.awready & unanswered.i.ready),
            unanswered.i.valid.eq(bursts.o.valid & axi.awready),
            unanswered.i.payload.last.eq(bursts.o.payload.last),
            unanswered.i.payload.slow.eq(bursts.o.payload.mark),
            axi.bready.eq(unanswered.o.valid),
            unanswered.o.ready.eq(axi.bvalid),
        ]
        drive_address(m, axi, "aw", bursts.o.payload.address, bursts.o.payload.len, width)

        failed = Signal()
        answered = unanswered.o.payload
        m.d.sync += [self.written.eq(0), self.slot_written.eq(0)]
        with m.If(axi.bvalid & axi.bready):
            with m.If(answered.last):
                for port, ours in ((self.written, 0), (self.slot_written, 1)):
                    m.d.sync += port.valid.eq(answered.slow == ours)
                    m.d.sync += port.error.eq(failed | axi.bresp[1])
                m.d.sync += failed.eq(0)
            with m.Else():
                m.d.sync += failed.eq(failed | axi.bresp[1])
        return m
