"""The package as pip installs it: outside the checkout, with a space in every path.

pip fetches the dependencies, so this needs a package index.
"""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHORT = ("--set", "nic.preset=tiny", "--set", "nic.rtl_hosts=[0]")


def call(*command, cwd, **environment):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=clean | environment, capture_output=True, text=True, timeout=1200
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A repository of the working tree's files, and an environment with the wheel built from it."""
    home = tmp_path_factory.mktemp("home").resolve() / "my work"
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    for name in (*wheel["targets"]["wheel"]["packages"], "examples"):
        shutil.copytree(ROOT / name, home / "repo" / name, ignore=shutil.ignore_patterns("__pyc*"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, home / "repo")
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.org")
    for arguments in (("init",), ("add", "."), (*author, "commit", "--no-gpg-sign", "-m", "Copy")):
        call("git", *arguments, cwd=home / "repo")
    call(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "repo", cwd=home)
    call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=home)
    pip(home, "install", "--no-compile", *(home / "dist").glob("*.whl"))
    return home


def pip(home, *arguments):
    call(sys.executable, "-m", "pip", "--python", home / "env/bin/python", *arguments, cwd=home)


def bare(home, program, *arguments):
    """With nothing on the PATH but the new environment."""
    return call(home / "env/bin" / program, *arguments, cwd=home, PATH=str(home / "env/bin"))


def test_the_wheel_needs_no_outside_tool_for_verilog_run_diff_and_the_examples(home):
    assert {tool["status"] for tool in json.loads(bare(home, "mrc", "doctor", "--json"))} == {
        "missing"
    }
    bare(home, "mrc", "verilog", "--preset", "tiny", "--set", "planes=1", "--out", "my verilog")
    text = (home / "my verilog/mrc_nic.v").read_text()
    assert "module mrc_nic(" in text and "m_axis_tx0_tdata" in text
    assert "m_axis_tx1_tdata" not in text and (home / "my verilog/mrc_nic_regs.h").exists()
    assert json.loads(bare(home, "mrc", "run", "latency", "--json", "--out", "my run"))["ok"]
    trace = ROOT / "sim/tests/data/released/host0.trace.jsonl"
    assert "0 mismatches" in bare(home, "mrc", "diff", trace)
    bare(home, "mrc", "examples", "first_write")
    assert "equal: True" in bare(home, "python", "first_write.py")


def test_the_wheel_cosimulates_with_a_simulator_on_the_path(home):
    """Icarus, because Verilator would compile the whole bench again for this environment."""
    (home / "my temp").mkdir(exist_ok=True)
    command = (home / "env/bin/mrc", "cosim", "latency", *SHORT, "--sim", "icarus", "--json")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    printed = call(*command, "--out", "my cosim", cwd=home, PATH=path, TMPDIR=str(home / "my temp"))
    assert json.loads(printed)["ok"] and json.loads(printed)["events_checked"] > 10


def test_a_git_url_installs_the_same(home):
    listed = bare(home, "mrc", "examples")
    url = "git+" + (home / "repo").as_uri()
    pip(home, "install", "--no-compile", "--no-deps", "--force-reinstall", url)
    [origin] = (home / "env").glob("lib/*/site-packages/mrc_nic-*/direct_url.json")
    assert json.loads(origin.read_text())["vcs_info"]["vcs"] == "git"
    assert bare(home, "mrc", "examples") == listed
    assert "SUCCESS" in bare(home, "mrc", "run", "latency")
