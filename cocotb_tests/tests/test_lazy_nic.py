"""Lockstep fails a NIC that does nothing wrong, but too little: planted RTL, and forgeries."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mrc_rtl
from mrc_driver import preset, registers
from mrc_driver.trace import RequestorEvent
from mrc_driver.verdict import Verdict
from mrc_rtl import descriptors
from mrc_rtl.datapath import rx_lane
from mrc_rtl.requestor import scheduler
from mrc_sim.lockstep import Mismatch, bounds, check_file

TINY = bounds.Bounds(preset("tiny"))
SCENARIO = """
[nic]
preset = "tiny"
mtu = 256
{nic}
[fabric]
link_delay_ns = {delay_ns}
[[flow]]
src = 0
dst = 1
{flow}
"""
LOST = '\n[[fault]]\nkind = "gray"\ntarget = "plane:{}"\nloss = 1.0\nfor_us = 3'


def mrc(*arguments, **environment):
    command = [sys.executable, "-m", "mrc_cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def cosim(folder, nic, flow, *options, delay_ns=100):
    (folder / "scenario.toml").write_text(SCENARIO.format(nic=nic, flow=flow, delay_ns=delay_ns))
    done = mrc("cosim", folder / "scenario.toml", *options, "--out", folder / "run")
    return done.returncode, json.loads((folder / "run" / "result.json").read_text())


# An export is slow, so one has all three faults, and the host's latency switches each on.
ONE_PLANE, LATE_TIMERS, LONG_TURNS = 104, 112, 120


def when(settings, latency_ns):
    """The driver sets `tx_backlog` by the latency."""
    return f"{settings}.tx_backlog == {latency_ns * 10 // 8 + 8192}"


PLANTED = {
    "requestor/plane_choice.py": (
        "self._ready & self._preferred",
        f"self._ready & self._preferred & Mux({when('qp.io.settings', ONE_PLANE)}, 1, 0xFF)",
    ),
    "requestor/timers.py": (
        "assign(clock, now=qp.io.now,",
        f"assign(clock, now=qp.io.now - Mux({when('qp.io.settings', LATE_TIMERS)}, 1000, 0),",
    ),
    "requestor/engine.py": (
        "burst=self.settings.burst,",
        f"burst=Mux({when('self.settings', LONG_TURNS)}, 255, self.settings.burst),",
    ),
}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    copy = shutil.copytree(Path(mrc_rtl.__file__).parent, folder / "mrc_rtl")
    for file, (right, wrong) in PLANTED.items():
        source = (copy / file).read_text()
        assert source.count(right) == 1
        (copy / file).write_text(source.replace(right, wrong))
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    export = ("verilog", "--preset", "tiny", "--set", "trace=true", "--out", folder)
    assert mrc(*export, PYTHONPATH=path).returncode == 0
    return folder / "mrc_nic.v"


@pytest.mark.parametrize(
    ("fault", "flow", "says"),
    [
        (ONE_PLANE, "bytes = 3000", r"QP 3 .*plane bound.*plane 1 is up and its lane is empty"),
        (LATE_TIMERS, "bytes = 100" + LOST.format(0) + LOST.format(1), r"QP 3 .*timer bound"),
        (LONG_TURNS, "bytes = 4096\nqps = 2", r"QP 4 .*turn bound"),
    ],
    ids=["one_plane", "timers_128_us_late", "starved_qp"],
)
def test_cosim_catches_lazy_rtl(planted, tmp_path, fault, flow, says):
    nic = f"rtl_hosts = [0]\nhost_latency_ns = {fault}\ncc = 'fixed'\ncwnd = 20000"
    options = ("--sim", "icarus", "--verilog", planted, "--set", "limit_us=35")
    status, result = cosim(tmp_path, nic, flow, *options)
    assert (status, result["mismatches"]) == (1, 1)
    assert re.search(says, result["errors"][0])
    assert "in a wait that began by cycle" in result["errors"][0]
    assert re.search(says, mrc("diff", tmp_path / "run" / "host0.trace.jsonl").stdout)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    assert cosim(folder, "rtl_hosts = [0, 1]", "bytes = 3000")[0] == 0
    return folder / "run"


@pytest.fixture(scope="module")
def one_packet(tmp_path_factory):
    """With a long round trip, so that only one thing waits at a time."""
    folder = tmp_path_factory.mktemp("one_packet")
    assert cosim(folder, "rtl_hosts = [0, 1]", "bytes = 100", delay_ns=20_000)[0] == 0
    return folder / "run"


def load(run, host):
    """The header and the records of a sound trace, as a bench without `n` and `crc` has them."""
    lines = (run / f"host{host}.trace.jsonl").read_text().splitlines()
    rows = [{k: v for k, v in json.loads(line).items() if k not in ("n", "crc")} for line in lines]
    return rows[0], rows[1:-1]


@pytest.fixture
def check(tmp_path):
    def check(header, records, *, after=0, drained=0):
        end = {"cycle": records[-1]["cycle"] + after, "kind": "end", "drained": drained}
        path = tmp_path / "forged.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in (header, *records, end)))
        return check_file(path)

    return check


def place(records, kind, nth=0, **fields):
    wanted = {"kind": kind, **fields}.items()
    return [n for n, record in enumerate(records) if wanted <= record.items()][nth]


def until_doorbell(records):
    return records[: place(records, "reg_write", addr=registers.SQ_DOORBELL.offset) + 1]


def until(event, nth=0):
    return lambda records: records[: place(records, "requestor", nth, event=event)]


def test_a_doorbell_that_is_never_heeded(run, check):
    header, records = load(run, 0)
    rung = until_doorbell(records)
    check(header, rung, after=TINY.base)
    says = rf"(?s)QP 3 .*doorbell bound.*at most {TINY.base} .*began by cycle {rung[-1]['cycle']}\b"
    with pytest.raises(Mismatch, match=says):
        check(header, rung, after=TINY.base + 1)


@pytest.mark.parametrize(
    ("cut", "bound", "left"),
    [
        (until_doorbell, "doorbell", "1 doorbells"),
        (until(RequestorEvent.FETCH), "fetch", "1 QPs with posted work requests to fetch"),
        (until(RequestorEvent.WQE), "input", "1 fetched work requests"),
        (until(RequestorEvent.SEND), "send", "1 QPs with packets to send"),
        (until(RequestorEvent.RESPONSE), "input", "[12] responses"),
        (until(RequestorEvent.COMPLETE), "completion", "1 work requests to complete"),
    ],
    ids=["doorbell", "fetch", "wqe", "send", "response", "complete"],
)
def test_a_sender_that_stops_at_any_step(one_packet, check, cut, bound, left):
    header, records = load(one_packet, 0)
    check(header, cut(records), after=100)
    with pytest.raises(Mismatch, match=f"QP 3 .*the {bound} bound"):
        check(header, cut(records), after=TINY.in_line(2) + 1)
    with pytest.raises(Mismatch, match=f"(?s)work left at the end.*{left}"):
        check(header, cut(records), drained=1)


def test_drained_rules_out_unacknowledged_work(run, check):
    header, records = load(run, 0)
    sent = [r for r in records[: place(records, "tx", -1) + 1] if r["kind"] != "rx"]
    sent = [r for r in sent if not r["kind"].startswith("lane")]
    check(header, sent)
    with pytest.raises(Mismatch, match=r"(?s)QP 3 .*work left.*model: 1 QPs with work requests th"):
        check(header, sent, drained=1)
    with pytest.raises(Mismatch, match=r"QP 3 .*the timer bound"):
        check(header, sent, after=25_600)


@pytest.mark.parametrize(
    ("kind", "fields", "says"),
    [
        ("lane0", {}, "input bound.*a frame has no verdict"),
        ("responder", {"event": 4}, "QP 3 .*reply bound.*a request has not been taken"),
        ("commit", {"routed": 1}, "QP 3 .*reply bound.*a reply has not been sent"),
    ],
)
def test_a_receiver_that_stops_at_any_step(one_packet, check, kind, fields, says):
    header, records = load(one_packet, 1)
    cut = records[: place(records, kind, **fields)]
    check(header, cut, after=100)
    with pytest.raises(Mismatch, match=says):
        check(header, cut, after=2 * TINY.base)


@pytest.mark.parametrize("drained", [0, 1])
def test_every_reply_dropped(run, check, drained):
    header, records = load(run, 1)
    mute = [r | {"routed": 0} if r["kind"] == "commit" else r for r in records if r["kind"] != "tx"]
    with pytest.raises(Mismatch, match=r"QP 3 .*room bound.*a reply was dropped, but plane"):
        check(header, [r for r in mute if r["kind"] != "reg_read"], drained=drained)


@pytest.mark.parametrize("drained", [0, 1])
@pytest.mark.parametrize(
    ("host", "verdict"), [(0, Verdict.OVERFLOW), (1, Verdict.OVERFLOW), (1, Verdict.NO_BUFFER)]
)
def test_every_frame_dropped_for_lack_of_room(run, check, host, verdict, drained):
    header, records = load(run, host)
    first = place(records, "rx")
    later = [r for r in records[first:] if r["kind"] in ("rx", "lane0", "lane1")]
    later = [r | {"verdict": int(verdict)} if "verdict" in r else r for r in later]
    with pytest.raises(Mismatch, match=f"QP 3 .*room bound.*{verdict.name}, but plane . had room"):
        check(header, records[:first] + later, drained=drained)


@pytest.mark.parametrize(
    ("host", "kind"),
    [(0, "ring_read"), (0, "dma_read"), (0, "ring_write"), (1, "dma_write"), (1, "tx")],
)
def test_a_late_beat_passes_only_if_the_far_end_stalled(one_packet, check, host, kind):
    header, records = load(one_packet, host)
    *before, last = records[: place(records, kind) + 1]
    assert last["offered"] <= last["cycle"]
    stalled = last | {"cycle": last["cycle"] + TINY.base + 100}
    check(header, [*before, stalled])
    late = stalled | {"offered": stalled["cycle"]}
    with pytest.raises(Mismatch, match="the bus bound"):
        check(header, [*before, late])
    del late["offered"]
    check(header, [*before, late])


def test_the_bounds_follow_the_sizes_of_the_rtl():
    assert bounds.DATA_DEPTH == descriptors.DATA_DEPTH
    assert bounds.CONTROL_DEPTH == descriptors.CONTROL_DEPTH
    assert bounds.REQUESTS_STORED == rx_lane.REQUESTS_STORED
    assert bounds.WOKEN_TURNS == scheduler._MOST_AHEAD
    assert bounds.UNANSWERED_SHARE == scheduler._UNANSWERED_SHARE
    for config in (preset("tiny"), preset("800g")):
        assert bounds.Bounds(config).queued == rx_lane.packets_queued(config.data_width)
