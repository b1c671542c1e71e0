"""Frame to packet, or to the reason for dropping it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from mrc_driver.commands import Encapsulation
from mrc_driver.config import MAX_FRAME, MIN_FRAME
from mrc_driver.verdict import Verdict
from mrc_golden.wire import formats as f
from mrc_golden.wire.icrc import icrc
from mrc_golden.wire.packets import (
    RESPONSES,
    WITH_IMMEDIATE,
    WRITES,
    Ack,
    Endpoint,
    Nack,
    Opcode,
    Packet,
    Probe,
    Reason,
    Route,
    Sack,
    Write,
    p_key_for,
)

_LONGEST_HEADERS = 194
_PARTITION = 0x7FFF  # of a P_Key; its top bit is the kind of membership
_EXTENSION_BYTES: dict[int, int] = {
    **dict.fromkeys(WRITES, f.METH.size + f.RETH.size),
    **dict.fromkeys(WITH_IMMEDIATE, f.METH.size + f.RETH.size + f.IMMDT.size),
    Opcode.ACK: f.AETH.size,
    Opcode.SACK: f.SETH.size,
    Opcode.NACK: f.NETH.size,
    Opcode.PROBE: f.PETH.size + f.TSETH.size,
    Opcode.ENDPOINT_REQUEST: f.ERTH.size + f.TSETH.size,
    Opcode.ENDPOINT_RESPONSE: f.EETH.size,
}


class Located(NamedTuple):
    """A RoCE frame for this NIC's addresses. The numbers are offsets in the frame."""

    head: bytes
    """The frame's first bytes, with zeros past its end."""
    route: Route
    ip_at: int
    """Of the inner IP header."""
    udp_at: int
    end: int


def decode(frame: bytes, settings: Mapping[str, int]) -> tuple[Verdict, Packet | None]:
    """Judge a frame as the NIC with these registers does."""
    found = locate(frame, settings)
    if isinstance(found, Verdict):
        return found, None
    _, _, _, opcode, bits, p_key, _, _ = f.UDP_BTH.unpack_from(found.head, found.udp_at)
    # 6.2.2: MRC's opcodes begin with 110. Policy: another transport's packet, such as RoCE's
    # congestion notification, is dropped and harms no QP.
    # 6.3.1: the transport version and the partition are checked as in RC. Policy: a control packet
    # may carry either key, as stacks differ. Policy, against 6.3.1: two limited members may talk,
    # so that any one value of `p_key` works at both ends.
    keys = (settings["p_key"], p_key_for(opcode, settings))
    if opcode >> 5 != 0b110 or bits & 0xF or all((p_key ^ key) & _PARTITION for key in keys):
        return Verdict.FOREIGN, None
    return read(frame, found, settings)


def locate(frame: bytes, settings: Mapping[str, int]) -> Located | Verdict:
    """Find the UDP header, or the reason to drop the frame before it."""
    if len(frame) < MIN_FRAME:
        return Verdict.RUNT
    if len(frame) > MAX_FRAME:
        return Verdict.OVERSIZE
    head = frame[:_LONGEST_HEADERS].ljust(_LONGEST_HEADERS, b"\0")
    return _route(head, settings) or Verdict.FOREIGN


