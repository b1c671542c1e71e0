"""From a harness to a verdict."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from verification.formal.harness import Claim, Harness
from verification.yosys import run, yosys

Proof = Callable[[], tuple[Harness, Claim]]

_SCRIPT = """\
read_rtlil harness.il
hierarchy -top harness
proc -norom
setattr -unset init a:any_init
flatten
opt_expr -fine -keepdc; opt_merge -keepdc; opt_muxtree; opt_reduce
wreduce -keepdc
opt_clean
check -assert
setundef -anyseq
dffunmap
write_smt2 harness.smt2
"""
_AS_GATES = """\
chformal -cover -remove
techmap
opt_clean
formalff -clk2ff -ff2anyinit
simplemap
aigmap
opt_clean
write_aiger -zinit harness.aig
"""
_SOLVER_S = 1500


def prove(proof: Proof, folder: Path, depth: int | None = None) -> tuple[Claim, str | None]:
    """The claim, and why it failed, if it did. A counterexample is left in `folder`."""
    harness, claim = proof()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "harness.il").write_text(harness.rtlil())
    yosys(_SCRIPT + _AS_GATES * claim.by_gates, folder)
    steps = str(depth or claim.depth)
    runs = {"induction": ["-i", "-t", steps]} if claim.induction else {}
    if claim.by_gates:
        del runs["induction"]
        script = f"read harness.aig; fold; strash; orpos; scleanup -c -e; ind -F {steps}"
        done = run(["yosys-abc", "-c", script], folder, _SOLVER_S)
        (folder / "induction.log").write_text(done.stdout + done.stderr)
        if "Networks are equivalent" not in done.stdout:
            return claim, "induction: ABC found no proof"
    # --presat fails if the assumptions alone leave no behaviour.
    runs |= {"base": ["--presat", "-t", steps], "cover": ["-c", "-t", str(claim.cover_depth)]}
    for name, options in runs.items():
        command = ["yosys-smtbmc", "-s", "yices", "--unroll", "--noprogress", *options]
        done = run([*command, "--dump-vcd", f"{name}.vcd", "harness.smt2"], folder, _SOLVER_S)
        (folder / f"{name}.log").write_text(log := done.stdout + done.stderr)
        if done.returncode or "Status: PASSED" not in log:
            found = re.findall(r"(?:Assert failed in|Unreached cover statement at) (.*)", log)
            return claim, f"{name}: {'; '.join(found) or log.strip().splitlines()[-1]}"
        if name == "cover" and "Reached cover statement" not in log:
            return claim, "it has no cover"
    return claim, None
