"""The headers of an outgoing packet and their lengths, as expressions of its descriptor."""

from typing import Any, NamedTuple

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data

from mrc_rtl.datapath import headers as h
from mrc_rtl.datapath.headers import pack, size
from mrc_rtl.datapath.words import choose, registered, split
from mrc_rtl.descriptors import Encapsulation, Opcode
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import assign

SUMS = data.StructLayout(
    {
        "is_write": 1,
        "tagged": 1,
        "encapsulation": 2,
        "transport_length": 7,  # from the UDP header to the last extension header
        "udp_length": 13,
        "payload_length": 13,
        "partial_checksum": 19,  # of an IPv4 header, without the UDP length
    }
)
"""What takes a cycle to work out from a descriptor, and the headers build on."""
IP_STARTS = tuple(size(h.ETHERNET) + length for length in h.TUNNEL_SIZES)


def _ipv4(settings: Any, **fields: Any) -> Value:
    return pack(
        h.IPV4,
        version=4,
        ihl=size(h.IPV4) // 4,
        dont_fragment=1,
        ttl=settings.hop_limit,
        protocol=h.PROTOCOL_UDP,
        source=settings.ipv4,
        **fields,
    )


def sum_up(m: Module, sums: Any, settings: Any, packet: Any) -> list[Any]:
    """Statements that set `sums`. Call it outside any condition."""
    opcode = packet.transport.opcode
    write = named(m, h.is_write(opcode) | packet.raw)
    payload = named(m, Mux(write, packet.payload_length, 0))
    fixed = named(m, h.size_with_extension(opcode, packet.transport.ts, size(h.UDP, h.BTH)))
    halves = split(named(m, _ipv4(settings, total_length=size(h.IPV4))), 16)
    constant = registered(m, named(m, sum(halves), 18), "constant_checksum")
    dest_sum = packet.dest_ip[:16] + packet.dest_ip[16:32]
    return assign(
        sums,
        is_write=write,
        tagged=packet.vlan != 0,
        encapsulation=packet.encapsulation,
        payload_length=payload,
        transport_length=fixed,
        partial_checksum=dest_sum + (constant + Cat(packet.ecn, packet.dscp)),
        udp_length=(payload + fixed + (h.ICRC_BYTES + 3)) & ~3,
    )


class Places(NamedTuple):
    """Where things are in the frame."""

    tunnel: Signal
    """An index into `IP_STARTS`."""
    ip_start: Signal
    udp_start: Signal
    header_length: Signal


def places_in(m: Module, packet: Any, sums: Any) -> Places:
    tunnel = named(m, Mux(sums.encapsulation[1], 2, sums.encapsulation[0]), 2)

    def after_tunnel(extra: int) -> Value:
        plain, longer = (
            choose(tunnel, [Const(start + extra + more, 7) for start in IP_STARTS])
            for more in (0, size(h.VLAN))
        )
        return Mux(sums.tagged, longer, plain)

    ip_start = named(m, after_tunnel(0))
    udp_start = named(m, Mux(packet.ipv6, after_tunnel(size(h.IPV6)), after_tunnel(size(h.IPV4))))
    header_length = named(m, Mux(packet.raw, 0, udp_start + sums.transport_length), 8)
    return Places(tunnel, ip_start, udp_start, header_length)


def payload_rows(m: Module, places: Places, sums: Any, bits: int) -> Signal:
    """The beats, of 2**`bits` bytes, that hold payload."""
    reach = places.header_length[:bits] + sums.payload_length + ((1 << bits) - 1)
    return named(m, Mux(sums.payload_length != 0, reach[bits:], 0))


def frame_lengths(packet: Any, sums: Any, places: Places, rows: Value) -> dict[str, Value]:
    """The fields of a FRAME that take sums."""
    last_word = places.udp_start[2:] + sums.udp_length[2:] - 1
    return {
        "ip_start": places.ip_start,
        "header_length": places.header_length,
        "payload_end": places.header_length + sums.payload_length,
        "has_payload": sums.payload_length != 0,
        "rows": rows,
        "icrc_word": Mux(packet.raw, (sums.payload_length - 5)[2:], last_word),
    }


def frame_copies(frame: Any, packet: Any, sums: Any) -> list[Any]:
    """Statements that set the other fields."""
    return [
        *assign(frame, raw=packet.raw, ipv6=packet.ipv6, payload_length=sums.payload_length),
        *assign(frame.fault, source_qp=packet.source_qp, psn=packet.transport.psn),
    ]