def read(
    frame: bytes, found: Located, settings: Mapping[str, int]
) -> tuple[Verdict, Packet | None]:
    """Read and check all from the UDP header on."""
    head, route, ip_at, udp_at, end = found
    _, _, udp_length, opcode, bits, _, qp, psn = f.UDP_BTH.unpack_from(head, udp_at)
    flags, at = psn >> 24, udp_at + f.UDP_BTH.size
    packet = Packet(route, opcode, qp & 0xFFFFFF, psn & 0xFFFFFF, None)
    packet.ack_req, packet.rtx = bool(flags & f.ACK_REQ), bool(flags & f.RTX)
    packet.udp_length = udp_length
    write = opcode in WRITES
    has_tseth = write and bool(flags & f.TS)
    if has_tseth:
        _timestamp(packet, head, at + f.METH.size)

    # 7.5.3: the DSCP shows that a packet was trimmed. Its iCRC went with its payload.
    trimmed = route.dscp == settings["dscp_trimmed"]
    if (trimmed or route.dscp == settings["dscp_trimmed_lasthop"]) and (
        write or opcode == Opcode.PROBE
    ):
        # 7.5.3: the TSETH should survive a trim. Policy: the BTH is enough for a NACK, and a
        # probe's id for its SACK.
        if len(frame) < at + (0 if write else 8):
            return Verdict.MALFORMED, None
        if not write:
            _control(packet, head, at)
        # 7.5.5.6: a timestamp that was cut off is echoed as 0, so no service time may be added.
        packet.tsr |= packet.tx_timestamp is None and (has_tseth or not write)
        packet.lost_payload = Reason.TRIMMED if trimmed else Reason.TRIMMED_LASTHOP
        return Verdict.REQUEST, packet

    payload_at = at + _EXTENSION_BYTES.get(opcode, 0) + f.TSETH.size * has_tseth
    # 7.5.5.3: a control packet's pad count is ignored.
    payload_end = end - 4 - (bits >> 4 & 3 if write else 0)
    if end > len(frame) or (end - udp_at) % 4 or payload_end < payload_at:
        return Verdict.MALFORMED, None
    # 6.2.2.1: every packet has an iCRC. 6.3.1: a bad one is dropped, as in RC.
    if icrc(frame[ip_at : end - 4], bool(route.ipv6)) != frame[end - 4 : end]:
        return Verdict.ICRC, None
    if write:
        reth_at = at + f.METH.size + f.TSETH.size * has_tseth
        immdt = f.IMMDT.unpack_from(head, reth_at + f.RETH.size) if opcode in WITH_IMMEDIATE else ()
        packet.header = Write(
            *f.METH.unpack_from(head, at), *f.RETH.unpack_from(head, reth_at), *immdt
        )
        packet.payload = frame[payload_at:payload_end]
    else:
        _control(packet, head, at)
    return Verdict.RESPONSE if opcode in RESPONSES else Verdict.REQUEST, packet


def _route(head: bytes, settings: Mapping[str, int]) -> Located | None:
    """Parse up to the UDP header. Returns None if the frame is not RoCE for this NIC.

    Policy: one VLAN tag is allowed, but no IPv4 options or fragments, so that each header has few
    possible offsets.
    """
    at = 18 if int.from_bytes(head[12:14]) == f.ETHER_VLAN else 14
    version = {f.ETHER_IPV4: 4, f.ETHER_IPV6: 6}.get(int.from_bytes(head[at - 2 : at]))
    outer_class, kind, outer_dest, segment = None, Encapsulation.PLAIN, b"", b""
    # 9.3.5.1: a packet may come with or without its outer SRv6 header. 9.2: it has one SRH at most.
    if version == 6 and head[at + 6] != f.NEXT_UDP:
        first, _, following, _, _, outer_dest = f.IPV6.unpack_from(head, at)
        if first >> 28 != 6:
            return None
        at, outer_class, kind = at + f.IPV6.size, first >> 20 & 0xFF, Encapsulation.SRV6
        if following == f.NEXT_SRH:
            following, *shape, segment = f.SRH.unpack_from(head, at)
            # Policy: the SRH has one segment, as ours do, or two, and none left to visit.
            if shape not in ([2, 4, 0], [4, 4, 0]):
                return None
            at, kind = at + 8 * (shape[0] + 1), Encapsulation.SRH_COPY
        version = {f.NEXT_IPV4: 4, f.NEXT_IPV6: 6}.get(following)

    if version == 6:
        first, length, protocol, _, source, dest = f.IPV6.unpack_from(head, at)
        source, dest = int.from_bytes(source), int.from_bytes(dest)
        sound, traffic, label = first >> 28 == 6, first >> 20 & 0xFF, first & 0xFFFF
        udp_at, end = at + f.IPV6.size, at + f.IPV6.size + length
    elif version == 4:
        first, traffic, length, _, fragment, _, protocol, _, source, dest = f.IPV4.unpack_from(
            head, at
        )
        sound, label = first == 0x45 and not fragment & 0x3FFF, 0
        udp_at, end = at + f.IPV4.size, at + length
    else:
        return None
    port, dest_port = divmod(int.from_bytes(head[udp_at : udp_at + 4]), 1 << 16)
    dest_mac = int.from_bytes(head[:6])
    ours = (settings["mac"], settings["ipv6" if version == 6 else "ipv4"], settings["udp_port"])
    if not sound or protocol != f.NEXT_UDP or (dest_mac, dest, dest_port) != ours:
        return None
    ecn = traffic & 3
    # Switches see only the outer header, so a trim or a mark is found there.
    if outer_class is not None:
        traffic, ecn = outer_class, f.ECN_CE if outer_class & 3 == f.ECN_CE else ecn
    route = Route(
        dest_mac,
        int.from_bytes(head[6:12]),
        int(version == 6),
        source,
        dest,
        traffic >> 2,
        ecn,
        # 7.5.2.1: IPv4 has no flow label, so that half of the entropy is 0.
        port << 16 | label if settings["ev_swap"] else label << 16 | port,
        kind,
        int.from_bytes(outer_dest),
        int.from_bytes(segment),
    )
    return Located(head, route, at, udp_at, end)


