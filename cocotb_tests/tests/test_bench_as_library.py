"""What a user builds on the bench and the RTL, each copied out of the checkout and run there."""

import re
import subprocess
import sys

import pytest


@pytest.fixture
def run(tmp_path):
    def python(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def run(example, *arguments):
        python("-m", "mrc_cli", "examples", example)
        return python(*arguments)

    return run


def test_a_users_own_test_runs_on_the_model_and_in_lockstep(run, tmp_path):
    assert "2 passed" in run("test_my_nic", "-m", "pytest", "test_my_nic.py", "--basetemp=temp")
    assert len((tmp_path / "test_my_nic.py").read_text().splitlines()) < 30
    assert list(tmp_path.glob("temp/*/host1.trace.jsonl"))


def test_link_partners_repair_what_a_users_design_and_a_hook_lose(run):
    printed = run("link_partner", "link_partner/run.py")
    marked, resent = map(int, re.search(r"(\d+) frames marked bad, (\d+) pack", printed).groups())
    assert "PASS=1" in printed and resent > marked >= 2


def test_a_block_runs_in_amaranths_simulator(run):
    assert run("amaranth_block", "amaranth_block.py").splitlines()[-3:] == [
        "103 NEW       cack_psn 100 bitmap 1101",
        "102 DUPLICATE cack_psn 100 bitmap 1101",
        "101 NEW       cack_psn 103 bitmap 1",
    ]
