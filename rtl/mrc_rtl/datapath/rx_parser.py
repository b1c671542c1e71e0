"""Find and check the headers of a frame as it arrives, on a bus of 128 bits or more."""

from collections.abc import Callable
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from mrc_rtl.datapath import headers as h
from mrc_rtl.datapath.headers import cut, size, view
from mrc_rtl.datapath.words import choose, delayed, registered, split, swap_bytes
from mrc_rtl.descriptors import PORT_SETTINGS, Opcode, Trim
from mrc_rtl.lib.bits import named

_TRANSPORT_BYTES = size(h.UDP, h.BTH) + h.MAX_EXTENSION
_INNER_BYTES = size(h.VLAN, h.IPV6) + _TRANSPORT_BYTES
_HEADER_BYTES = size(h.ETHERNET) + h.RX_TUNNEL_SIZES[-1] + _INNER_BYTES
GROUP_BIT = 40
PROBE_KEEPS = 8  # bytes after the BTH, which hold its id

FIELDS = data.StructLayout(
    {
        "source_mac": 48,
        "ipv6": 1,
        "source_ip": 128,
        "label": 16,
        "source_port": 16,
        "ce": 1,
        "udp_length": 16,
        "opcode": 8,
        "dest_qp": 24,
        "psn": 24,
        "ack_req": 1,
        "rtx": 1,
        "ts": 1,
        "extension": 8 * h.MAX_EXTENSION,  # as on the wire; decoded after the lanes merge
    }
)

EXTENT = data.StructLayout({"ipv6": 1, "ip_start": 7, "end": 17, "end_known": 1})
"""Where the inner IP packet lies in the frame."""

CHECKS = data.StructLayout(
    {
        "foreign": 1,
        "addressed": 1,  # to our MAC address or to a group
        "malformed": 1,
        "response": 1,
        "trim": 2,
        "payload_start": 8,
        "payload_length": 13,
    }
)


def trim_mark(dscp: Value, settings: Any) -> Value:
    last_hop = Mux(dscp == settings.dscp_trimmed_lasthop, Trim.LASTHOP, Trim.NONE)
    return Mux(dscp == settings.dscp_trimmed, Trim.TRIMMED, last_hop)