def _timestamp(packet: Packet, head: bytes, at: int) -> None:
    """Read a TSETH. 6.2.2.3: it holds a timestamp only if its ftype is 1."""
    stamp, bits = f.TSETH.unpack_from(head, at)
    if bits & 0xF == 1:
        packet.tx_timestamp, packet.tsr = stamp, bool(bits >> 15)


def _control(packet: Packet, head: bytes, at: int) -> None:
    """Read the header of any packet but a write. An unknown opcode leaves `header` None."""
    if packet.opcode == Opcode.SACK:
        bits, offset, entropy, _, _, cack, mpr, base, bitmap, stamp, ooo, cc = f.SETH.unpack_from(
            head, at
        )
        packet.tx_timestamp = stamp
        packet.header = Sack(
            m=bits >> 5 & 3,
            pr=bits >> 1 & 1,
            ack_psn_offset=offset,
            entropy=entropy,
            cack_psn=cack & 0xFFFFFF,
            mpr=mpr,
            sack_offset=base,
            sack_bitmap=bitmap,
            ooo_count=ooo & 0x7FFF,
            rcvd_bytes=cc & 0xFFFFFF,
            restore_cwnd=cc >> 31,
            rcv_cwnd_pen=cc >> 24 & 0x7F,
        )
    elif packet.opcode == Opcode.ACK:
        packet.header = Ack(*divmod(f.AETH.unpack_from(head, at)[0], 1 << 24))
    elif packet.opcode == Opcode.NACK:
        reason, entropy, _, _, psn, _, packet.tx_timestamp = f.NETH.unpack_from(head, at)
        packet.header = Nack(reason, entropy, psn & 0xFFFFFF)
    elif packet.opcode == Opcode.PROBE:
        packet.header = Probe(f.PETH.unpack_from(head, at)[0])
        _timestamp(packet, head, at + f.PETH.size)
    elif packet.opcode == Opcode.ENDPOINT_REQUEST:
        op, mask = f.ERTH.unpack_from(head, at)
        packet.header = Endpoint(op & 3, mask)
        _timestamp(packet, head, at + f.ERTH.size)
    elif packet.opcode == Opcode.ENDPOINT_RESPONSE:
        op, packet.tx_timestamp = f.EETH.unpack_from(head, at)
        packet.header = Endpoint(op >> 2 & 3)
