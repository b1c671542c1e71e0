"""A captured packet as an MRC frame, and the rules that one frame shows by itself.

The model's decoder judges a whole frame for one NIC. This one takes any addresses, link layer and
snap length, and says what is wrong.
"""

from __future__ import annotations

import zlib
from collections import Counter
from functools import lru_cache
from struct import Struct
from struct import error as StructError
from typing import Any

from mrc_driver.config import MAX_MTU, MTUS
from mrc_golden.wire import formats as f
from mrc_golden.wire.packets import (
    ENDPOINT_QP,
    LAST,
    ONLY,
    WITH_IMMEDIATE,
    WRITES,
    Opcode,
    Reason,
    Syndrome,
)
from mrc_sim.captures.files import INBOUND, OUTBOUND, UNKNOWN, Captured
from mrc_sim.captures.recent import Recent
from mrc_sim.captures.rules import Finding, Readings

ACK, SACK, NACK, PROBE = map(int, (Opcode.ACK, Opcode.SACK, Opcode.NACK, Opcode.PROBE))
NAMES = {int(opcode): opcode.name for opcode in Opcode}

_ETHERNET, _SLL, _SLL2 = 1, 113, 276
_RAW_IP = (12, 14, 101, 228, 229)
_SLL_DIRECTIONS = {0: INBOUND, 4: OUTBOUND}
_VLAN_TAGS = (0x8100, 0x88A8, 0x9100)
_IPV6_OPTIONS = (0, f.NEXT_SRH, 60)
_ICRC_SEED = zlib.crc32(b"\xff" * 8)
_FCS_RESIDUE = 0x2144DF1C
_IPV6 = Struct(">HHHBx32s")
_UDP_BTH = Struct(">HHHHBBHII")
_CONTROL = {
    ACK: f.AETH,
    SACK: f.SETH,
    NACK: f.NETH,
    PROBE: Struct(f.PETH.format + "4x"),
    Opcode.ENDPOINT_REQUEST: Struct(f.ERTH.format + "4x"),
    Opcode.ENDPOINT_RESPONSE: f.EETH,
}
_WRITE = Struct(">2xHQII"), Struct(">2xHH2xQII")
_FATAL_NAKS = (Syndrome.INVALID_REQUEST, Syndrome.ACCESS_ERROR, Syndrome.OPERATION_ERROR)
_REASONS = frozenset(Reason)
_TRIMS = (Reason.TRIMMED, Reason.TRIMMED_LASTHOP)


class Frame:
    __slots__ = (
        *(
            "ack_req",
            "direction",
            "ev",
            "findings",
            "header",
            "hosts",
            "marked",
            "number",
            "opcode",
        ),
        *("payload", "psn", "qp", "rtx", "stamp", "time_ns", "trimmed", "usable"),
    )
    number: int
    time_ns: int
    direction: int
    hosts: bytes
    """The inner source and destination addresses."""
    opcode: int
    qp: int
    psn: int
    rtx: bool
    ack_req: bool
    ev: int
    marked: bool
    trimmed: bool
    usable: bool
    """False if its receiver would drop it."""
    payload: int
    stamp: int
    header: tuple[Any, ...]
    """Empty if not captured. A write's is MSN, VA, R_Key and DMA length."""
    findings: tuple[Finding, ...]

    def breaks(self, rule: str, text: str) -> None:
        self.findings += (Finding(self.number, rule, f"{NAMES.get(self.opcode, 'frame')}: {text}"),)


