"""Finding the simulators."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from mrc_sim.errors import InputError

# Per simulator: the command that prints its version, the oldest that works, other programs needed.
_SIMULATORS = {
    "verilator": (("verilator", "--version"), (5, 36), "5.036", ("make",)),
    "icarus": (("iverilog", "-V"), (12, 0), "12", ("vvp",)),
}
_ADVICE = "conda-forge has it: see `mrc doctor`"


class TooOld(InputError):
    """A simulator is there, but cocotb cannot work with that version."""


@cache
def require(simulator: str) -> str:
    """Put the simulator on the PATH, and return its version line."""
    command, oldest, oldest_name, helpers = _SIMULATORS[simulator]
    beside_python = str(Path(sys.executable).parent)
    path = os.environ.get("PATH", os.defpath).split(os.pathsep)
    if beside_python not in path and shutil.which(command[0], path=beside_python):
        # First, because the simulator must also find the compiler that it was installed with.
        path.insert(0, beside_python)
    os.environ["PATH"] = os.pathsep.join(path)
    # cocotb's runner lets these overrule its arguments, and a cached build would not match its key.
    for name in ("WAVES", "GUI"):
        os.environ.pop(name, None)

    for program in (command[0], *helpers):
        if not shutil.which(program):
            raise InputError(f"{program} is not installed or not on the PATH; {_ADVICE}")
    try:
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise InputError(f"{command[0]} does not start: {error.strerror}") from None
    line = (answer.stdout + answer.stderr).strip().partition("\n")[0]
    version = re.search(r"(\d+)\.(\d+)", line)
    if answer.returncode or not version:
        raise InputError(f"{' '.join(command)} failed: {line}")
    if (int(version[1]), int(version[2])) < oldest:
        raise TooOld(
            f"{command[0]} {version[0]} is too old: {oldest_name} or later is needed; {_ADVICE}"
        )
    return line
