"""Packet to frame."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from mrc_driver.commands import Encapsulation
from mrc_golden.wire import formats as f
from mrc_golden.wire.icrc import icrc
from mrc_golden.wire.packets import (
    WITH_IMMEDIATE,
    Ack,
    Endpoint,
    Nack,
    Opcode,
    Packet,
    Probe,
    Route,
    Sack,
    Write,
    p_key_for,
)


def encode(packet: Packet, settings: Mapping[str, int]) -> bytes:
    """The frame without its FCS. `settings` are the NIC's registers by name."""
    route = packet.route
    # 9.1: the EV is 16 bits of the flow label, then the UDP source port. Policy: a register swaps
    # the halves, for a peer that reads it the other way.
    label, port = divmod(route.entropy, 1 << 16)
    if settings["ev_swap"]:
        label, port = port, label
    pad = -len(packet.payload) % 4
    body = _extension(packet) + packet.payload + bytes(pad)
    length = f.UDP_BTH.size + len(body) + 4
    has_tseth = isinstance(packet.header, Write) and packet.tx_timestamp is not None
    flags = f.ACK_REQ * packet.ack_req | f.RTX * packet.rtx | f.TS * has_tseth
    # 7.5.5.2: the destination port is configurable, and the checksum is 0. Its default there is
    # 4971; ours is RoCE's 4791.
    udp_bth = f.UDP_BTH.pack(
        port,
        settings["udp_port"],
        packet.udp_length or length,
        packet.opcode,
        pad << 4,
        p_key_for(packet.opcode, settings),
        packet.dest_qp,
        flags << 24 | packet.psn,
    )
    before, ip = _envelope(route, label, length, settings["hop_limit"], settings["ipv6"])
    inner = ip + udp_bth + body
    return b"".join((before, inner, icrc(inner, bool(route.ipv6))))


@lru_cache(maxsize=1 << 14)
def _envelope(route: Route, label: int, length: int, hops: int, own_ip: int) -> tuple[bytes, bytes]:
    """All that precedes the inner IP header, and that header. Packets on one EV share them."""
    if route.ipv6:
        ip = _ipv6(route, label, length, f.NEXT_UDP, hops, route.source_ip, route.dest_ip)
    else:
        ip = _ipv4(route, length, hops)

    outer = b""
    # 9.3.5: SRv6 adds an outer IPv6 header, and perhaps one SRH. Policy: it copies the DSCP, ECN
    # and label, since switches see only that header.
    if route.encapsulation:
        following = f.NEXT_IPV6 if route.ipv6 else f.NEXT_IPV4
        if route.encapsulation != Encapsulation.SRV6:
            segments_left = route.encapsulation == Encapsulation.SRH_FURTHER
            outer = f.SRH.pack(following, 2, 4, segments_left, route.srh_segment.to_bytes(16))
            following = f.NEXT_SRH
        length += len(outer) + len(ip)
        outer = _ipv6(route, label, length, following, hops, own_ip, route.outer_dest) + outer
    ethertype = f.ETHER_IPV6 if outer or route.ipv6 else f.ETHER_IPV4
    macs = (route.dest_mac << 48 | route.source_mac).to_bytes(12)
    # 7.5.5: Ethernet is as in RoCE, which allows a VLAN tag.
    tag = (f.ETHER_VLAN << 16 | route.vlan).to_bytes(4) if route.vlan else b""
    return macs + tag + ethertype.to_bytes(2) + outer, ip


def _ipv6(
    route: Route, label: int, length: int, following: int, hops: int, src: int, dst: int
) -> bytes:
    first = 6 << 28 | route.dscp << 22 | route.ecn << 20 | label
    return f.IPV6.pack(first, length, following, hops, src.to_bytes(16), dst.to_bytes(16))


def _ipv4(route: Route, length: int, ttl: int) -> bytes:
    def header(checksum: int) -> bytes:
        tos, addresses = route.dscp << 2 | route.ecn, (route.source_ip, route.dest_ip & 0xFFFFFFFF)
        return f.IPV4.pack(0x45, tos, 20 + length, 0, 0x4000, ttl, f.NEXT_UDP, checksum, *addresses)

    # The ones' complement sum of 16-bit words is the whole number modulo 0xFFFF.
    return header(-int.from_bytes(header(0)) % 0xFFFF)


def _extension(packet: Packet) -> bytes:
    """The headers between the BTH and the payload. 6.2.2 lists them for each opcode."""
    h = packet.header
    stamp = packet.tx_timestamp or 0
    tseth = f.TSETH.pack(stamp, packet.tsr << 15 | (packet.tx_timestamp is not None))
    # 7.5.5.5, 7.5.5.6: spdcid is the requestor's QP, in a reply too. 7.5.1.1 and the table in 7.5.5
    # have it the other way round.
    ours, theirs = packet.source_qp & 0xFFFF, packet.dest_qp & 0xFFFF
    if isinstance(h, Write):
        return (
            f.METH.pack(h.rqmsn, h.msn)
            + (b"" if packet.tx_timestamp is None else tseth)
            + f.RETH.pack(h.va, h.r_key, h.dma_length)
            + (f.IMMDT.pack(h.immdt) if packet.opcode in WITH_IMMEDIATE else b"")
        )
    if isinstance(h, Sack):
        return f.SETH.pack(
            h.m << 5 | h.pr << 1,
            h.ack_psn_offset,
            h.entropy,
            theirs,
            ours,
            h.cack_psn,
            h.mpr,
            h.sack_offset,
            h.sack_bitmap,
            stamp,
            h.ooo_count,
            h.restore_cwnd << 31 | h.rcv_cwnd_pen << 24 | h.rcvd_bytes,
        )
    if isinstance(h, Ack):
        return f.AETH.pack(h.syndrome << 24 | h.msn)
    if isinstance(h, Nack):
        # 7.5.5.6: cc_type 2 says that a timestamp follows.
        return f.NETH.pack(h.reason, h.entropy, theirs, ours, h.nack_psn, 0x20, stamp)
    if isinstance(h, Probe):
        return f.PETH.pack(h.probe_id, ours, theirs) + tseth
    if isinstance(h, Endpoint):
        if packet.opcode == Opcode.ENDPOINT_REQUEST:
            return f.ERTH.pack(h.op, h.port_status_mask) + tseth
        return f.EETH.pack(h.op << 2, stamp)
    return b""
