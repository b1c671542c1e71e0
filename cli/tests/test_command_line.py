"""The `mrc` command, run as a user runs it."""

import json
import os
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from mrc_cli.main import app

FLOW = '[nic]\npreset = "tiny"\n[[flow]]\nsrc = 0\ndst = 1\nbytes = 5000\n'
COMMAND = [sys.executable, "-m", "mrc_cli"]
# The same, with no need to simulate for five seconds before the first line of progress.
EAGER = "from mrc_cli import display, main; display._PLAIN_EVERY_S = 1; main.main()"


@pytest.fixture
def mrc(tmp_path):
    """Run in a new folder that holds `s.toml`. The simulators are not put on the PATH."""

    def mrc(*arguments, scenario=FLOW, **environment):
        (tmp_path / "s.toml").write_text(scenario)
        done = subprocess.run(
            [*COMMAND, *arguments],
            cwd=tmp_path,
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return mrc


def test_run_prints_a_summary_and_takes_no_path_for_markup(mrc, tmp_path):
    done = mrc("run", "s.toml", "--pcap", "--out", "[red]:smile:")
    assert done.returncode == 0 and "SUCCESS" in done.stdout and "[red]:smile:" in done.stdout
    assert sorted(os.listdir(tmp_path / "[red]:smile:")) == [
        "report.html",
        "result.json",
        "wire.pcapng",
    ]


def test_a_failed_flow_is_status_1(mrc):
    done = mrc("run", "s.toml", scenario=FLOW + "[fabric]\nloss = 1")
    assert done.returncode == 1 and "RETRY_EXC_ERR" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "none.toml"], "cannot read scenario none.toml"),
        (["run", "s.toml", "--check"], "needs --engine rtl"),
        (["run", "s.toml", "--out", "s.toml"], "not a folder"),
        (["run", "s.toml", "--out", "s.toml/below"], "cannot write to s.toml/below"),
        (["cosim", "--verilog", "none.v"], "cannot read none.v"),
        (["cosim", "--stalls", "2"], "from 0 to 1"),
        (["diff", "none.jsonl"], "none.jsonl"),
        (["diff", "s.toml"], "line 1"),
        (["verilog", "--preset", "huge"], "choose from"),
        (["verilog", "--preset", "TINY", "--set", "plane=2"], "the nearest is 'planes'"),
        (["verilog", "--set", "planes"], "NAME=VALUE"),
        (["run", "latncy"], "the nearest is 'latency'"),
        (["run", "first_write"], "is a script"),
        (["examples", "../README"], "no example is called"),
        (["run", "latency", "--set", "fabric.los=1"], "with --set: fabric.los: unknown key"),
        (["run", "latency", "--set", "fault.at_us=1"], "has no table fault"),
        (["cosim", "--set", "seed"], "KEY=VALUE"),
    ],
)
def test_bad_input_is_status_2_and_one_line(tmp_path, monkeypatch, arguments, message):
    """In this process, since starting Python would take far longer than the refusal."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.toml").write_text(FLOW)
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == 2 and message in done.stderr and done.stderr.count("\n") == 1


def test_a_simulator_that_is_too_old_is_named(mrc, tmp_path):
    old = tmp_path / "verilator"
    old.write_text("#!/bin/sh\necho Verilator 5.006 2023-01-22\n")
    old.chmod(0o755)
    path = [str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]]
    done = mrc("cosim", PATH=os.pathsep.join(path))
    assert done.returncode == 2 and "5.006 is too old" in done.stderr


def test_the_default_cosimulation_leaves_traces_that_diff_accepts(mrc, tmp_path):
    elsewhere = os.environ["PATH"].replace(os.path.dirname(sys.executable) + os.pathsep, "")
    done = mrc("cosim", PATH=elsewhere)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "out/cosim/result.json").read_text())
    assert result["ok"] and result["fabric"]["dropped"] and not result["mismatches"]
    checked = [mrc("diff", f"out/cosim/host{host}.trace.jsonl") for host in (0, 1)]
    assert [done.returncode for done in checked] == [0, 0]
    events = sum(int(done.stdout.split()[1].replace(",", "")) for done in checked)
    assert events == result["events_checked"] > 1000


def test_the_rtl_engine_moves_every_pin_in_the_same_cycle_as_cocotb(mrc, tmp_path):
    scenario = FLOW + "count = 8\nsrc_offset = 5\n[fabric]\nloss = 0.1\njitter_ns = 500"
    assert mrc("cosim", "s.toml", scenario=scenario).returncode == 0
    done = mrc("run", "s.toml", "--engine", "rtl", scenario=scenario)
    assert done.returncode == 0 and "not checked in lockstep" in done.stdout
    for name in ("host0.trace.jsonl", "host1.trace.jsonl"):
        slow, fast = ((tmp_path / "out" / run / name).read_text() for run in ("cosim", "run"))
        # After the traffic, the two wait for different times before they read the counters.
        end = slow.rindex('"kind":"tx"')
        assert end > 50_000 and slow[:end].splitlines() == fast[:end].splitlines()


@pytest.mark.parametrize("command", ["run", "cosim"])
def test_a_long_run_shows_progress_and_stops_cleanly_on_ctrl_c(tmp_path, command):
    (tmp_path / "s.toml").write_text(FLOW + "count = 100_000_000")
    with subprocess.Popen(
        [sys.executable, "-c", EAGER, command, "s.toml", "--out", "o"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts background jobs with SIGINT ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        assert any("us simulated" in line for line in process.stderr)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(30) == 130 and process.stderr.read().endswith("mrc: interrupted\n")
    assert not list((tmp_path / "o").glob("result*")) + list((tmp_path / "o").glob("wire*"))
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_a_name_that_the_terminal_cannot_encode_is_escaped(tmp_path):
    job = '[[job]]\nname = "\u68af"\nkind = "incast"\nhosts = 2\nbytes = 3000\n'
    (tmp_path / "s.toml").write_text(job, encoding="utf-8")
    command = [sys.executable, "-m", "mrc_cli", "run", "s.toml"]
    latin = os.environ | {"PYTHONIOENCODING": "latin-1"}
    done = subprocess.run(command, cwd=tmp_path, env=latin, capture_output=True)
    assert done.returncode == 0 and b"job \\u68af: SUCCESS" in done.stdout
