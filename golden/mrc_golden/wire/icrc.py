"""The invariant CRC of RoCEv2. 6.2.2.1: MRC computes it as InfiniBand does."""

import zlib

_SEED = zlib.crc32(b"\xff" * 8)


def _mask(length: int, ones: dict[int, int]) -> int:
    return int.from_bytes(bytes(ones.get(n, 0) for n in range(length)))


# From the IP header to the end of the BTH: what switches may change counts as ones.
_MASKS = {
    20: _mask(40, dict.fromkeys((1, 8, 10, 11, 26, 27, 32), 0xFF)),
    40: _mask(60, {0: 0x0F} | dict.fromkeys((1, 2, 3, 7, 46, 47, 52), 0xFF)),
}


def icrc(packet: bytes, ipv6: bool) -> bytes:
    """The four bytes that end a packet. `packet` runs from the inner IP header through the pad."""
    ip_length = 40 if ipv6 else 20
    head = ip_length + 20
    masked = (int.from_bytes(packet[:head]) | _MASKS[ip_length]).to_bytes(head)
    return zlib.crc32(packet[head:], zlib.crc32(masked, _SEED)).to_bytes(4, "little")
