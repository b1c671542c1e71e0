"""Check the headers of a frame on a 64-bit bus, eight bytes at a time."""

from enum import auto
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value, signed
from amaranth.lib import data, enum
from amaranth.lib.wiring import In, Out

from mrc_rtl.datapath import crc
from mrc_rtl.datapath import headers as h
from mrc_rtl.datapath.headers import cut, join, size
from mrc_rtl.datapath.icrc import VARIANT_BTH, VARIANT_IPV4, VARIANT_IPV6, VARIANT_UDP
from mrc_rtl.datapath.rx_parser import CHECKS, GROUP_BIT, PROBE_KEEPS, trim_mark
from mrc_rtl.datapath.words import delayed, registered, swap_bytes
from mrc_rtl.descriptors import PORT_SETTINGS, Opcode
from mrc_rtl.lib.bits import named, select
from mrc_rtl.lib.block import Block, assign, view
from mrc_rtl.lib.steps import Steps

ROW_BYTES = 8


class Row(enum.IntEnum, shape=4):
    """The rows that are kept of a packet's headers. A response needs those from SOURCE_HIGH on."""

    SOURCE_MAC = 0
    LABEL = 1  # the start of an IPv6 header
    UDP = 2
    SOURCE_HIGH = 3
    SOURCE_LOW = 4  # or both addresses of IPv4
    BTH = 5  # the extension headers follow in the next rows
    LAST_OF_REQUEST = BTH + (size(h.BTH) + h.MAX_REQUEST - 1) // ROW_BYTES
    LAST = BTH + (size(h.BTH) + h.MAX_EXTENSION - 1) // ROW_BYTES
    NONE = 15


NUMBERED_ROW = data.StructLayout({"number": 4, "bytes": 8 * ROW_BYTES})
"""`bytes` is big-endian."""
FINDINGS = data.StructLayout({"ipv6": 1, "ce": 1, "last_row": 4})


class _Step(Steps):
    """What the next row holds."""

    ETHERNET = auto()  # from the source address on
    TAG = auto()  # and what would be IPV4_START
    IPV4_START = auto()  # four bytes of the header before, and four of its own
    IPV4_PROTOCOL = auto()
    IPV4_ADDRESSES = auto()
    IPV6_START = auto()
    SOURCE_HIGH = auto()
    SOURCE_LOW = auto()
    DEST_HIGH = auto()
    DEST_LOW = auto()
    SRH_START = auto()
    TUNNEL = auto()  # the rest of an outer header
    UDP = auto()
    BTH = auto()
    PSN = auto()
    REST = auto()
    FOREIGN = auto()


_KEPT = {
    _Step.ETHERNET: Row.SOURCE_MAC,
    _Step.IPV6_START: Row.LABEL,
    _Step.SOURCE_HIGH: Row.SOURCE_HIGH,
    _Step.SOURCE_LOW: Row.SOURCE_LOW,
    _Step.IPV4_ADDRESSES: Row.SOURCE_LOW,
    _Step.UDP: Row.UDP,
}
_ONES = (1 << 32) - 1


def within(header: data.StructLayout, row: Value, offset: int) -> Any:
    """The header of which `row` is the bytes from `offset` on. Its other bytes are zero."""
    wire = join(Const(0, 8 * max(offset, 0)), row, fill_to=size(header) + ROW_BYTES)
    return h.view(header, wire, max(-offset, 0))


