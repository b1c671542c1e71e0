"""The package as pip installs it: outside the checkout, with a space in every path.

pip fetches the dependencies, so this needs a package index.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from c_programs import SWEEP, SWEEP_SIZES, benchmark, client_of, run
from served import served

from mrc_cli.libmrc import find_compiler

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
    for name in (
        *wheel["targets"]["wheel"]["packages"],
        *wheel["targets"]["wheel"]["force-include"],
    ):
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


@pytest.fixture(scope="module")
def outside(home):
    """The environment of a user with a C compiler, who has built the library from the wheel."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    run(home / "env/bin/mrc", "libmrc", "--out", home / "my lib", environment=environment)
    return environment


def served_programs(home, outside, *arguments):
    """Runs the sweep in C and in Python, each as two processes. Gives the server's result."""
    mrc = home / "env/bin/mrc"
    run(mrc, "examples", "two_processes", environment=outside, cwd=home)
    with served(*arguments, "--no-pcap", command=[mrc], env=outside) as server:
        client = client_of(server, outside)
        rows = benchmark(home / "my lib/mrc_write_bw", *SWEEP, environment=client, timeout=3600)
        assert [(row["#bytes"], row["#iterations"]) for row in rows] == [
            (size, 20) for size in SWEEP_SIZES
        ]
        script = (home / "env/bin/python", "two_processes.py", "20")
        printed = run(*script, environment=client, cwd=home, timeout=3600).stdout
        assert "420 writes of 1 byte to 1 MiB arrived with exact data" in printed
        return server.stop()


def test_the_wheel_serves_a_c_and_a_python_sweep(home, outside):
    assert served_programs(home, outside)["ok"]


@pytest.mark.long
def test_the_wheel_serves_both_sweeps_on_the_rtl_in_lockstep_with_loss(home, outside):
    result = served_programs(home, outside, "--engine=rtl", "--check", "--set=fabric.loss=0.01")
    assert result["ok"] and result["events_checked"] > 40_000 and result["fabric"]["dropped"] > 100


def test_the_c_example_builds_with_pkg_config_and_runs(home, outside):
    mrc = home / "env/bin/mrc"
    run(mrc, "examples", "first_write.c", environment=outside, cwd=home)
    ask = ("pkg-config", "--cflags", "--libs", "mrc")
    flags = run(*ask, environment=outside | {"PKG_CONFIG_PATH": str(home / "my lib")}).stdout
    build = (*find_compiler(), "-Wall", "-Wextra", "-Werror", "first_write.c", *shlex.split(flags))
    run(*build, "-o", "first_write", environment=outside, cwd=home)
    with served(command=[mrc], env=outside) as server:
        printed = run(home / "first_write", environment=client_of(server, outside)).stdout
    assert printed == 'success: mrc1\'s memory holds "Hello over MRC"\n'


def test_a_git_url_installs_the_same(home):
    listed = bare(home, "mrc", "examples")
    url = "git+" + (home / "repo").as_uri()
    pip(home, "install", "--no-compile", "--no-deps", "--force-reinstall", url)
    [origin] = (home / "env").glob("lib/*/site-packages/mrc_nic-*/direct_url.json")
    assert json.loads(origin.read_text())["vcs_info"]["vcs"] == "git"
    assert bare(home, "mrc", "examples") == listed
    assert "SUCCESS" in bare(home, "mrc", "run", "latency")
