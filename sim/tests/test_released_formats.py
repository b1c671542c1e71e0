"""Files that earlier releases read and wrote. They are never made again: users have their like."""

import json
import lzma
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from mrc_sim.lockstep import check_file
from mrc_sim.runner import simulate
from mrc_sim.scenario import load_scenario

RELEASED = Path(__file__).parent / "data" / "released"


def missing(old, new, where=""):
    """The keys of `old` that `new` lacks, or has with another type."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [p for k, v in old.items() for p in missing(v, new.get(k), f"{where}.{k}")]
    if isinstance(old, list) and isinstance(new, list):
        return missing(old[0], new[0] if new else None, f"{where}[0]") if old else []
    numbers = {type(old), type(new)} <= {int, float}
    return [] if numbers or type(old) is type(new) else [where]


def test_the_scenario_keeps_every_value():
    written = tomllib.loads((RELEASED / "scenario.toml").read_text())
    loaded = load_scenario(RELEASED / "scenario.toml")
    assert loaded.model_dump(mode="json", exclude_unset=True) == written


def test_a_new_result_has_every_key_of_version_1(tmp_path):
    simulate(load_scenario(RELEASED / "scenario.toml"), tmp_path)
    old, new = (json.loads((at / "result.json").read_text()) for at in (RELEASED, tmp_path))
    assert missing(old, new) == []
    assert (new["version"], new["ok"]) == (old["version"], old["ok"]) == (1, True)


def test_diff_accepts_the_trace():
    command = [sys.executable, "-m", "mrc_cli", "diff", RELEASED / "host0.trace.jsonl"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "OK: 522 events checked, 0 mismatches\n")


@pytest.mark.parametrize(
    ("name", "events"),
    [
        ("loss", 597),
        ("faults", 664),
        ("blackout", 664),
        ("immediates", 748),
        ("trimming_receiver", 2211),
        ("trimming_sender", 547),
        ("revision2", 541),
    ],
)
def test_traces_of_earlier_revisions_pass(name, events, tmp_path):
    trace = tmp_path / "trace.jsonl"
    trace.write_bytes(lzma.decompress((RELEASED / f"{name}.trace.jsonl.xz").read_bytes()))
    assert check_file(trace) == events
