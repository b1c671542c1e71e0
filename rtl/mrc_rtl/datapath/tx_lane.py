"""One plane's transmit path."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from mrc_rtl.datapath.buses import axi4_read_signature, axis_signature
from mrc_rtl.datapath.tx_layouts import FAULT, FRAME, order_layout
from mrc_rtl.datapath.tx_reader import PayloadReader
from mrc_rtl.datapath.tx_sender import FrameSender
from mrc_rtl.datapath.words import (
    choose,
    count_in_beat,
    delayed,
    ones_below,
    registered,
    split,
)
from mrc_rtl.descriptors import CONTROL_DEPTH, DATA_DEPTH, DATA_DONE, WRITTEN
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.ram import apart
from mrc_rtl.lib.streams import Fifo


class TxLane(wiring.Component):  # type: ignore[type-arg]
    """Queue headers, fetch payloads, and join them into frames, control packets first.

    A write starts only when all its payload is in the buffer, so a frame has no gap and one that
    could not be read is never begun.

    Header beats may be wider than the lane's. A lane that is `far` registers them, and its pieces.

    Latency: 3 cycles from a control packet's last header beat to `FrameSender`, or 4 if `far`.
    Throughput: 1 beat per cycle, with no cycle between frames.
    """

    order: Any
    piece_valid: Signal
    header_valid: Signal
    axi: Any
    tx: Any
    data_done: Any
    control_done: Signal
    raw_done: Any
    payload_read: Signal
    read_fault: Any

    def __init__(self, width: int, buffer_bytes: int, header_width: int, *, far: bool) -> None:
        self._width, self._buffer_bytes, self._far = width, buffer_bytes, far
        super().__init__(
            {
                "order": In(order_layout(header_width)),
                "piece_valid": In(1),
                "header_valid": In(1),
                "axi": Out(axi4_read_signature(width)),
                "tx": Out(axis_signature(width)),
                "data_done": Out(DATA_DONE),
                "control_done": Out(1),
                "raw_done": Out(WRITTEN),
                "payload_read": Out(1),
                "read_fault": Out(stream.Signature(FAULT)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        width, order = self._width, self.order
        piece_valid, header_valid = self.piece_valid, self.header_valid
        if self._far:
            order = registered(m, order, "crossed")
            piece_valid = registered(m, piece_valid, "crossed_piece", reset=True)
            header_valid = registered(m, header_valid, "crossed_header", reset=True)
        size = width // 8
        bits = exact_log2(size)

        m.submodules.reader = reader = PayloadReader(width, self._buffer_bytes)
        m.submodules.sender = sender = FrameSender(width)
        m.submodules.writes = writes = Fifo(FRAME, DATA_DEPTH)
        m.submodules.controls = controls = Fifo(FRAME, CONTROL_DEPTH)
        rows = (DATA_DEPTH + CONTROL_DEPTH) << len(order.beat)
        headers: Any = Memory(shape=len(order.header), depth=rows, init=[])
        m.submodules.headers = headers
        store = headers.write_port()
        fetch = headers.read_port()
        wiring.connect(m, reader.axi, wiring.flipped(self.axi))
        wiring.connect(m, sender.tx, wiring.flipped(self.tx))

        stored = named(m, header_valid & order.last)
        m.d.comb += [
            reader.pieces.valid.eq(piece_valid),
            reader.pieces.payload.eq(order.piece),
            store.en.eq(header_valid),
            store.addr.eq(Cat(order.beat, _slot(m, "store", order.is_write, stored))),
            store.data.eq(order.header),
            writes.i.valid.eq(stored & order.is_write),
            writes.i.payload.eq(order.frame),
            controls.i.valid.eq(stored & ~order.is_write),
            controls.i.payload.eq(order.frame),
        ]

        busy = Signal()
        frame: Any = Signal(FRAME, reset_less=True)
        is_write = Signal(reset_less=True)
        drop = Signal(reset_less=True)
        beat = Signal.like(sender.beat, reset_less=True)
        beats_left = Signal.like(beat, reset_less=True)  # after this one
        last = Signal(reset_less=True)

        issue = named(m, busy & sender.room)
        in_payload = named(m, (beat >= frame.header_length[bits:]) & (frame.rows != 0))
        with m.If(issue):
            m.d.sync += [
                beat.eq(beat + 1),
                beats_left.eq(beats_left - 1),
                last.eq(beats_left == 1),
                frame.rows.eq(frame.rows - in_payload),
            ]

        empty = named(m, ~writes.o.payload.has_payload)
        failed = named(m, ~empty & reader.landed.payload)
        write_ready = writes.o.valid & (empty | reader.landed.valid)
        write_next = named(m, write_ready & ~controls.o.valid & ~(failed & self.read_fault.valid))
        with m.If(self.read_fault.ready):
            m.d.sync += self.read_fault.valid.eq(0)
        chosen: Any = FRAME(named(m, Mux(controls.o.valid, controls.o.payload, writes.o.payload)))
        with m.If(~busy | issue & last):
            m.d.comb += [
                controls.o.ready.eq(1),
                writes.o.ready.eq(write_next),
                reader.landed.ready.eq(write_next & ~empty),
            ]
            m.d.sync += [
                busy.eq(controls.o.valid | write_next),
                frame.eq(chosen),
                is_write.eq(write_next),
                drop.eq(write_next & failed),
                beat.eq(0),
                beats_left.eq((chosen.icrc_word + 1)[bits - 2 :]),
                last.eq(chosen.icrc_word < size // 4 - 1),
            ]
            with m.If(write_next & failed & ~writes.o.payload.raw):
                m.d.sync += [
                    self.read_fault.valid.eq(1),
                    self.read_fault.payload.eq(writes.o.payload.fault),
                ]

        def bytes_below(limit: Value, name: str) -> Value:
            count = delayed(m, count_in_beat(beat, limit, size), 2, name)
            return named(m, ones_below(count, size, 8))

        header_mask = bytes_below(frame.header_length, "header_bytes")
        used_mask = bytes_below(frame.payload_end, "used_bytes")
        # Both are block RAM, so their rows are registered before any logic.
        parts = split(registered(m, fetch.data, "header_row"), width)
        part = beat[: exact_log2(len(parts))]
        header = choose(delayed(m, part, 2, "part") if len(part) else part, parts)
        payload = registered(m, reader.row, "payload_row")
        slot = _slot(m, "fetch", is_write, issue & last)
        m.d.comb += [
            fetch.en.eq(apart(fetch, store)),
            fetch.addr.eq(Cat(beat[len(part) :][: len(order.beat)], slot)),
            reader.next_row.eq(issue & in_payload),
            sender.issue.eq(issue),
            sender.beat.eq(beat),
            sender.last.eq(last),
            sender.frame.eq(frame),
            sender.is_write.eq(is_write),
            sender.drop.eq(drop),
            sender.data.eq(header & header_mask | payload & used_mask & ~header_mask),
            self.data_done.eq(sender.data_done),
            self.control_done.eq(sender.control_done),
            self.raw_done.eq(sender.raw_done),
            self.payload_read.eq(reader.finished),
        ]
        return m


def _slot(m: Module, name: str, is_write: Value, finished: Value) -> Value:
    """The present slot of the header RAM: a ring for writes, then one for control packets."""
    write = Signal(range(DATA_DEPTH), name=f"{name}_write_slot")
    control = Signal(range(CONTROL_DEPTH), name=f"{name}_control_slot")
    with m.If(finished & is_write):
        m.d.sync += write.eq(write + 1)
    with m.If(finished & ~is_write):
        m.d.sync += control.eq(control + 1)
    return Mux(is_write, write, control | DATA_DEPTH)
