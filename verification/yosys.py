"""Running Yosys and the programs that come with it."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

from mrc_sim.errors import InputError


def run(command: list[str], folder: Path, timeout_s: float) -> subprocess.CompletedProcess[str]:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    if not shutil.which(command[0], path=path):
        raise InputError(f"{command[0]} is not installed; `make env` installs it")
    # `timeout` ends the solver that a program has started, too.
    return subprocess.run(
        ["timeout", str(timeout_s), *command],
        cwd=folder,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )


def yosys(script: str, folder: Path) -> None:
    (folder / "script.ys").write_text(script)
    done = run(["yosys", "-q", "script.ys"], folder, 1200)
    if done.returncode:
        raise InputError(f"Yosys failed in {folder}: {done.stderr.strip()[-600:]}")
