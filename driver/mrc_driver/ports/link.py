"""ARP (RFC 826), neighbour discovery (RFC 4861) and ping on one link: frames in, frames out."""

from __future__ import annotations

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address
from struct import Struct
from typing import NamedTuple

from mrc_driver.events import Ip

GROUP = 1 << 40
"""The bit of a MAC address that marks broadcast and multicast."""

_BROADCAST = (1 << 48) - 1
_IPV4, _ARP, _VLAN, _IPV6 = 0x0800, 0x0806, 0x8100, 0x86DD
_ICMP, _ICMPV6 = 1, 58
_ASK, _TELL = 1, 2
_PING, _PONG, _PING6, _PONG6, _SOLICIT, _ADVERT = 8, 0, 128, 129, 135, 136
_SOURCE_OPTION, _TARGET_OPTION = 1, 2
_SOLICITED, _OVERRIDE = 0x40, 0x20
_HOPS, _ON_LINK = 64, 255
_ALL_NODES, _SOLICITED_NODES = IPv6Address("ff02::1"), IPv6Address("ff02::1:ff00:0")

_ARP_FOR_IPV4 = bytes.fromhex("000108000604")
_ARP_BODY = Struct(">6sH6s4s6s4s")
_IPV4_HEADER = Struct(">BBHHHBBH4s4s")
_IPV6_HEADER = Struct(">IHBB16s16s")
_DISCOVERY = Struct(">BBHB3x16s")


class Heard(NamedTuple):
    """What a frame led to."""

    answer: bytes | None = None
    neighbour: tuple[Ip, int] | None = None
    """An address that the sender says is its own, and the MAC address for it."""