class Decoder:
    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self.counts: Counter[str] = Counter()
        self.unknown_links: Counter[int] = Counter()
        self._sent: Recent[bytes, bool] = Recent(1 << 16)  # the iCRCs of sound outbound frames

    def decode(self, number: int, captured: Captured) -> Frame | None:
        """None if it is not MRC, or if too little was captured to tell."""
        time_ns, link_type, direction, damaged, data, length = captured
        try:
            if link_type == _ETHERNET:
                at, ethertype = 14, data[12] << 8 | data[13]
            elif link_type in (_SLL, _SLL2):
                at, kind, where = (16, 1, 14) if link_type == _SLL else (20, 10, 0)
                ethertype = data[where] << 8 | data[where + 1]
                direction = _SLL_DIRECTIONS.get(data[kind], UNKNOWN)
            elif link_type in _RAW_IP:
                at, ethertype = 0, f.ETHER_IPV4
            else:
                self.unknown_links[link_type] += 1
                return None
            while ethertype in _VLAN_TAGS:
                at, ethertype = at + 4, data[at + 2] << 8 | data[at + 3]
            found = _find_udp(data, at) if ethertype in (f.ETHER_IPV6, f.ETHER_IPV4) else None
            if not found:
                return None
            ip_at, udp_at, end, traffic_class, label, hosts = found
            if data[udp_at + 2] << 8 | data[udp_at + 3] not in self._readings.udp_ports:
                return None
            # Other opcodes on this port are plain RoCE's, or a vendor's.
            if data[udp_at + 8] & 0xE0 != 0xC0:
                return None
        except (IndexError, StructError):
            self.counts["unreadable"] += len(data) < length
            return None
        head = data[udp_at : udp_at + 20]
        if len(head) < 20:
            if len(data) < length:
                self.counts["unreadable"] += 1
                return None
            head = head.ljust(20, b"\0")

        frame = Frame()
        frame.number, frame.time_ns = number, time_ns
        frame.direction, frame.hosts = direction, hosts
        frame.findings = frame.header = ()
        frame.marked = traffic_class & 3 == f.ECN_CE
        frame.payload = frame.stamp = 0
        port, _, udp_length, checksum, opcode, bits, p_key, qp, psn = _UDP_BTH.unpack(head)
        frame.opcode, frame.qp, frame.psn = opcode, qp & 0xFFFFFF, psn & 0xFFFFFF
        frame.rtx, frame.ack_req = bool(psn >> 24 & f.RTX), psn >= 1 << 31
        frame.ev = port << 16 | label if self._readings.ev_swap else label << 16 | port
        frame.usable = not damaged
        frame.trimmed = traffic_class >> 2 in self._readings.trimmed_dscps and (
            opcode in WRITES or opcode == PROBE
        )
        if damaged:
            self.counts["damaged"] += 1
        if frame.trimmed and opcode == PROBE and len(data) >= udp_at + 26:
            frame.header = (data[udp_at + 24] << 8 | data[udp_at + 25],)  # 7.4.6: it is answered
        if damaged or frame.trimmed:
            return frame

        at, size = udp_at + 20, end - udp_at
        trim_nack = opcode == NACK and (len(data) <= at + 2 or data[at + 2] in _TRIMS)
        if end > length and end > len(data):
            frame.breaks("length", f"the IP length runs {end - length} bytes past the frame")
        elif size < 24 or size % 4:
            frame.breaks("length", f"{size} bytes of UDP are not whole words with a BTH and iCRC")
        elif udp_length != size and not trim_nack:
            hint = " (if it was trimmed, see --trimmed-dscp)" if udp_length > size else ""
            frame.breaks("length", f"the UDP length is {udp_length}, and IP gives it {size}{hint}")
        elif end > len(data):
            self.counts["icrc_not_captured"] += 1
        elif (right := _icrc(data, ip_at, udp_at, end)) != data[end - 4 : end]:
            frame.breaks("icrc", f"the iCRC is {data[end - 4 : end].hex()}, not {right.hex()}")
        elif direction == OUTBOUND:
            self._sent.put(right, True)
        if frame.findings:
            frame.usable = False
            if self._hurt_on_the_way(frame, data, link_type, found):
                frame.findings = ()
                self.counts["damaged"] += 1
            return frame

        if checksum:
            frame.breaks("udp-checksum", f"the UDP checksum is {checksum:#06x}")
        if bits & 0xF:
            frame.breaks("opcode", f"the BTH version is {bits & 0xF}")
        if opcode in WRITES:
            self._write(frame, data, at, size - 24 - (bits >> 4 & 3), bool(psn >> 24 & f.TS))
        elif opcode in _CONTROL:
            self._control(frame, data, at, size - 24, p_key)
        else:
            frame.breaks("opcode", f"opcode {opcode:#x} is reserved")
            frame.usable = False
        return frame

    def _hurt_on_the_way(self, frame: Frame, data: bytes, link_type: int, found: _Found) -> bool:
        """Its FCS is wrong too, or the capture also shows it leaving its sender unharmed."""
        ip_at, udp_at, end = found[:3]
        if link_type == _ETHERNET and len(data) == max(end, 60) + 4:
            return zlib.crc32(data) != _FCS_RESIDUE
        if frame.direction != INBOUND:
            return False
        whole = udp_at + 24 <= end <= len(data)
        codes = [data[-4:], *([_icrc(data, ip_at, udp_at, end)] if whole else [])]
        return any(map(self._sent.get, codes))

    def _write(self, frame: Frame, data: bytes, at: int, room: int, stamped: bool) -> None:
        opcode, layout = frame.opcode, _WRITE[stamped]
        frame.payload = payload = room - layout.size - 4 * (opcode in WITH_IMMEDIATE)
        if payload < 0:
            frame.breaks("length", f"{-payload} bytes too short for its headers and pad")
            frame.usable = False
            return
        only, last = opcode in ONLY, opcode in LAST
        if not (last <= payload <= MAX_MTU if only or last else payload in MTUS):
            frame.breaks("payload", f"no PMTU allows a payload of {payload} bytes")
        if len(data) < at + layout.size:
            return
        header = layout.unpack_from(data, at)
        if stamped:
            frame.stamp, header = header[1], (header[0], *header[2:])
        frame.header, whole, reading = header, header[3], self._readings.dma_length
        if whole < payload or (whole != payload and (only or reading == "packet")):
            frame.breaks("reth", f"the DMA length is {whole}, with a payload of {payload}")
        elif whole == payload and not only and reading == "message":
            frame.breaks("reth", f"the DMA length of {whole} is this packet's, not its message's")

    def _control(self, frame: Frame, data: bytes, at: int, room: int, p_key: int) -> None:
        opcode, layout, readings = frame.opcode, _CONTROL[frame.opcode], self._readings
        if room != layout.size:
            frame.breaks("length", f"{room} bytes follow the BTH, not {layout.size}")
            if room < layout.size:
                frame.usable = False
                return
        if readings.p_key not in (None, p_key):
            frame.breaks("field", f"the P_Key is {p_key:#06x}")
        if opcode not in (ACK, SACK, NACK, PROBE) and frame.qp != ENDPOINT_QP:
            frame.breaks("endpoint", f"it goes to QP {frame.qp}")
        if len(data) < at + layout.size:
            self.counts["reply_not_captured"] += opcode in (ACK, SACK, NACK)
            return
        frame.header = header = layout.unpack_from(data, at)
        if opcode == ACK:
            # An ACK's credit count is not used, so any is accepted.
            if (syndrome := header[0] >> 24) > Syndrome.ACK and syndrome not in _FATAL_NAKS:
                frame.breaks("syndrome", f"syndrome {syndrome:#x} is not used in MRC")
        elif opcode == SACK:
            self._ids(frame, header[3], header[4])
            if header[0] >> 5 & 3 == 3:
                frame.breaks("field", "m = 3 is reserved")
            if not header[0] & 2 and (cack := header[5] & 0xFFFFFF) != frame.psn:
                frame.breaks("field", f"the BTH has PSN {frame.psn:#x}, and cack_psn is {cack:#x}")
        elif opcode == NACK:
            self._ids(frame, header[2], header[3])
            if header[0] not in _REASONS:
                frame.breaks("field", f"reason {header[0]:#x} is reserved")
            if (psn := header[4] & 0xFFFFFF) != frame.psn:
                frame.breaks("field", f"the BTH has PSN {frame.psn:#x}, and nack_psn is {psn:#x}")
        elif opcode == PROBE:
            self._ids(frame, header[2], header[1])

    def _ids(self, frame: Frame, usual: int, other: int) -> None:
        """`usual` names the receiver's QP if spdcid is the requestor's, and `other` if not."""
        allowed = {"requestor": (usual,), "responder": (other,), "either": (usual, other)}
        if frame.qp & 0xFFFF not in allowed[self._readings.spdcid]:
            frame.breaks("field", f"spdcid and dpdcid do not fit the BTH's QP {frame.qp}")


