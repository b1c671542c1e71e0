"""A user's own Verilog bench, with the trace monitor and no cocotb; and traces against traces."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from mrc_driver import PRESETS, preset
from mrc_fpga import tools
from mrc_fpga.export import cached_verilog
from mrc_sim.lockstep.monitor import monitor_verilog

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_bench"


def run(folder, *command):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def mrc(folder, *arguments):
    return run(folder, sys.executable, "-m", "mrc_cli", *arguments)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tools.require("icarus")
    folder = tmp_path_factory.mktemp("own_bench")
    nic = cached_verilog(replace(preset("tiny"), trace=True))
    sources = (EXAMPLE / "bench.v", nic, "mrc_trace_monitor.v")
    for command in (
        (sys.executable, "-m", "mrc_cli", "monitor", "--preset", "tiny", "--out", "."),
        (sys.executable, EXAMPLE / "stimulus.py"),
        ("iverilog", "-g2012", "-o", "bench", *sources),
        ("vvp", "-n", "bench"),
    ):
        done = run(folder, *command)
        assert done.returncode == 0 and not done.stderr, done.stdout + done.stderr
    return folder


@pytest.fixture
def records(folder):
    return [json.loads(line) for line in (folder / "trace.jsonl").read_text().splitlines()]


def save(folder, records):
    (folder / "other.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "other.jsonl"


def test_the_monitors_trace_passes_diff(folder, records):
    done = mrc(folder, "diff", "trace.jsonl")
    assert done.stdout == f"OK: {len(records) - 1:,} events checked, 0 mismatches\n", done.stderr
    kinds = Counter(record.get("kind") for record in records)
    assert kinds["ring_write"] == 4 and kinds["dma_write"] >= 6 and kinds["reg_read"] == 1
    assert kinds["tx"] == kinds["rx"] > 7 and records[-1]["drained"] == 1


@pytest.mark.parametrize("name", PRESETS)
def test_the_monitor_is_verilog_2005_for_every_preset(tmp_path, name):
    tools.require("icarus")
    (tmp_path / "monitor.v").write_text(monitor_verilog(preset(name)))
    done = run(tmp_path, "iverilog", "-g2005", "-t", "null", "monitor.v")
    assert (done.returncode, done.stderr) == (0, "")


def test_two_traces_are_compared_to_their_first_difference(folder, records):
    assert mrc(folder, "diff", "trace.jsonl", save(folder, records)).returncode == 0
    line, record = [(n, r) for n, r in enumerate(records, 1) if r.get("kind") == "dma_write"][2]
    record["addr"] += 1
    done = mrc(folder, "diff", "trace.jsonl", save(folder, records))
    assert done.returncode == 1
    assert f"differ in addr at cycle {record['cycle']} (lines {line} and {line})" in done.stdout
    assert f"other.jsonl: {record['addr']}" in done.stdout


def test_cycles_and_parameters_of_two_traces(folder, records):
    for record in records[1:]:
        record["cycle"] += 3
    other = save(folder, records)
    assert "differ in cycle" in mrc(folder, "diff", "trace.jsonl", other).stdout
    assert mrc(folder, "diff", "trace.jsonl", other, "--ignore-cycles").returncode == 0
    cut = mrc(folder, "diff", "trace.jsonl", save(folder, records[:-1]), "--ignore-cycles")
    assert cut.returncode == 2 and "cut short" in cut.stderr
    records[0]["config"]["qps"] = 32
    assert "qps of their config" in mrc(folder, "diff", "trace.jsonl", save(folder, records)).stdout
