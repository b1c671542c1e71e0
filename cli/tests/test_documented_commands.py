"""The commands that the manual shows.

Those of the pages in RUN are run, in order, but for `make` and `pip`: CI itself runs those
targets, and test_installation.py installs. The other pages have large presets, synthesis or the
reader's own files, so their commands are only checked: `mrc` for valid options and values, and
`make` and `python` for a target or script that exists.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from mrc_cli.main import app

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
RUN = ["README.md", "docs/mrc.md", "docs/scenarios.md", "docs/verbs.md"]
# test_bench_as_library.py copies and runs this page's examples, and looks at what they print.
RUN_ELSEWHERE = ["docs/library.md"]


def commands(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.S | re.M)
    return [line for block in blocks for line in block.replace("\\\n", " ").splitlines() if line]


def run_page(name, folder, **environment):
    """What each command printed. One that is meant to fail says `exits with 1`."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    printed = []
    for line in commands(ROOT / name):
        if not line.startswith(("make ", "pip ")):
            done = subprocess.run(
                ["sh", "-c", line],
                cwd=folder,
                env=os.environ | {"PATH": path} | environment,
                capture_output=True,
                text=True,
                timeout=900,
            )
            assert done.returncode == ("exits with 1" in line), line + done.stdout + done.stderr
            printed.append(done.stdout)
    return printed


@pytest.mark.parametrize("page", RUN)
def test_a_pages_commands_run(page, tmp_path):
    assert run_page(page, tmp_path) and any(tmp_path.iterdir())


def test_the_tutorial_finds_its_bug(tmp_path):
    rtl = shutil.copytree(ROOT / "rtl/mrc_rtl", tmp_path / "rtl/mrc_rtl").parent
    path = os.pathsep.join(filter(None, [str(rtl), os.environ.get("PYTHONPATH")]))
    good, _, bug, diff, _, mended = run_page("docs/tutorial.md", tmp_path, PYTHONPATH=path)
    assert " 0 mismatches" in good and " 1 mismatch" in bug and " 0 mismatches" in mended
    assert "responder state max_rcv" in diff
    model, found = (int(re.search(rf"{who}: +(\d+)", diff)[1]) for who in ("model", "RTL"))
    assert found < model
    assert (tmp_path / "out/bug/waves.fst").stat().st_size > 10_000


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if commands(page) and page.relative_to(ROOT).as_posix() not in RUN_ELSEWHERE
    ],
    ids=lambda page: page.stem,
)
def test_every_command_is_well_formed(page):
    group = typer.main.get_command(app)
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for line in commands(page):
        for stage in re.split(r" \| | && ", line):
            program, *words = shlex.split(stage.partition(" > ")[0], comments=True) or [""]
            if program == "mrc":
                group.commands[words[0]].make_context(words[0], words[1:])
            elif program == "make":
                assert words[0] in targets, line
            elif program == "python" and "/" in words[0]:
                assert (ROOT / words[0]).is_file(), line
