"""`mrc sweep`."""

import csv
import json
import multiprocessing
import re

import pytest
from distributed import LocalCluster
from typer.testing import CliRunner

from mrc_cli.main import app
from mrc_sim import sweep as sweeps

FLOW = '[nic]\npreset = "tiny"\n[[flow]]\nsrc = 0\ndst = 1\nbytes = 40000\n'
GRID = ("--set", "fabric.loss=0,0.2", "--set", "nic.cc=nscc,fixed", "--seeds", "1-2")


@pytest.fixture
def mrc_sweep(tmp_path):
    def run(*arguments, out="o", scenario=FLOW):
        (tmp_path / "s.toml").write_text(scenario)
        command = ["sweep", str(tmp_path / "s.toml"), "--out", str(tmp_path / out), *arguments]
        return CliRunner().invoke(app, command, catch_exceptions=False)

    return run


def rows_of(out):
    with (out / "sweep.csv").open(newline="") as file:
        return [row | {"wall_s": ""} for row in csv.DictReader(file)]


def figures_of(out):
    return json.loads(re.search('id="figures">(.*?)</', (out / "sweep.html").read_text())[1])


def test_processes_and_dask_give_the_same_table_and_a_plot_of_it(mrc_sweep, tmp_path):
    assert mrc_sweep(*GRID).exit_code == 0
    rows = rows_of(tmp_path / "o")
    assert [(r["fabric.loss"], r["nic.cc"], r["seed"]) for r in rows] == [
        (loss, cc, seed) for loss in ("0", "0.2") for cc in ("nscc", "fixed") for seed in "12"
    ]
    assert [row["dropped"] != "0" for row in rows] == [False] * 4 + [True] * 4
    line = figures_of(tmp_path / "o")[0]["data"][1]
    assert (line["name"], line["x"]) == ("nic.cc = fixed", [0, 0.2])
    assert line["y"][1] == pytest.approx(sum(float(r["goodput_gbps"]) for r in rows[6:]) / 2)

    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    local["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster:
        assert mrc_sweep(*GRID, "--scheduler", cluster.scheduler_address, out="d").exit_code == 0
        assert cluster.scheduler.n_tasks == 8
    assert rows_of(tmp_path / "d") == rows


def test_an_interrupted_sweep_resumes_but_a_changed_scenario_does_not(mrc_sweep, tmp_path):
    def interrupt(done, total):
        if done == 2:
            raise KeyboardInterrupt

    (tmp_path / "s.toml").write_text(FLOW)
    grid = sweeps.read_grid(tmp_path / "s.toml", [], "1-4")
    with pytest.raises(KeyboardInterrupt):
        sweeps.sweep(grid, tmp_path / "o", jobs=2, on_progress=interrupt)
    assert not multiprocessing.active_children() and not (tmp_path / "o/sweep.csv").exists()
    assert "4 SUCCESS, 2 kept" in mrc_sweep("--seeds", "1-4").stdout
    assert "kept" not in mrc_sweep("--seeds", "1", scenario=FLOW + "count = 2").stdout


def test_a_failed_flow_loses_no_other_point(mrc_sweep, tmp_path):
    assert mrc_sweep("--set", "fabric.loss=1,0").exit_code == 1
    assert [row["status"] for row in rows_of(tmp_path / "o")] == ["RETRY_EXC_ERR", "SUCCESS"]
    assert figures_of(tmp_path / "o")[0]["data"][0]["y"][1] is None


def test_a_killed_process_loses_no_other_point(tmp_path):
    def kill_the_endless_one(done, total):
        if done == 1:
            (child,) = multiprocessing.active_children()
            child.kill()

    (tmp_path / "s.toml").write_text(FLOW)
    grid = sweeps.read_grid(tmp_path / "s.toml", ["flow[0].count=100_000_000,1,2"], None)
    rows, _ = sweeps.sweep(grid, tmp_path / "o", jobs=2, on_progress=kill_the_endless_one)
    assert [row["status"] for row in rows] == ["ERROR", "SUCCESS", "SUCCESS"]
    assert len(list((tmp_path / "o/points").iterdir())) == 2


def test_text_stays_text(mrc_sweep, tmp_path):
    job = '[[job]]\nname = "a"\nkind = "incast"\nhosts = 2\nbytes = 100\n'
    assert mrc_sweep("--set", "job.name==1+1,</script><b>", scenario=FLOW + job).exit_code == 0
    assert [row["job.name"] for row in rows_of(tmp_path / "o")] == ["'=1+1", "</script><b>"]
    assert figures_of(tmp_path / "o")[0]["data"][0]["x"] == ["=1+1", "&lt;/script&gt;&lt;b&gt;"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "fabric.los=0"], "the nearest is 'loss'"),
        (["--set", "fabric.loss=0,2"], "fabric.loss = 2"),
        (["--set", "fabric.loss=0,,1"], "fabric.loss = ''"),
        (["--set", "fabric.loss"], "KEY=VALUE"),
        (["--set", "fabric.loss=0,0"], "each value once"),
        (["--set", "nic.ip=4", "--set", "nic.ip=6"], "twice"),
        (["--set", "flow.1.bytes=1"], "no table flow.1"),
        (["--set", "fault.loss=1"], "no table fault"),
        (["--set", "seed=1"], "--seeds"),
        (["--seeds", "5-1"], "1-5,9"),
        (["--seeds", "1-999999999999"], "at most"),
        (["--jobs", "0"], "at least 1"),
        (["--scheduler", ""], "takes an address"),
        (["--scheduler", "nothing://127.0.0.1:1"], "--scheduler nothing"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(mrc_sweep, tmp_path, arguments, message):
    done = mrc_sweep(*arguments)
    assert done.exit_code == 2 and message in done.stderr and done.stderr.count("\n") == 1
    assert not (tmp_path / "o").exists()
