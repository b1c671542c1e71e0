"""A full-duplex gigabit MAC: a byte per 125 MHz cycle on one side, 64-bit beats on the other."""

from __future__ import annotations

from typing import Any

from amaranth.hdl import Cat, Module, Signal
from amaranth.lib import stream
from amaranth.lib.crc.catalog import CRC32_ETHERNET
from amaranth.lib.wiring import In, Out

from mrc_driver.config import MIN_FRAME
from mrc_fpga.boards.crossing import beat_layout
from mrc_rtl.lib.block import Block

WIDTH = 64
BEAT = beat_layout(WIDTH)
_PREAMBLE, _DELIMITER = 0x55, 0xD5
_PREAMBLE_BYTES, _FCS_BYTES, _GAP_BYTES = 8, 4, 12
_GIGABIT_FULL_DUPLEX_UP = 0b1101  # RGMII's in-band status


class Transmitter(Block):
    """Adds preamble, padding, FCS and gap. A frame that has begun must have no gap."""

    def __init__(self) -> None:
        super().__init__({"i": In(stream.Signature(BEAT)), "data": Out(8), "enable": Out(1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.crc = crc = CRC32_ETHERNET(8).create()
        word, keep, last = Signal(WIDTH, reset_less=True), Signal(WIDTH // 8), Signal()
        count, length, long_enough = Signal(4), Signal(range(MIN_FRAME)), Signal()
        byte, sending, in_fcs, fcs_index = Signal(8), Signal(), Signal(), Signal(2)
        beat = self.i.payload
        # The beat is popped a cycle after it is copied, which keeps `ready` a register.
        load = [word.eq(beat.data), keep.eq(beat.keep), last.eq(beat.last), self.i.ready.eq(1)]

        def after(cycles: int, state: str, *statements: Any) -> None:
            m.d.sync += count.eq(count + 1)
            with m.If(count == cycles - 1):
                m.d.sync += [count.eq(0), *statements]
                m.next = state

        m.d.sync += [s.eq(0) for s in (self.i.ready, byte, crc.start, crc.valid, in_fcs)]
        m.d.sync += [sending.eq(1), length.eq(length + 1), fcs_index.eq(count)]
        with m.If(length == MIN_FRAME - 2):
            m.d.sync += long_enough.eq(1)
        with m.FSM():
            with m.State("IDLE"):
                m.d.sync += sending.eq(0)
                with m.If(self.i.valid):
                    m.next = "PREAMBLE"
            with m.State("PREAMBLE"):
                m.d.sync += [byte.eq(_PREAMBLE), crc.start.eq(1), length.eq(0), long_enough.eq(0)]
                m.d.sync += load[:-1]
                after(_PREAMBLE_BYTES, "DATA", byte.eq(_DELIMITER), load[-1])
            with m.State("DATA"):
                m.d.sync += [byte.eq(word), word.eq(word >> 8), keep.eq(keep >> 1), crc.valid.eq(1)]
                with m.If(~keep[1]):
                    m.d.sync += load[:-1]
                    with m.If(~last):
                        m.d.sync += load[-1]
                    with m.Elif(long_enough):
                        m.next = "FCS"
                    with m.Else():
                        m.next = "PAD"
            with m.State("PAD"):
                m.d.sync += crc.valid.eq(1)
                with m.If(long_enough):
                    m.next = "FCS"
            with m.State("FCS"):
                m.d.sync += in_fcs.eq(1)
                after(_FCS_BYTES, "GAP")
            with m.State("GAP"):
                m.d.sync += sending.eq(0)
                after(_GAP_BYTES - 1, "IDLE")  # IDLE is the last byte of the gap

        m.d.comb += crc.data.eq(byte)
        m.d.sync += [self.enable.eq(sending), self.data.eq(byte)]
        with m.If(in_fcs):
            m.d.sync += self.data.eq(crc.crc.word_select(fcs_index, 8))
        return m


class Receiver(Block):
    """Strips preamble and FCS, and marks a frame `bad` for a wrong FCS or a PHY error.

    `link` is high while the PHY reports a full-duplex gigabit link between frames.
    """

    def __init__(self) -> None:
        beats = stream.Signature(BEAT, always_ready=True)
        super().__init__(
            {"data": In(8), "valid": In(1), "error": In(1), "o": Out(beats), "link": Out(1)}
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.crc = crc = CRC32_ETHERNET(8).create()
        begun, faulty, byte, in_body = Signal(), Signal(), Signal(8), Signal()
        m.d.sync += [
            begun.eq(self.valid & (begun | (self.data == _DELIMITER))),
            byte.eq(self.data),
            in_body.eq(begun & self.valid),
            faulty.eq((faulty & (self.valid | in_body)) | (self.valid & self.error)),
        ]
        m.d.comb += [crc.data.eq(byte), crc.valid.eq(in_body), crc.start.eq(~in_body)]
        with m.If(~self.valid & ~self.error):
            m.d.sync += self.link.eq(self.data[:4] == _GIGABIT_FULL_DUPLEX_UP)

        # A byte is known not to be FCS only when four more have followed it.
        line, present = Signal(8 * (_FCS_BYTES + 1), reset_less=True), Signal(_FCS_BYTES)
        passing, lane, beat = Signal(), Signal(WIDTH // 8, init=1), self.o.payload
        m.d.sync += [
            line.eq(Cat(byte, line)),
            present.eq(Cat(in_body, present)),
            passing.eq(in_body & present.all()),
            self.o.valid.eq(passing & (lane[-1] | ~in_body)),
            beat.last.eq(~in_body),
            beat.bad.eq(~in_body & (faulty | ~crc.match_detected)),
            beat.keep.eq(Cat(lane[n:].any() for n in range(len(lane)))),
            lane.eq(1),
        ]
        with m.If(passing):
            m.d.sync += lane.eq(lane.rotate_left(1))
        for n in range(len(lane)):
            with m.If(lane[n]):
                m.d.sync += beat.data.word_select(n, 8).eq(line[-8:])
        return m
