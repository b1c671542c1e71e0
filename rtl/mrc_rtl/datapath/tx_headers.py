"""Header bytes from descriptors, for all lanes of a bus of 128 bits or more."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.utils import exact_log2

from mrc_driver.config import MAX_SGES
from mrc_rtl.datapath import headers as h
from mrc_rtl.datapath import tx_fields
from mrc_rtl.datapath.headers import join, size
from mrc_rtl.datapath.tx_fields import IP_STARTS, SUMS, HeaderFields
from mrc_rtl.datapath.tx_layouts import FRAME, builder_ports
from mrc_rtl.datapath.words import choose, registered, split, swap_bytes
from mrc_rtl.descriptors import ROUTED
from mrc_rtl.lib.bits import lowest, named, select
from mrc_rtl.lib.block import Block, assign, held, view

_INNER_BYTES = size(h.IPV6, h.UDP, h.BTH) + h.MAX_EXTENSION
_ADDRESS_WORDS = 3  # of 32 bits, in Ethernet's header


class HeaderBuilder(Block):
    """`width` is that of the header beats, and `lane_width` that of the rows of payload.

    Latency: 2 cycles to the first piece, 3 to the first header beat.
    Throughput: 1 header beat and 1 piece per cycle. `i.ready` is a register.
    """

    def __init__(self, width: int, lane_width: int, planes: int) -> None:
        self._width, self._lane_width = width, lane_width
        super().__init__(builder_ports(width, planes))

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bits = exact_log2(self._width // 8)
        order = held(m, self.order, "next_order")
        advance = Signal(init=1)
        m.d.comb += self.i.ready.eq(advance)

        # Stage 1: the descriptor, and the sums that later ones build on.
        loaded = Signal()
        packet, sums = view(ROUTED, "packet"), view(SUMS, "sums")
        present = Signal(MAX_SGES, reset_less=True)
        summing = tx_fields.sum_up(m, sums, self.settings, self.i.payload)
        with m.If(advance):
            m.d.sync += [loaded.eq(self.i.valid), packet.eq(self.i.payload), *summing]
            m.d.sync += present.eq(Cat(segment.length != 0 for segment in self.i.payload.segments))

        # Stage 2: the headers, held while their beats go out.
        busy = Signal()
        last = Signal(reset_less=True)
        plane = Signal(3, reset_less=True)
        writing = Signal(reset_less=True)
        tunnel = Signal(range(len(IP_STARTS)), reset_less=True)
        outer = Signal(8 * size(h.ETHERNET, h.IPV6, h.SRH), reset_less=True)
        inner = Signal(8 * _INNER_BYTES, reset_less=True)
        frame = view(FRAME, "frame")
        beat = Signal.like(order.beat, reset_less=True)
        has_tag = Signal(reset_less=True)
        tag = Signal(16, reset_less=True)

        fields = HeaderFields(m, self.settings, packet, sums)
        places = tx_fields.places_in(m, packet, sums)
        rows = tx_fields.payload_rows(m, places, sums, exact_log2(self._lane_width // 8))
        next_inner = _inner(m, fields, packet, sums.is_write)
        # No header ends on a beat's edge, as Ethernet's is 14 or 18 bytes.
        # A raw frame has none, and takes one beat.
        goes_on = named(m, Mux(advance, loaded, busy & ~last))
        only_one = places.header_length[bits:] == 0
        ends = named(m, Mux(advance, only_one, beat + 1 == frame.header_length[bits:]))
        m.d.sync += [busy.eq(goes_on), last.eq(ends), beat.eq(beat + 1)]
        with m.If(advance):
            m.d.sync += [
                beat.eq(0),
                plane.eq(packet.plane),
                writing.eq(sums.is_write),
                tunnel.eq(places.tunnel),
                outer.eq(join(fields.ethernet(), fields.outer_ipv6(), fields.srh())),
                inner.eq(next_inner),
                has_tag.eq(sums.tagged),
                tag.eq(packet.vlan),
                *assign(frame, **tx_fields.frame_lengths(packet, sums, places, rows)),
                *tx_fields.frame_copies(frame, packet, sums),
                *assign(order.piece, offset=places.header_length, rows=rows),
            ]
        wanted = named(m, Mux(loaded & sums.is_write, present, 0))
        more = self._pieces(m, order.piece, packet, wanted, Mux(advance, packet.plane, plane))
        m.d.sync += advance.eq((~goes_on | ends) & ~more)

        # Stage 3: one beat.
        choices = []
        for start in IP_STARTS:
            beats = -(-(start + _INNER_BYTES) >> bits)
            image = named(m, join(h.cut(outer, 0, start), inner, fill_to=beats << bits))
            choices.append(choose(beat, split(image, self._width)[::-1]))
        plain = named(m, choose(tunnel, choices))
        header = named(m, Mux(has_tag, _with_tag(m, plain, beat, tag), plain))
        m.d.sync += self.header_valid.eq(busy << plane)
        m.d.sync += assign(
            order, header=swap_bytes(header), beat=beat, last=last, is_write=writing, frame=frame
        )
        return m

    def _pieces(self, m: Module, piece: Any, packet: Any, wanted: Value, plane: Value) -> Value:
        """The first leaves with stage 2, and the others wait there. Returns whether any will."""
        advance = self.i.ready
        waiting = Signal(MAX_SGES)
        segments = [Value.cast(segment) for segment in packet.segments]
        kept = [Signal.like(s, name=f"segment{n}", reset_less=True) for n, s in enumerate(segments)]
        with m.If(advance):
            m.d.sync += [new.eq(old) for new, old in zip(kept[1:], segments[1:], strict=True)]
        unsent = named(m, Mux(advance, wanted, waiting))
        turn = lowest(m, unsent)
        later = named(m, unsent & ~turn)
        segment = Mux(advance, select(turn, segments), select(turn[1:], kept[1:]))
        m.d.sync += [waiting.eq(later), self.piece_valid.eq(unsent.any() << plane)]
        m.d.sync += assign(piece, segment=segment, first=advance, last=~later.any())
        return later.any()


def _inner(m: Module, fields: HeaderFields, packet: Any, is_write: Value) -> Value:
    """From the IP header to the last extension header. What follows that is never sent."""
    transport, control = packet.transport, fields.control()
    kind = Cat(
        is_write & transport.ts,
        is_write & ~transport.ts,
        *(transport.opcode == opcode for opcode in control),
    )
    forms = [
        join(fields.meth(), fields.tseth(), fields.reth_and_immediate()),
        join(fields.meth(), fields.reth_and_immediate()),
        *control.values(),
    ]
    extension = select(named(m, kind), [join(form, fill_to=h.MAX_EXTENSION) for form in forms])
    rest = named(m, join(fields.udp(fields.states_length()), fields.bth(), extension))
    ipv4 = join(fields.ipv4(fields.checksum()), rest, fill_to=_INNER_BYTES)
    return Mux(packet.ipv6, join(fields.ipv6(), rest), ipv4)


def _with_tag(m: Module, plain: Value, beat: Value, tag: Value) -> Value:
    """One beat of the headers, with a VLAN tag after the addresses and the rest a word later."""
    words = split(plain, 32)[::-1]
    earlier = [registered(m, words[-1], "last_word"), *words]
    tag_beat, tag_word = divmod(_ADDRESS_WORDS, len(words))
    inserted = join(Const(h.ETHERTYPE_VLAN, 16), tag)
    moved = []
    for n, word in enumerate(words):
        later = Mux(beat == tag_beat, inserted, earlier[n]) if n == tag_word else earlier[n]
        moved.append(Mux(beat < tag_beat + (n < tag_word), word, later))
    return join(*moved)
