"""Runs cases, several at once, and keeps what a failure needs to be replayed."""

from __future__ import annotations

import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from pathlib import Path

from mrc_sim.engines.engine import Engine
from mrc_sim.engines.verilated.engine import VerilatedEngine
from mrc_sim.errors import Violation
from mrc_sim.lockstep import Mismatch
from verification import bench, crowds
from verification.cases import Case
from verification.churn import Churn
from verification.exercise import Exercise


def _engine(case: Case, out: Path) -> AbstractContextManager[Engine]:
    if not case.has_rtl:
        return nullcontext(Engine(case.scenario()))
    return closing(VerilatedEngine(case.scenario(), bench.library(case.build), out, True))


def run_case(case: Case, out: Path, library: Path | None = None) -> Counter[str]:
    """Raises at the first check that fails. The traces are left in `out`."""
    if case.kind != "exercise":
        with _engine(case, out) as plain:
            counts = crowds.run(case, plain) if case.kind == "crowd" else Churn(case, plain).run()
            return counts + Counter(seeds=1, events=plain.events_checked)
    library = library or bench.library(case.build)
    with closing(bench.GuardedEngine(case.scenario(), library, out, True, case.stalls)) as engine:
        exercise = Exercise(case, engine)
        exercise.run()
        return exercise.counts + Counter(seeds=1, events=engine.events_checked)


def explain(error: BaseException) -> str:
    ours = isinstance(error, Mismatch | Violation | AssertionError) and str(error)
    return ours or "".join(traceback.format_exception(error))


def _attempt(out: Path, case: Case) -> Counter[str]:
    began = time.process_time()
    with tempfile.TemporaryDirectory(prefix="mrc-") as scratch:
        try:
            counts = run_case(case, Path(scratch))
        except Exception as error:
            kept = Path(shutil.copytree(scratch, out / case.name, dirs_exist_ok=True))
            case.save(kept / "case.toml")
            (kept / "failure.txt").write_text(text := explain(error).replace(scratch, str(kept)))
            first = text.strip().splitlines()[-text.startswith("Traceback")]
            print(f"{case.name}: {first}\n  python -m verification replay {kept}/case.toml")
            sys.stdout.flush()
            counts = Counter(seeds=1, failures=1)
    return counts + Counter(cpu_ms=round(1000 * (time.process_time() - began)))


def regress(cases: Sequence[Case], out: Path, jobs: int) -> Counter[str]:
    for config in dict.fromkeys(case.build for case in cases if case.has_rtl):
        bench.library(config)
    total: Counter[str] = Counter()
    with ProcessPoolExecutor(jobs) as pool:
        results: Iterable[Counter[str]] = (pool.map if jobs > 1 else map)(
            partial(_attempt, out), cases
        )
        for counts in results:
            total += counts
            if total["seeds"] % 50 == 0:
                print(f"{total['seeds']} of {len(cases)}: {dict(total)}", file=sys.stderr)
    return total
