"""The trace file: JSON lines between a header and an end record."""

from __future__ import annotations

import base64
import binascii
import io
import json
import os
import re
import sys
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import uuid4

from mrc_driver import ConfigError, NicConfig
from mrc_driver.config import REVISION
from mrc_driver.trace import BATCHED_EVENTS, trace_ports
from mrc_sim.lockstep.revisions import MODELS, UNNAMED
from mrc_sim.outputs import open_draft, publish

FORMAT = "mrc-trace"
VERSION = 1
MAX_LINE = 1 << 16
_ONE_A_LINE = ": a trace has one whole object on each line"

Record = dict[str, Any]

_PINS: dict[str, dict[str, int | None]] = {  # field: bits, or None for bytes
    "reg_write": {"addr": 16, "value": 32},
    "reg_read": {"addr": 16, "value": 32},
    "ring_read": {"addr": 64, "data": None, "error": 1},
    "ring_write": {"addr": 64, "data": None},
    "dma_read": {"plane": 3, "addr": 64, "data": None, "error": 1},
    "dma_write": {"plane": 3, "addr": 64, "data": None},
    "dma_done": {"plane": 3, "error": 1},
    "rx": {"plane": 3, "data": None, "bad": 1},
    "tx": {"plane": 3, "data": None},
    "link": {"up": 8},
    "irq": {"level": 1},
    "end": {"drained": 1},
}
STALL_FIELDS = ("offered", "answered")
"""Cycles that a record of the pins may have. They tell a slow NIC from a slow far end."""


class TraceError(Exception):
    """A trace that cannot be read, or that is not as it was written."""


def _checksum(record: Record) -> int:
    """Over the values and not the text, so that saving the file another way keeps it."""
    values = [record[name] for name in _summed(tuple(record))]
    crc = start = 0
    if isinstance(data := record.get("data"), bytes):
        start = values.index(data) + 1
        crc = zlib.crc32(data, zlib.crc32(_text(values[: start - 1])))
    return zlib.crc32(_text(values[start:]), crc)


@lru_cache(maxsize=256)
def _summed(names: tuple[str, ...]) -> list[str]:
    return sorted(name for name in names if name != "crc")


def _text(values: list[object]) -> bytes:
    return ("%s" * len(values) % tuple(values)).encode(errors="replace")


def is_batch(record: Record) -> bool:
    """Whether its `plane` counts work requests, and names no plane."""
    return record["kind"] == "requestor" and record["event"] in BATCHED_EVENTS


def _is_cycle(value: object, latest: int) -> bool:
    return type(value) is int and 0 <= value <= latest


def _header_checksum(header: Record) -> int:
    return _checksum({**header, "config": sorted(header["config"].items())})


class TraceWriter:
    """Writes beside `path`, and moves the file there when it is whole."""

    def __init__(self, path: Path, config: NicConfig, host: int, revision: int = REVISION) -> None:
        self._path, self._partial = path, path.with_name(f".{path.name}.{uuid4().hex}.partial")
        self._file = open_draft(self._partial, path)
        weakref.finalize(self, self._partial.unlink, missing_ok=True)
        self._count = 0
        header = {"format": FORMAT, "version": VERSION, "revision": revision, "host": host}
        header["config"] = asdict(config)
        self._line(header | {"crc": _header_checksum(header)})

    def write(self, record: Record) -> None:
        self._count += 1
        line = {"n": self._count, **record}
        line["crc"] = _checksum(line)
        if "data" in line:
            line["data"] = base64.b64encode(line["data"]).decode()
        self._line(line)

    def append(self, lines: bytes, count: int) -> None:
        """Add `count` records that are already text, each with its `n` and `crc`."""
        self._count += count
        self._file.write(lines)

    def _line(self, line: Record) -> None:
        self._file.write(json.dumps(line, separators=(",", ":")).encode() + b"\n")

    def close(self) -> None:
        # A run that an interrupt, a full disk or a lost client cut short has only half a trace.
        cut_short = isinstance(sys.exception(), KeyboardInterrupt | OSError | EOFError)
        try:
            self._file.close()
            if not cut_short:
                publish(self._partial, self._path)
        finally:
            self._partial.unlink(missing_ok=True)


