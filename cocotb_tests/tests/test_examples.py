"""The examples that are short enough to run here. `make targets` runs the others."""

import subprocess
import sys
from pathlib import Path

import pytest

from mrc_sim.lockstep import Mismatch, check_file
from mrc_sim.scenario import load_scenario

ROOT = Path(__file__).parents[2]


def python(script, *arguments):
    done = subprocess.run(
        [sys.executable, ROOT / script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda p: p.stem)
def test_every_scenario_loads(path):
    assert load_scenario(path).flow_hosts


@pytest.mark.parametrize("script", ["targets", "fpga", "experiments", "speed"])
def test_every_benchmark_starts(script):
    assert "usage:" in python(f"benchmarks/{script}.py", "--help")


def test_the_tiny_scenarios_meet_their_targets_on_the_rtl(tmp_path):
    assert "`blackout`" in python("benchmarks/targets.py", "--out", tmp_path, "hostile", "blackout")


@pytest.mark.long
def test_the_model_alone_meets_the_targets(tmp_path):
    assert "`t1_slow`" in python("benchmarks/targets.py", "--golden", "--out", tmp_path)


def test_a_users_congestion_control_runs_in_lockstep(tmp_path):
    assert " 0 mismatches" in python("examples/custom_cc/run.py", tmp_path, "icarus")
    with pytest.raises(Mismatch):  # so it was not NSCC that ran
        check_file(tmp_path / "host0.trace.jsonl")
