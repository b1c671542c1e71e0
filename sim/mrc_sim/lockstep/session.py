"""The two ways to run the checker: beside a simulator, or on a stored trace."""

from __future__ import annotations

import binascii
import json
import shlex
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from mrc_driver import NicConfig
from mrc_driver.config import REVISION
from mrc_driver.trace import trace_ports
from mrc_golden.congestion.nscc import Nscc
from mrc_golden.congestion.slot import Algorithm
from mrc_sim.lockstep.checker import Checker, Mismatch
from mrc_sim.lockstep.trace_file import Record, TraceError, TraceReader, TraceWriter


def _replay(path: Path) -> str:
    return f"mrc diff {shlex.quote(str(path))}"


class Lockstep:
    """Writes one NIC's trace and checks it as it grows. The first `Mismatch` closes the file."""

    def __init__(
        self,
        config: NicConfig,
        path: Path,
        host: int,
        congestion: Algorithm = Nscc,
        revision: int = REVISION,
    ) -> None:
        self._writer = TraceWriter(path, config, host, revision)
        self._checker = Checker(config, congestion, _replay(path), revision)
        self.model, self.limits = self._checker.model, self._checker.account()
        self._ports = trace_ports(config)
        self._where = f"host {host}"
        self._open = self._checking = True

    @property
    def events_checked(self) -> int:
        return self._checker.events

    def pin(self, cycle: int, kind: str, **fields: int | bytes) -> None:
        values = {k: int(v) if isinstance(v, int) else bytes(v) for k, v in fields.items()}
        self._record({"cycle": cycle, "kind": kind, **values})

    def port(self, cycle: int, name: str, value: int) -> None:
        self._record({"cycle": cycle, "kind": name, **self._ports[name].unpack(value)})

    def lines(self, text: bytes, count: int, *, check: bool) -> None:
        """Take `count` records in the file's own form."""
        self._writer.append(text, count)
        if not check:
            self._checking = False
            return
        records = json.loads(b"[%b]" % b",".join(text.splitlines()))
        try:
            for record in records:
                if "data" in record:
                    record["data"] = binascii.a2b_base64(record["data"])
                self._checker.feed(record, self._where)
        except Mismatch:
            self._close(records[-1]["cycle"], drained=False)
            raise

    def outstanding(self) -> list[str]:
        return self._checker.outstanding()

    def finish(self, cycle: int, drained: bool) -> None:
        """With `drained`, the NIC must have done all that it can do by itself.

        The trace says `drained` only if no work waits for a peer, a link or the host either.
        """
        if self._open:
            if drained and self._checking and self._checker.unfinished():
                drained = bool(self.outstanding())
            end = self._close(cycle, drained)
            if self._checking:
                self._checker.feed(end, self._where)

    def _close(self, cycle: int, drained: bool) -> Record:
        self._open = False
        end = {"cycle": cycle, "kind": "end", "drained": int(drained)}
        self._writer.write(end)
        self._writer.close()
        return end

    def _record(self, record: Record) -> None:
        self._writer.write(record)
        try:
            self._checker.feed(record, self._where)
        except Mismatch:
            self.finish(record["cycle"], drained=False)
            raise


def check_file(
    path: Path, progress: Callable[[float], None] | None = None, congestion: Algorithm = Nscc
) -> int:
    """Check a stored trace, and return its number of events. `progress` gets the share read."""
    with closing(TraceReader(path)) as reader:
        config = reader.header()
        checker = Checker(config, congestion, _replay(path), reader.revision)
        try:
            for record in reader.records(config):
                checker.feed(record, f"line {reader.line}")
                if progress and checker.events % 4096 == 0:
                    progress(reader.share_read)
        except Mismatch as mismatch:
            if reader.damage:
                raise Mismatch(f"{mismatch}\nNote: {reader.damage}") from None
            raise
        if reader.damage:
            raise TraceError(reader.damage)
        return checker.events
