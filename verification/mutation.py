"""The mutation score: how many of the mutants our checks catch.

A survivor would cost a whole suite, so survivors run together, and a group that fails is halved.
A mutant is caught only when a check fails with it alone. Faults that hid each other would lower
the score, never raise it. Results are saved after every check, so that a run can be resumed.
"""

from __future__ import annotations

import hashlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
import tomllib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from mrc_driver import NicConfig
from mrc_fpga.cache import write_atomically
from mrc_sim.errors import InputError
from verification import bench, mutants
from verification.mutants import Mutant
from verification.regression import explain
from verification.suite import Check

REASONS = Path(__file__).with_name("survivors.toml")
RESULTS = "results.json"
TARGET = 0.95
_COMPARED = 12  # checks whose traces show whether a survivor moves anything by a cycle
_SOUND_S = 300
_HUNG_S, _HUNG_TIMES = 30, 20  # beyond both, a mutant alone has hung the check
_PATIENCE = 3  # a group that takes so many times as long as the sound NIC is halved at once
_QUICK_S = 5


class Outcome(NamedTuple):
    failure: str | None
    traces: str = ""


class _Runner:
    def __init__(self, library: Path, count: int) -> None:
        self._library, self._count = library, count
        self._sound: dict[str, tuple[Outcome, float]] = {}
        self._group_of: Counter[Mutant] = Counter()

    def reference(self, check: Check) -> tuple[Outcome, float]:
        """With no mutant, and the seconds that it takes."""
        if check.name not in self._sound:
            began = time.monotonic()
            outcome = self._run(check, (), lambda: _SOUND_S)
            if outcome.failure and not check.optional:
                raise AssertionError(f"{check.name} fails with no mutant: {outcome.failure}")
            self._sound[check.name] = outcome, time.monotonic() - began
        return self._sound[check.name]

    def _run(self, check: Check, group: Sequence[Mutant], limit_s: Callable[[], float]) -> Outcome:
        """In a process of its own, which a mutant may crash or hang."""
        ours, theirs = multiprocessing.Pipe(duplex=False)
        with tempfile.TemporaryDirectory(prefix="mrc-") as out, ours:
            arguments = check, {mutant.number for mutant in group}, Path(out), theirs
            process = multiprocessing.get_context("fork").Process(target=self._work, args=arguments)
            process.start()
            theirs.close()
            try:
                ended = ours.poll(_QUICK_S) or ours.poll(max(0, limit_s() - _QUICK_S))
                return ours.recv() if ended else Outcome("it never ended")
            except EOFError:
                return Outcome("the bench crashed")
            finally:
                process.kill()
                process.join()

    def _work(self, check: Check, on: set[int], out: Path, pipe: Connection) -> None:
        os.environ[mutants.SWITCHES] = "".join(str(int(n in on)) for n in range(self._count))
        try:
            check.run(out, self._library)
        except BaseException as error:
            text = explain(error).strip()
            pipe.send(Outcome(text.splitlines()[-text.startswith("Traceback")][:200]))
        else:
            traces = b"".join(path.read_bytes() for path in sorted(out.glob("host*")))
            pipe.send(Outcome(None, hashlib.sha256(traces).hexdigest()))

    def culprits(
        self, check: Check, alive: Sequence[Mutant], guilty: Callable[[Outcome], object]
    ) -> dict[Mutant, Outcome]:
        groups = defaultdict(list)
        for mutant in alive:
            groups[self._group_of[mutant]].append(mutant)
        found: dict[Mutant, Outcome] = {}
        for group in groups.values():
            found |= self._halve(check, group, guilty) or {}
        return found

    def _halve(
        self, check: Check, group: Sequence[Mutant], guilty: Callable[[Outcome], object]
    ) -> dict[Mutant, Outcome] | None:
        """None if the group is innocent."""

        def limit_s() -> float:
            sound_s = self.reference(check)[1]
            return _PATIENCE * sound_s if group[1:] else max(_HUNG_S, _HUNG_TIMES * sound_s)

        if not guilty(outcome := self._run(check, group, limit_s)):
            return None
        if len(group) == 1:
            return {group[0]: outcome}
        first, second = group[: len(group) // 2], group[len(group) // 2 :]
        found = [self._halve(check, half, guilty) for half in (first, second)]
        if found == [None, None]:
            # They fail only together, and would be halved again at every check.
            self._group_of.update(second)
        return (found[0] or {}) | (found[1] or {})


def measure(
    config: NicConfig, checks: list[Check], count: int, seed: int, out: Path, resume: bool
) -> None:
    """Write the `checks` that were run, and each of the `mutants` with its `fate` and `why`."""
    verilog, drawn = mutants.make(bench.export(config), count, seed, out)
    design = hashlib.sha256(verilog.read_bytes()).hexdigest()
    fates = {m: ("dead", "no path leads from it to a port") for m in drawn if m.dead}
    proved = [m for m in drawn if m.proved]
    fates |= dict.fromkeys(proved, ("proved", "Yosys proved that it changes nothing"))
    met: list[str] = []
    unsuited: dict[str, str] = {}
    if resume:
        stored = load(out)
        if stored["design"] != design:
            raise InputError(f"{out / RESULTS} is of other mutants or another RTL: start anew")
        met = stored["checks"]
        earlier = zip(drawn, stored["mutants"], strict=True)
        fates |= {m: (r["fate"], r["why"]) for m, r in earlier if r["fate"] == "caught"}

    def save() -> None:
        rows = [
            {"name": m.name, "block": m.block, "fate": fate, "why": why, "yosys": m.options}
            for m in drawn
            for fate, why in [fates.get(m, ("not compared", ""))]
        ]
        results = {
            "design": design,
            "banked": config.bank_count > 1,
            "checks": met,
            "unsuited": unsuited,
            "mutants": rows,
        }
        write_atomically({out / RESULTS: json.dumps(results, indent=1)})

    def alive() -> list[Mutant]:
        return [m for m in drawn if m not in fates]

    runner = _Runner(bench.compiled(config, verilog, "--x-initial", "unique"), len(drawn))

    def applies(check: Check) -> bool:
        if check.optional and (failure := runner.reference(check)[0].failure):
            unsuited[check.name] = failure
            return False
        return True

    for check in filter(applies, (check for check in checks if check.name not in met and alive())):
        # Most fail the first check, so there each runs alone.
        for some in [alive()] if met else [[m] for m in alive()]:
            for mutant, outcome in runner.culprits(check, some, lambda o: o.failure).items():
                runner.reference(check)
                fates[mutant] = "caught", f"{check.name}: {outcome.failure}"
                print(f"{len(alive())} left: {mutant.name}: {fates[mutant][1]}", file=sys.stderr)
        met.append(check.name)
        save()
    for check in filter(applies, checks[:_COMPARED]):
        differs = runner.reference(check)[0].__ne__
        if wrong := runner.culprits(check, proved, differs):
            raise AssertionError(f"{next(iter(wrong)).name} was proved, yet changes {check.name}")
        moved = runner.culprits(check, alive(), differs)
        fates |= dict.fromkeys(moved, ("moves events", ""))
    fates |= dict.fromkeys(alive(), ("unseen", ""))
    save()


def load(out: Path) -> Any:
    path = out / RESULTS
    results = json.loads(path.read_text()) if path.is_file() else None
    # Releases have also written the list of mutants alone, which can be scored but not resumed.
    if isinstance(results, list):
        return {"design": None, "mutants": results}
    if results is None:
        raise InputError(f"{out} holds no results of an earlier run")
    return results


def report(run: dict[str, Any]) -> bool:
    """Print the survivors and the score, and return whether that meets the target."""
    results = run["mutants"]
    if "banked" in run:
        reasons = tomllib.loads(REASONS.read_text())["banked" if run["banked"] else "tiny"]
    else:  # its mutants are named by number
        reasons = tomllib.loads(REASONS.with_stem("survivors_release1").read_text())
    for name, failure in run.get("unsuited", {}).items():
        print(f"{'left out':12} {name}, which fails with no mutant: {failure}")
    for result in results:
        if result["fate"] not in ("caught", "dead", "proved"):
            # A reason is believed only as far as the traces agree with it.
            kinds = ["equivalent"] * (result["fate"] == "unseen") + ["timing", "missed"]
            given = ((k, reasons[k][name]) for k in kinds if (name := result["name"]) in reasons[k])
            result["fate"], result["why"] = next(given, ("unexplained", result["fate"]))
            print(f"{result['fate']:12} {result['name']}: {result['why']}")
    print(", ".join(f"{n} in {b}" for b, n in Counter(r["block"] for r in results).most_common()))
    fates = Counter(result["fate"] for result in results)
    print(f"{len(results)} mutants: " + ", ".join(f"{n} {fate}" for fate, n in fates.items()))
    can_change = len(results) - fates["dead"] - fates["proved"] - fates["equivalent"]
    score = fates["caught"] / max(can_change - fates["timing"], 1)
    strict = fates["caught"] / max(can_change, 1)
    print(f"Caught: {score:.1%} of those that can change a result, {strict:.1%} with timing too")
    return score >= TARGET and not fates["unexplained"]
