"""The checker must be able to fail: on a changed trace, and on a bug planted in the RTL."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mrc_rtl
from mrc_driver.trace import BATCHED_EVENTS, RequestorEvent
from mrc_sim.lockstep import Mismatch, TraceError, check_file

SCENARIO = """
[nic]
preset = "tiny"
mtu = 256
cc = "fixed"
host_latency_ns = 100
rtl_hosts = [{host}]
{nic}
[fabric]
{fabric}
[[flow]]
src = 0
dst = 1
bytes = {length}
"""
LOSSY = {"nic": "", "fabric": "link_delay_ns = 100\nloss = 0.15", "length": 6000}


def mrc(*arguments, **environment):
    command = [sys.executable, "-m", "mrc_cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    out = tmp_path_factory.mktemp("trace")
    both_ways = SCENARIO.format(host="0, 1", **LOSSY) + "[[flow]]\nsrc = 1\ndst = 0\nbytes = 900\n"
    (out / "scenario.toml").write_text(both_ways)
    assert mrc("cosim", out / "scenario.toml", "--out", out / "run").returncode == 0
    return (out / "run" / "host0.trace.jsonl").read_text().splitlines()


def saved(tmp_path, lines, **options):
    path = tmp_path / "changed.jsonl"
    path.write_text("".join(line + "\n" for line in lines), **options)
    return path


def changed(value):
    return value ^ 1 if isinstance(value, int) else ("B" if value[0] == "A" else "A") + value[1:]


def bare(lines):
    """As a bench that writes no `n` and `crc` would have it, so only the model can object."""
    records = [json.loads(line) for line in lines]
    return [{k: v for k, v in record.items() if k not in ("n", "crc")} for record in records]


def test_any_changed_field_or_missing_line_is_found_and_placed(lines, tmp_path):
    rng = random.Random(1)
    for n in rng.sample(range(1, len(lines)), 40):
        record = json.loads(lines[n])
        name = rng.choice(sorted(record))
        record[name] = changed(record[name])
        for text in ([*lines[:n], json.dumps(record), *lines[n + 1 :]], lines[:n] + lines[n + 1 :]):
            with pytest.raises((Mismatch, TraceError), match=rf"line {n + 1}\b"):
                check_file(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("kind", "field", "says"),
    [
        ("requestor", "next_psn", "requestor state next_psn"),
        ("requestor", "inflight", "requestor state inflight"),
        ("responder", "cack_psn", "responder state cack_psn"),
        ("tx", "data", "frame of PSN"),
        ("dma_read", "addr", "address of a payload read"),
        ("dma_write", "data", "payload written"),
        ("ring_write", "data", "kind of a completion"),
        ("lane0", "verdict", "verdict on the frame"),
    ],
)
def test_the_model_alone_finds_a_wrong_value(lines, tmp_path, kind, field, says):
    records = bare(lines)
    assert check_file(saved(tmp_path, map(json.dumps, records))) == len(lines) - 1
    last = [record for record in records if record.get("kind") == kind][-1]
    last[field] = changed(last[field])
    with pytest.raises(Mismatch, match=f"cycle {last['cycle']}.*{says}"):
        check_file(saved(tmp_path, map(json.dumps, records)))


@pytest.mark.parametrize(
    ("event", "error", "says"),
    [
        (RequestorEvent.SEND, TraceError, "plane 7 does not exist"),
        *((event, Mismatch, "does not allow") for event in sorted(BATCHED_EVENTS)),
    ],
)
def test_the_size_of_a_batch_is_not_read_as_a_plane(lines, tmp_path, event, error, says):
    records = bare(lines)
    next(r for r in records if (r.get("kind"), r.get("event")) == ("requestor", event))["plane"] = 7
    with pytest.raises(error, match=says):
        check_file(saved(tmp_path, map(json.dumps, records)))


@pytest.mark.parametrize("kind", ["tx", "rx", "dma_done", "ring_write", "commit", "requestor"])
def test_the_model_alone_finds_a_missing_event(lines, tmp_path, kind):
    records = bare(lines)
    records.remove([record for record in records if record.get("kind") == kind][-1])
    with pytest.raises(Mismatch):
        check_file(saved(tmp_path, map(json.dumps, records)))


def test_the_exit_status_of_diff(lines, tmp_path):
    assert mrc("diff", saved(tmp_path, lines, newline="\r\n", encoding="utf-8-sig")).returncode == 0
    assert mrc("diff", saved(tmp_path, lines, encoding="utf-16")).returncode == 0
    cut = mrc("diff", saved(tmp_path, lines[:300]))
    assert cut.returncode == 2 and "line 301: the trace is cut short" in cut.stderr
    wrong = [re.sub(r'"next_psn":5,', '"next_psn":6,', line) for line in lines]
    done = mrc("diff", saved(tmp_path, wrong))
    report = done.stdout + done.stderr
    assert done.returncode == 1
    assert all(part in report for part in ("QP 3", "next_psn", "model: 5", "RTL:   6", "mrc diff"))


def planted(folder, file, right, wrong):
    """A PYTHONPATH whose RTL has that change."""
    copy = shutil.copytree(Path(mrc_rtl.__file__).parent, folder / "planted" / "mrc_rtl")
    source = (copy / file).read_text()
    assert source.count(right) == 1
    (copy / file).write_text(source.replace(right, wrong))
    return os.pathsep.join(filter(None, [str(copy.parent), os.environ.get("PYTHONPATH")]))


@pytest.mark.long
def test_a_step_that_comes_too_soon_fails_its_assertion_in_the_rtl_engine(tmp_path):
    path = planted(
        tmp_path, "requestor/sending.py", "m.next = Step.PICK_GATHER", "m.next = Step.TRANSMIT"
    )
    done = mrc("run", "one_write", "--engine", "rtl", "--out", tmp_path, PYTHONPATH=path)
    assert done.returncode == 1
    (error,) = json.loads((tmp_path / "result.json").read_text())["errors"]
    assert re.search(r"sending.py .* is used before it has caught up", error)


@pytest.mark.parametrize(
    ("file", "right", "wrong", "host", "scenario", "says"),
    [
        (
            "requestor/ev_selection.py",
            "(row.salt << 2) + row.salt + 3",
            "row.salt",
            0,
            LOSSY,
            "EV in the WRITE",
        ),
        (
            "responder/sack_bitmap.py",
            "half = self._aligned(shift)",
            "half = self._aligned(shift | 1)",
            1,
            LOSSY,
            "SACK frame",
        ),
        (
            "requestor/mpr_window.py",
            "<= s.mpr * MPR_UNIT",
            "<= s.mpr * MPR_UNIT + 1",
            0,
            {"nic": "", "fabric": "link_delay_ns = 3000", "length": 140 * 256},
            "frame of PSN 0x7f|beyond the MPR window",
        ),
        (
            "requestor/retransmission_queue.py",
            "before(record.sent, self._rtt.horizon, SENT_BITS)",
            "before(self._rtt.horizon, record.sent, SENT_BITS)",
            0,
            LOSSY,
            "requestor state",
        ),
    ],
    ids=["ev_selection", "sack_bitmap", "mpr_window", "retransmission_queue"],
)
def test_cosim_catches_a_planted_bug(tmp_path, file, right, wrong, host, scenario, says):
    path = planted(tmp_path, file, right, wrong)
    export = ("verilog", "--preset", "tiny", "--set", "trace=true", "--out", tmp_path)
    assert mrc(*export, PYTHONPATH=path).returncode == 0
    (tmp_path / "scenario.toml").write_text(SCENARIO.format(host=host, **scenario))
    verilog, out = ("--verilog", tmp_path / "mrc_nic.v"), tmp_path / "run"
    done = mrc("cosim", tmp_path / "scenario.toml", "--sim", "icarus", *verilog, "--out", out)
    result = json.loads((out / "result.json").read_text())
    assert (done.returncode, result["mismatches"]) == (1, 1)
    assert re.search(says, result["errors"][0])
    assert re.search("<th>model</th><th>RTL</th>.*class=.failed", (out / "report.html").read_text())
    assert mrc("diff", out / f"host{host}.trace.jsonl").returncode == 1
