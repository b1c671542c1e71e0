"""A reference for the datapath's tests: descriptors to frames and back, in plain Python.

Descriptors are nested dicts with the field names of `mrc_rtl.descriptors`.
"""

import ipaddress
import json
import random
import struct
import zlib
from pathlib import Path
from typing import Any

from mrc_driver.config import MAX_FRAME, MIN_FRAME
from mrc_driver.verdict import Verdict
from mrc_rtl import descriptors
from mrc_rtl.descriptors import Encapsulation, Opcode

Fields = dict[str, Any]

WRITES = range(0xC6, 0xCC)
IMMEDIATES = (0xC9, 0xCB)
RESPONSES = (0xD1, 0xD9, 0xDC, 0xDD)
EXTENSION_BYTES = {0xD1: 4, 0xD8: 16, 0xD9: 36, 0xDC: 36, 0xDD: 20, 0xDE: 16}
EXTENSION_NAME = dict.fromkeys(WRITES, "write") | {
    0xD1: "ack",
    0xD8: "endpoint",
    0xD9: "endpoint",
    0xDC: "sack",
    0xDD: "nack",
    0xDE: "probe",
}


def address(text: str) -> int:
    return int(ipaddress.ip_address(text))


def _settings(mac: int, ipv4: str, ipv6: str) -> Fields:
    return {
        "mac": mac,
        "ipv4": address(ipv4),
        "ipv6": address(ipv6),
        "udp_port": 4791,
        "p_key": 0xFFFF,
        "hop_limit": 64,
        "ev_swap": 0,
        "dscp_trimmed": 9,
        "dscp_trimmed_lasthop": 10,
    }


SENDER = _settings(0x020000000001, "10.1.0.1", "fd00:1::1")
RECEIVER = _settings(0x020000000002, "10.2.0.9", "fd00:2::9")


