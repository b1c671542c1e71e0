"""The byte shifter between host memory's alignment and a frame's."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from mrc_rtl.datapath.words import delayed, ones_below, registered, rotate_bytes, split
from mrc_rtl.lib.bits import named


def span_layout(width: int, position_bits: int) -> data.StructLayout:
    """Some bytes, at least one, in consecutive source beats. Spans make up packets."""
    return data.StructLayout(
        {
            "offset": exact_log2(width // 8),  # in the first beat
            "last_byte": 13,  # counted from the start of that beat
            "first": 1,
            "last": 1,
            "position": position_bits,  # with `first`: the byte address that the packet goes to
        }
    )


class Packer(wiring.Component):  # type: ignore[type-arg]
    """Move the spans of a packet end to end into rows, from any byte address on.

    While `hungry`, the user may `take` a source beat, and gives its `data` 1 + `extra` cycles
    later. With `take`, `bad` spoils the packet. Without `gather` each packet must be one span.

    Latency: 3 + `extra` cycles from `take` to `row`, which cannot be stalled.
    Throughput: 1 beat per cycle, and 1 more cycle if a packet's last beat makes two rows.
    """

    ROWS_IN_FLIGHT = 5
    """At most this many rows, plus `extra`, follow the user's last choice to `take`."""

    spans: Any
    hungry: Signal
    take: Signal
    bad: Signal
    data: Signal
    row: Any

    def __init__(self, width: int, position_bits: int, *, gather: bool, extra: int = 0) -> None:
        self._gather, self._extra = gather, extra
        self._bits = bits = exact_log2(width // 8)
        self._step = data.StructLayout(
            {
                "index": position_bits - bits,
                "low": bits,  # the packet's bytes in this row are `low` up to but not `high`
                "high": bits + 1,
                "last": 1,
                "bad": 1,
            }
        )
        super().__init__(
            {
                "spans": In(stream.Signature(span_layout(width, position_bits))),
                "hungry": Out(1),
                "take": In(1),
                "bad": In(1),
                "data": In(width),
                "row": Out(data.StructLayout({"valid": 1, "data": width, "at": self._step})),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bits, size = self._bits, 1 << self._bits
        span = self.spans.payload

        # Stage 0: walk the source beats of a span.
        busy = Signal()
        flush = Signal()
        offset = Signal(bits, reset_less=True)
        last_byte = Signal(13, reset_less=True)  # from the start of the present beat
        final = Signal(reset_less=True)  # the span ends in this beat
        closes_packet = Signal(reset_less=True)
        position = Signal.like(span.position, reset_less=True)
        low = Signal(bits, reset_less=True)
        spoilt = Signal()

        fill, index = position[:bits], position[bits:]
        last = named(m, final & closes_packet)
        # The place in the row, or in the next one, of the last byte of this beat.
        reach = named(m, fill + Mux(final, last_byte[:bits], size - 1) - offset, bits + 1)
        spills = reach[bits]
        full = named(m, spills | reach[:bits].all())
        next_fill = named(m, reach + 1, bits)

        m.d.comb += [
            self.hungry.eq(busy & ~flush),
            self.spans.ready.eq(~busy | self.take & final),
        ]
        with m.If(self.take):
            m.d.sync += [
                offset.eq(0),
                last_byte[bits:].eq(last_byte[bits:] - 1),
                final.eq(last_byte[bits:] == 1),
                fill.eq(next_fill),
                spoilt.eq((spoilt | self.bad) & ~last),
            ]
            with m.If(full):
                m.d.sync += [index.eq(index + 1), low.eq(0)]
        with m.If(self.spans.ready):
            m.d.sync += [
                busy.eq(self.spans.valid),
                offset.eq(span.offset),
                last_byte.eq(span.last_byte),
                final.eq(span.last_byte[bits:] == 0),
                closes_packet.eq(span.last),
            ]
            with m.If(self.spans.valid & span.first):
                m.d.sync += [position.eq(span.position), low.eq(span.position)]

        # Stages 1 and 2: rotate.
        step: Any = Signal(self._step, reset_less=True)
        emit = Signal()
        kept = Signal(bits, reset_less=True)  # bytes of the row that earlier beats gave
        spilt = registered(m, next_fill, "spilt")
        m.d.sync += flush.eq(self.take & last & spills)
        with m.If(flush):
            m.d.sync += [
                emit.eq(1),
                kept.eq(spilt),
                step.index.eq(step.index + 1),
                step.low.eq(0),
                step.high.eq(spilt),
                step.last.eq(1),
            ]
        with m.Else():
            m.d.sync += [
                emit.eq(self.take & (full | last)),
                kept.eq(fill),
                step.index.eq(index),
                step.low.eq(low),
                step.high.eq(Mux(full, size, next_fill)),
                step.last.eq(last & ~spills),
                step.bad.eq(spoilt | self.take & self.bad),
            ]
        extra = self._extra
        taken = delayed(m, self.take, 2 + extra, "taken")
        rotation = delayed(m, (fill - offset)[:bits], 1 + extra, "rotation")
        rotated = rotate_bytes(m, self.data, rotation)

        # Stage 3: complete the row from what earlier beats left.
        held = Signal.like(self.data, reset_less=True)
        emit_next = delayed(m, emit, 1 + extra, "emit_next", reset=True)
        kept_next = delayed(m, kept, 1 + extra, "kept_next")
        old = named(m, ones_below(registered(m, kept_next, "kept_now"), size, 8))
        m.d.comb += [
            self.row.valid.eq(registered(m, emit_next, "row_valid", reset=True)),
            self.row.at.eq(delayed(m, step, 2 + extra, "step")),
            self.row.data.eq(held & old | rotated & ~old),
        ]
        if self._gather:
            stays = Mux(taken, Mux(emit_next, 0, ones_below(kept_next, size)), (1 << size) - 1)
            stay = registered(m, stays, "stay")
            # Byte by byte, so that `stay` becomes the registers' enables and costs no LUT per bit.
            pairs = zip(split(held, 8), split(rotated, 8), strict=True)
            m.d.sync += held.eq(Cat(Mux(stay[n], *pair) for n, pair in enumerate(pairs)))
        else:
            with m.If(registered(m, taken, "rotated_valid")):
                m.d.sync += held.eq(rotated)
        return m
