"""A pcapng writer: nanosecond times, and one interface per host, plane and direction."""

from __future__ import annotations

import struct
from typing import Protocol

_SECTION, _INTERFACE, _PACKET = 0x0A0D0D0A, 1, 6
_ETHERNET = 1
_IF_NAME, _IF_TSRESOL = 2, 9
_EPB_FLAGS, _CRC_ERROR = 2, 1 << 24


class Writable(Protocol):
    def write(self, data: bytes, /) -> int: ...


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)


def _option(code: int, value: bytes) -> bytes:
    return struct.pack("<HH", code, len(value)) + _padded(value)


class Capture:
    """Streams frames to `file` as they pass the hosts' ports."""

    def __init__(self, file: Writable) -> None:
        self._file = file
        self._interfaces: dict[tuple[int, int, str], int] = {}
        self._block(_SECTION, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1))

    def add_host(self, host: int, planes: int) -> None:
        for plane in range(planes):
            for direction in ("tx", "rx"):
                self._interfaces[host, plane, direction] = len(self._interfaces)
                name = _option(_IF_NAME, f"h{host}p{plane}.{direction}".encode())
                options = name + _option(_IF_TSRESOL, b"\x09") + _option(0, b"")
                self._block(_INTERFACE, struct.pack("<HHI", _ETHERNET, 0, 0) + options)

    def write(
        self,
        host: int,
        plane: int,
        direction: str,
        time_ps: int,
        frame: bytes,
        damaged: bool = False,
    ) -> None:
        high, low = divmod(time_ps // 1000, 1 << 32)
        interface = self._interfaces[host, plane, direction]
        head = struct.pack("<IIIII", interface, high, low, len(frame), len(frame))
        flags = _option(_EPB_FLAGS, struct.pack("<I", _CRC_ERROR)) + bytes(4) if damaged else b""
        self._block(_PACKET, head + _padded(frame) + flags)

    def _block(self, kind: int, body: bytes) -> None:
        length = struct.pack("<I", len(body) + 12)
        self._file.write(b"".join((struct.pack("<I", kind), length, body, length)))
