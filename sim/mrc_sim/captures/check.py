"""A whole capture, from the file to the report."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from operator import attrgetter
from pathlib import Path
from typing import IO, Literal, Self

from mrc_sim.captures.files import CaptureError, CaptureFile
from mrc_sim.captures.frames import Decoder, Frame
from mrc_sim.captures.qps import MAX_QPS, Ending, Qps, QpSummary
from mrc_sim.captures.rules import Finding, Needs, Readings
from mrc_sim.captures.state import Shared

VERSION = 1
SORTED_FRAMES = 4096
"""A capture of several interfaces is not written in time order. This many frames are sorted."""
HOLES = 4
"""From this many acknowledged PSNs that it lacks, the capture is doubted and not the NIC."""

_NOTES = {
    "damaged": "{:,} frames were damaged on the way, and are not held against their sender",
    "icrc_not_captured": "the snap length cut the iCRC off {:,} frames",
    "reply_not_captured": "the snap length cut the headers of {:,} replies",
    "unreadable": "the snap length cut {:,} frames before the end of any BTH",
}


@dataclass(frozen=True)
class Report:
    """Use it in a `with`: the violations wait in a file, as there may be one for each frame."""

    frames: int
    mrc_frames: int
    qps: list[QpSummary]
    notes: list[str]
    """What could not be checked, and why."""
    violation_count: int
    _spool: IO[str]
    _granted: Needs
    doubts: list[str]
    """Why the absence of violations would say little. These are among the notes too."""

    @property
    def verdict(self) -> Literal["ok", "violations", "inconclusive"]:
        return "violations" if self.violation_count else "inconclusive" if self.doubts else "ok"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spool.close()

    def violations(self) -> Iterator[Finding]:
        """In time order, and then those that only the end of the capture could show."""
        self._spool.seek(0)
        findings = (Finding(*json.loads(line)) for line in self._spool)
        return (finding for finding in findings if finding.needs <= self._granted)

    def write_json(self, out: IO[str]) -> None:
        head = {"version": VERSION, "ok": not self.violation_count, "verdict": self.verdict}
        head |= {name: getattr(self, name) for name in ("frames", "mrc_frames", "notes")}
        out.write(json.dumps(head)[:-1])
        violations = (
            {"frame": v.frame, "rule": v.rule, "clause": v.clause, "text": v.text}
            for v in self.violations()
        )
        for name, rows in (("qps", map(asdict, self.qps)), ("violations", violations)):
            out.write(f',\n "{name}": [')
            for n, row in enumerate(rows):
                out.write(f"{',' if n else ''}\n  {json.dumps(row)}")
            out.write("]")
        out.write("}\n")


class _Checker:
    def __init__(self, readings: Readings, spool: IO[str]) -> None:
        self._readings, self._spool = readings, spool
        self._shared = Shared(readings, self._found)
        self._decoder, self._qps = Decoder(readings), Qps(self._shared)
        self._counts: Counter[Needs] = Counter()
        self._mrc_frames = self._time_ns = 0
        self._in_order = True

    def _found(self, finding: Finding) -> None:
        self._counts[finding.needs] += 1
        self._spool.write(json.dumps(finding) + "\n")

    def read(self, file: CaptureFile, progress: Callable[[float], None]) -> None:
        waiting: list[Frame] = []
        decode, unknown = self._decoder.decode, self._decoder.unknown_links
        for number, captured in enumerate(file, 1):
            if frame := decode(number, captured):
                waiting.append(frame)
                if len(waiting) == 2 * SORTED_FRAMES:
                    self._follow(waiting, SORTED_FRAMES)
            elif unknown and file.link_type is not None:
                break
            if not number & 0x3FFF:
                progress(file.share_read)
        self._follow(waiting, len(waiting))

    def _follow(self, waiting: list[Frame], count: int) -> None:
        if not count:
            return
        waiting.sort(key=attrgetter("time_ns"))
        self._in_order &= not self._mrc_frames or waiting[0].time_ns >= self._time_ns
        self._mrc_frames, self._time_ns = self._mrc_frames + count, waiting[count - 1].time_ns
        for frame in waiting[:count]:
            for finding in frame.findings:
                self._found(finding)
            if frame.usable:
                self._qps.take(frame)
        del waiting[:count]

    def report(self, file: CaptureFile, path: Path) -> Report:
        decoder, ending = self._decoder, self._qps.finish(self._time_ns)
        links = ", ".join(map(str, sorted(decoder.unknown_links)[:8]))
        if links and decoder.unknown_links.total() == file.count:
            raise CaptureError(
                f"{path} has link type {links}; Ethernet, Linux cooked and raw IP are read"
            )
        cut = decoder.counts["reply_not_captured"] + decoder.counts["unreadable"]
        for finding in ending.findings:
            # A reply that cannot be read may be the one that seems to be missing.
            if finding.rule == "claim" or not cut:
                self._found(finding)
        notes = [text.format(n) for name, text in _NOTES.items() if (n := decoder.counts[name])]
        if links:
            notes.append(f"frames of link type {links} were passed over")
        if file.cut_short:
            notes.append(f"the file ends inside the record after frame {file.count:,}")
        if one_way := sum(not qp.packets or not qp.sacks for qp in ending.summaries):
            notes.append(f"{one_way:,} QPs show no writes or no SACKs, so few rules apply to them")
        if ending.unproven:
            notes.append(
                f"{ending.unproven:,} SACKs were due and are not in the capture"
                " (--complete judges them)"
            )
        granted, doubt = Needs.NOTHING, self._doubt(file, ending.holes)
        if not doubt:
            granted = Needs.EVERY_PACKET if self._shared.mid_flow else Needs.THE_START
            doubt = "the capture began while a QP was under way"
        count = sum(n for needs, n in self._counts.items() if needs <= granted)
        doubts = list(self._unchecked(ending))
        if left := self._counts.total() - count:
            doubts.append(f"{left:,} possible violations were not judged: {doubt}")
        qps, notes = ending.summaries, notes + doubts
        return Report(file.count, self._mrc_frames, qps, notes, count, self._spool, granted, doubts)

    def _unchecked(self, ending: Ending) -> Iterator[str]:
        if not self._mrc_frames:
            ports = " or ".join(map(str, self._readings.udp_ports))
            yield f"no MRC frame was found on UDP port {ports}, so nothing was checked"
        elif not ending.checked:
            yield "no QP has SACKs that could be held against its writes"
        if ending.silent:
            yield f"{ending.silent:,} QPs end with writes that have had no reply for long"
        if ending.unacked:
            yield f"{ending.unacked:,} QPs end with SACKed writes that lack their transport ACK"
        if self._qps.not_followed:
            yield (
                f"{self._qps.not_followed:,} frames of QPs after the first {MAX_QPS:,}"
                " were checked only by themselves"
            )

    def _doubt(self, file: CaptureFile, holes: int) -> str | None:
        """Why the absence of a packet from this capture proves nothing."""
        if self._readings.complete is not None:
            return None if self._readings.complete else "the capture is said to be partial"
        if not self._in_order:
            return "the capture is not in time order"
        if file.dropped:
            return "the capture says that it dropped packets"
        if holes >= HOLES:
            return f"the capture lacks {holes:,} acknowledged packets (--complete judges them)"
        return None


def check_capture(
    path: Path, readings: Readings | None = None, progress: Callable[[float], None] = lambda _: None
) -> Report:
    """`progress` gets the share of the file that has been read."""
    with closing(CaptureFile(path)) as file, ExitStack() as on_failure:
        spool = on_failure.enter_context(tempfile.TemporaryFile("w+"))
        checker = _Checker(readings or Readings(), spool)
        checker.read(file, progress)
        report = checker.report(file, path)
        on_failure.pop_all()
        return report
