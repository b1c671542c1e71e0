"""A frame on its way, and the little that switches and meters need to know of its headers."""

from __future__ import annotations

import random
import struct
from collections.abc import Callable

from mrc_golden.wire import packets

ECN_CE = 3

WRITES = frozenset(range(0xC6, 0xCC))
_WITH_IMMEDIATE = (0xC9, 0xCB)
# The extended headers of each of classic RC's Writes, in bytes.
_RC_HEADERS = {0x06: 16, 0x07: 0, 0x08: 0, 0x09: 4, 0x0A: 16, 0x0B: 20}
ANY_WRITES = WRITES.union(_RC_HEADERS)
_KINDS = dict.fromkeys(ANY_WRITES, "data") | {
    0xD1: "ack",
    0xD8: "endpoint_request",
    0xD9: "endpoint_response",
    0xDC: "sack",
    0xDD: "nack",
    0xDE: "probe",
}
_IPV4, _IPV6, _VLAN = b"\x08\x00", b"\x86\xdd", b"\x81\x00"
_NEXT_IPV4, _NEXT_UDP, _NEXT_IPV6, _NEXT_SRH = 4, 17, 41, 43
_UDP, _BTH, _METH, _TSETH, _RETH, _ICRC = 8, 12, 4, 4, 16, 4
_UDP_BTH = struct.Struct(">H2xH2xBB2xII")
_KEPT_BY_TRIM = 28
# The bits that the iCRC leaves out, by offset from the IP and from the UDP header.
_UNCOVERED_IPV4 = {1: 0xFF, 8: 0xFF, 10: 0xFF, 11: 0xFF}
_UNCOVERED_IPV6 = {0: 0x0F, 1: 0xFF, 2: 0xFF, 3: 0xFF, 7: 0xFF}
_UNCOVERED_UDP = {6: 0xFF, 7: 0xFF, 12: 0xFF}


