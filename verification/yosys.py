"""Running Yosys and the programs that come with it."""

from __future__ import annotations

import subprocess
from pathlib import Path

from mrc_fpga import tools
from mrc_sim.errors import InputError


def run(command: list[str], folder: Path, timeout_s: float) -> subprocess.CompletedProcess[str]:
    # `timeout` ends the solver that a program has started, too.
    return subprocess.run(
        ["timeout", str(timeout_s), tools.find(command[0]), *command[1:]],
        cwd=folder,
        capture_output=True,
        text=True,
    )


def yosys(script: str, folder: Path) -> None:
    (folder / "script.ys").write_text(script)
    done = run(["yosys", "-q", "script.ys"], folder, 1200)
    if done.returncode:
        raise InputError(f"Yosys failed in {folder}: {done.stderr.strip()[-600:]}")
