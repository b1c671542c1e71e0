"""Payload from host memory into a lane's transmit buffer."""

from typing import Any

from amaranth.hdl import Cat, Module, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from mrc_driver.config import MAX_SGES
from mrc_rtl.datapath.bursts import BurstSplitter, drive_address
from mrc_rtl.datapath.buses import axi4_read_signature
from mrc_rtl.datapath.packer import Packer, span_layout
from mrc_rtl.datapath.tx_layouts import GATHER
from mrc_rtl.datapath.words import registered
from mrc_rtl.descriptors import DATA_DEPTH, SEGMENT
from mrc_rtl.lib.bits import named, select
from mrc_rtl.lib.ram import apart
from mrc_rtl.lib.streams import Fifo


class PayloadReader(wiring.Component):  # type: ignore[type-arg]
    """Gather each payload into rows that are aligned as the beats of its frame will be.

    Rows are reserved before the first read, so R never waits for the MAC. `landed` offers one
    bit for each packet that is whole in the buffer: whether a read failed. `row` is the oldest
    row as of the cycle before, and `next_row` frees it.

    Latency: 5 cycles to AR; 4 or 5 from the last R beat to `landed`.
    Throughput: 1 beat per cycle, at most 1 idle cycle per packet, and 2 cycles per segment.
    """

    gather: Any
    axi: Any
    landed: Any
    finished: Signal
    next_row: Signal
    row: Signal

    def __init__(self, width: int, buffer_bytes: int) -> None:
        self._width, self._buffer_bytes = width, buffer_bytes
        super().__init__(
            {
                "gather": In(stream.Signature(GATHER, always_ready=True)),
                "axi": Out(axi4_read_signature(width)),
                "landed": Out(stream.Signature(1)),
                "finished": Out(1),  # a packet has had its last R beat
                "next_row": In(1),
                "row": Out(width),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        width, axi = self._width, self.axi
        bits, position_bits = exact_log2(width // 8), exact_log2(self._buffer_bytes)
        depth = self._buffer_bytes >> bits

        m.submodules.jobs = jobs = Fifo(GATHER, DATA_DEPTH)
        m.submodules.bursts = bursts = BurstSplitter(width)
        m.submodules.spans = spans = Fifo(span_layout(width, position_bits), 2 * DATA_DEPTH)
        m.submodules.packer = packer = Packer(width, position_bits, gather=True)
        buffer: Any = Memory(shape=width, depth=depth, init=[])
        m.submodules.buffer = buffer
        m.submodules.results = results = Fifo(1, DATA_DEPTH, quick=True)
        write = buffer.write_port()
        read = buffer.read_port()

        m.d.comb += [jobs.i.valid.eq(self.gather.valid), jobs.i.payload.eq(self.gather.payload)]
        job = jobs.o.payload

        free = Signal(range(depth + 1), init=depth)
        tail = Signal(range(depth))
        head = Signal(range(depth))
        waiting = Signal(MAX_SGES)  # segments of the job whose rows are reserved
        first = Signal(reset_less=True)
        position = Signal(position_bits, reset_less=True)

        reserve = named(m, jobs.o.valid & (waiting == 0) & (free >= job.rows))
        available = named(m, free + registered(m, self.next_row, "freed", reset=True))
        m.d.sync += free.eq(available)
        with m.If(reserve):
            m.d.sync += [
                free.eq(available - job.rows),
                tail.eq(tail + job.rows),
                waiting.eq(job.present),
                first.eq(1),
                position.eq(Cat(job.header_length[:bits], tail)),
            ]

        later = named(m, waiting & (waiting - 1), MAX_SGES)
        chosen = select(named(m, waiting ^ later), [Value.cast(s) for s in job.segments])
        segment: Any = SEGMENT(named(m, chosen))
        issue = named(m, waiting.any() & bursts.i.ready & spans.i.ready)
        with m.If(issue):
            m.d.sync += [waiting.eq(later), first.eq(0)]
        m.d.comb += [
            jobs.o.ready.eq(issue & (later == 0)),
            bursts.i.valid.eq(issue),
            bursts.i.payload.eq(segment),
            spans.i.valid.eq(issue),
            spans.i.payload.offset.eq(segment.address),
            spans.i.payload.last_byte.eq(segment.address[:bits] + segment.length - 1),
            spans.i.payload.first.eq(first),
            spans.i.payload.last.eq(later == 0),
            spans.i.payload.position.eq(position),
            axi.arvalid.eq(bursts.o.valid),
            bursts.o.ready.eq(axi.arready),
        ]
        drive_address(m, axi, "ar", bursts.o.payload.address, bursts.o.payload.len, width)

        wiring.connect(m, spans.o, packer.spans)
        rdata = Signal(width, reset_less=True)
        with m.If(axi.rvalid):
            m.d.sync += rdata.eq(axi.rdata)
        m.d.comb += [
            axi.rready.eq(packer.hungry),
            packer.take.eq(axi.rvalid & packer.hungry),
            packer.bad.eq(axi.rresp[1]),
            packer.data.eq(rdata),
            write.en.eq(packer.row.valid),
            write.addr.eq(packer.row.at.index),
            write.data.eq(packer.row.data),
            results.i.valid.eq(packer.row.valid & packer.row.at.last),
            results.i.payload.eq(packer.row.at.bad),
            read.en.eq(apart(read, write)),
            read.addr.eq(head),
            self.row.eq(read.data),
        ]
        wiring.connect(m, results.o, wiring.flipped(self.landed))
        m.d.sync += [head.eq(head + self.next_row), self.finished.eq(results.i.valid)]
        return m
