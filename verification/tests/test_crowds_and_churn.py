"""A slice of the crowds and the churn, and that their checks can fail."""

from dataclasses import replace

import pytest

from mrc_golden import revision1
from mrc_golden.requestor.pacing import Pacer
from mrc_sim.scenario import parse_scenario
from verification import bottleneck, cases, churn, crowds, regression
from verification.bottleneck import Load


def golden(case):
    return replace(case, tables=case.tables | {"nic": case.tables["nic"] | {"rtl_hosts": []}})


def incast(senders, qps):
    job = {"name": "incast", "kind": "incast", "hosts": senders + 1, "qps": qps}
    tables = {
        "nic": {"preset": "100g", "rtl_hosts": []},
        "fabric": {"trimming": True, "link_delay_ns": 300},
        "job": [job | {"bytes": 8 * qps * 4096}],
    }
    return cases.Case(0, tables, kind="crowd")


def test_golden_crowds_end_in_time(tmp_path):
    drawn = [golden(crowds.draw(seed, packets=2000)) for seed in range(5)]
    counts = regression.regress(drawn, tmp_path, 1)
    assert counts["failures"] == 0 and counts["crowd_qps"] > 300


def test_crowds_end_in_time_with_rtl_at_both_ends(tmp_path):
    drawn = [crowds.draw(seed, "tiny", packets=400) for seed in range(6)]
    counts = regression.regress([case for case in drawn if case.has_rtl], tmp_path, 1)
    assert counts["failures"] == 0 and counts["crowds"] > 1 and counts["events"] > 1000


def test_churn_harms_no_other_connection(tmp_path):
    drawn = [churn.draw(seed, "tiny", steps=60) for seed in range(8)]
    counts = regression.regress(drawn, tmp_path, 1)
    assert counts["failures"] == 0 and counts["messages_cut_off"] > 200 and counts["events"] > 1000


def test_the_bottleneck_is_the_busiest_port_or_the_busiest_uplinks():
    fabric = {"hosts": 8, "hosts_per_t0": 4, "t1_per_plane": 2}
    scenario = parse_scenario({"nic": {"preset": "200g"}, "fabric": fabric})
    one = 1000 * (4096 + 126) * 8 / 200e3  # 1,000 frames on two ports

    def least(*pairs):
        return bottleneck.bottleneck_us(scenario, [Load(*pair, 4096_000) for pair in pairs]) / one

    assert least((0, 1), (1, 0), (2, 3), (3, 2)) == pytest.approx(1)
    assert least((1, 0), (2, 0), (4, 0)) == pytest.approx(3)
    assert least((0, 4), (1, 5), (2, 6), (3, 7)) == pytest.approx(2)


def test_the_first_revisions_rules_fail_in_a_crowd(tmp_path, monkeypatch):
    case = incast(16, 8)
    assert regression.run_case(case, tmp_path)["crowd_qps"] == 128
    monkeypatch.setattr("mrc_sim.engines.golden.nic.Model", revision1.Model)
    with pytest.raises(AssertionError, match=r"flows failed .*RETRY_EXC_ERR"):
        regression.run_case(case, tmp_path)


def test_a_crowd_that_is_paced_too_slowly_fails_and_replays(tmp_path, monkeypatch):
    sound = Pacer.set_window
    monkeypatch.setattr(
        Pacer, "set_window", lambda p, cwnd, mtu, rtt: sound(p, cwnd, mtu, 50 * rtt)
    )
    assert regression.regress([incast(16, 8)], tmp_path, 1)["failures"] == 1
    with pytest.raises(AssertionError, match="times its bottleneck's"):
        regression.run_case(cases.Case.load(tmp_path / "crowd0" / "case.toml"), tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_churn_fails_if_every_life_starts_at_psn_0(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("mrc_driver.psn.PsnSpace.choose", lambda *_: 0)
    monkeypatch.setattr("mrc_driver.psn.Life._stop_rivals", lambda _: None)
    with pytest.raises(AssertionError, match=r"the source has|landed after|although its|received"):
        regression.run_case(golden(churn.draw(seed, "tiny")), tmp_path)
