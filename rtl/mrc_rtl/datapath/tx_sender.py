"""The end of a transmit lane: add the iCRC and meet the MAC's handshake."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from mrc_rtl.datapath.buses import axis_signature
from mrc_rtl.datapath.icrc import Icrc, icrc_from_state, unwinding_cycles
from mrc_rtl.datapath.tx_layouts import FRAME
from mrc_rtl.datapath.words import delayed, ones_below, registered
from mrc_rtl.descriptors import DATA_DONE, WRITTEN
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.streams import Fifo

_CREDITS = 16
"""Beats between issue and the MAC. More than that loop's cycles, or frames would have gaps."""


class FrameSender(wiring.Component):  # type: ignore[type-arg]
    """Finish frames whose beats are issued whenever there is `room`.

    A beat's `data` comes 2 cycles after `issue`, and is zero past the payload. A frame
    with `drop` takes its turn and is reported as done, but the MAC does not see it. A raw frame
    gets no iCRC.

    Latency: 8 cycles from `issue` to `tvalid` at 64 bits, and 1 more per doubling of the width.
    Throughput: 1 beat per cycle.
    """

    room: Signal
    issue: Signal
    beat: Signal
    last: Signal
    frame: Any
    is_write: Signal
    drop: Signal
    data: Signal
    tx: Any
    data_done: Any
    control_done: Signal
    raw_done: Any

    def __init__(self, width: int) -> None:
        super().__init__(
            {
                "room": Out(1),
                "issue": In(1),
                "beat": In(13 - exact_log2(width // 8)),
                "last": In(1),
                "frame": In(FRAME),
                "is_write": In(1),
                "drop": In(1),
                "data": In(width),
                "tx": Out(axis_signature(width)),
                "data_done": Out(DATA_DONE),
                "control_done": Out(1),
                "raw_done": Out(WRITTEN),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        width, tx = len(self.data), self.tx
        issue = registered(m, self.issue, "issue_late", reset=True)
        frame, beat, last, is_write, drop = (
            registered(m, getattr(self, name), f"{name}_late")
            for name in ("frame", "beat", "last", "is_write", "drop")
        )
        words = width // 32
        word_bits = exact_log2(words)
        note_layout = data.StructLayout(
            {
                "word": word_bits,
                "opens_icrc": 1,
                "last": 1,
                "is_write": 1,
                "drop": 1,
                "raw": 1,
                "payload_length": 13,
            }
        )

        # The beats wait in one queue while the CRC runs; its results catch up in the other.
        m.submodules.icrc = icrc = Icrc(width, len(self.beat))
        m.submodules.beats = beats = Fifo(width, _CREDITS)
        m.submodules.notes = notes = Fifo(
            data.StructLayout({"note": note_layout, "icrc": 32}), _CREDITS
        )

        issued: Any = Signal(note_layout)
        m.d.comb += [
            issued.word.eq(frame.icrc_word),
            issued.opens_icrc.eq(beat == frame.icrc_word[word_bits:]),
            issued.last.eq(last),
            issued.is_write.eq(is_write),
            issued.drop.eq(drop),
            issued.raw.eq(frame.raw),
            issued.payload_length.eq(frame.payload_length),
            # A last beat with only the iCRC's second half adds nothing to it.
            icrc.valid.eq(issue & (issued.opens_icrc | ~last)),
            icrc.beat.eq(beat),
            icrc.ip_start.eq(frame.ip_start),
            icrc.ipv6.eq(frame.ipv6),
            icrc.halfwords.eq(2 * words),
            icrc.data.eq(self.data),
            beats.i.valid.eq(registered(m, issue, "fetched", reset=True)),
            beats.i.payload.eq(self.data),
        ]
        unwinding = unwinding_cycles(width)
        summed = delayed(m, issued, Icrc.LATENCY, "issued")
        m.d.comb += [
            notes.i.valid.eq(delayed(m, issue, Icrc.LATENCY + unwinding, "issue", reset=True)),
            notes.i.payload.note.eq(delayed(m, summed, unwinding, "summed")),
            notes.i.payload.icrc.eq(icrc_from_state(m, icrc.state, summed.word)),
        ]

        note = notes.o.payload.note
        value = named(m, Mux(note.raw, 0, notes.o.payload.icrc))
        # The iCRC starts two bytes into a word: repeated with its halves swapped, it is in place.
        repeated = Cat(value[16:], value[:16]).replicate(words)
        icrc_start = Mux(note.opens_icrc, Cat(1, note.word), Mux(note.last, 0, 2 * words))
        before_icrc = named(m, ones_below(named(m, icrc_start), 2 * words, 16))
        in_last_word = Mux(note.raw, (note.payload_length - 1)[:2], 1)  # bytes, less one
        last_byte = named(m, Mux(note.last, Cat(in_last_word, note.word + 1), -1), word_bits + 2)

        offered: Any = Signal(note_layout, reset_less=True)
        tdata = Signal(width, reset_less=True)
        holding = Signal()
        advance = named(m, ~tx.tvalid | tx.tready)
        pop = named(m, advance & notes.o.valid)
        m.d.comb += [
            notes.o.ready.eq(advance),
            beats.o.ready.eq(pop),
            tx.tdata.eq(tdata),
            tx.tlast.eq(offered.last),
        ]
        with m.If(advance):
            m.d.sync += [
                holding.eq(notes.o.valid),
                offered.eq(note),
                tx.tvalid.eq(notes.o.valid & ~note.drop),
                tx.tkeep.eq(Cat(1, ones_below(last_byte, 4 * words - 1))),
                tdata.eq(beats.o.payload | repeated & ~before_icrc),
            ]

        done = named(m, holding & advance & offered.last)
        m.d.sync += [
            self.data_done.valid.eq(done & offered.is_write & ~offered.raw),
            self.data_done.payload_length.eq(offered.payload_length),
            self.control_done.eq(done & ~offered.is_write),
            self.raw_done.valid.eq(done & offered.raw),
            self.raw_done.error.eq(offered.drop),
        ]

        in_flight = Signal(range(_CREDITS + 1))
        m.d.sync += in_flight.eq(in_flight + self.issue - registered(m, pop, "popped", reset=True))
        m.d.comb += self.room.eq(~in_flight[-1])
        return m
