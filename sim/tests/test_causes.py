"""`limited_by` and `why`: each cause, in a scenario that has only that one."""

import json
import re

import pytest

from mrc_sim.runner import simulate, simulate_rtl
from mrc_sim.scenario import parse_scenario

LONG = {"src": 0, "dst": 1, "bytes": 1 << 17, "count": 8}
FAR = {"link_delay_ns": 12_000}
# The cause, its least share, the scenario, and what the sentence must say.
CASES = [
    ("port", 0.9, {}, "only a faster NIC"),
    (
        "cwnd",
        0.9,
        {"nic": {"cc": "fixed", "cwnd": 8192}, "flow": [LONG | {"count": 2}]},
        r"needs \d\d,\d+ bytes and has 8,192: raise nic.cwnd",
    ),
    (
        "mpr",
        0.8,
        {"nic": {"mtu": 256}, "fabric": FAR, "flow": [LONG | {"count": 2}]},
        r"needs 6\d\d packets and has 128: raise nic.parameters.mpr$",
    ),
    (
        "wimm",
        0.8,
        {"fabric": FAR, "flow": [LONG | {"op": "write_imm", "bytes": 64, "count": 200}]},
        r"in flight and has 32: raise flow.bytes or flow.qps",
    ),
    (
        "host",
        0.9,
        {
            "nic": {"host_latency_ns": 30_000, "mtu": 256},
            "flow": [LONG | {"count": 1, "bytes": 1 << 15}],
        },
        "takes 30,000 ns, more than a lane covers",
    ),
    (
        "recovery",
        0.7,
        {
            "flow": [LONG | {"count": 1}],
            "fault": [{"target": f"plane:{n}", "for_us": 400} for n in (0, 1)],
        },
        r"packets were lost, and on its way plane \d: T0 0 > T1 \d lost most",
    ),
]


def tiny(**tables):
    nic = {"preset": "tiny", **tables.get("nic", {})}
    return parse_scenario({"flow": [LONG]} | tables | {"nic": nic})


@pytest.mark.parametrize("engine", ["golden", "rtl"])
@pytest.mark.parametrize(("cause", "least", "tables", "words"), CASES, ids=[c[0] for c in CASES])
def test_a_flow_names_its_one_cause(cause, least, tables, words, engine, tmp_path):
    scenario = tiny(**tables)
    result = (
        simulate_rtl(scenario, tmp_path, check=True)
        if engine == "rtl"
        else simulate(scenario, tmp_path)
    )
    (flow,) = json.loads((tmp_path / "result.json").read_text())["flows"]
    shares = flow["limited_by"]
    assert result.ok and list(shares) == [case[0] for case in CASES]
    assert sum(shares.values()) == pytest.approx(1) and shares[cause] >= least, str(shares)
    assert re.search(words, flow["why"]), flow["why"]
    assert f"for {shares[cause]:.0%} of its time" in result.findings()[0]


def test_the_setting_that_is_named_lifts_the_limit(tmp_path):
    tables = CASES[2][2]
    (held,) = simulate(tiny(**tables), tmp_path).flows
    wider = tables | {"nic": {"mtu": 256, "parameters": {"mpr": 1024}}}
    (free,) = simulate(tiny(**wider), tmp_path).flows
    assert free.limited_by["mpr"] == 0 and free.goodput_gbps > 2.5 * held.goodput_gbps


def test_a_window_that_a_lost_packet_holds_shut_counts_as_recovery(tmp_path):
    nic = {"mtu": 256, "cc": "fixed", "timeout_us": 200}
    (flow,) = simulate(tiny(nic=nic, fabric={"loss": 0.1}), tmp_path).flows
    assert flow.limited_by["recovery"] > 5 * flow.limited_by["mpr"]
    assert "see fabric.loss" in flow.why