class HeaderParser(wiring.Component):  # type: ignore[type-arg]
    """Parse what has arrived of the present frame, with zeros for what has not.

    Each output describes the frame up to the beat that was given its latency before, so all is
    final for a frame's last beat. `length`, in bytes, matters only with that beat.

    Latency: 3 cycles to `fields` and `extent`, 5 to `checks`. Throughput: 1 frame per cycle.
    """

    FIELDS_LATENCY = 3
    CHECKS_LATENCY = 5

    settings: Any
    mac: Signal
    valid: Signal
    last: Signal
    data: Signal
    length: Signal
    fields: Any
    extent: Any
    checks: Any

    def __init__(self, width: int) -> None:
        super().__init__(
            {
                "settings": In(PORT_SETTINGS),
                "mac": In(48),
                "valid": In(1),
                "last": In(1),
                "data": In(width),
                "length": In(14),
                "fields": Out(FIELDS),
                "extent": Out(EXTENT),
                "checks": Out(CHECKS),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        settings = self.settings
        wire, coming = self._capture(m)

        def first(name: str, test: Callable[[int], Any]) -> Value:
            """Something about the first IP header, whose place `test` is given.

            It is tried at both places as the bytes arrive, so stage 2 has only to choose.
            """
            plain = registered(m, test(size(h.ETHERNET)), f"{name}_if_plain")
            vlan = registered(m, test(size(h.ETHERNET, h.VLAN)), f"{name}_if_tagged")
            return named(m, Mux(tagged, vlan, plain))

        def announced(at: int, ethertype: int) -> Value:
            return cut(coming, at - 2, 2) == ethertype

        def outer(at: int) -> Any:
            return view(h.IPV6, coming, at)

        def leads_to(at: int, protocol: int) -> Any:
            return announced(at, h.ETHERTYPE_IPV6) & (outer(at).next_header == protocol)

        def srh(at: int) -> Any:
            return view(h.SRH, coming, at + size(h.IPV6))

        tagged = registered(m, announced(size(h.ETHERNET), h.ETHERTYPE_VLAN), "tagged")
        first_ipv4 = first("ipv4", lambda at: announced(at, h.ETHERTYPE_IPV4))
        first_ipv6 = first("ipv6", lambda at: announced(at, h.ETHERTYPE_IPV6))
        version_6 = first("version_6", lambda at: outer(at).version == 6)
        over_ipv4 = first("over_ipv4", lambda at: leads_to(at, h.PROTOCOL_IPV4))
        over_ipv6 = first("over_ipv6", lambda at: leads_to(at, h.PROTOCOL_IPV6))
        routed = first("routed", lambda at: leads_to(at, h.PROTOCOL_ROUTING))
        srh_good = first("srh_good", lambda at: h.is_our_srh(srh(at)))
        srh_ipv6 = first("srh_ipv6", lambda at: srh(at).next_header == h.PROTOCOL_IPV6)
        srh_long = first("srh_long", lambda at: srh(at).length[2])
        first_class = Mux(
            first_ipv6,
            first("class", lambda at: Cat(outer(at).ecn, outer(at).dscp)),
            first("tos", lambda at: cut(coming, at + 1, 1)),
        )

        # Stage 2: Ethernet and the tunnel. The VLAN tag's four bytes are skipped in stage 3.
        ethernet = view(h.ETHERNET, wire)
        tunnel_now = named(m, Cat(over_ipv4 | over_ipv6 | routed & srh_long, routed))
        to_our_mac = named(m, ethernet.dest == self.mac)
        link_is_ours = to_our_mac & (first_ipv6 & version_6 | first_ipv4) & (~routed | srh_good)
        addressed = delayed(m, to_our_mac | ethernet.dest[GROUP_BIT], 3, "addressed")
        starts = [size(h.ETHERNET) + length for length in h.RX_TUNNEL_SIZES]

        inner = registered(
            m, choose(tunnel_now, [cut(wire, at, _INNER_BYTES) for at in starts]), "inner"
        )
        vlan = registered(m, tagged, "vlan")
        tunnel = registered(m, tunnel_now, "tunnel")
        ipv6 = registered(m, Mux(routed, srh_ipv6, first_ipv6 & ~over_ipv4), "ipv6")
        link_ok = registered(m, link_is_ours, "link_ok")
        outermost = registered(m, first_class, "outermost_class")
        source_mac = registered(m, ethernet.source, "source_mac")

        # Stage 3: the inner IP header and what follows it.
        def after(skipped: int, count: int) -> Value:
            return Mux(vlan, cut(inner, skipped + size(h.VLAN), count), cut(inner, skipped, count))

        def offset(extra: int) -> Value:
            return Mux(
                vlan,
                choose(tunnel, [Const(at + extra + size(h.VLAN), 8) for at in starts]),
                choose(tunnel, [Const(at + extra, 8) for at in starts]),
            )

        ip = named(m, after(0, size(h.IPV6)))
        v4, v6 = view(h.IPV4, ip), view(h.IPV6, ip)
        transport = named(
            m,
            Mux(ipv6, after(size(h.IPV6), _TRANSPORT_BYTES), after(size(h.IPV4), _TRANSPORT_BYTES)),
        )
        udp, bth = view(h.UDP, transport), view(h.BTH, transport, size(h.UDP))
        ipv4_is_ours = (
            (v4.version == 4)
            & (v4.ihl == size(h.IPV4) // 4)
            & (Cat(v4.more_fragments, v4.fragment_offset) == 0)
            & (v4.protocol == h.PROTOCOL_UDP)
            & (v4.dest == settings.ipv4)
        )
        ipv6_is_good = (v6.version == 6) & (v6.next_header == h.PROTOCOL_UDP)
        ip_length = named(m, Mux(ipv6, v6.payload_length, v4.total_length))

        fields: Any = Signal(FIELDS, reset_less=True, name="parsed")
        extent: Any = Signal(EXTENT, reset_less=True, name="located")
        m.d.sync += [
            fields.source_mac.eq(source_mac),
            fields.ipv6.eq(ipv6),
            fields.source_ip.eq(Mux(ipv6, v6.source, v4.source)),
            fields.label.eq(Mux(ipv6, v6.label, 0)),
            fields.source_port.eq(udp.source_port),
            fields.ce.eq((outermost[:2] == h.ECN_CE) | (Mux(ipv6, v6.ecn, v4.ecn) == h.ECN_CE)),
            fields.udp_length.eq(udp.length),
            *(
                fields[name].eq(bth[name])
                for name in ("opcode", "dest_qp", "psn", "ack_req", "rtx", "ts")
            ),
            fields.extension.eq(cut(transport, size(h.UDP, h.BTH), h.MAX_EXTENSION)),
            extent.ipv6.eq(ipv6),
            extent.ip_start.eq(offset(0)),
            extent.end.eq(ip_length + Mux(ipv6, offset(size(h.IPV6)), offset(0))),
            extent.end_known.eq(ip_length != 0),
        ]
        m.d.comb += [self.fields.eq(fields), self.extent.eq(extent)]
        ip_ok = registered(m, link_ok & Mux(ipv6, ipv6_is_good, ipv4_is_ours), "ip_ok")
        # In quarters, to keep the comparison shallow.
        differences = split(named(m, v6.dest ^ settings.ipv6), 32)
        elsewhere = registered(m, Cat(ipv6 & part.any() for part in differences), "elsewhere")
        port = registered(m, udp.dest_port, "dest_port")
        is_mrc = registered(m, h.is_mrc(bth), "is_mrc")
        partition = registered(m, bth.p_key[:15], "partition")
        has_key = registered(m, settings.control_p_key != 0, "has_control_p_key")
        pad = registered(m, bth.pad, "pad")
        udp_start = registered(
            m, Mux(ipv6, offset(size(h.IPV6)), offset(size(h.IPV4))), "udp_start"
        )
        mark = registered(m, trim_mark(outermost[2:], settings), "trim_mark")

        # Stage 4: what the opcode needs.
        length = delayed(m, self.length, self.FIELDS_LATENCY, "length")
        write = named(m, h.is_write(fields.opcode))
        headers = h.size_with_extension(fields.opcode, fields.ts, size(h.UDP, h.BTH))
        trim = registered(m, Mux(write | (fields.opcode == Opcode.PROBE), mark, 0), "trim")
        is_write = registered(m, write, "is_write")
        response = registered(m, h.is_response(fields.opcode), "response")
        own_key = has_key & h.is_control(fields.opcode) & (partition == settings.control_p_key[:15])
        ours = is_mrc & (own_key | (partition == settings.p_key[:15]))
        foreign = registered(
            m, ~ip_ok | elsewhere.any() | (port != settings.udp_port) | ~ours, "foreign"
        )
        payload_start = registered(m, named(m, udp_start + headers, 8), "payload_start")
        payload_end = registered(m, extent.end - h.ICRC_BYTES - Mux(write, pad, 0), "payload_end")
        misfit = registered(
            m, (extent.end > length) | (extent.end[:2] != udp_start[:2]), "bad_ip_length"
        )
        kept = size(h.UDP, h.BTH)
        cut_short = registered(
            m, length < udp_start + Mux(write, kept, kept + PROBE_KEEPS), "cut_short"
        )

        # Stage 5.
        checks: Any = Signal(CHECKS, reset_less=True, name="checked")
        payload_length = named(m, payload_end - payload_start)
        m.d.sync += [
            checks.foreign.eq(foreign),
            checks.addressed.eq(addressed),
            checks.malformed.eq(Mux(trim.any(), cut_short, misfit | (payload_length < 0))),
            checks.response.eq(response),
            checks.trim.eq(trim),
            checks.payload_start.eq(payload_start),
            checks.payload_length.eq(Mux(is_write & ~trim.any(), payload_length, 0)),
        ]
        m.d.comb += self.checks.eq(checks)
        return m

    def _capture(self, m: Module) -> tuple[Value, Value]:
        """Stage 1: the bytes that may be headers, as one big-endian integer, and its next value."""
        swapped = named(m, swap_bytes(self.data))
        beat_bytes = len(swapped) // 8
        starts = range(0, _HEADER_BYTES, beat_bytes)
        turn = Signal(len(starts), init=1)  # one-hot, and zero past the headers
        with m.If(self.valid):
            m.d.sync += turn.eq(Mux(self.last, 1, turn << 1))
        parts, coming = [], []
        for n, start in enumerate(starts):
            count = min(beat_bytes, _HEADER_BYTES - start)
            part = Signal(8 * count, reset_less=True, name=f"header_beat_{n}")
            value: Value = Mux(self.valid & turn[n], cut(swapped, 0, count), part)
            if n:
                value = Mux(self.valid & turn[0], 0, value)
            parts.append(part)
            coming.append(value)
            m.d.sync += part.eq(value)
        return named(m, h.join(*parts)), named(m, h.join(*coming))