def examples() -> list[Fields]:
    lines = (Path(__file__).parent / "data" / "frames.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def example_packet(fields: Fields) -> tuple[Fields, bytes]:
    """The transmit descriptor and the payload of a line of frames.jsonl."""
    opcode, ext = fields["opcode"], fields["ext"]
    name = EXTENSION_NAME[opcode]
    known = {key: ext.get(key, 0) for key, _ in descriptors.EXTENSION[name].shape}
    if opcode == Opcode.NACK:
        known["udp_length"] = fields["udp_length"]
    packet = {
        "dest_mac": RECEIVER["mac"],
        "ipv6": ":" in fields["dst"],
        "dest_ip": address(fields["dst"]),
        "dscp": fields["dscp"],
        "ecn": fields["ecn"],
        "entropy": fields["flow_label"] << 16 | fields["src_port"],
        "encapsulation": ("outer_dst" in fields) + ("srh_segment" in fields),
        "outer_dest": address(fields.get("outer_dst", "::")),
        "srh_segment": address(fields.get("srh_segment", "::")),
        "source_qp": ext.get("spdcid" if opcode == Opcode.PROBE else "dpdcid", 0),
        "transport": {
            **{key: fields[key] for key in ("opcode", "dest_qp", "psn", "ack_req", "rtx")},
            "ts": ext.get("ftype", 0),
            "tx_timestamp": ext.get("tx_timestamp", 0),
            "ext": {name: known},
        },
    }
    return packet, bytes.fromhex(fields.get("payload", ""))


def random_packet(rng: random.Random, opcode: int | None = None, **fixed: Any) -> Fields:
    """A transmit descriptor, addressed to RECEIVER, with noise in every other field."""
    opcode = rng.choice(list(Opcode)) if opcode is None else opcode
    name = EXTENSION_NAME.get(opcode, "ack")
    ext = {}
    for key, field in descriptors.EXTENSION[name].shape:
        signed = getattr(field.shape, "signed", False)
        ext[key] = rng.getrandbits(field.width) - (signed << field.width - 1)
    if opcode == Opcode.NACK and rng.random() < 0.5:
        ext["udp_length"] = 0
    ipv6 = fixed.get("ipv6", rng.getrandbits(1))
    widths = {"ecn": 2, "entropy": 32, "encapsulation": 2, "source_qp": 16}
    widths |= {"outer_dest": 128, "srh_segment": 128}
    transport = {"dest_qp": 24, "psn": 24, "ack_req": 1, "rtx": 1, "ts": 1, "tx_timestamp": 16}
    return {
        "dest_mac": RECEIVER["mac"],
        "ipv6": ipv6,
        "dest_ip": RECEIVER["ipv6" if ipv6 else "ipv4"],
        "dscp": rng.randrange(11, 64),
        **{key: rng.getrandbits(width) for key, width in widths.items()},
        "transport": {
            "opcode": opcode,
            **{key: rng.getrandbits(width) for key, width in transport.items()},
            "ext": {name: ext},
        },
        **fixed,
    }


def icrc(packet: bytes) -> bytes:
    """Of an IP packet without its last four bytes."""
    masked = bytearray(packet)
    if packet[0] >> 4 == 6:
        masked[0] |= 0x0F
        variant = [1, 2, 3, 7, 46, 47, 52]
    else:
        variant = [1, 8, 10, 11, 26, 27, 32]
    for index in variant:
        masked[index] = 0xFF
    return zlib.crc32(b"\xff" * 8 + masked).to_bytes(4, "little")


def _extension(packet: Fields) -> bytes:
    t = packet["transport"]
    (e,) = t["ext"].values()
    opcode, stamp = t["opcode"], t["tx_timestamp"]
    tseth = struct.pack(">HH", stamp, 1) if t["ts"] else bytes(4)
    ours, theirs = packet["source_qp"], t["dest_qp"] & 0xFFFF
    if opcode in WRITES:
        return (
            struct.pack(">HH", e["rqmsn"], e["msn"])
            + tseth * t["ts"]
            + struct.pack(">QII", e["va"], e["r_key"], e["dma_length"])
            + struct.pack(">I", e["immdt"]) * (opcode in IMMEDIATES)
        )
    match opcode:
        case Opcode.ACK:
            return struct.pack(">I", e["syndrome"] << 24 | e["msn"])
        case Opcode.SACK:
            return struct.pack(
                ">HhIHHIxBhQHHI",
                *(e["m"] << 5 | e["pr"] << 1, e["ack_psn_offset"], e["entropy"], theirs, ours),
                *(e["cack_psn"], e["mpr"], e["sack_offset"], e["sack_bitmap"], stamp),
                e["ooo_count"],
                e["restore_cwnd"] << 31 | e["rcv_cwnd_pen"] << 24 | e["rcvd_bytes"],
            )
        case Opcode.NACK:
            values = (e["reason"], e["entropy"], theirs, ours, e["nack_psn"], 0x20, stamp)
            return struct.pack(">2xBxIHHIBxH", *values)
        case Opcode.PROBE:
            return struct.pack(">4xH2xHH", e["probe_id"], ours, theirs) + tseth
        case Opcode.ENDPOINT_REQUEST:
            return struct.pack(">xB2xI4x", e["op"], e["port_status_mask"]) + tseth
        case Opcode.ENDPOINT_RESPONSE:
            return struct.pack(">xB26xH6x", e["op"] << 2, stamp)
    return b""


def encode(packet: Fields, payload: bytes = b"", settings: Fields = SENDER) -> bytes:
    t = packet["transport"]
    label, port = divmod(packet["entropy"], 1 << 16)
    if settings["ev_swap"]:
        label, port = port, label
    pad = -len(payload) % 4
    flags = t["ack_req"] << 7 | t["rtx"] << 5 | (t["ts"] and t["opcode"] in WRITES) << 4
    bth = struct.pack(
        ">BBHII", t["opcode"], pad << 4, settings["p_key"], t["dest_qp"], flags << 24 | t["psn"]
    )
    body = bth + _extension(packet) + payload + bytes(pad)
    length = 8 + len(body) + 4
    stated = t["ext"].get("nack", {}).get("udp_length") or length
    udp = struct.pack(">HHH2x", port, settings["udp_port"], stated) + body
    traffic_class, hops = packet["dscp"] << 2 | packet["ecn"], settings["hop_limit"]

    def ipv6(length: int, next_header: int, dest: int) -> bytes:
        start = struct.pack(
            ">IHBB", 6 << 28 | traffic_class << 20 | label, length, next_header, hops
        )
        return start + settings["ipv6"].to_bytes(16) + dest.to_bytes(16)

    if packet["ipv6"]:
        ip = ipv6(length, 17, packet["dest_ip"])
    else:
        values = (0x45, traffic_class, 20 + length, 0x4000, hops, 17)
        ip = struct.pack(">BBH2xHBB2xII", *values, settings["ipv4"], packet["dest_ip"])
        checksum = -sum(struct.unpack(">10H", ip)) % 0xFFFF
        ip = ip[:10] + checksum.to_bytes(2) + ip[12:]
    wire = ip + udp + icrc(ip + udp)

    next_header, encapsulation = 41 if packet["ipv6"] else 4, packet["encapsulation"]
    if encapsulation >= Encapsulation.SRH_COPY:
        left = encapsulation == Encapsulation.SRH_FURTHER
        wire = (
            bytes([next_header, 2, 4, left, 0, 0, 0, 0]) + packet["srh_segment"].to_bytes(16) + wire
        )
        next_header = 43
    if encapsulation:
        wire = ipv6(len(wire), next_header, packet["outer_dest"]) + wire
    ethertype = b"\x86\xdd" if wire[0] >> 4 == 6 else b"\x08\x00"
    tag = b"\x81\x00" + packet["vlan"].to_bytes(2) if packet.get("vlan") else b""
    return packet["dest_mac"].to_bytes(6) + settings["mac"].to_bytes(6) + tag + ethertype + wire


def with_vlan(frame: bytes) -> bytes:
    return frame[:12] + b"\x81\x00\x60\x64" + frame[12:]


def _decode_extension(opcode: int, has_tseth: int, wire: bytes) -> Fields:
    def named(names: str, form: str, at: int = 0) -> Fields:
        return dict(zip(names.split(), struct.unpack_from(form, wire, at), strict=True))

    stamp = flags = 0
    e: Fields = {}
    if opcode in WRITES:
        e = named("rqmsn msn", ">HH") | named(
            "va r_key dma_length immdt", ">QIII", 4 + 4 * has_tseth
        )
        e["immdt"] *= opcode in IMMEDIATES
        if has_tseth:
            stamp, flags = struct.unpack_from(">HH", wire, 4)
    elif opcode in (Opcode.PROBE, Opcode.ENDPOINT_REQUEST):
        stamp, flags = struct.unpack_from(">HH", wire, 12)
        e = named("probe_id", ">4xH")
        if opcode == Opcode.ENDPOINT_REQUEST:
            e = named("port_status_mask", ">4xI") | {"op": wire[1] & 3}
    elif opcode == Opcode.ACK:
        e = {"syndrome": wire[0], "msn": int.from_bytes(wire[1:4])}
    elif opcode == Opcode.SACK:
        e = named("ack_psn_offset entropy mpr sack_offset sack_bitmap", ">2xhI9xBhQ")
        e |= {"m": wire[1] >> 5 & 3, "pr": wire[1] >> 1 & 1}
        e |= {"cack_psn": int.from_bytes(wire[13:16]), "rcvd_bytes": int.from_bytes(wire[33:36])}
        e |= {"ooo_count": int.from_bytes(wire[30:32]) & 0x7FFF}
        e |= {"restore_cwnd": wire[32] >> 7, "rcv_cwnd_pen": wire[32] & 0x7F}
        stamp = int.from_bytes(wire[28:30])
    elif opcode == Opcode.NACK:
        e = named("reason entropy", ">2xBxI") | {"nack_psn": int.from_bytes(wire[13:16])}
        stamp = int.from_bytes(wire[18:20])
    elif opcode == Opcode.ENDPOINT_RESPONSE:
        e, stamp = {"op": wire[1] >> 2 & 3}, int.from_bytes(wire[28:30])
    ts = flags & 15 == 1
    return {
        "ts": ts,
        "tsr": ts and flags >> 15,
        "tx_timestamp": stamp if ts or opcode in RESPONSES else 0,
        "ext": {EXTENSION_NAME[opcode]: e} if e else {},
    }


def decode(frame: bytes, settings: Fields = RECEIVER) -> tuple[Verdict, Fields, bytes]:
    """The verdict, and for a good frame its receive descriptor and payload."""
    if not MIN_FRAME <= len(frame) <= MAX_FRAME:
        return Verdict.RUNT if len(frame) < MIN_FRAME else Verdict.OVERSIZE, {}, b""
    wire = frame + bytes(200)

    def number(at: int, count: int) -> int:
        return int.from_bytes(wire[at : at + count])

    at = 18 if number(12, 2) == 0x8100 else 14
    version = {0x0800: 4, 0x86DD: 6}.get(number(at - 2, 2))
    ours = number(0, 6) == settings["mac"] and wire[at] >> 4 == version
    outermost = number(at, 2) >> (4 if version == 6 else 0) & 0xFF
    if version == 6 and wire[at + 6] in (4, 41, 43):
        next_header, at = wire[at + 6], at + 40
        if next_header == 43:
            ours &= wire[at + 1 : at + 4] in (b"\x02\x04\x00", b"\x04\x04\x00")
            next_header, at = wire[at], at + (40 if wire[at + 1] == 4 else 24)
        version = {4: 4, 41: 6}.get(next_header)
        ours &= wire[at] >> 4 == version
    if version == 6:
        ours &= wire[at + 6] == 17 and number(at + 24, 16) == settings["ipv6"]
        udp, end = at + 40, at + 40 + number(at + 4, 2)
        source, label, ecn = number(at + 8, 16), number(at + 2, 2), wire[at + 1] >> 4 & 3
    else:
        ours &= wire[at] == 0x45 and wire[at + 9] == 17 and not number(at + 6, 2) & 0x3FFF
        ours &= number(at + 16, 4) == settings["ipv4"]
        udp, end = at + 20, at + number(at + 2, 2)
        source, label, ecn = number(at + 12, 4), 0, wire[at + 1] & 3
    if not ours or number(udp + 2, 2) != settings["udp_port"]:
        return Verdict.FOREIGN, {}, b""

    opcode, flags = wire[udp + 8], wire[udp + 16]
    partition = number(udp + 10, 2) & 0x7FFF
    if opcode >> 5 != 6 or wire[udp + 9] & 15 or partition != settings["p_key"] & 0x7FFF:
        return Verdict.FOREIGN, {}, b""
    has_tseth = flags >> 4 & 1
    trim = 0
    if opcode in WRITES or opcode == Opcode.PROBE:
        marks = {settings["dscp_trimmed_lasthop"]: 2, settings["dscp_trimmed"]: 1}
        trim = marks.get(outermost >> 2, 0)
    start, stop = udp + 20 + EXTENSION_BYTES.get(opcode, 0), end - 4
    if opcode in WRITES:
        start += 20 + 4 * has_tseth + 4 * (opcode in IMMEDIATES)
        stop -= wire[udp + 9] >> 4 & 3
    kept = 20 if opcode in WRITES else 28
    if len(frame) < udp + kept if trim else end > len(frame) or (end - udp) % 4 or stop < start:
        return Verdict.MALFORMED, {}, b""
    if not trim and icrc(wire[at : end - 4]) != wire[end - 4 : end]:
        return Verdict.ICRC, {}, b""

    payload = wire[start:stop] if opcode in WRITES and not trim else b""
    port = number(udp, 2)
    packet = {
        "source_mac": number(6, 6),
        "ipv6": version == 6,
        "source_ip": source,
        "entropy": port << 16 | label if settings["ev_swap"] else label << 16 | port,
        "ce": 3 in (ecn, outermost & 3),
        "trim": trim,
        "udp_length": number(udp + 4, 2),
        "payload_length": len(payload),
        "transport": {
            "opcode": opcode,
            "dest_qp": number(udp + 13, 3),
            "psn": number(udp + 17, 3),
            "ack_req": flags >> 7,
            "rtx": flags >> 5 & 1,
            **_decode_extension(opcode, has_tseth, wire[udp + 20 :]),
        },
    }
    if trim and not packet["transport"]["ts"] and (has_tseth or opcode == Opcode.PROBE):
        packet["transport"]["tsr"] = 1
    if opcode in RESPONSES:
        unread = dict.fromkeys(("source_mac", "entropy", "ce", "udp_length"), 0)
        return Verdict.RESPONSE, packet | unread, payload
    return Verdict.REQUEST, packet, payload
