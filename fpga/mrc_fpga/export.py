"""The NIC as Verilog. Amaranth is imported only when there is something to elaborate."""

from __future__ import annotations

import hashlib
import re
from importlib import metadata, util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from mrc_driver.config import NicConfig
from mrc_fpga.cache import cache_dir, write_atomically
from mrc_fpga.errors import InputError
from mrc_fpga.modules import TOP

if TYPE_CHECKING:
    from amaranth.lib import wiring

__all__ = ["TOP", "cached_verilog", "convert", "export", "verilog"]

_SOURCE_PACKAGES = ("mrc_driver", "mrc_fpga", "mrc_rtl")


def convert(component: wiring.Component[Any], name: str) -> str:
    """Any component as a Verilog module `name`, followed by its submodules `name_...`.

    A nested port is named by its path, joined by two underscores. A memory that starts as
    zero does so only in simulation.
    """
    from mrc_fpga.emitter.design import Written

    return Written(component, name).text


def verilog(
    config: NicConfig, prefix: str = "", *, ultra_ram: bool = False, proved: bool = False
) -> str:
    """The text of `mrc_nic.v`, the same on every run and machine.

    With `proved`, it raises `NotEquivalent` unless the text has the logic of Amaranth's netlist.
    """
    from mrc_fpga.emitter.design import Written
    from mrc_fpga.proof.prove import prove
    from mrc_rtl.nic import MrcNic

    top = top_name(prefix)
    written = Written(MrcNic(config), top, ultra_ram=ultra_ram)
    if proved:
        prove(written)
    return written.text


def top_name(prefix: str) -> str:
    if not re.fullmatch(r"([A-Za-z_]\w{0,63})?", prefix, re.ASCII):
        raise InputError(
            "the prefix must be at most 64 letters, digits and underscores,"
            f" and must not start with a digit, unlike {prefix!r}"
        )
    return prefix + TOP


def export(config: NicConfig, out_dir: Path, prefix: str = "") -> list[Path]:
    """Write every file. Returns the paths of the Verilog, the C header, the core and the page."""
    top_name(prefix)
    # First, so that a folder that cannot be made fails before the slow part.
    out_dir.mkdir(parents=True, exist_ok=True)
    return write_files(config, verilog(config, prefix), out_dir, prefix)[:4]


def write_files(config: NicConfig, text: str, out_dir: Path, prefix: str = "") -> list[Path]:
    """Write the Verilog `text` and all that goes with it, and return every path."""
    from mrc_driver.header import c_header
    from mrc_fpga import handover, systemrdl

    top = top_name(prefix)
    files = {
        out_dir / f"{TOP}.v": text,
        out_dir / f"{TOP}_regs.h": c_header(config),
        out_dir / f"{TOP}.core": handover.fusesoc_core(config, top),
        out_dir / f"{TOP}.md": handover.page(config, top),
        out_dir / f"{TOP}.sdc": handover.constraints(config, top),
        out_dir / f"{TOP}.rdl": systemrdl.description(top),
    }
    write_atomically(files)
    return list(files)


def cached_verilog(config: NicConfig, *, ultra_ram: bool = False) -> Path:
    """The path of `mrc_nic.v` in the user's cache, exported now unless it is already there.

    A second process waits for the first one's export.
    """
    path = cache_dir() / "verilog" / _cache_key(config, ultra_ram) / f"{TOP}.v"
    if not path.is_file():
        with FileLock(path.with_name("lock")):
            if not path.is_file():
                write_atomically({path: verilog(config, ultra_ram=ultra_ram)})
    return path


def _cache_key(*choices: object) -> str:
    digest = hashlib.sha256(repr((choices, metadata.version("amaranth"))).encode())
    for folder in _source_folders():
        for source in sorted(folder.rglob("*.py")):
            digest.update(source.relative_to(folder.parent).as_posix().encode())
            digest.update(hashlib.sha256(source.read_bytes()).digest())
    return digest.hexdigest()[:24]


def _source_folders() -> list[Path]:
    """Found without importing the packages."""
    specs = (util.find_spec(package) for package in _SOURCE_PACKAGES)
    return [Path(spec.origin).parent for spec in specs if spec and spec.origin]
