"""Coverage of the suite: of the test plan, of the Verilog, and of the model that judges it."""

from __future__ import annotations

import ctypes
import json
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from coverage import Coverage

import mrc_golden
from verification import bench
from verification.plan import PLAN
from verification.sampling import sample
from verification.suite import CONFIG, Check

TARGETS = {"plan": 1.0, "line": 0.95, "toggle": 0.90, "model": 0.95}
_POINT = re.compile(r"^C '(.*)' (\d+)$", re.M)
_KEY = re.compile(r"\x01(\w+)\x02([^\x01]*)")


@dataclass
class Tally:
    total: int = 0
    missed: list[str] = field(default_factory=list)

    @property
    def share(self) -> float:
        return 1 - len(self.missed) / self.total


def measure(checks: Sequence[Check], others: Sequence[Check], out: Path) -> dict[str, Tally]:
    """`checks` run on an instrumented `tiny`. `others` bring their own builds, for the plan and
    the model only."""
    options = ("--coverage-line", "--coverage-toggle")
    library = bench.compiled(CONFIG, bench.export(CONFIG), *options)
    points: Counter[str] = Counter()
    model = Coverage(data_file=None, branch=True, source=mrc_golden.__path__, config_file=False)
    for n, check in enumerate([*checks, *others]):
        with tempfile.TemporaryDirectory(prefix="mrc-") as name:
            scratch = Path(name)
            with model.collect():
                check.run(scratch, library)
            for trace in scratch.glob("host*.jsonl"):
                points += sample(trace)
        if n % 25 == 24:
            print(f"{n + 1} of {len(checks) + len(others)} checks", file=sys.stderr)
    ctypes.CDLL(str(library)).mrc_write_coverage(bytes(counts := out / "coverage.dat"))
    hit = {point: count != "0" for point, count in _POINT.findall(counts.read_text())}
    wanted = [point for behaviour in PLAN.values() for point in behaviour]
    tallies = {"plan": Tally(len(wanted), [point for point in wanted if not points[point]])}
    tallies |= _verilog(hit) | {"model": _model(model, out / "model.json")}
    for name, tally in tallies.items():
        (out / f"{name}-missed.txt").write_text("".join(f"{line}\n" for line in tally.missed))
    hits = {name: {point: points[point] for point in row} for name, row in PLAN.items()}
    (out / "plan.json").write_text(json.dumps(hits, indent=1))
    return tallies


def _verilog(hit: dict[str, bool]) -> dict[str, Tally]:
    """A point of a module counts once, however many instances the module has."""
    merged: defaultdict[tuple[str, str], bool] = defaultdict(bool)
    for point, was_hit in hit.items():
        keys = dict(_KEY.findall(point))
        kind, _, module = keys["page"].partition("/")
        if keys["f"] == "mrc_nic.v":
            where = f"{module} {keys['o']}" if kind == "v_toggle" else f"{module}:{keys['l']}"
            where += "" if kind == "v_toggle" else f":{keys.get('n')} {keys['o']}"
            merged["toggle" if kind == "v_toggle" else "line", where] |= was_hit
    tallies = {"line": Tally(), "toggle": Tally()}
    for (kind, where), was_hit in merged.items():
        tallies[kind].total += 1
        tallies[kind].missed += [] if was_hit else [where]
    return tallies


def _model(model: Coverage, path: Path) -> Tally:
    model.json_report(outfile=str(path))
    report = json.loads(path.read_text())

    def missed() -> Iterator[str]:
        for name, file in report["files"].items():
            yield from (f"{name}: line {a} to {b}" for a, b in file["missing_branches"])

    return Tally(report["totals"]["num_branches"], list(missed()))


def report(tallies: dict[str, Tally]) -> bool:
    for name, tally in tallies.items():
        hits = f"{tally.total - len(tally.missed):,} of {tally.total:,}"
        print(f"{name:7}{tally.share:7.1%}  {hits}; the target is {TARGETS[name]:.0%}")
    return all(tally.share >= TARGETS[name] for name, tally in tallies.items())
