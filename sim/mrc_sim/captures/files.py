"""Streams the packets of a pcap or pcapng file, gzipped or not."""

from __future__ import annotations

import gzip
import io
import os
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mrc_sim.errors import InputError

MAX_BLOCK_BYTES = 16 << 20
MAX_INTERFACES = 1 << 18
MAX_EMPTY = 1024
"""Records in a row that hold nothing. More show that the file is no capture after all."""
UNKNOWN, INBOUND, OUTBOUND = 0, 1, 2
"""Directions, numbered as in pcapng."""

Captured = tuple[int, int, int, bool, bytes, int]
"""Time in ns, link type, direction, marked as damaged, the bytes kept, and the whole length."""

_LEAST_FRAME = 14
_USUAL_SNAP = 1 << 18  # some writers state less than they keep
_GZIP = b"\x1f\x8b"
_SECTION = b"\n\r\r\n"
_OTHER_COMPRESSION = {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4", b"\xfd7zX": "xz"}
_PCAP_TICK_NS = {0xA1B2C3D4: 1000, 0xA1B23C4D: 1}
_BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_INTERFACE, _OLD_PACKET, _SIMPLE_PACKET, _STATISTICS, _PACKET = 1, 2, 3, 5, 6
_PACKETS = {
    order: {_PACKET: struct.Struct(order + "5I"), _OLD_PACKET: struct.Struct(order + "H2x4I")}
    for order in "<>"
}
_IF_NAME, _IF_TSRESOL, _IF_TSOFFSET = 2, 9, 14
_EPB_FLAGS, _EPB_DROPCOUNT, _ISB_IFDROP, _ISB_OSDROP = 2, 4, 5, 7
_OUR_INTERFACE = re.compile(rb"h\d+p\d+\.([rt])x")


class CaptureError(InputError):
    """A file that is not a capture, or that is damaged."""


class _CutShort(Exception):
    pass


@dataclass
class _Interface:
    link_type: int
    snap_length: int
    direction: int = UNKNOWN
    ticks_per_s: int = 1_000_000
    offset_ns: int = 0


class CaptureFile:
    """A file that ends inside a packet, as when tcpdump is killed, gives the packets before it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.count = 0
        self.cut_short = False
        self.link_type: int | None = None
        """Of all frames, if the format allows only one."""
        self.dropped = False
        """The file says that its writer missed packets."""
        try:
            self._raw = io.BufferedReader(io.FileIO(path), 1 << 16)
            self._file: io.BufferedIOBase = self._raw
        except OSError as error:
            raise CaptureError(f"cannot read {path}: {error.strerror}") from None

    def close(self) -> None:
        self._raw.close()

    @property
    def share_read(self) -> float:
        size = os.fstat(self._raw.fileno()).st_size
        return self._raw.tell() / size if size and self._raw.seekable() else 0

    def __iter__(self) -> Iterator[Captured]:
        begun = False
        try:
            if self._raw.peek(2)[:2] == _GZIP:
                self._file = io.BufferedReader(gzip.GzipFile(fileobj=self._raw))
            magic = self._read(4)
            if magic == _SECTION:
                packets = self._pcapng(self._section(self._read(4)))
            else:
                packets = self._pcap(*self._pcap_header(magic))
            begun = True
            for packet in packets:
                self.count += 1
                yield packet
        except (_CutShort, EOFError):
            if not begun:
                raise CaptureError(f"{self._path} is too short to be a capture") from None
            self.cut_short = True
        except (gzip.BadGzipFile, zlib.error) as error:
            raise self._damaged(f"gzip says: {error}") from None
        except struct.error:
            raise self._damaged("a block is too short for its fields") from None

    def _damaged(self, reason: str) -> CaptureError:
        return CaptureError(f"{self._path} is damaged after frame {self.count}: {reason}")

    def _no_capture(self) -> CaptureError:
        return CaptureError(
            f"{self._path} is no capture, although it begins like one:"
            f" {MAX_EMPTY:,} records in a row hold no frame"
        )

    def _read(self, size: int) -> bytes:
        if size > MAX_BLOCK_BYTES:
            raise self._damaged(f"{size:,} bytes in one record; the limit is {MAX_BLOCK_BYTES:,}")
        data = self._file.read(size)
        if len(data) < size:
            raise _CutShort
        return data

    def _pcap_header(self, magic: bytes) -> tuple[str, int, int, int]:
        for order in "<>":
            if tick_ns := _PCAP_TICK_NS.get(struct.unpack(order + "I", magic)[0]):
                snap_length, link = struct.unpack(order + "12xII", self._read(20))
                # The upper bits of the last word describe the FCS, which is found without them.
                return order, tick_ns, link & 0xFFFF, max(snap_length, _USUAL_SNAP)
        if packer := _OTHER_COMPRESSION.get(magic):
            raise CaptureError(f"{self._path} is compressed with {packer}; only gzip is read")
        raise CaptureError(f"{self._path} is not a pcap or pcapng file")

    def _pcap(self, order: str, tick_ns: int, link_type: int, longest: int) -> Iterator[Captured]:
        unpack, empty = struct.Struct(order + "IIII").unpack, 0
        self.link_type = link_type
        while head := self._file.read(16):
            if len(head) < 16:
                raise _CutShort
            seconds, ticks, kept, length = unpack(head)
            empty = empty + 1 if length < _LEAST_FRAME or not kept else 0
            if empty > MAX_EMPTY:
                raise self._no_capture()
            if longest < kept <= MAX_BLOCK_BYTES:
                raise self._damaged(f"a record of {kept:,} bytes exceeds the snap length")
            time_ns = seconds * 1_000_000_000 + ticks * tick_ns
            yield time_ns, link_type, UNKNOWN, False, self._read(kept), length

    def _section(self, length: bytes) -> str:
        """Read the rest of a section's header, and return its byte order."""
        order = _BYTE_ORDERS.get(self._read(4))
        if not order or (size := struct.unpack(order + "I", length)[0]) < 28:
            raise self._damaged("a section header is not pcapng's")
        self._read(size - 12)
        return order

    def _pcapng(self, order: str) -> Iterator[Captured]:
        interfaces: list[_Interface] = []
        time_ns = empty = 0
        while head := self._file.read(8):
            if (empty := empty + 1) > MAX_EMPTY + len(interfaces):
                raise self._no_capture()
            if len(head) < 8:
                raise _CutShort
            if head[:4] == _SECTION:
                order, interfaces = self._section(head[4:]), []
                continue
            kind, size = struct.unpack(order + "II", head)
            if size < 12 or size % 4:
                raise self._damaged(f"a block has length {size}")
            body = self._read(size - 8)
            if body[-4:] != head[4:]:
                raise self._damaged("the two lengths of a block differ")
            if kind in (_PACKET, _OLD_PACKET):
                number, high, low, kept, length = _PACKETS[order][kind].unpack_from(body)
                if number >= len(interfaces) or 24 + kept > len(body):
                    raise self._damaged("a packet has no interface, or overruns its block")
                on, flags, empty = interfaces[number], 0, 0 if kept else empty
                time_ns = (high << 32 | low) * 1_000_000_000 // on.ticks_per_s + on.offset_ns
                if len(body) > kept + 27:
                    options = _options(order, body, 20 + kept + -kept % 4)
                    (flags,) = struct.unpack(order + "I", options.get(_EPB_FLAGS, bytes(4)))
                    self.dropped |= any(options.get(_EPB_DROPCOUNT, b""))
                direction = flags % 4 % 3 or on.direction
                yield time_ns, on.link_type, direction, flags > 0xFFFF, body[20 : 20 + kept], length
            elif kind == _SIMPLE_PACKET:
                if not interfaces:
                    raise self._damaged("a packet has no interface")
                on, (length,) = interfaces[0], struct.unpack_from(order + "I", body)
                data = body[4:-4][: min(length, on.snap_length or length)]
                empty = 0 if data else empty
                yield time_ns, on.link_type, on.direction, False, data, length
            elif kind == _INTERFACE:
                if len(interfaces) == MAX_INTERFACES:
                    raise self._damaged(f"the limit is {MAX_INTERFACES:,} interfaces")
                interfaces.append(_interface(order, body))
            elif kind == _STATISTICS:
                options = _options(order, body, 12)
                self.dropped |= any(options.get(_ISB_IFDROP, b"") + options.get(_ISB_OSDROP, b""))
                empty -= any(body[4:12])  # a quiet link has statistics for each time, and no frame
            elif any(body[:-4][:64]):
                empty -= 1  # another program's records


def _options(order: str, body: bytes, at: int) -> dict[int, bytes]:
    options = {}
    while at + 8 <= len(body):
        code, size = struct.unpack_from(order + "HH", body, at)
        if not code:
            break
        options[code] = body[at + 4 : at + 4 + size]
        at += 4 + size + -size % 4
    return options


def _interface(order: str, body: bytes) -> _Interface:
    interface = _Interface(*struct.unpack_from(order + "H2xI", body))
    options = _options(order, body, 8)
    if ours := _OUR_INTERFACE.fullmatch(options.get(_IF_NAME, b"")):
        interface.direction = INBOUND if ours[1] == b"r" else OUTBOUND
    if resolution := options.get(_IF_TSRESOL):
        interface.ticks_per_s = (2 if resolution[0] & 0x80 else 10) ** (resolution[0] & 0x7F)
    if offset := options.get(_IF_TSOFFSET):
        interface.offset_ns = struct.unpack(order + "q", offset)[0] * 1_000_000_000
    return interface