_Found = tuple[int, int, int, int, int, bytes]


def _find_udp(data: bytes, at: int) -> _Found | None:
    """Where the inner IP header, UDP and the packet's end are; class, flow label and addresses."""
    outer_class = None
    while True:
        first = data[at]
        if first >> 4 == 6:
            bits, label, length, following, hosts = _IPV6.unpack_from(data, at)
            traffic_class, after, end = bits >> 4 & 0xFF, at + 40, at + 40 + length
            while following in _IPV6_OPTIONS:
                following, after = data[after], after + 8 + 8 * data[after + 1]
        elif 0x45 <= first <= 0x4F and not (data[at + 6] & 0x3F or data[at + 7]):
            traffic_class, label, hosts = data[at + 1], 0, data[at + 12 : at + 20]
            following, after = data[at + 9], at + 4 * (first & 0xF)
            end = at + (data[at + 2] << 8 | data[at + 3])
        else:
            return None
        if following == f.NEXT_UDP:
            if outer_class is not None:
                traffic_class = outer_class | (f.ECN_CE if traffic_class & 3 == f.ECN_CE else 0)
            return at, after, end, traffic_class, label, hosts
        if outer_class is not None or following not in (f.NEXT_IPV4, f.NEXT_IPV6):
            return None
        outer_class, at = traffic_class, after


@lru_cache
def _variant_bits(ipv6: bool, ip_length: int) -> int:
    """From the IP header through the BTH, what switches may change and the iCRC takes as ones."""
    mask = bytearray(ip_length + 20)
    for at in (*((1, 2, 3, 7) if ipv6 else (1, 8, 10, 11)), -14, -13, -8):
        mask[at] = 0xFF
    mask[0] = 0x0F * ipv6
    return int.from_bytes(mask)


def _icrc(data: bytes, ip_at: int, udp_at: int, end: int) -> bytes:
    """Unlike the model's, this takes IP options."""
    head = data[ip_at : udp_at + 20]
    head = (int.from_bytes(head) | _variant_bits(head[0] > 0x5F, udp_at - ip_at)).to_bytes(
        len(head)
    )
    crc = zlib.crc32(data[udp_at + 20 : end - 4], zlib.crc32(head, _ICRC_SEED))
    return crc.to_bytes(4, "little")
