"""Running tests on a target, so that nothing a design does in one can spoil the next."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from mrc_cocotb.conform import report
from mrc_cocotb.conform.case import Case, Outcome, Verdict
from mrc_cocotb.conform.on_interfaces import InterfaceHarness
from mrc_cocotb.conform.targets import Target
from mrc_cocotb.conform.tester import Frame
from mrc_cocotb.simulator import JobFailed, Process, SimulatorStopped
from mrc_sim import outputs


def run_suite(
    target: Target,
    cases: Sequence[Case],
    out: Path,
    on_progress: Callable[[int, int], None] = lambda *_: None,
) -> report.Report:
    """Fills the folder `out`, which `report.prepare` has made."""
    results = []
    with ExitStack() as running:
        process: Process | InterfaceHarness | None = None
        for case in cases:
            frames: list[Frame | None] = []
            began = time.monotonic()
            if not (outcome := case.excuse(target.design)):
                if not process:
                    process = target.start()
                    running.callback(process.close)
                try:
                    outcome = process.run(target.job(case.name), frames.append)
                except JobFailed as error:
                    outcome = Outcome(Verdict.FAIL, _without_traceback(str(error)))
                except SimulatorStopped as error:
                    process = None
                    running.close()
                    # The next start overwrites the log.
                    log = report.keep(out, case, out / outputs.SIMULATOR_LOG)
                    outcome = Outcome(
                        Verdict.FAIL, f"{str(error).partition(' (see')[0]}; see {log}"
                    )
            capture = None
            if outcome.verdict is Verdict.FAIL:
                planes = len(target.design.ports)
                capture = report.write_capture(out, case, planes, filter(None, frames))
                if target.trace and target.trace.exists():
                    report.keep(out, case, target.trace)
            results.append(report.Result(case, outcome, time.monotonic() - began, capture))
            on_progress(len(results), len(cases))
    whole = report.Report(target.name, results)
    whole.write(out)
    return whole


def _without_traceback(text: str) -> str:
    """A lockstep mismatch or a broken bus rule comes from the bench as an exception."""
    return re.split(r"^  File .*\n(?:    .*\n)*", text, flags=re.M)[-1].strip()