class TraceReader:
    """Streams the records of a trace, each checked for its form."""

    def __init__(self, path: Path) -> None:
        self.path, self.line = path, 0
        self.revision = UNNAMED
        """Of the NIC that wrote it, once the header is read."""
        self.damage: str | None = None
        """The first sign, in `n` or `crc`, that the file was changed."""
        try:
            self._raw = path.open("rb")
        except OSError as error:
            raise TraceError(f"cannot read {path}: {error.strerror}") from None
        self._text = io.TextIOWrapper(self._raw, json.detect_encoding(self._raw.peek(4)))

    def close(self) -> None:
        self._text.close()

    @property
    def share_read(self) -> float:
        size = os.fstat(self._raw.fileno()).st_size
        return self._raw.tell() / size if size and self._raw.seekable() else 0

    def _error(self, reason: str) -> TraceError:
        return TraceError(f"{self.path}, line {self.line}: {reason}")

    def _damaged(self, reason: str) -> None:
        self.damage = self.damage or str(self._error(reason))

    def _next(self) -> Record | None:
        while True:
            self.line += 1
            try:
                text = self._text.readline(MAX_LINE)
            except UnicodeError:
                raise self._error("not text in UTF-8 or UTF-16") from None
            if not text:
                return None
            if len(text) == MAX_LINE:
                raise self._error(f"longer than the limit of {MAX_LINE} characters")
            if not text.isspace():
                break
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            cut = "" if text.endswith("\n") else ": the trace is cut short"
            unknown = ": a signal was X or Z" if re.search(r'":[xXzZ][,}]', text) else ""
            raise self._error(f"not valid JSON{cut or unknown or _ONE_A_LINE}") from None
        if not isinstance(record, dict):
            raise self._error("not a JSON object")
        return record

    def header(self) -> NicConfig:
        header = self._next()
        if not header or str(header.get("format")).lower() != FORMAT:
            raise self._error(f'not a trace: it must begin with "format": "{FORMAT}"')
        header["format"] = FORMAT
        if header.get("version") != VERSION:
            raise self._error(f"format version {header.get('version')!r}; this program reads 1")
        self.revision = header.get("revision", UNNAMED)
        if type(self.revision) is not int or self.revision not in MODELS:
            raise self._error(f"NIC revision {self.revision!r}; this program knows 1 to {REVISION}")
        try:
            config = NicConfig(**header["config"])
        except (KeyError, TypeError, ConfigError) as error:
            raise self._error(f"bad config: {error}") from None
        if "crc" in header and header["crc"] != _header_checksum(header):
            self._damaged("changed since it was written: its crc does not match")
        return config

    def records(self, config: NicConfig) -> Iterator[Record]:
        """Every record, through the one of kind `end`, without fields that the format lacks."""
        forms = dict(_PINS)
        for name, layout in trace_ports(config).items():
            forms[name] = {field.name: field.bits for field in layout}
        known = {kind: {"n", "crc", "cycle", "kind", *form} for kind, form in forms.items()}
        for kind in _PINS:
            known[kind].update(STALL_FIELDS, ["unknown"])
        limits = {
            kind: [(name, bits and 1 << bits) for name, bits in {"cycle": 63, **form}.items()]
            for kind, form in forms.items()
        }
        count = 0
        while (record := self._next()) is not None:
            self._check_form(record, limits, config.planes)
            count += 1
            if record.get("n", count) != count:
                self._damaged(f"record {count} is missing: this one is number {record['n']}")
            if "crc" in record and record["crc"] != _checksum(record):
                self._damaged("changed since it was written: its crc does not match")
            for name in record.keys() - known[record["kind"]]:
                del record[name]
            for name in STALL_FIELDS:
                # One that is no earlier cycle is a bench's own field, and ignored like any other.
                if name in record and not _is_cycle(record[name], record["cycle"]):
                    del record[name]
            yield record
            if record["kind"] == "end":
                if self._next() is not None:
                    raise self._error("a record after the end record")
                return
        raise self._error("the trace is cut short: it has no end record")

    def _check_form(
        self, record: Record, limits: dict[str, list[tuple[str, int | None]]], planes: int
    ) -> None:
        """`limits` has each kind's fields, with None for bytes."""
        kind = record.get("kind")
        if not isinstance(kind, str) or kind.lower() not in limits:
            raise self._error(f"unknown kind {kind!r}")
        record["kind"] = kind = kind.lower()
        for name, limit in limits[kind]:
            value = record.get(name)
            if limit is None:
                try:
                    record[name] = binascii.a2b_base64(value, strict_mode=True)  # type: ignore[arg-type]
                except (binascii.Error, TypeError, ValueError):
                    raise self._error(f"{name} of {kind} must be base64") from None
            elif not isinstance(value, int) or not 0 <= value < limit:
                bits = limit.bit_length() - 1
                raise self._error(f"{name} of {kind} must be a {bits}-bit number, not {value!r}")
            elif name == "plane" and value >= planes and not is_batch(record):
                raise self._error(f"plane {value!r} does not exist")
