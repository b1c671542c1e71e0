"""What the report holds. `make test-browser` checks how it is drawn."""

import json
import re

import pytest

from mrc_sim.runner import simulate
from mrc_sim.scenario import parse_scenario
from mrc_sim.traffic.meter import Thinned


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


def test_goodput_and_load_agree_on_long_links(tmp_path):
    flows = [{"src": 0, "dst": 1, "bytes": 1 << 20, "count": 16}]
    simulate(parse_scenario({"fabric": {"link_delay_ns": 50_000}, "flow": flows}), tmp_path)
    (goodput,), planes = (plots(tmp_path)[name] for name in ("plot0", "plot1"))
    load = [sum(column) for column in zip(*(plane["y"] for plane in planes), strict=True)]
    assert planes[0]["x"] == goodput["x"] and sum(load) == pytest.approx(
        sum(goodput["y"]), rel=1e-3
    )
    assert max(load) == pytest.approx(max(goodput["y"]), rel=0.02) and max(load) < 777


def test_the_slowest_qps_can_be_chosen_with_their_mpr_limit(tmp_path):
    flows = [{"src": n, "dst": n + 40, "bytes": 200_000} for n in range(40)]
    links = [{"target": "port:37:0", "gbps": 5}]
    simulate(parse_scenario({"nic": {"preset": "100g"}, "flow": flows, "link": links}), tmp_path)
    page = (tmp_path / "report.html").read_text()
    options = re.findall(r"<option>(.*?)</option>", page.partition("</select>")[0])
    assert len(options) == 32 and options[0].startswith("1. 37 &gt; 77: ")
    window, limit = plots(tmp_path)["plot4"]
    assert set(limit["y"]) == {4096} and window["x"][-1] > 300
    (heat,) = plots(tmp_path)["plot8"]
    assert len(heat["y"]) <= 32 and len(heat["z"][0]) == len(heat["x"])