class RowParser(Block):
    """Cuts a frame into rows that are aligned with its headers, and looks at each as it passes.

    Every header starts two bytes into a word. So a row ends either two bytes into a beat, or six,
    which is `late`. The cycle after a frame's last beat completes one more row, with zeros.

    Latency: none to `row`; 4 cycles from a frame's last beat to the other outputs. `length`, in
    bytes, matters only with that beat. Throughput: 1 beat per cycle.
    """

    LATENCY = 4

    def __init__(self) -> None:
        super().__init__(
            {
                "settings": In(PORT_SETTINGS),
                "mac": In(48),
                "valid": In(1),
                "last": In(1),
                "beat": In(10),
                "data": In(8 * ROW_BYTES),
                "length": In(14),
                "row": Out(NUMBERED_ROW),
                "checks": Out(CHECKS),
                "findings": Out(FINDINGS),
                "wrong_icrc": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        _Logic(m, self)
        return m


_SEEN = data.StructLayout(
    {
        "wrong": 1,  # a check has failed
        "tunnelled": 1,
        "ipv6": 1,
        "outer_dscp": 6,
        "outer_ce": 1,
        "inner_ce": 1,
        "udp_bytes": signed(15),  # by the IP length, which saturates
        "udp_start": 8,
        "opcode": 8,
        "pad": 2,
        "ts": 1,
        "rows": 10,  # since the UDP header
        "last_row": 4,
    }
)


class _Logic:
    def __init__(self, m: Module, io: RowParser) -> None:
        self.m, self.io = m, io
        self.seen = view(_SEEN, "seen")
        self.late = Signal(init=1)
        self.at = {step: Signal(name=f"at_{step.lower()}") for step in _Step}

        opening = Signal(init=1)  # the next beat is a frame's first
        self.closing = closing = registered(m, io.valid & io.last, "closing", reset=True)
        self.active = named(m, io.valid & ~opening | closing)
        beat = named(m, swap_bytes(io.data))
        earlier = Signal(8 * 6, reset_less=True)
        with m.If(io.valid):
            m.d.sync += [opening.eq(io.last), earlier.eq(beat)]
        both = join(earlier, Mux(closing, 0, beat))
        self.row = Signal(8 * ROW_BYTES)
        m.d.comb += self.row.eq(Mux(self.late, cut(both, 4, ROW_BYTES), cut(both, 0, ROW_BYTES)))

        dest = within(h.ETHERNET, beat, 0).dest
        self.to_our_mac = Signal(reset_less=True)
        self.to_group = Signal(reset_less=True)
        with m.If(opening & io.valid):
            m.d.sync += [self.to_our_mac.eq(dest == io.mac), self.to_group.eq(dest[GROUP_BIT])]
        self._walk()
        self._note()
        self._number()
        self._icrc()
        self._judge()

    def _walk(self) -> None:
        m, row, late, seen = self.m, self.row, self.late, self.seen
        skipped = Signal(3, reset_less=True)  # rows of TUNNEL after this one
        follows_srh = Signal(reset_less=True)
        follows_ipv4 = Signal(reset_less=True)

        def go(step: _Step, *, turn: bool = False) -> None:
            with m.If(self.closing):
                m.next = _Step.ETHERNET
            with m.Elif(self.active):
                m.next = step
                if turn:
                    m.d.sync += late.eq(~late)

        def enter_tunnel(rows: Value, next_header: Value) -> None:
            """Unless it is `late`, IPV4_START ends in the beat of the last row, and replaces it."""
            ipv4 = next_header == h.PROTOCOL_IPV4
            m.d.sync += [
                skipped.eq(rows - 1 - (ipv4 & ~late)),
                follows_srh.eq(next_header == h.PROTOCOL_ROUTING),
                follows_ipv4.eq(ipv4),
            ]
            go(_Step.TUNNEL)

        with m.FSM(name="step") as steps:
            with m.State(_Step.ETHERNET), m.Switch(within(h.ETHERNET, row, 6).ethertype):
                with m.Case(h.ETHERTYPE_VLAN):
                    go(_Step.TAG)
                with m.Case(h.ETHERTYPE_IPV4):
                    go(_Step.IPV4_START, turn=True)
                with m.Case(h.ETHERTYPE_IPV6):
                    go(_Step.IPV6_START)
                with m.Default():
                    go(_Step.FOREIGN)
            with m.State(_Step.TAG), m.Switch(within(h.VLAN, row, 0).ethertype):
                with m.Case(h.ETHERTYPE_IPV4):
                    go(_Step.IPV4_PROTOCOL)
                with m.Case(h.ETHERTYPE_IPV6):
                    go(_Step.IPV6_START, turn=True)
                with m.Default():
                    go(_Step.FOREIGN)
            with m.State(_Step.IPV6_START):
                following = within(h.IPV6, row, 0).next_header
                outer = following.matches(h.PROTOCOL_IPV4, h.PROTOCOL_IPV6, h.PROTOCOL_ROUTING)
                with m.If(following == h.PROTOCOL_UDP):
                    go(_Step.SOURCE_HIGH)
                with m.Elif(outer & ~seen.tunnelled):
                    enter_tunnel(Const(size(h.IPV6) // ROW_BYTES - 1), following)
                with m.Else():
                    go(_Step.FOREIGN)
            with m.State(_Step.SRH_START):
                srh = within(h.SRH, row, 0)
                enter_tunnel(srh.length[:3], srh.next_header)
            with m.State(_Step.TUNNEL):
                m.d.sync += [skipped.eq(skipped - self.active), seen.tunnelled.eq(1)]
                with m.If(skipped != 0):
                    go(_Step.TUNNEL)
                with m.Elif(follows_ipv4):
                    go(_Step.IPV4_START, turn=True)
                with m.Elif(follows_srh):
                    go(_Step.SRH_START)
                with m.Else():
                    go(_Step.IPV6_START)
            for step, following in {
                _Step.IPV4_START: _Step.IPV4_PROTOCOL,
                _Step.IPV4_PROTOCOL: _Step.IPV4_ADDRESSES,
                _Step.IPV4_ADDRESSES: _Step.UDP,
                _Step.SOURCE_HIGH: _Step.SOURCE_LOW,
                _Step.SOURCE_LOW: _Step.DEST_HIGH,
                _Step.DEST_HIGH: _Step.DEST_LOW,
                _Step.DEST_LOW: _Step.UDP,
                _Step.UDP: _Step.BTH,
                _Step.BTH: _Step.PSN,
                _Step.PSN: _Step.REST,
                _Step.REST: _Step.REST,
                _Step.FOREIGN: _Step.FOREIGN,
            }.items():
                with m.State(step):
                    go(following)
        with m.If(self.closing):
            m.d.sync += late.eq(1)
        m.d.comb += [at.eq(steps.ongoing(step)) for step, at in self.at.items()]

    def _note(self) -> None:
        """Check each row, and keep the fields that the verdict needs."""
        m, row, at, seen, settings = self.m, self.row, self.at, self.seen, self.io.settings
        start, middle, end = (within(h.IPV4, row, offset) for offset in (-4, 4, 12))
        ipv6, srh = within(h.IPV6, row, 0), within(h.SRH, row, 0)
        udp, bth = within(h.UDP, row, 0), within(h.BTH, row, 0)
        ipv4_starts = (start.version == 4) & (start.ihl == size(h.IPV4) // 4)
        has_key = registered(m, settings.control_p_key != 0, "has_control_p_key")
        own_key = (
            has_key & h.is_control(bth.opcode) & (bth.p_key[:15] == settings.control_p_key[:15])
        )
        good = {
            _Step.TAG: ipv4_starts | (within(h.VLAN, row, 0).ethertype != h.ETHERTYPE_IPV4),
            _Step.IPV4_START: ipv4_starts,
            _Step.IPV4_PROTOCOL: (Cat(middle.more_fragments, middle.fragment_offset) == 0)
            & (middle.protocol == h.PROTOCOL_UDP),
            _Step.IPV4_ADDRESSES: end.dest == settings.ipv4,
            _Step.IPV6_START: ipv6.version == 6,
            _Step.DEST_HIGH: row == settings.ipv6[64:],
            _Step.DEST_LOW: row == settings.ipv6[:64],
            _Step.SRH_START: h.is_our_srh(srh),
            _Step.UDP: udp.dest_port == settings.udp_port,
            _Step.BTH: h.is_mrc(bth) & (own_key | (bth.p_key[:15] == settings.p_key[:15])),
        }
        fails = Cat(at[step] & ~passes for step, passes in good.items()).any()
        starts_ipv6 = at[_Step.IPV6_START]
        length = named(m, Mux(starts_ipv6, ipv6.payload_length, start.total_length))
        saturated = Cat(length[:13], length[13:].any())
        ce = named(m, Mux(starts_ipv6, ipv6.ecn, start.ecn) == h.ECN_CE)
        with m.If(self.active):
            m.d.sync += [seen.wrong.eq(seen.wrong | fails), seen.rows.eq(seen.rows + 1)]
            with m.If(at[_Step.ETHERNET]):
                m.d.sync += assign(seen, wrong=~self.to_our_mac, tunnelled=0)
            with m.If(self._starts_ip()):
                udp_bytes = saturated - Mux(starts_ipv6, 0, size(h.IPV4))
                m.d.sync += assign(seen, ipv6=starts_ipv6, inner_ce=ce, udp_bytes=udp_bytes)
                with m.If(~seen.tunnelled):
                    dscp = Mux(starts_ipv6, ipv6.dscp, start.dscp)
                    m.d.sync += assign(seen, outer_ce=ce, outer_dscp=dscp)
            with m.If(at[_Step.UDP]):
                m.d.sync += assign(seen, rows=1, udp_start=Cat(0, 1, self.late, self.io.beat - 1))
            with m.If(at[_Step.BTH]):
                m.d.sync += assign(seen, opcode=bth.opcode, pad=bth.pad)
            with m.If(at[_Step.PSN]):
                m.d.sync += seen.ts.eq(within(h.BTH, row, ROW_BYTES).ts)

    def _starts_ip(self) -> Value:
        at = self.at
        return at[_Step.TAG] | at[_Step.IPV4_START] | at[_Step.IPV6_START]

    def _number(self) -> None:
        m, at, out, last_row = self.m, self.at, self.io.row, self.seen.last_row
        m.d.comb += assign(out, bytes=self.row, number=Row.NONE)
        with m.If(self.active):
            for step, number in _KEPT.items():
                with m.If(at[step]):
                    m.d.comb += out.number.eq(number)
            with m.If(at[_Step.ETHERNET]):
                m.d.sync += last_row.eq(Row.BTH - 1)
            with m.Elif((at[_Step.BTH] | at[_Step.PSN] | at[_Step.REST]) & (last_row != Row.LAST)):
                m.d.comb += out.number.eq(last_row + 1)
                m.d.sync += last_row.eq(last_row + 1)

    def _icrc(self) -> None:
        """It begins again at each IP header, and ends with the row after the packet's whole rows.

        The start value and the eight bytes of ones leave the state that ones leave after a word of
        zeros. The first row of IPv4 has room for that word.
        """
        m, at, seen = self.m, self.at, self.seen
        ipv4_starts = named(m, at[_Step.TAG] | at[_Step.IPV4_START])
        variant = [
            (ipv4_starts, cut(join(Const(0, 32), VARIANT_IPV4), 0, ROW_BYTES)),
            (at[_Step.IPV4_PROTOCOL], cut(VARIANT_IPV4, 4, ROW_BYTES)),
            (at[_Step.IPV6_START], cut(VARIANT_IPV6, 0, ROW_BYTES)),
            (at[_Step.UDP], VARIANT_UDP),
            (at[_Step.BTH], cut(VARIANT_BTH, 0, ROW_BYTES)),
        ]
        steps, ones = zip(*variant, strict=True)
        forced = named(m, swap_bytes(named(m, self.row | select(Cat(steps), ones))))
        odd = seen.udp_bytes[2]
        final = named(m, at[_Step.REST] & (seen.rows == seen.udp_bytes[3:13]))
        first_word = Mux(ipv4_starts | final & ~odd, 0, forced[:32])
        masked = registered(m, Cat(first_word, Mux(final, 0, forced[32:])), "masked")
        ended = Signal(reset_less=True)
        state = Signal(32, reset_less=True, name="remainder")
        with m.If(registered(m, self.active & ~(ended & at[_Step.REST]), "counts")):
            m.d.sync += state.eq(crc.after_word(m, state, masked))
        with m.If(self.active):
            m.d.sync += ended.eq(final | ended & at[_Step.REST])
            with m.If(self._starts_ip()):
                m.d.sync += state.eq(Mux(ipv4_starts, _ONES, crc.advance(_ONES, 32)))
        expected = Mux(odd, crc.advance(crc.RESIDUE, 32), crc.advance(crc.RESIDUE, 64))
        m.d.sync += self.io.wrong_icrc.eq(state != expected)

    def _judge(self) -> None:
        """`seen` is final two cycles after the last beat. The next frame changes `wrong` and
        `last_row` one cycle later, and the rest after two."""
        m, io, seen = self.m, self.io, self.seen
        write = named(m, h.is_write(seen.opcode))
        headers = named(m, h.size_with_extension(seen.opcode, seen.ts, size(h.UDP, h.BTH)), 7)
        mark = trim_mark(seen.outer_dscp, io.settings)
        trim = registered(m, Mux(write | (seen.opcode == Opcode.PROBE), mark, 0), "trim")
        is_write = registered(m, write, "is_write")
        foreign = registered(m, seen.wrong | (seen.last_row < Row.BTH), "foreign")
        last_row = registered(m, seen.last_row, "last_row")
        header_bytes = registered(m, headers, "header_bytes")
        arrived = delayed(m, io.length, 2, "length") - seen.udp_start
        arrived = registered(m, named(m, arrived, 14), "arrived")  # from the UDP header on

        # Lengths that are not whole words are malformed, so a pad simply borrows a word.
        pad = named(m, Mux(is_write, seen.pad, 0))
        words = named(m, seen.udp_bytes[2:].as_signed() - header_bytes[2:] - 1 - pad.any())
        misfit = (seen.udp_bytes > arrived) | seen.udp_bytes[:2].any() | (words < 0)
        kept = size(h.UDP, h.BTH)
        cut_short = arrived < Mux(is_write, kept, kept + PROBE_KEEPS)
        checks, findings = view(CHECKS, "checked"), view(FINDINGS, "found")
        m.d.comb += [io.checks.eq(checks), io.findings.eq(findings)]
        m.d.sync += assign(
            checks,
            foreign=foreign,
            addressed=delayed(m, self.to_our_mac | self.to_group, 2, "addressed"),
            malformed=Mux(trim.any(), cut_short, misfit),
            response=h.is_response(seen.opcode),
            trim=trim,
            payload_start=seen.udp_start + header_bytes,
            payload_length=Mux(is_write & ~trim.any(), Cat((-pad)[:2], words), 0),
        )
        ce = seen.outer_ce | seen.inner_ce
        m.d.sync += assign(findings, ipv6=seen.ipv6, ce=ce, last_row=last_row)
