"""The suite's results: as a table, JSON and JUnit XML, with a capture for each failure."""

from __future__ import annotations

import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree as xml

from mrc_cocotb.conform.case import Case, Outcome, Verdict
from mrc_cocotb.conform.cases import CASES
from mrc_cocotb.conform.tester import Frame
from mrc_sim import outputs
from mrc_sim.captures.writer import Capture

VERSION = 1
JSON, JUNIT, FAILURES = "conform.json", "junit.xml", "failures"
_EVIDENCE = (".pcapng", ".jsonl", ".log")


class Result(NamedTuple):
    case: Case
    outcome: Outcome
    seconds: float
    capture: str | None
    """From the output folder."""


def prepare(out: Path) -> Path:
    """Make the folder, remove an earlier run's results and no others, and give its full path."""
    outputs.make_folder(out)
    stale = [f"{FAILURES}/{name}{suffix}" for name in CASES for suffix in _EVIDENCE]
    for name in (JSON, JUNIT, *stale):
        (out / name).unlink(missing_ok=True)
    return out.absolute()


def write_capture(out: Path, case: Case, planes: int, frames: Iterable[Frame]) -> str:
    """The design is host 0: it sends what is on `h0pN.tx`."""
    name = f"{FAILURES}/{case.name}.pcapng"
    outputs.make_folder(out / FAILURES)
    with outputs.atomic(out / name) as file:
        capture = Capture(file)
        capture.add_host(0, planes)
        for time_ns, plane, data, from_design in sorted(frames, key=lambda frame: frame.time_ns):
            capture.write(0, plane, "tx" if from_design else "rx", round(1000 * time_ns), data)
    return name


def keep(out: Path, case: Case, path: Path) -> str:
    """Copy a failed test's trace or log to beside its capture."""
    name = f"{FAILURES}/{case.name}{path.suffix}"
    outputs.make_folder(out / FAILURES)
    with outputs.atomic(out / name) as file, path.open("rb") as source:
        shutil.copyfileobj(source, file)
    return name


def _printable(text: str) -> str:
    """A user's text may hold characters that XML forbids, or that a terminal obeys."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


@dataclass(frozen=True)
class Report:
    design: str
    results: list[Result]

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(result.outcome.verdict for result in self.results)
        return {verdict.value: found[verdict] for verdict in Verdict}

    def as_json(self) -> dict[str, Any]:
        tests = [
            {
                "name": case.name,
                "clause": case.clause,
                "role": case.role,
                "verdict": outcome.verdict.value,
                "reason": outcome.reason,
                "capture": capture,
            }
            for case, outcome, _, capture in self.results
        ]
        return {"version": VERSION, "design": self.design, "counts": self.counts, "tests": tests}

    def as_junit(self) -> bytes:
        """JUnit has no verdict for `inconclusive`, so that is a kind of `skipped`."""
        counts, root = self.counts, xml.Element("testsuites")
        suite = xml.SubElement(
            root,
            "testsuite",
            name=_printable(f"mrc conform: {self.design}"),
            tests=str(len(self.results)),
            failures=str(counts["fail"]),
            errors="0",
            skipped=str(counts["skipped"] + counts["inconclusive"]),
            time=f"{sum(result.seconds for result in self.results):.3f}",
        )
        for case, outcome, seconds, capture in self.results:
            group = f"{case.role}.clause_{case.clause.replace('.', '_')}"
            test = xml.SubElement(
                suite, "testcase", classname=group, name=case.name, time=f"{seconds:.3f}"
            )
            if outcome.verdict is not Verdict.PASS:
                tag = "failure" if outcome.verdict is Verdict.FAIL else "skipped"
                reason = _printable(outcome.reason)
                element = xml.SubElement(test, tag, type=outcome.verdict.value, message=reason)
                element.text = reason + (f"\nCapture: {capture}" if capture else "")
        xml.indent(root)
        return bytes(xml.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"

    def write(self, out: Path) -> None:
        with outputs.atomic(out / JSON) as as_json, outputs.atomic(out / JUNIT) as junit:
            as_json.write(json.dumps(self.as_json(), indent=2).encode() + b"\n")
            junit.write(self.as_junit())

    def lines(self, out: Path) -> Iterator[str]:
        """The table by clause, then what failed or stayed open, then the sum."""
        yield "Clause   " + "  ".join(Verdict)
        for clause, group in groupby(self.results, lambda result: result.case.clause):
            found = Counter(result.outcome.verdict for result in group)
            yield f"{clause:9}" + "  ".join(f"{found[v] or '.':>{len(v)}}" for v in Verdict)
        excuses: Counter[str] = Counter()
        for case, outcome, _, capture in self.results:
            if outcome.verdict is Verdict.SKIPPED:
                excuses[outcome.reason] += 1
            elif outcome.verdict is not Verdict.PASS:
                yield f"\n{outcome.verdict}: {case.name} (clause {case.clause})"
                yield from (f"  {line}" for line in _printable(outcome.reason).splitlines())
                if capture:
                    yield f"  {out / capture}"
        yield ""
        for reason, count in excuses.most_common():
            yield f"{count} skipped: {reason}"
        counts = self.counts
        word = "FAILED" if counts["fail"] else "OK" if counts["pass"] else "NOTHING JUDGED"
        summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        yield f"{word}: {_printable(self.design)}: {summary}"
