"""On a 64-bit bus, headers wait in RAM as rows, and become a descriptor only for their engine."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from mrc_rtl.datapath import headers as h
from mrc_rtl.datapath.headers import cut, size
from mrc_rtl.datapath.rx_row_parser import FINDINGS, NUMBERED_ROW, ROW_BYTES, Row, within
from mrc_rtl.descriptors import RX_PACKET, Opcode, Trim
from mrc_rtl.lib.bits import index_of, named, round_robin, select
from mrc_rtl.lib.block import Block, assign, copy, held, view
from mrc_rtl.lib.ram import apart
from mrc_rtl.lib.streams import Fifo

NOTE = data.StructLayout({**FINDINGS.members, "trim": 2, "payload_length": 13})
"""What the rows do not say of their packet."""
QUEUED_ROW = data.StructLayout({"row": NUMBERED_ROW, "last": 1, "note": NOTE})


def _first_row(responses: bool) -> Row:
    return Row.SOURCE_HIGH if responses else Row.SOURCE_MAC


class RowQueue(Block):
    """Every frame's rows go to the next free slot. They stay if its note comes on `i`, with the
    last of them or later, but before the next frame's first.

    Latency: 3 cycles to a packet's first row. Throughput: 1 row per cycle, and 1 more per packet.
    """

    def __init__(self, depth: int, *, responses: bool) -> None:
        self._depth, self._responses = depth, responses
        super().__init__(
            {
                "row": In(NUMBERED_ROW),
                "i": In(stream.Signature(NOTE)),
                "o": Out(stream.Signature(QUEUED_ROW)),
                "level": Out(range(depth + 4)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        out, first = self.o.payload, _first_row(self._responses)
        kept = ("last_row", "ipv6") if self._responses else tuple(NOTE.members)
        layout = data.StructLayout({name: NOTE[name].shape for name in kept})
        m.submodules.notes = notes = Fifo(layout, self._depth)
        head = Signal(range(2 * self._depth))
        tail = Signal.like(head)
        number = Signal(4, init=first)
        rows: Any = Memory(shape=8 * ROW_BYTES, depth=1 << len(number) + len(head), init=[])
        m.submodules.rows = rows
        write, read = rows.write_port(), rows.read_port()
        fetch = named(m, notes.o.valid & (~self.o.valid | self.o.ready & ~out.last))
        m.d.comb += [
            *assign(write, en=1, addr=Cat(self.row.number, tail), data=self.row.bytes),
            *assign(read, en=fetch & apart(read, write), addr=Cat(number, head)),
            *copy(notes.i.payload, self.i.payload, kept),
            *copy(out.note, notes.o.payload, kept),
            notes.i.valid.eq(self.i.valid),
            notes.o.ready.eq(self.o.valid & self.o.ready & out.last),
            self.level.eq(notes.level),
            self.i.ready.eq(notes.i.ready),
            out.row.bytes.eq(read.data),
        ]
        fetched = Signal.like(number, reset_less=True)
        last = Signal(reset_less=True)
        m.d.comb += [out.row.number.eq(fetched), out.last.eq(last)]
        m.d.sync += tail.eq(tail + (self.i.valid & self.i.ready))
        with m.If(self.o.ready):
            m.d.sync += self.o.valid.eq(0)
        with m.If(fetch):
            final = Row.LAST if self._responses else Row.LAST_OF_REQUEST
            ends = named(m, (number == final) | (number == out.note.last_row))
            m.d.sync += [self.o.valid.eq(1), fetched.eq(number), last.eq(ends)]
            m.d.sync += [number.eq(Mux(ends, first, number + 1)), head.eq(head + ends)]
        return m


class RowLoader(Block):
    """Takes packets from the lanes in turn, and puts each row's fields into one descriptor.

    Unused fields are zero, as are those that a trimmed packet has lost.

    Latency: 2 cycles and 1 per row. Throughput: 1 row per cycle while no packet is on offer.
    """

    def __init__(self, planes: int, *, responses: bool) -> None:
        self._responses = responses
        super().__init__(
            {
                "ev_swap": In(1),
                "i": In(stream.Signature(QUEUED_ROW)).array(planes),
                "o": Out(stream.Signature(RX_PACKET)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        offers = named(m, Cat(lane.valid for lane in self.i))
        chosen = Signal(len(offers))
        latest = Signal.like(chosen)
        coming = view(QUEUED_ROW, "coming")
        m.d.comb += coming.eq(select(chosen, [lane.payload for lane in self.i]))
        advance = ~self.o.valid
        m.d.comb += [lane.ready.eq(advance & chosen[n]) for n, lane in enumerate(self.i)]

        row = Signal(8 * ROW_BYTES, reset_less=True)
        at = Signal(Row.LAST + 1)  # the row's number, one-hot
        last = Signal()
        packet = held(m, self.o.payload, "packet")
        with m.If(self.o.ready):
            m.d.sync += self.o.valid.eq(0)
        with m.If(advance):
            busy = chosen.any()
            with m.If(busy):
                m.d.sync += latest.eq(chosen)
            with m.If(~busy):
                m.d.sync += chosen.eq(round_robin(m, offers, latest))
            with m.Elif(coming.last):
                m.d.sync += chosen.eq(round_robin(m, named(m, offers & ~chosen), chosen))
            m.d.sync += [row.eq(coming.row.bytes), at.eq(Mux(busy, 1 << coming.row.number, 0))]
            m.d.sync += [last.eq(busy & coming.last), self.o.valid.eq(last)]
        # The only row that can wait behind an offer is the next packet's first.
        first = _first_row(self._responses)
        loading = named(m, at & ~(self.o.valid << first))
        self._load(m, packet, row, loading)
        # Last, so that the zeros become the registers' resets and cost no LUT per bit.
        with m.If(loading[first]):
            m.d.sync += [packet.eq(0), packet.plane.eq(index_of(chosen))]
            # The lane still offers the packet's next row.
            m.d.sync += copy(packet, coming.note, ("ipv6", "ce", "trim", "payload_length"))
            if self._responses:
                m.d.sync += packet.source_ip[64:].eq(Mux(coming.note.ipv6, row, 0))
            else:
                m.d.sync += packet.source_mac.eq(within(h.ETHERNET, row, 6).source)
        return m

    def _load(self, m: Module, packet: Any, row: Signal, at: Value) -> None:
        transport = packet.transport
        bth = within(h.BTH, row, 0)
        with m.If(at[Row.SOURCE_LOW]):
            m.d.sync += packet.source_ip[:32].eq(within(h.IPV4, row, 12).source)
            with m.If(packet.ipv6):
                m.d.sync += packet.source_ip[:64].eq(row)
        with m.If(at[Row.BTH]):
            m.d.sync += copy(transport, bth, ("opcode", "dest_qp"))
        with m.If(at[Row.BTH + 1]):
            m.d.sync += copy(transport, within(h.BTH, row, ROW_BYTES), ("psn", "ack_req", "rtx"))
        if self._responses:
            _load_response(m, transport, row, at)
            return
        with m.If(at[Row.SOURCE_HIGH] & packet.ipv6):
            m.d.sync += packet.source_ip[64:].eq(row)
        udp = within(h.UDP, row, 0)
        with m.If(at[Row.UDP]):
            m.d.sync += packet.udp_length.eq(udp.length)
        half = named(m, Mux(at[Row.UDP], udp.source_port, within(h.IPV6, row, 0).label))
        for n in range(2):
            with m.If(Mux(self.ev_swap == n, at[Row.UDP], at[Row.LABEL] & packet.ipv6)):
                m.d.sync += packet.entropy.word_select(n, 16).eq(half)
        _load_request(m, packet, row, at)


def _kind(m: Module, at: Value, test: Value, name: str) -> Signal:
    """Whether the packet's opcode passes `test`, from the row after the BTH's first."""
    passes = Signal(name=f"is_{name}", reset_less=True)
    with m.If(at[Row.BTH]):
        m.d.sync += passes.eq(test)
    return passes


def _extension_word(row: Value, at: Value, offset: int) -> tuple[Value, Value]:
    """Whether `row` has the word at that byte of the extension headers, and that word."""
    number, start = divmod(size(h.BTH) + offset, ROW_BYTES)
    return at[Row.BTH + number], cut(row, start, 4)


def _load_fields(
    m: Module, target: Any, header: data.StructLayout, words: list[tuple[Value, Value]]
) -> None:
    """Load the fields that `target` shares with `header`, each word of it when that passes."""
    for name, field in header:
        if name not in target.shape().members:
            continue
        value = Value.cast(target[name])
        for low in range(0, field.width, 32):
            from_end, start = divmod(field.offset + low, 32)
            present, word = words[size(header) // 4 - 1 - from_end]
            with m.If(present):
                m.d.sync += value[low:][:32].eq(word[start:])


def _words(row: Value, at: Value, header: data.StructLayout) -> list[tuple[Value, Value]]:
    return [_extension_word(row, at, offset) for offset in range(0, size(header), 4)]


def _load_request(m: Module, packet: Any, row: Value, at: Value) -> None:
    transport, ext, opcode = packet.transport, packet.transport.ext, within(h.BTH, row, 0).opcode
    is_write = _kind(m, at, h.is_write(opcode), "write")
    has_immediate = _kind(m, at, h.has_immediate(opcode), "immediate")
    is_probe = _kind(m, at, opcode == Opcode.PROBE, "probe")
    is_endpoint = _kind(m, at, opcode == Opcode.ENDPOINT_REQUEST, "endpoint")
    has_tseth = Signal(reset_less=True)
    with m.If(at[Row.BTH + 1]):
        ts = within(h.BTH, row, ROW_BYTES).ts
        m.d.sync += has_tseth.eq(ts & is_write)
        # A timestamp that a trim cut off is echoed as 0, so no service time may be added.
        trimmed = packet.trim.matches(Trim.TRIMMED, Trim.LASTHOP)
        m.d.sync += transport.tsr.eq(trimmed & (ts | is_probe))

    # A TSETH puts all that follows it one word later.
    turned = named(m, Mux(has_tseth, row.rotate_left(32), row))
    later = []
    for offset in range(size(h.METH), size(h.METH, h.RETH, h.IMMDT), 4):
        plain, word = _extension_word(turned, at, offset)
        later.append((Mux(has_tseth, _extension_word(row, at, offset + 4)[0], plain), word))
    with m.If(is_write):
        _load_fields(m, ext.write, h.METH, _words(row, at, h.METH))
        _load_fields(m, ext.write, h.RETH, later)
    with m.If(has_immediate):
        _load_fields(m, ext.write, h.IMMDT, later[-1:])
    with m.If(is_probe):
        _load_fields(m, ext.probe, h.PETH, _words(row, at, h.PETH))
    with m.If(is_endpoint):
        _load_fields(m, ext.endpoint, h.ERTH, _words(row, at, h.ERTH))

    # The TSETH of a write and that which ends the other two are in the same half of their rows.
    in_write, word = _extension_word(row, at, size(h.METH))
    in_others, _ = _extension_word(row, at, size(h.PETH) - size(h.TSETH))
    stamp = h.view(h.TSETH, word)
    with m.If(in_write & has_tseth | in_others & (is_probe | is_endpoint)):
        with m.If(stamp.ftype == h.FTYPE_TIMESTAMP):
            m.d.sync += [transport.ts.eq(1), *copy(transport, stamp, ("tsr", "tx_timestamp"))]


def _load_response(m: Module, transport: Any, row: Value, at: Value) -> None:
    ext, opcode = transport.ext, within(h.BTH, row, 0).opcode
    for code, header, target in (
        (Opcode.ACK, h.AETH, ext.ack),
        (Opcode.SACK, h.SETH, ext.sack),
        (Opcode.NACK, h.NETH, ext.nack),
        (Opcode.ENDPOINT_RESPONSE, h.EETH, ext.endpoint),
    ):
        with m.If(_kind(m, at, opcode == code, code.name.lower())):
            _load_fields(m, target, header, _words(row, at, header))
            _load_fields(m, transport, header, _words(row, at, header))
