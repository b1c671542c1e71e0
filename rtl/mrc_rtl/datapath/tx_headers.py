"""Header bytes from descriptors, for all lanes."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value, signed
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from mrc_rtl.datapath import headers as h
from mrc_rtl.datapath.headers import join, pack, size
from mrc_rtl.datapath.tx_layouts import FRAME, order_layout
from mrc_rtl.datapath.words import choose, registered, split, swap_bytes
from mrc_rtl.descriptors import PORT_SETTINGS, TX_PACKET, Encapsulation, Opcode
from mrc_rtl.lib.bits import named, select

_INNER_BYTES = size(h.IPV6, h.UDP, h.BTH) + h.MAX_EXTENSION
_ADDRESS_WORDS = 3  # of 32 bits, in Ethernet's header


class HeaderBuilder(wiring.Component):  # type: ignore[type-arg]
    """Send each packet's segments and header beats to its lane, which always has room.

    Latency: 2 cycles to `gather_valid`, 3 to the first header beat.
    Throughput: 1 header beat per cycle, but at most a packet per 2 cycles.
    """

    settings: Any
    i: Any
    order: Any
    gather_valid: Signal
    header_valid: Signal

    def __init__(self, width: int, planes: int) -> None:
        self._width = width
        super().__init__(
            {
                "settings": In(PORT_SETTINGS),
                "i": In(stream.Signature(TX_PACKET)),
                "order": Out(order_layout(width)),
                "gather_valid": Out(planes),
                "header_valid": Out(planes),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bits = exact_log2(self._width // 8)
        order: Any = Signal(order_layout(self._width), reset_less=True, name="next_order")
        m.d.comb += self.order.eq(order)

        # Stage 1: the descriptor, and the sums that later ones build on.
        held = Signal()
        packet: Any = Signal(TX_PACKET, reset_less=True)
        is_write = Signal(reset_less=True)
        transport_length = Signal(7, reset_less=True)  # UDP header to the last extension header
        udp_length = Signal(13, reset_less=True)
        payload_length = Signal(13, reset_less=True)
        partial_checksum = Signal(19, reset_less=True)
        tagged = Signal(reset_less=True)
        advance = Signal(init=1)

        m.d.comb += self.i.ready.eq(~held)
        offer = self.i.payload
        opcode = offer.transport.opcode
        write = named(m, h.is_write(opcode) | offer.raw)
        payload = named(m, Mux(write, offer.payload_length, 0))
        fixed = named(m, h.size_with_extension(opcode, offer.transport.ts, size(h.UDP, h.BTH)))
        dest_sum = offer.dest_ip[:16] + offer.dest_ip[16:32]
        other_sum = self._constant_checksum(m) + Cat(offer.ecn, offer.dscp)
        with m.If(advance):
            m.d.sync += held.eq(0)
        with m.If(self.i.ready):
            m.d.sync += [
                held.eq(self.i.valid),
                packet.eq(offer),
                is_write.eq(write),
                tagged.eq(offer.vlan != 0),
                payload_length.eq(payload),
                transport_length.eq(fixed),
                partial_checksum.eq(dest_sum + other_sum),
                udp_length.eq((payload + fixed + (h.ICRC_BYTES + 3)) & ~3),
            ]

        # Stage 2: the headers, held while their beats go out.
        busy = Signal()
        plane = Signal(3, reset_less=True)
        writing = Signal(reset_less=True)
        tunnel = Signal(range(len(h.TUNNEL_SIZES)), reset_less=True)
        outer = Signal(8 * size(h.ETHERNET, h.IPV6, h.SRH), reset_less=True)
        inner = Signal(8 * _INNER_BYTES, reset_less=True)
        frame: Any = Signal(FRAME, reset_less=True)
        beat = Signal.like(order.beat, reset_less=True)
        has_tag = Signal(reset_less=True)
        tag = Signal(16, reset_less=True)

        next_tunnel = named(m, Mux(packet.encapsulation[1], 2, packet.encapsulation[0]), 2)
        starts = [size(h.ETHERNET) + length for length in h.TUNNEL_SIZES]

        def after_tunnel(extra: int) -> Value:
            plain, longer = (
                choose(next_tunnel, [Const(start + extra + more, 7) for start in starts])
                for more in (0, size(h.VLAN))
            )
            return Mux(tagged, longer, plain)

        udp_start = named(
            m, Mux(packet.ipv6, after_tunnel(size(h.IPV6)), after_tunnel(size(h.IPV4)))
        )
        header_length = named(m, Mux(packet.raw, 0, udp_start + transport_length), 8)
        has_payload = named(m, payload_length != 0)
        reach = header_length[:bits] + payload_length + ((1 << bits) - 1)
        rows = named(m, Mux(has_payload, reach[bits:], 0))
        next_inner = self._inner(m, packet, is_write, udp_length, partial_checksum)

        # No header ends on a beat's edge, as Ethernet's is 14 or 18 bytes.
        # A raw frame has none, and takes one beat.
        ends_next = beat + 1 == frame.header_length[bits:]
        m.d.sync += advance.eq(Mux(advance, ~held | (header_length[bits:] == 0), ends_next))
        m.d.sync += beat.eq(beat + 1)
        with m.If(advance):
            m.d.sync += [
                busy.eq(held),
                beat.eq(0),
                plane.eq(packet.plane),
                writing.eq(is_write),
                tunnel.eq(next_tunnel),
                outer.eq(self._outer(packet, udp_length)),
                inner.eq(next_inner),
                has_tag.eq(tagged),
                tag.eq(packet.vlan),
                frame.raw.eq(packet.raw),
                frame.ipv6.eq(packet.ipv6),
                frame.ip_start.eq(after_tunnel(0)),
                frame.header_length.eq(header_length),
                frame.payload_end.eq(header_length + payload_length),
                frame.payload_length.eq(payload_length),
                frame.has_payload.eq(has_payload),
                frame.rows.eq(rows),
                frame.icrc_word.eq(
                    Mux(packet.raw, (payload_length - 5)[2:], udp_start[2:] + udp_length[2:] - 1)
                ),
                frame.fault.source_qp.eq(packet.source_qp),
                frame.fault.psn.eq(packet.transport.psn),
            ]
        m.d.sync += [
            self.gather_valid.eq((advance & held & has_payload) << packet.plane),
            order.gather.segments.eq(packet.segments),
            order.gather.present.eq(Cat(segment.length != 0 for segment in packet.segments)),
            order.gather.header_length.eq(header_length),
            order.gather.rows.eq(rows),
        ]

        # Stage 3: one beat.
        if any(length % (1 << bits) for length in h.TUNNEL_SIZES):
            choices = []
            for start in starts:
                beats = -(-(start + _INNER_BYTES) >> bits)
                image = named(m, join(h.cut(outer, 0, start), inner, fill_to=beats << bits))
                choices.append(choose(beat, split(image, self._width)[::-1]))
            plain = named(m, choose(tunnel, choices))
        else:
            inner_beat = Signal(signed(len(beat) + 1), reset_less=True)
            first = choose(next_tunnel, [Const(-(n >> bits), inner_beat.shape()) for n in starts])
            m.d.sync += inner_beat.eq(Mux(advance, first, inner_beat + 1))
            plain = self._aligned_beat(m, outer, beat, inner, inner_beat)
        header = named(m, Mux(has_tag, _with_tag(m, plain, beat, tag), plain))
        m.d.sync += [
            self.header_valid.eq(busy << plane),
            order.header.eq(swap_bytes(header)),
            order.beat.eq(beat),
            order.last.eq(advance),
            order.is_write.eq(writing),
            order.frame.eq(frame),
        ]
        return m

    def _aligned_beat(
        self, m: Module, outer: Value, beat: Value, inner: Value, inner_beat: Value
    ) -> Signal:
        """Where every tunnel is whole beats, all share one multiplexer of the inner headers.

        `inner_beat` is 0 in the beat where they start.
        """
        beat_bytes = self._width // 8
        lead = size(h.ETHERNET) % beat_bytes

        def beat_of(index: Value, *parts: Value) -> Value:
            beats = -(-sum(len(part) for part in parts) // self._width)
            image = named(m, join(*parts, fill_to=beats * beat_bytes))
            return named(m, choose(index, split(image, self._width)[::-1]))

        early, late = beat_of(beat, outer), beat_of(inner_beat, Const(0, 8 * lead), inner)
        ends = Mux(inner_beat <= 0, h.cut(early, 0, lead), h.cut(late, 0, lead))
        return named(m, join(ends, Mux(inner_beat < 0, early, late)[: self._width - 8 * lead]))

    def _ipv4(self, **fields: Any) -> Value:
        return pack(
            h.IPV4,
            version=4,
            ihl=size(h.IPV4) // 4,
            dont_fragment=1,
            ttl=self.settings.hop_limit,
            protocol=h.PROTOCOL_UDP,
            source=self.settings.ipv4,
            **fields,
        )

    def _ipv6(self, packet: Any, **fields: Any) -> Value:
        return pack(
            h.IPV6,
            version=6,
            dscp=packet.dscp,
            ecn=packet.ecn,
            label=Mux(self.settings.ev_swap, packet.entropy[:16], packet.entropy[16:]),
            hop_limit=self.settings.hop_limit,
            source=self.settings.ipv6,
            **fields,
        )

    def _constant_checksum(self, m: Module) -> Value:
        """The sum of an IPv4 header's halfwords that depend on no packet."""
        halves = split(named(m, self._ipv4(total_length=size(h.IPV4))), 16)
        return Value.cast(registered(m, named(m, sum(halves), 18), "constant_checksum"))

    def _outer(self, packet: Any, udp_length: Value) -> Value:
        """Ethernet, the outer IPv6 header and the SRH, of which a packet may use only some."""
        plain = packet.encapsulation == Encapsulation.PLAIN
        has_srh = packet.encapsulation[1]
        inner_protocol = Mux(packet.ipv6, h.PROTOCOL_IPV6, h.PROTOCOL_IPV4)
        before_udp = Mux(
            has_srh,
            Mux(packet.ipv6, size(h.SRH, h.IPV6), size(h.SRH, h.IPV4)),
            Mux(packet.ipv6, size(h.IPV6), size(h.IPV4)),
        )
        return join(
            pack(
                h.ETHERNET,
                dest=packet.dest_mac,
                source=packet.source_mac,
                ethertype=Mux(plain & ~packet.ipv6, h.ETHERTYPE_IPV4, h.ETHERTYPE_IPV6),
            ),
            self._ipv6(
                packet,
                payload_length=udp_length + before_udp,
                next_header=Mux(has_srh, h.PROTOCOL_ROUTING, inner_protocol),
                dest=packet.outer_dest,
            ),
            pack(
                h.SRH,
                next_header=inner_protocol,
                length=h.SRH_LENGTH,
                type=h.SRH_TYPE,
                segments_left=packet.encapsulation == Encapsulation.SRH_FURTHER,
                segment=packet.srh_segment,
            ),
        )

    def _inner(
        self, m: Module, packet: Any, is_write: Value, udp_length: Value, partial_checksum: Value
    ) -> Value:
        """From the IP header to the last extension header."""
        transport = packet.transport
        stated = transport.ext.nack.udp_length
        udp = pack(
            h.UDP,
            source_port=Mux(self.settings.ev_swap, packet.entropy[16:], packet.entropy[:16]),
            dest_port=self.settings.udp_port,
            length=Mux((transport.opcode == Opcode.NACK) & (stated != 0), stated, udp_length),
        )
        has_key = registered(m, self.settings.control_p_key != 0, "has_control_p_key")
        own_key = named(m, has_key & h.is_control(transport.opcode))
        bth = pack(
            h.BTH,
            opcode=transport.opcode,
            pad=Mux(is_write, (-packet.payload_length)[:2], 0),
            p_key=Mux(own_key, self.settings.control_p_key, self.settings.p_key),
            dest_qp=transport.dest_qp,
            ack_req=transport.ack_req,
            rtx=transport.rtx,
            ts=transport.ts & is_write,
            psn=transport.psn,
        )
        rest = named(m, join(udp, bth, _extension(m, packet, is_write)))

        total = named(m, partial_checksum + udp_length, 19)
        folded = named(m, total[:16] + total[16:])
        ipv4 = self._ipv4(
            dscp=packet.dscp,
            ecn=packet.ecn,
            total_length=udp_length + size(h.IPV4),
            # After a carry the sum is below 8, so adding the carry back changes four bits.
            checksum=~Cat((folded[:4] + folded[16])[:4], folded[4:16]),
            dest=packet.dest_ip[:32],
        )
        ipv6 = self._ipv6(
            packet, payload_length=udp_length, next_header=h.PROTOCOL_UDP, dest=packet.dest_ip
        )
        return Mux(packet.ipv6, join(ipv6, rest), join(ipv4, rest, fill_to=_INNER_BYTES))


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


