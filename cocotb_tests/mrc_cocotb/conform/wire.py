"""The tester's packets. Unlike a NIC's codec, this one can set and read every field."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from mrc_golden.wire.icrc import icrc
from mrc_golden.wire.packets import WITH_IMMEDIATE, WRITES, Opcode

PSNS = 1 << 24
_UDP, _IN_IPV4, _IN_IPV6, _SRH = 17, 4, 41, 43
_ETHERTYPE = {4: 0x0800, 6: 0x86DD}

# Fields and their widths, in the order of the wire. `_` is reserved.
_IPV4 = "ip:4 words:4 dscp:6 ecn:2 length:16 _:17 dont_fragment:1 _:14 hops:8 following:8 sum:16"
_IPV4 += " source_ip:32 dest_ip:32"
_IPV6 = "ip:4 dscp:6 ecn:2 label:20 length:16 following:8 hops:8 source_ip:128 dest_ip:128"
_UDP_BTH = "port:16 udp_port:16 udp_length:16 checksum:16 opcode:8 se_m:2 pad:2 tver:4 p_key:16"
_UDP_BTH += " variant:8 qp:24 ack_req:1 _:1 rtx:1 ts:1 reserved:4 psn:24"
_TSETH = " stamp:16 tsr:1 _:11 ftype:4"
_IDS = " spdcid:16 dpdcid:16"
_CONTROL: dict[int, str] = {
    Opcode.ACK: "syndrome:8 msn:24",
    Opcode.SACK: f"_:9 m:2 _:3 pr:1 _:1 ack_psn_offset:16 entropy:32{_IDS} _:8 cack_psn:24"
    " cc_type:4 _:4 mpr:8 sack_offset:16 bitmap:64 stamp:16 _:1 ooo_count:15"
    " restore_cwnd:1 rcv_cwnd_pen:7 rcvd_bytes:24",
    Opcode.NACK: f"_:16 reason:8 _:8 entropy:32{_IDS} _:8 nack_psn:24 cc_type:4 _:12 stamp:16",
    Opcode.PROBE: f"_:32 probe_id:16 _:16{_IDS}{_TSETH}",
    Opcode.ENDPOINT_REQUEST: f"_:14 op:2 _:16 port_mask:32 _:32{_TSETH}",
    Opcode.ENDPOINT_RESPONSE: "_:12 op:2 _:210 stamp:16 _:48",
}


class Garbage(Exception):
    """A frame that is meant as MRC and is not well formed."""


@dataclass(frozen=True)
class Packet:
    """The fields of all opcodes, by the specification's names. Offsets are unsigned."""

    opcode: int = 0
    dest_mac: int = 0
    source_mac: int = 0
    outer: int | None = None
    """The destination in an outer SRv6 header."""
    segments: int = 0
    """How many an SRH has, all of them visited."""
    ip: int = 6
    source_ip: int = 0
    dest_ip: int = 0
    dscp: int = 0
    ecn: int = 0
    label: int = 0
    hops: int = 64
    port: int = 0
    udp_port: int = 0
    udp_length: int = 0
    """In a packet to send, 0 stands for the true length."""
    checksum: int = 0
    se_m: int = 0
    pad: int = 0
    """In a Write to send, it follows from the payload."""
    tver: int = 0
    p_key: int = 0xFFFF
    variant: int = 0
    qp: int = 0
    ack_req: int = 0
    rtx: int = 0
    ts: int = 0
    reserved: int = 0
    psn: int = 0
    rqmsn: int = 0
    msn: int = 0
    stamp: int = 0
    tsr: int = 0
    ftype: int = 0
    va: int = 0
    r_key: int = 0
    dma_length: int = 0
    immediate: int = 0
    syndrome: int = 0
    m: int = 0
    pr: int = 0
    ack_psn_offset: int = 0
    entropy: int = 0
    spdcid: int = 0
    dpdcid: int = 0
    cack_psn: int = 0
    cc_type: int = 0
    mpr: int = 0
    sack_offset: int = 0
    bitmap: int = 0
    ooo_count: int = 0
    restore_cwnd: int = 0
    rcv_cwnd_pen: int = 0
    rcvd_bytes: int = 0
    reason: int = 0
    nack_psn: int = 0
    probe_id: int = 0
    op: int = 0
    port_mask: int = 0
    payload: bytes = b""
    plane: int = 0
    time_ns: float = 0
    """When its last byte left the design."""

    def but(self, **changes: Any) -> Packet:
        return replace(self, **changes)

    @property
    def true_udp_length(self) -> int:
        return 24 + _size(_extension(self.opcode, self.ts)) + -(-len(self.payload) // 4) * 4

    def __str__(self) -> str:
        name = Opcode(self.opcode).name if self.opcode in set(Opcode) else hex(self.opcode)
        detail = f" of syndrome {self.syndrome:#x}" if self.opcode == Opcode.ACK else ""
        return f"{name}{detail} with PSN {self.psn:#x}"


def signed(value: int, bits: int) -> int:
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half


def _extension(opcode: int, ts: int) -> str:
    if opcode not in WRITES:
        return _CONTROL.get(opcode, "")
    immediate = " immediate:32" * (opcode in WITH_IMMEDIATE)
    return f"rqmsn:16 msn:16{_TSETH * ts} va:64 r_key:32 dma_length:32{immediate}"


@cache
def _fields(layout: str) -> list[tuple[str, int]]:
    return [(name, int(bits)) for name, bits in (field.split(":") for field in layout.split())]


@cache
def _size(layout: str) -> int:
    return sum(bits for _, bits in _fields(layout)) // 8


def _pack(layout: str, values: dict[str, Any]) -> bytes:
    word = 0
    for name, bits in _fields(layout):
        word = word << bits | values.get(name, 0) & (1 << bits) - 1
    return word.to_bytes(_size(layout))


def _unpack(layout: str, frame: bytes, at: int) -> dict[str, Any]:
    if at + _size(layout) > len(frame):
        raise Garbage("it ends within a header")
    word, values = int.from_bytes(frame[at : at + _size(layout)]), {}
    for name, bits in reversed(_fields(layout)):
        word, values[name] = divmod(word, 1 << bits)
    values.pop("_", None)
    return values


def encode(packet: Packet, keep: int | None = None) -> bytes:
    """The frame, without FCS. `keep` trims it to so many bytes from the UDP header on."""
    length = packet.true_udp_length
    pad = -len(packet.payload) % 4
    values = vars(packet) | {"udp_length": packet.udp_length or length, "following": _UDP}
    values["pad"] = pad if packet.opcode in WRITES else packet.pad
    if packet.ip == 6:
        inner = _pack(_IPV6, values | {"length": keep or length})
    else:
        values |= {"words": 5, "dont_fragment": 1, "length": 20 + (keep or length)}
        inner = _pack(_IPV4, values | {"sum": -int.from_bytes(_pack(_IPV4, values)) % 0xFFFF})
    end = len(inner) + (keep or length)
    inner += _pack(f"{_UDP_BTH} {_extension(packet.opcode, packet.ts)}", values)
    inner += packet.payload + bytes(pad)
    body, version = (inner + icrc(inner, packet.ip == 6))[:end], packet.ip
    if packet.outer is not None:
        following, version = _IN_IPV6 if packet.ip == 6 else _IN_IPV4, 6
        if count := packet.segments:
            srh = bytes([following, 2 * count, 4, 0, count - 1, 0, 0, 0])
            body, following = srh + packet.outer.to_bytes(16) * count + body, _SRH
        values |= {"ip": 6, "length": len(body), "following": following, "dest_ip": packet.outer}
        body = _pack(_IPV6, values) + body
    macs = packet.dest_mac.to_bytes(6) + packet.source_mac.to_bytes(6)
    return (macs + _ETHERTYPE[version].to_bytes(2) + body).ljust(60, b"\0")


def decode(frame: bytes, udp_port: int) -> Packet | None:
    """None for other traffic, such as neighbour discovery, which any port may carry."""
    if len(frame) < 18:
        raise Garbage("it is shorter than any Ethernet frame")
    at = 18 if frame[12:14] == b"\x81\x00" else 14
    version = {kind: ip for ip, kind in _ETHERTYPE.items()}.get(int.from_bytes(frame[at - 2 : at]))
    if not version:
        return None
    values, outer = _ip_header(frame, at, version), None
    if version == 6 and values["following"] in (_IN_IPV4, _IN_IPV6, _SRH):
        outer, following, at = values["dest_ip"], values["following"], at + 40
        if following == _SRH:
            srh = _unpack("following:8 length:8", frame, at)
            following, at = srh["following"], at + 8 + 8 * srh["length"]
        if following not in (_IN_IPV4, _IN_IPV6):
            return None
        values = _ip_header(frame, at, 4 if following == _IN_IPV4 else 6)
    udp_at = at + (40 if values["ip"] == 6 else 4 * values["words"])
    end = values["length"] + (udp_at if values["ip"] == 6 else at)
    if values["following"] != _UDP or int.from_bytes(frame[udp_at + 2 : udp_at + 4]) != udp_port:
        return None
    if end > len(frame):
        raise Garbage(f"its IP length needs {end} bytes")
    if values["ip"] == 4 and int.from_bytes(frame[at:udp_at]) % 0xFFFF:
        raise Garbage("its IPv4 header checksum is wrong")
    values |= _unpack(_UDP_BTH, frame[: end - 4], udp_at)
    if icrc(frame[at : end - 4], values["ip"] == 6) != frame[end - 4 : end]:
        raise Garbage("its iCRC is wrong (6.2.2.1)")
    opcode = values["opcode"]
    if not (layout := _extension(opcode, values["ts"])):
        raise Garbage(f"{opcode:#x} is no opcode of MRC (6.2.2)")
    values |= _unpack(layout, frame[: end - 4], udp_at + 20)
    payload = frame[udp_at + 20 + _size(layout) : end - 4]
    if len(payload) % 4 or (opcode in WRITES and values["pad"] > len(payload)):
        raise Garbage("its payload is not padded to whole words (6.2.2)")
    if opcode in WRITES:
        values["payload"] = payload[: len(payload) - values["pad"]]
    elif payload:
        raise Garbage(f"{len(payload)} bytes follow its last header (6.2.2)")
    if opcode != Opcode.NACK and values["udp_length"] != end - udp_at:
        raise Garbage(f"its UDP length is {values['udp_length']}, not {end - udp_at}")
    known = {name: value for name, value in values.items() if name in Packet.__annotations__}
    macs = {"dest_mac": int.from_bytes(frame[:6]), "source_mac": int.from_bytes(frame[6:12])}
    known.update(macs, outer=outer)
    return Packet(**known)


def _ip_header(frame: bytes, at: int, version: int) -> dict[str, Any]:
    values = _unpack(_IPV6 if version == 6 else _IPV4, frame, at)
    if values["ip"] != version:
        raise Garbage(f"its IPv{version} header has version {values['ip']}")
    return values
