"""The checker must be able to fail on the slow path and on `drained`."""

import json

import pytest

from mrc_driver import registers
from mrc_driver.trace import RingEvent
from mrc_driver.verdict import Verdict
from mrc_sim.captures import check_capture
from mrc_sim.engines.verilated.engine import open_engine
from mrc_sim.lockstep import Mismatch, check_file
from mrc_sim.scenario import parse_scenario
from mrc_sim.traffic.script import run_script


def write_and_reset(net):
    a, _ = net.connect()
    net.wait(net.write(a, 9000))
    a.host.card.stall("ring_r", 2000)
    net.write(a, 10)
    net.run_for(1)
    a.qp.reset()


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    out = tmp_path_factory.mktemp("routed")
    tables = {"nic": {"preset": "tiny"}, "fabric": {"routed": True, "vlan": 5}}
    engine = open_engine(parse_scenario(tables), out, check=True)
    run_script(engine, write_and_reset, out)
    engine.close()
    return out


def test_a_routed_fabrics_capture_is_sound(out):
    with check_capture(out / "wire.pcapng") as report:
        assert report.violation_count == 0 and report.frames > report.mrc_frames > 0


@pytest.mark.parametrize(
    ("found", "change", "message"),
    [
        (
            {"addr": registers.DRAINED.offset, "value": 0},
            {"value": 1},
            "request read is under way",
        ),
        ({"verdict": Verdict.SLOW}, {"verdict": Verdict.NO_SLOT}, "NO_SLOT, but plane . had room"),
        ({"verdict": Verdict.SLOW}, {"verdict": Verdict.FOREIGN}, "verdict on the frame"),
        ({"kind": "ring", "event": RingEvent.FRAME}, {"link": 1}, "that is not in memory"),
        ({"kind": "tx"}, {"data": "AAAA" * 30}, "the host's frame on plane 0"),
    ],
)
def test_a_changed_record_is_found(out, tmp_path, found, change, message):
    records = [json.loads(line) for line in (out / "host0.trace.jsonl").read_text().splitlines()]
    next(r for r in records if found.items() <= r.items()).update(change)
    path = tmp_path / "changed.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    with pytest.raises(Mismatch, match=message):
        check_file(path)
