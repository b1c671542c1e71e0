"""Jobs and flapping faults on golden NICs, and the simulator against closed forms."""

import importlib

import pytest

from mrc_sim.engines.engine import Engine
from mrc_sim.fabric import Fabric
from mrc_sim.kernel import US, Kernel
from mrc_sim.runner import run_flows, simulate
from mrc_sim.scenario import defaults, load_scenario, parse_scenario, timing, transfers


def scenario(kind, hosts, size, job=(), nic=(), **tables):
    jobs = [{"name": "[b]j", "kind": kind, "hosts": hosts, "bytes": size, **dict(job)}]
    return parse_scenario({"nic": {"preset": "100g", **dict(nic)}, "job": jobs, **tables})


def pairs(*arguments, **tables):
    return [(t.flow.src, t.flow.dst) for t in transfers(scenario(*arguments, **tables))]


def test_each_kind_has_its_pairs():
    assert pairs("incast", [5, 1, 2], 1) == [(1, 5), (2, 5)]
    assert pairs("all_reduce", {"first": 1, "count": 3, "step": 4}, 1) == [(1, 5), (5, 9), (9, 1)]
    assert sorted(pairs("all_to_all", 3, 1)) == [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)]
    drawn = pairs("permutation", 50, 1)
    assert all(sorted(ends) == list(range(50)) for ends in zip(*drawn, strict=True))
    assert drawn == pairs("permutation", 50, 1) != pairs("permutation", 50, 1, seed=2)


def test_a_job_is_reported_apart_from_the_flows_and_its_qps_share_the_bytes(tmp_path):
    flow = [{"src": 0, "dst": 1, "bytes": 10}]
    job = {"qps": 4, "count": 2, "start_us": 30}
    result = simulate(scenario("all_to_all", 3, 16 * 4096, job, flow=flow), tmp_path)
    (done,) = result.jobs
    assert result.ok and len(result.flows) == 1 and done.name == "[b]j"
    assert [(flow.completed, flow.packets) for flow in done.flows] == 6 * [(8, 32)]
    assert done.completion_us == max(flow.finish_us for flow in done.flows) - 30


@pytest.mark.parametrize("transport", ["mrc", "rc"])
def test_a_ring_takes_one_trip_for_each_step(tmp_path, transport):
    nic, fabric = {"transport": transport}, {"link_delay_ns": 25_000}
    result = simulate(scenario("all_reduce", 4, 400, {"count": 2}, nic, fabric=fabric), tmp_path)
    # Twelve steps of 100 us one way, and the last one's acknowledgement.
    assert result.ok and 1300 < result.jobs[0].completion_us < 1300 * 1.03


def test_a_ring_survives_loss(tmp_path):
    ring = scenario("all_reduce", 4, 1 << 18, {"qps": 2}, fabric={"loss": 0.05})
    result = simulate(ring, tmp_path)
    assert result.ok and [flow.completed for flow in result.jobs[0].flows] == 4 * [12]


def test_a_broken_ring_ends_with_its_first_failure(tmp_path):
    fault = [{"target": "port:2:0", "kind": "gray", "loss": 1.0}]
    ring = scenario("all_reduce", 5, 100, fault=fault, limit_us=1e6)
    result = simulate(ring, tmp_path)
    (job,) = result.jobs
    assert not result.ok and job.status == "RETRY_EXC_ERR" and result.sim_time_us < 1e4
    assert [flow.status == "UNFINISHED" for flow in job.flows] == [True, False, False, True, True]


def test_a_flapping_link_loses_frames_only_while_it_is_down(tmp_path, monkeypatch):
    flap = {"target": "plane:0", "at_us": 20, "for_us": 5, "period_us": 30, "count": 3}
    lost_us = []
    monkeypatch.setattr(Fabric, "_lost", lambda self, packet: lost_us.append(self.now_ps / US))
    assert simulate(scenario("incast", 2, 1 << 21, fault=[flap]), tmp_path).ok
    assert {(time - 20) // 30 for time in lost_us} == {0, 1, 2}
    assert all((time - 20) % 30 < 5 for time in lost_us)


def test_a_flapping_port_shows_on_link_up():
    class Port:
        def set_link(self, plane, up):
            changes.append((kernel.now // US, up))

    flap = {"target": "port:0:0", "at_us": 2, "for_us": 1, "period_us": 10, "count": 2}
    kernel, changes = Kernel(), []
    fabric = Fabric(parse_scenario({"fault": [flap]}), kernel)
    fabric.attach(0, Port())
    fabric.start()
    kernel.run_to(100 * US)
    assert changes == [(2, False), (3, True), (12, False), (13, True)]


@pytest.mark.parametrize("transport", ["mrc", "rc"])
@pytest.mark.parametrize(("hosts_per_t0", "links"), [(1, 4), (2, 2)])
def test_one_packet_completes_in_the_unloaded_round_trip(tmp_path, transport, hosts_per_t0, links):
    nic = {"transport": transport}
    one = scenario("incast", 2, 4096, (), nic, fabric={"hosts_per_t0": hosts_per_t0})
    # Per link 2 us, and about 4,220 and 130 bytes at 100 Gb/s. Then four accesses to host memory.
    wanted_us = links * (2 + 4350 * 8e-5) + 4 * 0.5
    # An MRC NIC adds cycles of 4 ns: 20 to each access, and the payload's 64 beats at each end.
    nic_us = (4 * 20 + 2 * 64) * 0.004 * (transport == "mrc")
    took_us = simulate(one, tmp_path).jobs[0].completion_us
    assert took_us == pytest.approx(wanted_us + nic_us, abs=0.02)
    assert timing.network_rtt_ns(one) / 1000 == pytest.approx(wanted_us - 2, rel=0.01)
    assert defaults.limit_us(one) > 10 * wanted_us


def test_equal_windows_share_a_port_equally(tmp_path):
    incast = scenario("incast", 5, 1 << 21, nic={"cc": "fixed", "cwnd": 100_000})
    (job,) = run_flows(Engine(incast), lambda _: None, out=tmp_path, pcap=False).jobs
    for flow in job.flows:
        assert flow.goodput_gbps == pytest.approx(flow.wire_limit_gbps / 4, rel=0.03)


def test_source_routed_flows_fill_a_fabric_without_building_queues(tmp_path):
    flows = [{"src": n, "dst": 8 + n, "bytes": 1 << 20} for n in range(8)]
    fabric = {"hosts_per_t0": 8, "routing": "srv6"}
    full = parse_scenario({"nic": {"preset": "100g"}, "fabric": fabric, "flow": flows})
    result = simulate(full, tmp_path)
    # With the T1s in random order, a tenth of the 2,048 packets are marked.
    assert result.ok and result.fabric["marked"] < 20


def test_the_experiments_load_and_a_missed_target_is_status_1(tmp_path, monkeypatch, request):
    root = request.config.rootpath
    paths = list((root / "examples/experiments").glob("*.toml"))
    assert paths and all(load_scenario(path).flow_hosts for path in paths)
    monkeypatch.syspath_prepend(root / "benchmarks")
    script = importlib.import_module("experiments")
    monkeypatch.setattr("sys.argv", ["", "port", "--out", str(tmp_path), "--plots", str(tmp_path)])
    assert script.main() == 0 and (tmp_path / "port.png").exists()
    worse = script.faults.load("port")
    worse["fault"].append({"target": "port:1:4", "at_us": 100})
    monkeypatch.setattr(script.faults, "load", lambda name: worse)
    assert script.main() == 1