class Packet:
    """A frame and its fate. A hook may read it, `drop` it, `delay` it or `replace` its bytes.

    The header fields are valid when `opcode` is not None, that is, when the frame is UDP and
    reaches past a BTH.
    """

    __slots__ = (
        "_frame",
        "corrupt",
        "delay_ps",
        "dest_mac",
        "dest_qp",
        "destination",
        "dropped",
        "ev",
        "flow_key",
        "held",
        "inner",
        "length",
        "opcode",
        "outer",
        "payload_bytes",
        "plane",
        "psn",
        "rtx",
        "src",
        "time_ps",
        "traffic_class",
        "trimmed",
        "udp",
        "value",
    )

    def __init__(self, src: int, plane: int, frame: bytes, time_ps: int) -> None:
        self.src = src
        self.plane = plane
        self.time_ps = time_ps
        """When it left the sender, in scenario time."""
        self.delay_ps = 0
        self.dropped = self.corrupt = self.trimmed = False
        self.held: Callable[[int, int], None] | None = None
        """Under PFC, counts its bytes against the link that it last crossed."""
        self.replace(frame)

    @property
    def frame(self) -> bytes:
        return self._frame

    def carry(self, frame: bytes) -> None:
        """Carry other bytes, and keep the header fields."""
        self._frame, self.length = frame, len(frame)
        self.value: packets.Packet | None = None
        """What a golden NIC sent, for as long as that is what the frame says."""

    def drop(self) -> None:
        self.dropped = True

    def delay(self, ns: float) -> None:
        self.delay_ps += round(ns * 1000)

    def replace(self, frame: bytes) -> None:
        """Carry other bytes. The iCRC is left as they have it."""
        self.carry(frame)
        self.opcode: int | None = None
        self.dest_mac = int.from_bytes(frame[:6])
        self.destination, self.traffic_class = b"", 0
        self.outer = self.inner = inner = 18 if frame[12:14] == _VLAN else 14
        ethertype = frame[inner - 2 : inner]
        try:
            if ethertype == _IPV6:
                following, after = frame[inner + 6], inner + 40
                if following == _NEXT_SRH:
                    following, after = frame[after], after + 8 * (frame[after + 1] + 1)
                if following in (_NEXT_IPV4, _NEXT_IPV6):
                    inner = after
            elif ethertype != _IPV4:
                return
            self.udp = udp = inner + (20 if frame[inner] >> 4 == 4 else 40)
            protocol = frame[inner + (9 if udp - inner == 20 else 6)]
        except IndexError:
            return
        if protocol == _NEXT_UDP and len(frame) >= udp + _UDP + _BTH:
            self.inner = inner
            self._read_fields(frame, inner, udp)

    def _read_fields(self, frame: bytes, inner: int, udp: int) -> None:
        port, udp_length, opcode, bits, qp, psn = _UDP_BTH.unpack_from(frame, udp)
        self.opcode, flags = opcode, psn >> 24
        self.dest_qp: int = qp & 0xFFFFFF
        self.psn: int = psn & 0xFFFFFF
        self.rtx = bool(flags & 0x20)
        if opcode in _RC_HEADERS:
            headers = _RC_HEADERS[opcode]
        else:
            headers = _METH + _RETH + _TSETH * (flags >> 4 & 1) + 4 * (opcode in _WITH_IMMEDIATE)
        self.payload_bytes: int = udp_length - (_UDP + _BTH + headers + (bits >> 4 & 3) + _ICRC)
        """Of a Write, before any trimming."""
        first, second = frame[self.outer], frame[self.outer + 1]
        self.traffic_class = second if first >> 4 == 4 else (first & 0xF) << 4 | second >> 4
        """DSCP and ECN of the outermost header."""
        label, address = (frame[inner + 2 : inner + 4], 16) if udp - inner == 40 else (b"", 4)
        self.ev: int = int.from_bytes(label) << 16 | port
        self.destination = frame[udp - address : udp]
        """Of the innermost header."""
        self.flow_key = label + frame[udp - 2 * address : udp + 4]
        """What ECMP hashes: flow label, addresses and ports."""

    @property
    def kind(self) -> str:
        """data, ack, sack, nack, probe, endpoint_request, endpoint_response or other."""
        return _KINDS.get(self.opcode or 0, "other")

    def mark(self) -> None:
        self._rewrite(bytearray(self.frame), self.traffic_class | ECN_CE)

    def trim(self, dscp: int) -> None:
        """Cut the payload off. The IP lengths are corrected and the UDP length is not."""
        frame = bytearray(self.frame[: self.udp + _KEPT_BY_TRIM])
        for header in {self.outer, self.inner}:
            if frame[header] >> 4 == 4:
                struct.pack_into(">H", frame, header + 2, len(frame) - header)
            else:
                struct.pack_into(">H", frame, header + 4, len(frame) - header - 40)
        self.trimmed = True
        self._rewrite(frame, dscp << 2 | self.traffic_class & 3)

    def flip_covered_bit(self, rng: random.Random) -> None:
        inner, udp = self.inner, self.udp
        in_ip = _UNCOVERED_IPV4 if udp - inner == 20 else _UNCOVERED_IPV6
        while True:
            at, bit = rng.randrange(inner, self.length), 1 << rng.randrange(8)
            if not bit & (in_ip.get(at - inner, 0) | _UNCOVERED_UDP.get(at - udp, 0)):
                break
        frame = bytearray(self.frame)
        frame[at] ^= bit
        self.carry(bytes(frame))

    def _rewrite(self, frame: bytearray, traffic_class: int) -> None:
        outer, inner = self.outer, self.inner
        if frame[outer] >> 4 == 4:
            frame[outer + 1] = traffic_class
        else:
            frame[outer] = 0x60 | traffic_class >> 4
            frame[outer + 1] = (traffic_class & 0xF) << 4 | frame[outer + 1] & 0xF
        if self.udp - inner == 20:
            frame[inner + 10 : inner + 12] = bytes(2)
            total = sum(struct.unpack_from(">10H", frame, inner))
            struct.pack_into(">H", frame, inner + 10, -total % 0xFFFF)
        self.carry(bytes(frame))
        self.traffic_class = traffic_class
