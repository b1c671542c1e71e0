"""The C library."""

from __future__ import annotations

import shlex
from pathlib import Path

from mrc_cli.common import AsJson, Out, one_message, print_json


def libmrc(out: Out = Path("out/libmrc"), as_json: AsJson = False) -> None:
    """Build lib_mrc.so, with its headers, a pkg-config file and two benchmarks."""
    with one_message():
        from mrc_cli.libmrc import Compiler, build
        from mrc_sim.outputs import make_folder

        compiler = Compiler.find()
        make_folder(out)
        files = build(out, compiler)
        if as_json:
            print_json({"compiler": compiler.command[0], "files": files})
            return
        print(*(f"Wrote {path}" for path in files), sep="\n")
        flags = f"$(pkg-config --cflags --libs {shlex.quote(str(out / 'mrc.pc'))})"
        print(f"Build a program with: {Path(compiler.command[0]).name} program.c {flags}")


COMMANDS = (libmrc,)
