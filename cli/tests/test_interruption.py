"""Commands that are stopped, and runs that share the cache."""

import os
import re
import resource
import signal
import subprocess
import sys
import time

import pytest

FLOW = '[nic]\npreset = "tiny"\n[[flow]]\nsrc = 0\ndst = 1\nbytes = 5000\ncount = 100_000_000\n'
# Stands for a compiler: it writes half of its product, and the rest once `go` exists.
BUILD = """
import os, pathlib, time
from mrc_sim.engines import builds

def compile_in(work):
    with open("compiles", "a") as log, (work / "model").open("w", 1) as model:
        print(os.getpid(), file=log, flush=True)
        model.write("first half\\n")
        while not os.path.exists("go"):
            time.sleep(0.01)
        model.write("second half\\n")

product = builds.folder_for("test", 1) / "model"
builds.make_once(product, builds.folder_for("runtime", 1), compile_in)
print(product.read_text(), end="")
"""


def start(folder, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with some signals ignored, and children inherit that.
        preexec_fn=lambda: [signal.signal(n, signal.SIG_DFL) for n in (1, 2, 15)],
    )


def wait_for(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.stderr.read()
        time.sleep(0.02)


def building(folder):
    return start(folder, "-c", BUILD, XDG_CACHE_HOME=str(folder / "cache"), TMPDIR=str(folder))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["int", "kill"])
def test_a_build_that_is_stopped_leaves_the_cache_sound(tmp_path, number):
    with building(tmp_path) as stopped:
        wait_for((tmp_path / "compiles").exists, stopped)
        stopped.send_signal(number)
    assert not list((tmp_path / "cache").rglob("model"))
    (tmp_path / "go").touch()
    assert building(tmp_path).communicate(timeout=60)[0] == "first half\nsecond half\n"


def test_runs_at_once_compile_once_and_each_gets_the_whole_model(tmp_path):
    runs = [building(tmp_path) for _ in range(3)]
    wait_for((tmp_path / "compiles").exists, runs[0])
    time.sleep(1)
    (tmp_path / "go").touch()
    assert [run.communicate(timeout=60)[0] for run in runs] == ["first half\nsecond half\n"] * 3
    assert len((tmp_path / "compiles").read_text().split()) == 1


@pytest.mark.parametrize(
    ("command", "number"),
    [
        (["run", "--pcap"], signal.SIGTERM),
        (["run", "--pcap"], signal.SIGHUP),
        (["run", "--pcap"], signal.SIGKILL),
        (["run", "--pcap", "--engine", "rtl"], signal.SIGTERM),
        (["cosim"], signal.SIGTERM),
    ],
    ids=lambda value: getattr(value, "name", None) or "-".join(value),
)
def test_a_run_that_is_stopped_leaves_no_half_result(tmp_path, command, number):
    (tmp_path / "s.toml").write_text(FLOW)
    out = tmp_path / "o"
    with start(tmp_path, "-m", "mrc_cli", *command, "s.toml", "--out", "o") as run:
        wait_for(lambda: any(path.stat().st_size > 1e5 for path in out.glob("wire*")), run)
        run.send_signal(number)
        errors = run.communicate(timeout=60)[1]
    left = {path.name for path in out.iterdir()}
    assert not left & {"result.json", "report.html", "wire.pcapng"}
    if number != signal.SIGKILL:
        assert run.returncode == 130 and errors.endswith("mrc: interrupted\n")
        assert not [name for name in left if "partial" in name]
    assert not list(out.glob("host*.jsonl"))

    (tmp_path / "s.toml").write_text(FLOW.replace("100_000_000", "1"))
    start(tmp_path, "-m", "mrc_cli", "run", "s.toml", "--out", "o").communicate(timeout=60)
    assert sorted(os.listdir(out)) == ["report.html", "result.json"]


def test_an_export_that_is_stopped_leaves_nothing(tmp_path):
    with start(tmp_path, "-m", "mrc_cli", "verilog", "--out", "o") as run:
        assert run.stderr.readline() == "Exporting\n"
        time.sleep(0.5)
        run.terminate()
        assert run.wait(60) == 130 and run.stderr.read() == "mrc: interrupted\n"
    assert os.listdir(tmp_path / "o") == []


@pytest.mark.parametrize(
    "command",
    [
        "run s.toml",
        "run s.toml --pcap",
        "run s.toml --engine rtl --check",
        "cosim s.toml",
        "sweep s.toml",
        "verilog --preset tiny",
        "monitor --preset tiny",
        "dissector",
        "examples conform",
    ],
)
def test_a_write_that_fails_names_its_file_and_leaves_no_half_of_it(tmp_path, command):
    (tmp_path / "s.toml").write_text(FLOW.replace("100_000_000", "40"))
    mrc = [sys.executable, "-m", "mrc_cli", *command.split(), "--out"]
    subprocess.run([*mrc, "whole"], cwd=tmp_path, check=True)  # which also fills the cache
    most = 100_000 if "s.toml" in command else 4000
    failed = subprocess.run(
        [*mrc, "o"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most, most)),
    )
    assert failed.returncode in (1, 2) and "Traceback" not in failed.stderr, failed.stderr
    assert re.search(r"mrc: .*\bo/\S+: File too large\n$", failed.stderr), failed.stderr
    left = [path for path in (tmp_path / "o").rglob("*") if path.is_file()]
    assert not [p for p in left if p.stat().st_size == most or re.search("partial|trace", p.name)]
