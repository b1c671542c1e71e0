"""Building lib_mrc.so and its benchmarks from the C sources that come with the package."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from mrc_cli.common import shipped_folder
from mrc_driver.header import rings_header
from mrc_fpga import tools
from mrc_fpga.errors import InputError, ToolError

GET_COMPILER = "apt install gcc; or micromamba install -c conda-forge gcc"
GET_VERBS = "apt install libibverbs-dev; or micromamba install -c conda-forge rdma-core"
FLAGS = ("-std=c11", "-D_GNU_SOURCE", "-O2", "-g", "-Wall", "-Wextra", "-Werror", "-pthread")
LIBRARY = "lib_mrc.so"
_BENCHMARKS = ("write_bw", "write_lat")


def sources() -> Path:
    return shipped_folder("driver/libmrc", "mrc_nic_libmrc")


def find_compiler() -> list[str]:
    """$CC, or else the first that is there. conda-forge's Verilator brings the last."""
    if named := _words("CC"):
        if not shutil.which(named[0]):
            raise ToolError(f"CC names {named[0]}, which is not a program")
        return named
    for name in ("cc", "gcc", "clang", f"{platform.machine()}-conda-linux-gnu-cc"):
        with suppress(ToolError):
            return [tools.find(name)]
    raise ToolError(f"no C compiler is on the PATH; {GET_COMPILER}")


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise ToolError(f"cannot read {variable}: {error}") from None


@dataclass(frozen=True)
class Compiler:
    command: Sequence[str]
    verbs_flags: Sequence[str]
    """What lets it find rdma-core's headers."""

    @staticmethod
    def find(flags: Sequence[str] = ()) -> Compiler:
        """`flags` and $CFLAGS come after our own."""
        prefixes = (Path(prefix, "include") for prefix in (sys.prefix, sys.base_prefix))
        beside_python = [p for p in prefixes if (p / "infiniband/verbs.h").is_file()]
        verbs_flags = [f"-I{path}" for path in beside_python[:1] if path != Path("/usr/include")]
        return Compiler([*find_compiler(), *FLAGS, *_words("CFLAGS"), *flags], verbs_flags)

    def run(self, *arguments: str | Path, text: str = "") -> str:
        done = subprocess.run(
            [*self.command, *self.verbs_flags, *arguments],
            input=text,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode:
            said = done.stderr.strip()[:2000] or f"status {done.returncode}"
            raise ToolError(f"{self.command[0]} failed: {said}")
        return done.stdout

    def verbs_header(self) -> str:
        """The path of the one that it would use."""
        try:
            text = self.run("-E", "-x", "c", "-", text="#include <infiniband/verbs.h>\n")
        except ToolError as error:
            if "infiniband/verbs.h" not in str(error):
                raise
            text = ""
        if not (found := re.search(r'"(.*infiniband/verbs\.h)"', text)):
            raise ToolError(f"the header infiniband/verbs.h is not installed; {GET_VERBS}")
        return found[1]


def build(out: Path, compiler: Compiler) -> list[Path]:
    """Everything is built beside its place, and only then moved there. Gives the files."""
    home = out.resolve()
    if bad := re.search(r"[,:$\n]", str(home)):
        raise InputError(f"a library's search path cannot hold {bad[0]!r}, as {home} does")
    compiler.verbs_header()
    with tempfile.TemporaryDirectory(dir=out, prefix=".libmrc.") as temporary:
        draft, generated = Path(temporary, "out"), Path(temporary)
        shutil.copytree(sources() / "include", draft / "include", copy_function=shutil.copyfile)
        (generated / "mrc_rings.h").write_text(rings_header())
        (draft / "mrc.pc").write_text(_pkg_config(home, compiler.verbs_flags))
        _compile(compiler, generated, draft)
        names = sorted(path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
        for name in names:
            if (out / name).is_dir():
                raise InputError(f"cannot write {out / name}: it is a folder")
        (out / "include").mkdir(exist_ok=True)
        return [(draft / name).replace(out / name) for name in names]


def _compile(compiler: Compiler, generated: Path, out: Path) -> None:
    library, benchmark = sources() / "src", sources() / "benchmark"
    headers = f"-I{sources() / 'include'}"
    # Our own calls of ibv_ names must stay ours, even in a process with libibverbs.
    linking = ["-shared", "-fPIC", f"-Wl,-soname,{LIBRARY},-Bsymbolic-functions"]
    linking += ["-Xlinker", f"--version-script={library / 'exports.map'}"]
    files = sorted(library.glob("*.c"))
    compiler.run(headers, f"-I{generated}", *linking, *files, "-o", out / LIBRARY)
    shared = sorted(path for path in benchmark.glob("*.c") if path.stem not in _BENCHMARKS)
    for name in _BENCHMARKS:
        files = [benchmark / f"{name}.c", *shared, out / LIBRARY]
        compiler.run(headers, *files, "-lm", "-Wl,-rpath,$ORIGIN", "-o", out / f"mrc_{name}")


def _pkg_config(home: Path, verbs_flags: Sequence[str]) -> str:
    def escaped(*flags: str) -> str:
        return " ".join(re.sub(r"""([\s"'\\#])""", r"\\\1", flag) for flag in flags)

    return (
        "Name: mrc\n"
        "Description: OCP's MRC application interface, for the NICs of mrc serve\n"
        f"Version: {version('mrc-nic')}\n"
        f"Cflags: {escaped(f'-I{home}/include', *verbs_flags)}\n"
        f"Libs: {escaped(f'-L{home}', f'-Wl,-rpath,{home}', '-l_mrc')}\n"
    )