def test_without_a_model_of_the_sender_there_are_no_shares(tmp_path):
    short = [LONG | {"count": 1}]
    (unchecked,) = simulate_rtl(tiny(flow=short), tmp_path).flows
    (baseline,) = simulate(tiny(flow=short, nic={"transport": "rc"}), tmp_path).flows
    assert unchecked.limited_by is baseline.limited_by is None


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"fault": [{"target": f"port:1:{n}"} for n in (0, 1)]}, "unanswered through 10 retries"),
        ({"limit_us": 50}, "reached limit_us = 50 first; it was held by its NIC's ports"),
    ],
)
def test_a_failed_flow_says_why(tables, words, tmp_path):
    result = simulate(tiny(**tables), tmp_path)
    assert not result.ok and words in result.findings()[0]
    assert (
        words.replace("'", "&#x27;")
        in (tmp_path / "report.html").read_text().partition("<main>")[0]
    )


def test_a_congested_flow_names_the_link_and_comes_first(tmp_path):
    flows = [{"src": 0, "dst": 1, "bytes": 1 << 20}]
    flows += [{"src": n, "dst": n + 4, "bytes": 1 << 20} for n in range(4, 8)]
    fabric = {"hosts": 12, "hosts_per_t0": 4, "t1_per_plane": 1}
    result = simulate(
        parse_scenario({"nic": {"preset": "100g"}, "fabric": fabric, "flow": flows}), tmp_path
    )
    hot = result.links[0]
    assert (hot.name, hot.target, hot.gbps) == ("plane 0: T0 1 > T1 0", "link:0:1:0", 100)
    assert (
        hot.load > 0.85
        and hot.marks == result.fabric["marked"] > 0
        and hot.peak_queue_bytes > 50_000
    )
    assert hot.name in result.findings()[0] and result.worst_first()[-1][0] == "0 > 1"
    assert sum(link.drops for link in result.links) == result.fabric["dropped"]


def fast(*flows, **tables):
    return {"nic": {"preset": "800g"}, "flow": [LONG | flow for flow in flows or [{}]]} | tables


MIB = {"bytes": 1 << 20, "count": 4}
INCAST = {"nic": {"preset": "100g"}, "flow": [LONG | {"src": n} for n in range(2, 10)]}
ADVICE = {
    "dead plane": (fast(MIB, fault=[{"target": "plane:1"}]), "plane:1 was down: see [[fault]]"),
    "dead port": (
        {"nic": {"preset": "100g"}, "flow": [LONG], "fault": [{"target": "port:0:0"}]},
        "port:0:0 was down",
    ),
    "slow uplink": (
        {"nic": {"preset": "100g"}, "flow": [LONG], "link": [{"target": "port:0:0", "gbps": 10}]},
        "port:0:0 has only 10 Gb/s",
    ),
    "replies": (
        fast({"bytes": 4096, "count": 30, "op": "write_imm", "qps": 32}),
        "asks once in 40 cycles: raise flow.bytes",
    ),
    "queues": (fast(MIB, fabric={"t1_link_gbps": 10}), "raise fabric.t1_per_plane"),
    "beside a short flow": (
        fast(MIB | {"count": 16}, {"src": 2, "dst": 3, "bytes": 64}, fabric={"link_delay_ns": 5e4}),
        "The slowest long flow, 0 > 1, got",
    ),
    "short": (fast({"bytes": 64}), "It was so short that a round trip"),
    "a later fault": (
        INCAST | {"fault": [{"target": "plane:0", "at_us": 9000}]},
        "see fabric.buffer_bytes",
    ),
    "another's link": (
        fast(MIB, fabric={"hosts": 3}, link=[{"target": "port:2:0", "delay_ns": 1e5, "gbps": 1}]),
        "only a faster NIC",
    ),
    "not started": (fast({"start_us": 100}, limit_us=20), "before its start_us = 100"),
    "two causes": (
        fast({"bytes": 4096, "count": 1000}, nic={"preset": "800g", "parameters": {"wqes": 2048}}),
        "of its time; and by its host",
    ),
    "one after another": (fast(MIB, MIB | {"dst": 2, "start_us": 500}), "only a faster NIC"),
    "together": (fast(MIB, MIB | {"dst": 2}), "host 0 also sends 1 other flow"),
}


@pytest.mark.parametrize(("tables", "words"), ADVICE.values(), ids=ADVICE)
def test_the_advice_is_about_what_the_flow_met(tables, words, tmp_path):
    (finding,) = simulate(parse_scenario(tables), tmp_path).findings()
    assert words in finding and finding.count("hottest") <= 1 and "timeout_us" not in finding
