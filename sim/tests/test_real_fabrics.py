"""Rates, delays and thresholds that a scenario gives, and figures that no link could carry."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mrc_sim.runner import simulate
from mrc_sim.scenario import ScenarioError, parse_scenario
from mrc_sim.scenario.thresholds import thresholds

ONE = {"src": 0, "dst": 1, "bytes": 64}
BULK = {"src": 0, "dst": 1, "bytes": 1 << 20, "count": 2}
INCAST = [{"src": n, "dst": 0, "bytes": 1 << 19} for n in range(1, 7)]


def scenario(flow=(ONE,), link=(), preset="100g", **fabric):
    tables = {"nic": {"preset": preset}, "fabric": fabric, "flow": list(flow), "link": list(link)}
    return parse_scenario(tables)


@pytest.mark.parametrize(
    ("change", "more_ns"),
    [
        ({"host_link_delay_ns": 1700}, 4 * 700),
        ({"t1_link_delay_ns": 0}, 4 * -1000),
        ({"switch_latency_ns": 450}, 6 * 450),
        ({"link": [{"target": "port:0:0", "delay_ns": 9000}]}, 2 * 8000),
        ({"link": [{"target": "link:0:1:0", "delay_ns": 10}]}, 2 * -990),
        (
            {
                "link": [
                    {"target": "port:1:0", "delay_ns": 0},
                    {"target": "plane:0", "delay_ns": 2000},
                ]
            },
            6 * 1000 - 2 * 1000,
        ),
    ],
)
def test_each_delay_adds_to_a_round_trip_once_for_each_crossing(change, more_ns, tmp_path):
    plain, changed = (simulate(scenario(t1_per_plane=1, **c), tmp_path) for c in ({}, change))
    assert 1000 * (changed.sim_time_us - plain.sim_time_us) == pytest.approx(more_ns, abs=0.01)
    assert changed.flows[0].retransmits == 0


@pytest.mark.parametrize(
    ("change", "gbps"),
    [
        ({"host_link_gbps": 25}, 25),
        ({"t1_link_gbps": 40}, 40),
        ({"t1_link_gbps": 400}, 100),
        ({"link": [{"target": "link:0:1:0", "gbps": 50}]}, 50),
        ({"link": [{"target": "port:0:0", "gbps": 10}]}, 10),
    ],
)
def test_the_slowest_link_sets_the_rate(change, gbps, tmp_path):
    result = simulate(scenario([BULK], t1_per_plane=1, **change), tmp_path)
    assert result.ok and 0.9 * gbps < result.flows[0].steady_gbps < 0.975 * gbps
    assert result.links[0].gbps == gbps


def test_queues_keep_to_the_bytes_that_are_given(tmp_path):
    def last_hop(**fabric):
        result = simulate(scenario(INCAST, hosts_per_t0=8, **fabric), tmp_path)
        assert result.ok
        return next(link for link in result.links if link.name == "plane 0: T0 0 > host 0")

    dropping = last_hop(buffer_bytes=50_000)
    assert 50_000 <= dropping.peak_queue_bytes < 54_300 and dropping.drops and dropping.marks
    trimming = last_hop(trimming=True, trim_bytes=30_000)
    assert 30_000 <= trimming.peak_queue_bytes < 49_300 and trimming.trims and not trimming.drops
    deep = last_hop(buffer_bytes=1 << 24, ecn_min_bytes=1 << 23)
    assert deep.peak_queue_bytes > 400_000 and not deep.marks and not deep.drops
    assert last_hop(trimming=True, trim_bytes=30_000, control_buffer_bytes=1).drops


def test_thresholds_that_are_left_out_keep_in_order_with_those_given():
    for fabric in ({"buffer_bytes": 20_000}, {"trim_bytes": 1 << 22}, {"ecn_max_bytes": 1000}):
        levels = thresholds(scenario(trimming=True, **fabric))
        assert levels.mark_from < levels.mark_all < levels.trim < levels.trim_resend <= levels.full


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"host_link_gbps": 400}, "host_link_gbps: data_width 512 at 250 MHz cannot carry"),
        ({"trim_bytes": 9000}, "needs trimming = true"),
        ({"trimming": True, "trim_bytes": 9000, "buffer_bytes": 5000}, "must not exceed buffer_"),
        ({"ecn_min_bytes": 9, "ecn_max_bytes": 8}, "must not exceed ecn_max_bytes"),
        ({"link": [{"target": "link:0:0:9", "gbps": 1}]}, r"link\[0\].target: there is no T1 9"),
        ({"link": [{"target": "port:0:0", "gbps": 200}]}, "must not exceed the 100 Gb/s"),
        ({"link": [{"target": "port:0:0"}]}, "needs gbps or delay_ns"),
        ({"zebra": 1}, "unknown key; choose from hosts, hosts_per_t0, "),
    ],
)
def test_a_fabric_that_cannot_be_is_refused(change, words):
    with pytest.raises(ScenarioError, match=words):
        scenario(**change)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 100),
    size=st.sampled_from([1, 512, 600, 3000, 40_000]),
    mtu=st.sampled_from([256, 4096]),
    preset=st.sampled_from(["tiny", "800g"]),
)
def test_no_rate_exceeds_what_the_links_carry(seed, size, mtu, preset, tmp_path_factory):
    tables = {"seed": seed, "nic": {"preset": preset, "mtu": mtu}, "fabric": {"jitter_ns": 1000}}
    flows = [ONE | {"bytes": size, "count": 1 + seed % 3}]
    (flow,) = simulate(
        parse_scenario(tables | {"flow": flows}), tmp_path_factory.getbasetemp() / "rate"
    ).flows
    assert max(flow.steady_gbps, flow.goodput_gbps, *flow.gbps_by_bin) < flow.wire_limit_gbps + 0.01


def test_a_switch_among_the_parameters_takes_true_or_false():
    flow = [{"src": 0, "dst": 1, "bytes": 1}]
    scenario = parse_scenario({"nic": {"parameters": {"slow_path": False}}, "flow": flow})
    assert not scenario.nic.config.slow_path
