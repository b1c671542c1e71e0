"""Examples by name, `--set`, `--json`, the doctor, the schema, completion and a quick `--help`."""

import json
import os
import resource
import subprocess
import sys
import tomllib
from pathlib import Path

import fastjsonschema
import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def mrc(tmp_path):
    def mrc(*arguments, status=0, python=(), **environment):
        done = subprocess.run(
            [sys.executable, *python, "-m", "mrc_cli", *arguments],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    return mrc


def test_help_takes_under_half_a_second_of_cpu_and_loads_nothing_heavy(mrc):
    loaded = mrc("--help", python=("-X", "importtime")).stderr
    assert [n for n in ("amaranth", "cocotb", "numpy", "pydantic", "plotly") if n in loaded] == []
    # CPU time, since the other tests keep the cores busy.
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    assert "doctor" in mrc("--help").stdout
    assert sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before < 0.5


def test_version(mrc):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert mrc("--version").stdout == f"mrc-nic {project['version']}\n"


def test_the_shell_completes_commands_and_example_names(mrc):
    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return mrc(_MRC_COMPLETE="complete_bash", **words).stdout.split()

    assert complete("mrc doc") == ["doctor"]
    assert complete("mrc run t1_") == ["t1_down", "t1_gray", "t1_slow"]


def test_every_example_is_listed_with_a_summary(mrc):
    rows = json.loads(mrc("examples", "--json").stdout)
    assert all(len(row["summary"]) > 15 for row in rows)
    there = {
        path.name.removesuffix(".py").removesuffix(".toml") for path in ROOT.glob("examples/*")
    }
    assert there - {"__pycache__"} == {row["name"] for row in rows if "/" not in row["name"]}


def test_a_copy_never_replaces_an_edited_file_and_a_file_comes_before_an_example(mrc, tmp_path):
    mrc("examples", "loss_0.1", "--out", "my copies")
    (tmp_path / "my copies/loss_0.1.toml").write_text("mine")
    refused = mrc("examples", "own_bench", "loss_0.1", "--out", "my copies", status=2)
    assert "exists and differs" in refused.stderr
    assert os.listdir(tmp_path / "my copies") == ["loss_0.1.toml"]
    (tmp_path / "latency").write_text("seed = 'mine'")
    assert "latency: seed" in mrc("run", "latency", status=2).stderr


def test_set_changes_keys_and_json_is_the_result(mrc, tmp_path):
    changes = ("nic.preset=tiny", "flow.count=3", "flow[0].bytes=5000", "nic.mtu=1024")
    printed = mrc("run", "latency", *(f"--set={change}" for change in changes), "--json").stdout
    assert printed == (tmp_path / "out/run/result.json").read_text()
    [flow] = json.loads(printed)["flows"]
    assert (flow["completed"], flow["packets"], len(flow["plane_packets"])) == (3, 15, 2)


def test_a_sweep_of_an_example_as_json(mrc):
    done = mrc("sweep", "latency", "--set", "flow.count=1,2", "--jobs", "1", "--json")
    assert [point["packets"] for point in json.loads(done.stdout)["points"]] == [1, 2]


def test_the_doctor_tells_found_from_too_old(mrc, tmp_path):
    old = {"verilator": "Verilator 5.006 2023-01-22", "nextpnr-ecp5": "nextpnr (Version 0.4-1+b1)"}
    for name, version in old.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{version}'\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    rows = {row["tool"]: row for row in json.loads(mrc("doctor", "--json", PATH=path).stdout)}
    statuses = [rows[tool]["status"] for tool in (*old, "icarus", "yosys")]
    assert statuses == ["too old", "too old", "ok", "ok"]
    assert "get it: micromamba install" in mrc("doctor", PATH=path).stdout


def test_the_schema_takes_every_example_and_refuses_mistakes(mrc):
    validate = fastjsonschema.compile(json.loads(mrc("schema").stdout))
    for path in ROOT.glob("examples/**/*.toml"):
        validate(tomllib.loads(path.read_text()))
    for wrong in (
        {"fabric": {"los": 0}},
        {"fabric": {"loss": 2}},
        {"nic": {"mtu": 1500}},
        {"nic": {"evs": 0}},
        {"flow": [{"src": 0}]},
        {"fault": [{"target": "t1:0"}]},
    ):
        with pytest.raises(fastjsonschema.JsonSchemaValueException):
            validate(wrong)


def test_diff_as_json(mrc):
    trace = Path(__file__).parents[2] / "sim/tests/data/released/host0.trace.jsonl"
    assert json.loads(mrc("diff", str(trace), "--json").stdout) == {"ok": True, "events": 522}
