"""Compiled simulations, kept by content in the user's cache."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from mrc_fpga.cache import cache_dir
from mrc_sim.errors import InputError
from mrc_sim.outputs import atomic


def folder_for(kind: str, *content: object) -> Path:
    digest = hashlib.sha256(repr(content).encode())
    return cache_dir() / "bench" / f"{kind}-{digest.hexdigest()[:24]}"


def make_once(product: Path, runtime: Path, compile_in: Callable[[Path], None]) -> None:
    """Have `product` compiled in a scratch folder, unless another process gets there first.

    `runtime` keeps Verilator's own library, which takes as long as a small NIC and never changes.
    """
    with FileLock(product.with_name("lock")):
        if not product.exists():
            # Verilator's makefiles refuse a folder with a space in its path.
            base = "/tmp" if re.search(r"\s", os.path.realpath(tempfile.gettempdir())) else None
            with tempfile.TemporaryDirectory("", "mrc-", base, ignore_cleanup_errors=True) as work:
                _borrow_runtime(runtime, Path(work))
                compile_in(Path(work))
                _keep_runtime(runtime, Path(work))
                _install(Path(work, product.name), product)


def failure(verilog: Path, work: Path, log: Path) -> InputError:
    """The first error in the log of a failed build."""
    lines = log.read_text(errors="replace").splitlines() or ["no output"]
    first = next((line for line in lines if re.search("error|not found", line, re.I)), lines[-1])
    first = first.replace(str(work / "mrc_nic.v"), str(verilog)).replace(f"{work}/", "")
    return InputError(f"{verilog} does not compile: {first} (see {log})")


def _borrow_runtime(runtime: Path, work: Path) -> None:
    # Dated after the makefile that Verilator is about to write, so that make leaves it alone.
    tomorrow = time.time() + 86_400
    for kept in runtime.glob("*.o"):
        os.utime(shutil.copy(kept, work), (tomorrow, tomorrow))


def _keep_runtime(runtime: Path, work: Path) -> None:
    for made in work.glob("verilated*.o"):
        if not (runtime / made.name).exists():
            runtime.mkdir(exist_ok=True)
            _install(made, runtime / made.name)


def _install(made: Path, kept: Path) -> None:
    """The cache trusts any file that has its name, so it gets that only when it is on the disk."""
    with atomic(kept) as file, made.open("rb") as source:
        shutil.copyfileobj(source, file)
        file.flush()
        os.fchmod(file.fileno(), made.stat().st_mode)
        os.fsync(file.fileno())
