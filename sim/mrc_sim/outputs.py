"""The output folder: its file names, and writing them so that none is half done or stale."""

from __future__ import annotations

import io
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from mrc_sim.errors import InputError

RESULT = "result.json"
CAPTURE = "wire.pcapng"
REPORT = "report.html"
BUILD_LOG = "build.log"
SIMULATOR_LOG = "sim.log"
WAVES = {"verilator": "waves.vcd", "icarus": "waves.fst"}

_PARTIAL = ".partial"
_DRAFT = re.compile(r"(\.\d+)?\.partial$")
_NAMES = (RESULT, REPORT, CAPTURE, BUILD_LOG, SIMULATOR_LOG, *WAVES.values())
_TRACE = re.compile(r"host\d+\.trace\.jsonl|\.host\d+\.trace\.jsonl(\.\w+)?\.partial")


def trace_name(host: int) -> str:
    return f"host{host}.trace.jsonl"


def make_folder(out: Path) -> None:
    """Find out now, rather than after a long run, that nothing can be written there."""
    try:
        if out.exists() and not out.is_dir():
            raise InputError(f"cannot write to {out}: it is not a folder")
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}") from None


def prepare(out: Path) -> Path:
    """Make the folder, remove an earlier run's files and no others, and return its full path."""
    make_folder(out)
    for path in out.iterdir():
        if _DRAFT.sub("", path.name) in _NAMES or _TRACE.fullmatch(path.name):
            path.unlink(missing_ok=True)
    return out.absolute()


def publish(draft: Path, path: Path) -> None:
    try:
        draft.replace(path)
    except FileNotFoundError:
        raise InputError(
            f"{path.parent} was cleared during the run; give each run an output folder of its own"
        ) from None


class _Draft(io.FileIO):
    def __init__(self, draft: Path, path: Path) -> None:
        super().__init__(draft, "w")
        self._path = path

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from None


def open_draft(draft: Path, path: Path) -> BinaryIO:
    """A write that fails, as on a full disk, names `path`."""
    return io.BufferedWriter(_Draft(draft, path), 1 << 16)


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that gets its name only if the block ends well."""
    # A name of its own, so that two runs into one folder cannot mix their bytes.
    partial = path.with_name(f"{path.name}.{os.getpid()}{_PARTIAL}")
    try:
        with open_draft(partial, path) as file:
            yield file
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)
