"""`[expect]` decides the exit status of `run`, `cosim` and `sweep`."""

import json
import subprocess
import sys

import pytest

SCENARIO = """
nic.preset = "tiny"
fabric.loss = 0.1
flow = [{ src = 0, dst = 1, bytes = 60000 }, { src = 1, dst = 0, bytes = 100 }]

[expect]
min_goodput_gbps = 0.001
max_finish_us = 5000
max_retransmits = 100
"""


@pytest.fixture
def mrc(tmp_path):
    def mrc(verb, *more):
        (tmp_path / "s.toml").write_text(SCENARIO)
        command = [sys.executable, "-m", "mrc_cli", verb, "s.toml", "--out", ".", *more]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return mrc


@pytest.mark.parametrize(
    ("key", "limit", "where"),
    [
        ("min_goodput_gbps", 1, "flow 1 > 0"),
        ("min_steady_gbps", 1, "flow 1 > 0"),
        ("max_finish_us", 30, "flow 0 > 1"),
        ("max_retransmits", 0, "flow 0 > 1"),
        ("max_total_retransmits", 0, "all flows"),
    ],
)
def test_the_worst_flow_decides(mrc, tmp_path, key, limit, where):
    done = mrc("run", "--set", f"expect.{key}={limit}")
    result = json.loads((tmp_path / "result.json").read_text())
    assert [(e["key"], e["where"]) for e in result["expect"] if not e["met"]] == [(key, where)]
    assert done.returncode == 1 and not result["ok"] and not result["errors"]
    assert f"expect.{key} = {limit} was missed" in done.stdout


@pytest.mark.parametrize("verb", ["run", "cosim"])
def test_a_miss_alone_is_status_1(mrc, verb):
    assert mrc(verb).returncode == 0
    assert mrc(verb, "--set", "expect.max_finish_us=1").returncode == 1
    assert mrc(verb, "--set", "expect.max_finish_us=1", "--set", "expect={}").returncode == 0


def test_a_sweep_marks_the_points_that_miss(mrc):
    done = mrc("sweep", "--set", "expect.max_finish_us=1,5000", "--jobs", "1", "--json")
    missed, met = json.loads(done.stdout)["points"]
    assert done.returncode == 1 and (missed["status"], met["status"]) == ("MISSED", "SUCCESS")
    assert "max_finish_us = 1 was missed" in missed["error"] and missed["goodput_gbps"] > 0


def test_a_parameter_of_the_nic_can_be_set(mrc):
    assert mrc("run", "--set", "nic.parameters.mpr=4096", "--set", "nic.mpr=4096").returncode == 0
    assert "mpr must be a power of two" in mrc("run", "--set", "nic.parameters.mpr=5").stderr
    assert "choose from planes, " in mrc("run", "--set", "nic.parameters.zebra=5").stderr
