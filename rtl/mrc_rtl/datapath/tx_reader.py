"""Payload from host memory into a lane's transmit buffer."""

from typing import Any

from amaranth.hdl import Cat, Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out
from amaranth.utils import ceil_log2, exact_log2

from mrc_driver.config import MAX_SGES
from mrc_rtl.datapath.bursts import BurstSplitter, drive_address
from mrc_rtl.datapath.buses import BOUNDARY, axi4_read_signature
from mrc_rtl.datapath.packer import Packer, span_layout
from mrc_rtl.datapath.tx_layouts import PIECE
from mrc_rtl.datapath.words import registered
from mrc_rtl.descriptors import DATA_DEPTH
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import assign, copy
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

    pieces: Any
    axi: Any
    landed: Any
    finished: Signal
    next_row: Signal
    row: Signal

    def __init__(self, width: int, buffer_bytes: int) -> None:
        self._width, self._buffer_bytes = width, buffer_bytes
        super().__init__(
            {
                "pieces": In(stream.Signature(PIECE, always_ready=True)),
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

        m.submodules.pieces = pieces = Fifo(PIECE, 1 << ceil_log2(MAX_SGES * DATA_DEPTH))
        m.submodules.bursts = bursts = BurstSplitter(width)
        m.submodules.spans = spans = Fifo(span_layout(width, position_bits), 2 * DATA_DEPTH)
        m.submodules.packer = packer = Packer(width, position_bits, gather=True)
        buffer: Any = Memory(shape=width, depth=depth, init=[])
        m.submodules.buffer = buffer
        m.submodules.results = results = Fifo(1, DATA_DEPTH, quick=True)
        write = buffer.write_port()
        read = buffer.read_port()

        m.d.comb += assign(pieces.i, valid=self.pieces.valid, payload=self.pieces.payload)

        # The queue is block RAM, so what goes into logic is registered first.
        piece = registered(m, pieces.o.payload, "piece")
        loaded = Signal()
        free = Signal(range(depth + 1), init=depth)
        tail = Signal(range(depth))
        head = Signal(range(depth))
        fits = ~piece.first | (free >= piece.rows)
        issue = named(m, loaded & fits & bursts.i.ready & spans.i.ready)
        available = named(m, free + registered(m, self.next_row, "freed", reset=True))
        m.d.sync += [free.eq(available), loaded.eq(pieces.o.valid & ~issue)]
        with m.If(issue & piece.first):
            m.d.sync += [free.eq(available - piece.rows), tail.eq(tail + piece.rows)]

        length, low = piece.segment.length, piece.segment.address[: exact_log2(BOUNDARY)]
        address = Cat(low, pieces.o.payload.segment.address[len(low) :])
        m.d.comb += [
            pieces.o.ready.eq(issue),
            bursts.i.valid.eq(issue),
            *assign(bursts.i.payload, address=address, length=length),
            spans.i.valid.eq(issue),
            *assign(spans.i.payload, offset=low, last_byte=low[:bits] + length - 1),
            *copy(spans.i.payload, piece, ("first", "last")),
            spans.i.payload.position.eq(Cat(piece.offset[:bits], tail)),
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
