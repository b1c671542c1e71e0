"""What the report holds. `make test-browser` checks how it is drawn."""

import json
import re

import pytest

from mrc_sim.report.recorder import Thinned
from mrc_sim.runner import simulate
from mrc_sim.scenario import parse_scenario


def plots(out):
    page = (out / "report.html").read_text()
    data = re.search(r'<script id="figures"[^>]*>(.*?)</script>', page)[1]
    return {name: traces for name, traces, _ in json.loads(data)}


def test_the_plots_agree_with_the_result(tmp_path):
    tables = {
        "nic": {"preset": "200g", "first_psn": 0xFFFF00},
        "fabric": {"loss": 0.02},
        "flow": [{"src": 0, "dst": 1, "bytes": 1 << 19, "count": 5}],
    }
    (flow,) = simulate(parse_scenario(tables), tmp_path).flows
    found = plots(tmp_path)
    assert found["plot0"][0]["y"] == flow.gbps_by_bin
    assert [max(plane["y"]) for plane in found["plot1"]] == pytest.approx([100, 100], rel=0.15)
    first, resends = found["plot2"]
    assert sorted(first["y"]) == list(range(flow.packets))
    assert len(resends["y"]) == flow.retransmits > 0
    good, _, bad = found["plot3"]
    assert max(good["y"]) == 192 and max(bad["y"]) > 0
    assert (found["plot7"][0]["x"][-1], found["plot7"][0]["y"][-1]) == (
        round(flow.finish_us, 3),
        100,
    )


def test_a_long_and_wide_run_gives_a_small_file(tmp_path):
    flows = [
        {"src": n, "dst": n ^ 1, "bytes": 256, "count": 3, "start_us": n * 1e6} for n in range(200)
    ]
    assert simulate(parse_scenario({"nic": {"preset": "tiny"}, "flow": flows}), tmp_path).ok
    assert (tmp_path / "report.html").stat().st_size < 6_000_000
    assert max(len(trace["x"]) for traces in plots(tmp_path).values() for trace in traces) <= 1050


def test_thinning_keeps_evenly_spaced_items():
    kept = Thinned(10)
    for n in range(1000):
        kept.add(n)
    assert kept.items == list(range(0, 1000, 128))
