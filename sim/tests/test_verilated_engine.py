"""`mrc run --engine rtl`, on the tiny preset."""

import json
from dataclasses import replace

import pytest

from mrc_sim.errors import InputError
from mrc_sim.lockstep import check_file, checker, trace_file
from mrc_sim.runner import simulate, simulate_rtl
from mrc_sim.scenario import default_scenario, parse_scenario


def scenario(rtl_hosts=(0, 1), flows=({"src": 0, "dst": 1},), faults=(), **nic):
    flow = [{"bytes": 20_001, "count": 6, "src_offset": 3, "dst_offset": 4090} | f for f in flows]
    nic |= {"preset": "tiny", "rtl_hosts": list(rtl_hosts)}
    return parse_scenario({"nic": nic, "flow": flow, "fault": list(faults)})


def traces(out):
    return {path.name: path.read_bytes() for path in out.glob("host*")}


def test_checking_changes_nothing_and_diff_accepts_the_traces(tmp_path):
    plain = simulate_rtl(default_scenario(), tmp_path / "plain")
    checked = simulate_rtl(default_scenario(), tmp_path / "checked", check=True)
    assert plain.ok and checked.ok and plain.fabric["dropped"]
    # Only the model can tell what held a flow back.
    assert plain.flows == [replace(flow, limited_by=None, why="") for flow in checked.flows]
    assert traces(tmp_path / "plain") == traces(tmp_path / "checked")
    events = sum(map(check_file, (tmp_path / "plain").glob("host*")))
    assert plain.events_checked == 0 and checked.events_checked == events > 1000


def test_the_loop_writes_the_same_text_as_the_python_writer(tmp_path):
    simulate_rtl(scenario(), tmp_path)
    reader = trace_file.TraceReader(tmp_path / "host1.trace.jsonl")
    config = reader.header()
    writer = trace_file.TraceWriter(tmp_path / "again", config, 1)
    for record in reader.records(config):
        writer.write({name: value for name, value in record.items() if name not in ("n", "crc")})
    writer.close()
    reader.close()
    assert (tmp_path / "again").read_bytes() == (tmp_path / "host1.trace.jsonl").read_bytes()


@pytest.mark.parametrize("latency_ns", [0, 502.5])
def test_rtl_and_golden_hosts_mix_while_a_port_fails(tmp_path, latency_ns):
    ring = [{"src": n, "dst": (n + 1) % 4, "op": "write_imm"} for n in range(4)]
    fault = {"target": "port:2:1", "at_us": 10, "for_us": 20}
    mixed = scenario((0, 2, 3), ring, [fault], host_latency_ns=latency_ns)
    result = simulate_rtl(mixed, tmp_path, check=True)
    assert result.ok and result.fabric["dropped"], result.errors
    assert sorted(traces(tmp_path)) == [f"host{n}.trace.jsonl" for n in (0, 2, 3)]
    records = map(json.loads, traces(tmp_path)["host2.trace.jsonl"].splitlines())
    assert [r["up"] for r in records if r.get("kind") == "link"] == [1, 3]


def test_a_ring_all_reduce_goes_on_while_a_port_flaps(tmp_path):
    job = {"name": "ring", "kind": "all_reduce", "hosts": 3, "bytes": 3 << 15}
    flap = {"target": "port:1:0", "at_us": 10, "for_us": 10, "period_us": 25, "count": 3}
    nic = {"preset": "tiny", "rtl_hosts": [0, 1, 2]}
    ring = parse_scenario({"nic": nic, "job": [job], "fault": [flap]})
    result = simulate_rtl(ring, tmp_path, check=True)
    assert result.ok and result.events_checked and result.fabric["dropped"], result.errors
    flows = result.jobs[0].flows
    assert [flow.completed for flow in flows] == [4, 4, 4] and any(f.retransmits for f in flows)
    records = map(json.loads, traces(tmp_path)["host1.trace.jsonl"].splitlines())
    assert [r["up"] for r in records if r.get("kind") == "link"] == 3 * [2, 3]


def test_goodput_is_within_3_percent_of_the_golden_nic(tmp_path):
    long = scenario(flows=[{"src": 0, "dst": 1, "bytes": 1 << 18, "count": 4}])
    rtl, golden = (run(long, tmp_path).flows[0] for run in (simulate_rtl, simulate))
    assert rtl.goodput_gbps == pytest.approx(golden.goodput_gbps, rel=0.03)


def test_a_mismatch_stops_the_run_and_leaves_whole_traces(tmp_path, monkeypatch):
    state = checker.responder_state
    with monkeypatch.context() as patch:
        patch.setattr(checker, "responder_state", lambda qp: state(qp) | {"msn": 0})
        result = simulate_rtl(scenario(), tmp_path, check=True)
    assert not result.ok and result.mismatches == 1 and "msn" in result.errors[0]
    assert result.flows[0].completed < 6
    assert all(check_file(tmp_path / f"host{n}.trace.jsonl") for n in (0, 1))


def test_a_scenario_without_rtl_is_refused(tmp_path):
    with pytest.raises(InputError, match="rtl_hosts"):
        simulate_rtl(scenario(rtl_hosts=()), tmp_path / "out")
    with pytest.raises(InputError, match="transport"):
        simulate_rtl(scenario(transport="rc"), tmp_path / "out")
    assert not (tmp_path / "out").exists()