class HeaderFields:
    """Every header that the packet could have. It uses only some."""

    def __init__(self, m: Module, settings: Any, packet: Any, sums: Any) -> None:
        self._m, self._settings, self._packet, self._sums = m, settings, packet, sums
        self._inner_protocol = Mux(packet.ipv6, h.PROTOCOL_IPV6, h.PROTOCOL_IPV4)

    def ethernet(self) -> Value:
        packet = self._packet
        plain_ipv4 = (self._sums.encapsulation == Encapsulation.PLAIN) & ~packet.ipv6
        ethertype = Mux(plain_ipv4, h.ETHERTYPE_IPV4, h.ETHERTYPE_IPV6)
        return pack(h.ETHERNET, dest=packet.dest_mac, source=packet.source_mac, ethertype=ethertype)

    def outer_ipv6(self) -> Value:
        packet = self._packet
        has_srh = self._sums.encapsulation[1]
        before_udp = Mux(
            has_srh,
            Mux(packet.ipv6, size(h.SRH, h.IPV6), size(h.SRH, h.IPV4)),
            Mux(packet.ipv6, size(h.IPV6), size(h.IPV4)),
        )
        return self._ipv6(
            payload_length=self._sums.udp_length + before_udp,
            next_header=Mux(has_srh, h.PROTOCOL_ROUTING, self._inner_protocol),
            dest=packet.outer_dest,
        )

    def srh(self) -> Value:
        return pack(
            h.SRH,
            next_header=self._inner_protocol,
            length=h.SRH_LENGTH,
            type=h.SRH_TYPE,
            segments_left=self._sums.encapsulation == Encapsulation.SRH_FURTHER,
            segment=self._packet.srh_segment,
        )

    def ipv6(self) -> Value:
        length, dest = self._sums.udp_length, self._packet.dest_ip
        return self._ipv6(payload_length=length, next_header=h.PROTOCOL_UDP, dest=dest)

    def checksum(self) -> Value:
        total = named(self._m, self._sums.partial_checksum + self._sums.udp_length, 19)
        folded = named(self._m, total[:16] + total[16:])
        # After a carry the sum is below 8, so adding the carry back changes four bits.
        return ~Cat((folded[:4] + folded[16])[:4], folded[4:16])

    def ipv4(self, checksum: Value) -> Value:
        packet = self._packet
        return _ipv4(
            self._settings,
            dscp=packet.dscp,
            ecn=packet.ecn,
            total_length=self._sums.udp_length + size(h.IPV4),
            checksum=checksum,
            dest=packet.dest_ip[:32],
        )

    def states_length(self) -> Value:
        """Whether the UDP length is not the true one."""
        transport = self._packet.transport
        return Value.cast((transport.opcode == Opcode.NACK) & (transport.ext.nack.udp_length != 0))

    def udp(self, states_length: Value) -> Value:
        packet, settings = self._packet, self._settings
        return pack(
            h.UDP,
            source_port=Mux(settings.ev_swap, packet.entropy[16:], packet.entropy[:16]),
            dest_port=settings.udp_port,
            length=Mux(states_length, packet.transport.ext.nack.udp_length, self._sums.udp_length),
        )

    def bth(self) -> Value:
        m, settings, transport = self._m, self._settings, self._packet.transport
        has_key = registered(m, settings.control_p_key != 0, "has_control_p_key")
        own_key = named(m, has_key & h.is_control(transport.opcode))
        return pack(
            h.BTH,
            opcode=transport.opcode,
            pad=(-self._sums.payload_length)[:2],
            p_key=Mux(own_key, settings.control_p_key, settings.p_key),
            dest_qp=transport.dest_qp,
            ack_req=transport.ack_req,
            rtx=transport.rtx,
            ts=transport.ts & self._sums.is_write,
            psn=transport.psn,
        )

    def meth(self) -> Value:
        return pack(h.METH, rqmsn=self._packet.write.rqmsn, msn=self._packet.write.msn)

    def tseth(self) -> Value:
        timestamp = self._packet.transport.tx_timestamp
        return pack(h.TSETH, tx_timestamp=timestamp, ftype=h.FTYPE_TIMESTAMP)

    def reth_and_immediate(self) -> Value:
        write = self._packet.write
        reth = pack(h.RETH, va=write.va, r_key=write.r_key, dma_length=write.dma_length)
        return h.join(reth, write.immdt)

    def control(self) -> dict[Opcode, Value]:
        """The header after the BTH of each packet that is not a write."""
        packet, transport = self._packet, self._packet.transport
        ext, timestamp = transport.ext, transport.tx_timestamp

        def fields(view: Any, *omitted: str) -> dict[str, Value]:
            return {name: view[name] for name, _ in view.shape() if name not in omitted}

        optional_stamp = named(self._m, Mux(transport.ts, self.tseth(), 0))
        reply = {
            "spdcid": transport.dest_qp[:16],
            "dpdcid": packet.source_qp,
            "tx_timestamp": timestamp,
        }
        return {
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

    def _ipv6(self, **fields: Any) -> Value:
        packet, settings = self._packet, self._settings
        return pack(
            h.IPV6,
            version=6,
            dscp=packet.dscp,
            ecn=packet.ecn,
            label=Mux(settings.ev_swap, packet.entropy[:16], packet.entropy[16:]),
            hop_limit=settings.hop_limit,
            source=settings.ipv6,
            **fields,
        )