def _extension(m: Module, packet: Any, is_write: Value) -> Value:
    """The headers after the BTH. What follows the opcode's own is never sent."""
    transport = packet.transport
    ext, timestamp = transport.ext, transport.tx_timestamp

    def fields(view: Any, *omitted: str) -> dict[str, Value]:
        return {name: view[name] for name, _ in view.shape() if name not in omitted}

    stamp = pack(h.TSETH, tx_timestamp=timestamp, ftype=h.FTYPE_TIMESTAMP)
    optional_stamp = named(m, Mux(transport.ts, stamp, 0))
    meth = pack(h.METH, rqmsn=ext.write.rqmsn, msn=ext.write.msn)
    reth = pack(h.RETH, va=ext.write.va, r_key=ext.write.r_key, dma_length=ext.write.dma_length)
    reply = {
        "spdcid": transport.dest_qp[:16],
        "dpdcid": packet.source_qp,
        "tx_timestamp": timestamp,
    }
    control = {
        Opcode.ACK: pack(h.AETH, **fields(ext.ack)),
        Opcode.SACK: pack(h.SETH, **fields(ext.sack), **reply),
        Opcode.NACK: pack(
            h.NETH, **fields(ext.nack, "udp_length"), **reply, cc_type=h.NACK_CC_TYPE
        ),
        Opcode.PROBE: pack(
            h.PETH,
            probe_id=ext.probe.probe_id,
            spdcid=packet.source_qp,
            dpdcid=transport.dest_qp[:16],
            tseth=optional_stamp,
        ),
        Opcode.ENDPOINT_REQUEST: pack(h.ERTH, **fields(ext.endpoint), tseth=optional_stamp),
        Opcode.ENDPOINT_RESPONSE: pack(h.EETH, op=ext.endpoint.op, tx_timestamp=timestamp),
    }
    kind = named(
        m,
        Cat(
            is_write & transport.ts,
            is_write & ~transport.ts,
            *(transport.opcode == opcode for opcode in control),
        ),
    )
    forms = [
        join(meth, stamp, reth, ext.write.immdt),
        join(meth, reth, ext.write.immdt),
        *control.values(),
    ]
    return select(kind, [join(form, fill_to=h.MAX_EXTENSION) for form in forms])
