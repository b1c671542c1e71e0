"""RoCEv2 frames of one direction of an RC connection."""

from __future__ import annotations

import struct

from mrc_driver import registers
from mrc_driver.config import MIN_FRAME
from mrc_golden.serial import PSN_MASK
from mrc_golden.wire.icrc import icrc
from mrc_sim.fabric import Packet
from mrc_sim.fabric.addressing import host_ip, host_mac

FIRST, MIDDLE, LAST, LAST_IMMEDIATE, ONLY, ONLY_IMMEDIATE = range(0x06, 0x0C)
ACKNOWLEDGE, CNP = 0x11, 0x81
ACK, NAK_SEQUENCE = 0x1F, 0x60
"""AETH syndromes."""
RETH = struct.Struct(">QII")

_ROCE_PORT, _UDP_PROTOCOL, _HOP_LIMIT = 4791, 17, 64
_DATA_CLASS = registers.DSCP_NO_TRIM.reset << 2 | 2  # ECN-capable
_CONTROL_CLASS = registers.DSCP_CONTROL.reset << 2
_UDP_BTH = struct.Struct(">HHHHBBHII")


class Framer:
    """The UDP source port never changes, so switches keep the connection on one path."""

    def __init__(self, ip: int, src: int, dst: int, port: int, dest_qp: int) -> None:
        self._ipv6, self._port, self._dest_qp = ip == 6, port, dest_qp
        ethertype = b"\x86\xdd" if self._ipv6 else b"\x08\x00"
        self._ethernet = host_mac(dst).to_bytes(6) + host_mac(src).to_bytes(6) + ethertype
        self._addresses = host_ip(src, ip).packed + host_ip(dst, ip).packed

    def frame(self, opcode: int, psn: int, body: bytes, ack_request: bool = False) -> bytes:
        """`body` is the extended headers and the payload."""
        pad = -len(body) % 4
        length = _UDP_BTH.size + len(body) + pad + 4
        traffic_class = _DATA_CLASS if opcode < ACKNOWLEDGE else _CONTROL_CLASS
        udp = self._port, _ROCE_PORT, length, 0
        becn = (opcode == CNP) << 30
        bth = opcode, pad << 4, 0xFFFF, becn | self._dest_qp, ack_request << 31 | psn & PSN_MASK
        packet = self._ip(traffic_class, length) + _UDP_BTH.pack(*udp, *bth) + body + bytes(pad)
        return (self._ethernet + packet + icrc(packet, self._ipv6)).ljust(MIN_FRAME, b"\0")

    def _ip(self, traffic_class: int, length: int) -> bytes:
        if self._ipv6:
            first = 6 << 28 | traffic_class << 20
            return struct.pack(">IHBB", first, length, _UDP_PROTOCOL, _HOP_LIMIT) + self._addresses
        words = 0x4500 | traffic_class, 20 + length, 0, 0x4000, _HOP_LIMIT << 8 | _UDP_PROTOCOL
        checksum = -(sum(words) + int.from_bytes(self._addresses)) % 0xFFFF
        return struct.pack(">6H", *words, checksum) + self._addresses


def checked_body(packet: Packet) -> bytes | None:
    """What `Framer.frame` was given, or None if the frame is damaged."""
    if packet.opcode is None:
        return None
    frame, udp = packet.frame, packet.udp
    end = udp + int.from_bytes(frame[udp + 4 : udp + 6]) - 4
    if icrc(frame[packet.inner : end], udp - packet.inner == 40) != frame[end : end + 4]:
        return None
    return frame[udp + _UDP_BTH.size : end - (frame[udp + 9] >> 4 & 3)]


def asks_for_ack(packet: Packet) -> bool:
    return bool(packet.frame[packet.udp + 16] & 0x80)
