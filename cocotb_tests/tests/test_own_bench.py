"""A user's own Verilog bench, with the trace monitor and no cocotb; and traces against traces."""

import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import pytest

from mrc_driver import PRESETS, preset
from mrc_fpga import tools
from mrc_fpga.export import cached_verilog
from mrc_sim.lockstep.monitor import monitor_verilog
from mrc_sim.lockstep.pins import BUSES

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_bench"
MONITOR = "mrc_trace_monitor.v"
FIRST_PAYLOAD = 0x8005


def run(folder, *command):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)


def mrc(folder, *arguments):
    return run(folder, sys.executable, "-m", "mrc_cli", *arguments)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tools.require("icarus")
    folder = tmp_path_factory.mktemp("own_bench")
    nic = cached_verilog(replace(preset("tiny"), trace=True))
    sources = (MONITOR, nic, EXAMPLE / "bench.v")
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
    assert all(r["offered"] < r["cycle"] for r in records if r.get("kind") in BUSES)
    assert kinds["tx"] == kinds["rx"] > 7 and records[-1]["drained"] == 1


@pytest.mark.parametrize("name", PRESETS)
def test_the_monitor_is_clean_verilog_2005_for_every_preset(tmp_path, name):
    tools.require("icarus")
    tools.require("verilator")
    (tmp_path / "strict.v").write_text("`default_nettype none\n")
    (tmp_path / MONITOR).write_text(monitor_verilog(preset(name)))
    for lint in (("iverilog", "-g2005", "-t", "null"), ("verilator", "--lint-only", "-Wall")):
        done = run(tmp_path, *lint, "strict.v", MONITOR)
        assert (done.returncode, done.stderr) == (0, "")


def rerun(folder, tmp_path, unknown_at):
    """The bench again, with one byte of its memory unknown."""
    for name in ("bench", "registers.hex"):
        shutil.copy(folder / name, tmp_path)
    memory = (folder / "memory.hex").read_text().splitlines()
    memory[unknown_at] = "xz"
    (tmp_path / "memory.hex").write_text("\n".join(memory))
    run(tmp_path, "vvp", "-n", "bench")
    return mrc(tmp_path, "diff", "trace.jsonl")


def test_an_unknown_byte_beside_a_payload_does_no_harm(folder, tmp_path):
    done = rerun(folder, tmp_path, FIRST_PAYLOAD - 1)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "trace.jsonl").read_text().count('"unknown":1}') == 1


def test_an_unknown_byte_of_a_payload_is_named(folder, tmp_path):
    done = rerun(folder, tmp_path, FIRST_PAYLOAD)
    assert done.returncode == 1
    assert re.search(r"(?s)QP 3 .*WRITE_.* frame.*Bytes of its data were X or Z", done.stdout)


# Stands for the NIC, which takes seconds to compile: it changes a link and takes a write.
STUB = """`timescale 1ns / 1ps
module stub(input clk, rst, output reg [1:0] link_up, output reg ready = 0);
  integer count = 0;
  always @(posedge clk) begin
    count <= rst ? 0 : count + 1;
    ready <= !rst && count == 4;
    if (!rst && count == 2) link_up <= 1;
  end
endmodule
"""
STUB_BENCH = """
module bench;
  reg clk = 0, rst = 0;
  wire ready;
  wire [1:0] link_up;
  always #5 clk = !clk;
  stub nic(clk, rst, link_up, ready);
  mrc_trace_monitor monitor(.clk(clk), .rst(rst), .link_up(link_up), .s_axil_awaddr(16'd8),
    .s_axil_wdata(32'd7), .s_axil_awvalid(ready), .s_axil_awready(ready), .s_axil_wvalid(ready),
    .s_axil_wready(ready));
  initial begin
    repeat (2) @(negedge clk);
    rst = 1;
    repeat (2) @(negedge clk);
    rst = 0;
    repeat (9) @(negedge clk);
    monitor.close(0);
    $finish;
  end
endmodule
"""


@pytest.mark.parametrize("timescale", [None, "1ps / 1fs", "10us / 1us"])
def test_any_order_of_files_and_any_timescale(tmp_path, timescale):
    tools.require("icarus")
    (tmp_path / MONITOR).write_text(monitor_verilog(preset("tiny")))
    (tmp_path / "stub.v").write_text(STUB)
    (tmp_path / "bench.v").write_text(f"`timescale {timescale}" * bool(timescale) + STUB_BENCH)
    for order in permutations((MONITOR, "stub.v", "bench.v")):
        assert run(tmp_path, "iverilog", "-g2005", "-o", "bench", *order).returncode == 0
        assert run(tmp_path, "vvp", "-n", "bench").returncode == 0
        lines = (tmp_path / "trace.jsonl").read_text().splitlines()
        found = [(r["cycle"], r["kind"]) for r in map(json.loads, lines[1:])]
        assert found == [(3, "link"), (5, "reg_write"), (9, "end")]


@pytest.mark.long
def test_the_bench_passes_on_verilator_with_the_monitor_first(folder, tmp_path):
    tools.require("verilator")
    for name in ("memory.hex", "registers.hex"):
        shutil.copy(folder / name, tmp_path)
    nic = cached_verilog(replace(preset("tiny"), trace=True))
    build = ("verilator", "--binary", "-Wno-WIDTH", "--top-module", "bench")
    quickly = ("-MAKEFLAGS", "OPT_FAST=-O0 OPT_GLOBAL=-O0")
    for command in (
        (*build, *quickly, folder / MONITOR, EXAMPLE / "bench.v", nic),
        ["obj_dir/Vbench"],
    ):
        done = run(tmp_path, *command)
        assert done.returncode == 0, done.stdout + done.stderr
    assert mrc(tmp_path, "diff", "trace.jsonl").stdout.startswith("OK: ")
    trace = (tmp_path / "trace.jsonl").read_text()
    assert trace.count('"ring_write"') == 4 and '"drained":1' in trace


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
