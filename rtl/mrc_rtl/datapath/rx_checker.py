"""The start of a receive lane: judge each frame as it passes."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from mrc_driver.config import MAX_FRAME, MIN_FRAME
from mrc_driver.verdict import Verdict
from mrc_rtl.datapath.buses import axis_signature
from mrc_rtl.datapath.icrc import Icrc, expected_state
from mrc_rtl.datapath.rx_parser import FIELDS, HeaderParser
from mrc_rtl.datapath.rx_row_parser import FINDINGS, NUMBERED_ROW, RowParser
from mrc_rtl.datapath.words import NARROW, count_in_beat, delayed, delayed_in_ram, registered, split
from mrc_rtl.descriptors import PORT_SETTINGS
from mrc_rtl.lib.bits import named

PARSED = data.StructLayout({"fields": FIELDS, "trim": 2, "payload_length": 13})


class FrameChecker(wiring.Component):  # type: ignore[type-arg]
    """Delay the beats so that a frame's last one comes out with its verdict and its headers.

    On a narrow bus the headers come out as rows instead, the last no later than the verdict.

    Latency: 9 cycles, or 6 on a narrow bus.
    Throughput: 1 beat per cycle, even if each is a frame. It never stalls.
    """

    settings: Any
    mac: Signal
    rx: Any
    valid: Signal
    last: Signal
    data: Signal
    verdict: Signal
    fields: Any
    row: Any
    findings: Any
    trim: Signal
    payload_length: Signal
    has_payload: Signal
    payload_start: Signal
    for_host: Signal
    length: Signal

    def __init__(self, width: int) -> None:
        headers: dict[str, Any] = {"fields": Out(FIELDS)}
        if width == NARROW:
            headers = {"row": Out(NUMBERED_ROW), "findings": Out(FINDINGS)}
        super().__init__(
            {
                **headers,
                "settings": In(PORT_SETTINGS),
                "mac": In(48),
                "rx": In(axis_signature(width)),
                "valid": Out(1),
                "last": Out(1),
                "data": Out(width),
                "verdict": Out(4),
                "trim": Out(2),
                "payload_length": Out(13),
                "has_payload": Out(1),
                "payload_start": Out(8),
                "for_host": Out(1),  # FOREIGN, but to our MAC address or to a group
                "length": Out(13),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        rx, width = self.rx, len(self.data)
        size = width // 8
        bits = exact_log2(size)

        m.d.comb += rx.tready.eq(1)
        valid = registered(m, rx.tvalid, "in_valid", reset=True)
        last = Signal(reset_less=True, name="in_last")
        error = Signal(reset_less=True, name="in_error")
        count = Signal(bits + 1, reset_less=True, name="in_count")
        word = Signal(width, reset_less=True, name="in_data")
        with m.If(rx.tvalid):
            m.d.sync += [last.eq(rx.tlast), error.eq(rx.tuser), count.eq(_kept(m, rx.tkeep))]
        keep = named(m, Mux(rx.tvalid, rx.tkeep, 0))
        # Byte by byte, so that `keep` becomes the registers' resets and costs no LUT per bit.
        m.d.sync += word.eq(Cat(Mux(keep[n], byte, 0) for n, byte in enumerate(split(rx.tdata, 8))))

        # Stops well past MAX_FRAME, so that an endless frame stays oversize.
        beat = Signal(13 - bits)
        with m.If(valid):
            m.d.sync += beat.eq(Mux(last, 0, beat + ~beat.all()))
        length = named(m, Cat(Const(0, bits), beat) + count)

        parser: Any = RowParser() if width == NARROW else HeaderParser(width)
        m.submodules.parser = parser
        m.d.comb += [
            parser.settings.eq(self.settings),
            parser.mac.eq(self.mac),
            parser.valid.eq(valid),
            parser.last.eq(last),
            parser.data.eq(word),
            parser.length.eq(length),
        ]

        finish = self._finish_rows if width == NARROW else self._finish_fields
        summed, checks, wrong_icrc = finish(m, parser, beat)
        judged = summed + 1
        framing = Cat(error, length < MIN_FRAME, length > MAX_FRAME)
        mac_error, runt, oversize = delayed(m, framing, summed, "framing")
        drops = {
            Verdict.MAC_ERROR: mac_error,
            Verdict.RUNT: runt,
            Verdict.OVERSIZE: oversize,
            Verdict.FOREIGN: checks.foreign,
            Verdict.MALFORMED: checks.malformed,
            Verdict.ICRC: wrong_icrc & ~checks.trim.any(),
        }
        verdict = Mux(checks.response, Verdict.RESPONSE, Verdict.REQUEST)
        for reason, applies in reversed(drops.items()):
            verdict = Mux(applies, reason, verdict)

        for_host = checks.foreign & checks.addressed & ~(mac_error | runt | oversize)
        final = registered(m, checks, "final_checks")
        m.d.comb += [
            self.valid.eq(delayed(m, valid, judged, "valid", reset=True)),
            self.last.eq(delayed(m, last, judged, "last")),
            self.verdict.eq(registered(m, verdict, "judgement")),
            self.trim.eq(final.trim),
            self.payload_length.eq(final.payload_length),
            self.has_payload.eq(registered(m, checks.payload_length != 0, "any_payload")),
            self.payload_start.eq(final.payload_start),
            self.for_host.eq(registered(m, for_host, "is_for_host")),
            self.length.eq(delayed(m, length[:13], judged, "length")),
        ]
        return m

    def _finish_rows(self, m: Module, parser: RowParser, beat: Value) -> tuple[int, Any, Value]:
        """Returns the cycles after which a frame is summed up, its checks, and its iCRC's."""
        summed = RowParser.LATENCY
        m.d.comb += [
            parser.beat.eq(beat),
            self.data.eq(delayed_in_ram(m, parser.data, summed + 1, "to_buffer", clocked=False)),
            self.row.eq(delayed_in_ram(m, parser.row, summed, "to_queue", clocked=False)),
            self.findings.eq(registered(m, parser.findings, "final_findings")),
        ]
        return summed, parser.checks, parser.wrong_icrc

    def _finish_fields(self, m: Module, parser: Any, beat: Value) -> tuple[int, Any, Value]:
        """As `_finish_rows`."""
        width = len(self.data)
        size = width // 8
        bits = exact_log2(size)
        located = HeaderParser.FIELDS_LATENCY
        summed = located + Icrc.LATENCY
        m.submodules.icrc = icrc = Icrc(width, len(beat))
        extent = parser.extent
        valid = delayed(m, parser.valid, located, "located_valid", reset=True)
        beat = delayed(m, beat, located, "beat")
        word = delayed_in_ram(m, parser.data, located + 1, "to_icrc")
        in_packet = count_in_beat(beat, extent.end[1:], size // 2)
        begins_in_packet = Cat(Const(0, bits), beat) < extent.end
        m.d.comb += [
            icrc.halfwords.eq(Mux(extent.end_known, in_packet, size // 2)),
            icrc.valid.eq(valid & (begins_in_packet | ~extent.end_known)),
            icrc.beat.eq(beat),
            icrc.ip_start.eq(extent.ip_start),
            icrc.ipv6.eq(extent.ipv6),
            icrc.data.eq(word),
            self.data.eq(delayed_in_ram(m, word, Icrc.LATENCY, "to_buffer")),
            self.fields.eq(delayed_in_ram(m, parser.fields, Icrc.LATENCY + 1, "to_queue")),
        ]
        end_word = delayed(m, extent.end[2:bits], Icrc.LATENCY - 1, "end_word")
        expected = registered(m, expected_state(end_word, width), "expected")
        checks = delayed(m, parser.checks, summed - HeaderParser.CHECKS_LATENCY, "checks")
        return summed, checks, icrc.state != expected


def _kept(m: Module, tkeep: Value) -> Value:
    """The number of bytes in a beat whose `tkeep` is contiguous from byte 0."""
    top = named(m, tkeep & ~(tkeep >> 1))
    size = len(tkeep)
    masks = (sum((n + 1 >> bit & 1) << n for n in range(size)) for bit in range(size.bit_length()))
    return Cat((top & mask).any() for mask in masks)