class Link:
    """One station. It has `addresses`, and the IPv6 link-local one that follows from `mac`."""

    def __init__(self, mac: int, addresses: Iterable[Ip], vlan: int = 0) -> None:
        self._mac, self._vlan = mac, vlan
        interface = (mac >> 24 << 40 | 0xFFFE << 24 | mac & 0xFFFFFF) ^ 1 << 57
        self._addresses = [*addresses, IPv6Address(0xFE80 << 112 | interface)]

    def source(self, version: int) -> Ip | None:
        """The first of our addresses of that IP version."""
        return next((ip for ip in self._addresses if ip.version == version), None)

    def solicit(self, target: Ip) -> bytes:
        """Ask for a neighbour's MAC address. We must have an address of its IP version."""
        source = self.source(target.version)
        assert source
        if target.version == 4:
            return self._arp(_BROADCAST, _ASK, source, 0, target)
        group = _SOLICITED_NODES + (int(target) & 0xFFFFFF)
        return self._discovery(_mac_of(group), source, group, _SOLICIT, 0, target)

    def announce(self, own: Ip) -> bytes:
        """Correct what neighbours and switches remember of one of our addresses."""
        if own.version == 4:
            return self._arp(_BROADCAST, _ASK, own, 0, own)
        return self._discovery(_mac_of(_ALL_NODES), own, _ALL_NODES, _ADVERT, _OVERRIDE, own)

    def hear(self, frame: bytes) -> Heard:
        """Any bytes are safe. A frame of another VLAN leads to nothing."""
        tagged = int.from_bytes(frame[12:14]) == _VLAN
        vlan, at = (int.from_bytes(frame[14:16]) & 0xFFF, 18) if tagged else (0, 14)
        sender, ethertype = int.from_bytes(frame[6:12]), int.from_bytes(frame[at - 2 : at])
        hear = {_ARP: self._hear_arp, _IPV4: self._hear_ipv4, _IPV6: self._hear_ipv6}.get(ethertype)
        if not hear or vlan != self._vlan or not _is_station(sender):
            return Heard()
        return hear(sender, frame[at:])

    def _hear_arp(self, _: int, body: bytes) -> Heard:
        if len(body) < _ARP_BODY.size:
            return Heard()
        kind, op, mac, source, _, target = _ARP_BODY.unpack_from(body)
        mac, source, target = int.from_bytes(mac), IPv4Address(source), IPv4Address(target)
        if kind != _ARP_FOR_IPV4 or op not in (_ASK, _TELL) or not _is_station(mac):
            return Heard()
        asked = op == _ASK and target in self._addresses
        return Heard(self._arp(mac, _TELL, target, mac, source) if asked else None, (source, mac))

    def _hear_ipv4(self, sender: int, body: bytes) -> Heard:
        if len(body) < _IPV4_HEADER.size:
            return Heard()
        first, tos, length, _, part, _, protocol, _, source, dest = _IPV4_HEADER.unpack_from(body)
        at = 4 * (first & 0xF)
        whole = first >> 4 == 4 and 20 <= at <= length - 8 <= len(body) - 8 and not part & 0x3FFF
        if not whole or protocol != _ICMP or IPv4Address(dest) not in self._addresses:
            return Heard()
        message = body[at:length]
        if message[:2] != bytes([_PING, 0]) or _sum(body[:at]) or _sum(message):
            return Heard()
        reply = _summed(bytes([_PONG, 0, 0, 0]) + message[4:], 2)
        header = _IPV4_HEADER.pack(
            0x45, tos & 0xFC, 20 + len(reply), 0, 0x4000, _HOPS, _ICMP, 0, dest, source
        )
        return Heard(self._frame(sender, _IPV4, _summed(header, 10) + reply))

    def _hear_ipv6(self, sender: int, body: bytes) -> Heard:
        if len(body) < _IPV6_HEADER.size:
            return Heard()
        first, length, protocol, hops, source, dest = _IPV6_HEADER.unpack_from(body)
        source, dest, message = IPv6Address(source), IPv6Address(dest), body[40 : 40 + length]
        if first >> 28 != 6 or protocol != _ICMPV6 or not 8 <= length == len(message):
            return Heard()
        if (
            _sum(_pseudo_header(source, dest, length) + message)
            or message[1]
            or source.is_multicast
        ):
            return Heard()
        if message[0] == _PING6 and dest in self._addresses:
            reply = bytes([_PONG6, 0, 0, 0]) + message[4:]
            return Heard(self._icmpv6(sender, dest, source, _HOPS, reply))
        # A lower hop limit shows that it has come through a router.
        if message[0] in (_SOLICIT, _ADVERT) and hops == _ON_LINK and length >= _DISCOVERY.size:
            return self._hear_discovery(sender, source, message)
        return Heard()

    def _hear_discovery(self, sender: int, source: IPv6Address, message: bytes) -> Heard:
        kind, *_, target = _DISCOVERY.unpack_from(message)
        target, options, mac = IPv6Address(target), message[_DISCOVERY.size :], sender
        while options:
            if len(options) < 8 or not 0 < 8 * options[1] <= len(options):
                return Heard()
            if options[0] == (_SOURCE_OPTION if kind == _SOLICIT else _TARGET_OPTION):
                mac = int.from_bytes(options[2:8])
            options = options[8 * options[1] :]
        if not _is_station(mac):
            return Heard()
        if kind == _ADVERT:
            return Heard(None, (target, mac))
        if target not in self._addresses:
            return Heard()
        if source.is_unspecified:  # it is testing whether the address is free
            return Heard(self.announce(target))
        answer = self._discovery(mac, target, source, _ADVERT, _SOLICITED | _OVERRIDE, target)
        return Heard(answer, (source, mac))

    def _arp(self, to: int, op: int, source: Ip, target_mac: int, target: Ip) -> bytes:
        ours, theirs = self._mac.to_bytes(6), target_mac.to_bytes(6)
        body = _ARP_BODY.pack(_ARP_FOR_IPV4, op, ours, source.packed, theirs, target.packed)
        return self._frame(to, _ARP, body)

    def _discovery(self, to: int, source: Ip, dest: Ip, kind: int, flags: int, target: Ip) -> bytes:
        option = bytes([_SOURCE_OPTION if kind == _SOLICIT else _TARGET_OPTION, 1])
        message = _DISCOVERY.pack(kind, 0, 0, flags, target.packed) + option + self._mac.to_bytes(6)
        return self._icmpv6(to, source, dest, _ON_LINK, message)

    def _icmpv6(self, to: int, source: Ip, dest: Ip, hops: int, message: bytes) -> bytes:
        header = _IPV6_HEADER.pack(6 << 28, len(message), _ICMPV6, hops, source.packed, dest.packed)
        pseudo_header = _pseudo_header(source, dest, len(message))
        return self._frame(to, _IPV6, header + _summed(message, 2, pseudo_header))

    def _frame(self, to: int, ethertype: int, body: bytes) -> bytes:
        tag = (_VLAN << 16 | self._vlan).to_bytes(4) if self._vlan else b""
        return (to << 48 | self._mac).to_bytes(12) + tag + ethertype.to_bytes(2) + body


def _is_station(mac: int) -> bool:
    return mac != 0 and not mac & GROUP


def _mac_of(group: IPv6Address) -> int:
    return 0x3333 << 32 | int(group) & 0xFFFFFFFF


def _pseudo_header(source: Ip, dest: Ip, length: int) -> bytes:
    return source.packed + dest.packed + (length << 32 | _ICMPV6).to_bytes(8)


def _sum(data: bytes) -> int:
    """The ones' complement sum of its 16-bit words: 0 if its checksum is right."""
    return int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF


def _summed(data: bytes, at: int, covered_too: bytes = b"") -> bytes:
    """`data` with its checksum, whose place `at` holds 0."""
    # Of the two forms of zero, only this one is right for a message that is all zeros.
    checksum = 0xFFFF - _sum(covered_too + data)
    return data[:at] + checksum.to_bytes(2) + data[at + 2 :]
