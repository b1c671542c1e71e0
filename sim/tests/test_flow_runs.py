"""Flows on golden NICs: what the runner measures, checks and writes."""

import json
import re

import pytest
from scapy.utils import RawPcapNgReader

from mrc_sim.engines.engine import Engine
from mrc_sim.errors import InputError
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.runner import run_flows, simulate
from mrc_sim.scenario import default_scenario, parse_scenario, places


def scenario(flow, nic=(), **tables):
    nic = {"preset": "tiny", **dict(nic)}
    return parse_scenario({"nic": nic, "flow": [{"src": 0, "dst": 1, **flow}], **tables})


def test_a_clean_flow_reaches_the_wire_limit(tmp_path):
    result = simulate(scenario({"bytes": 1 << 18, "count": 4, "start_us": 7}), tmp_path)
    (flow,) = result.flows
    assert result.ok and (flow.completed, flow.packets, flow.data_lost) == (4, 256, 0)
    assert flow.steady_gbps == pytest.approx(flow.wire_limit_gbps, rel=0.02)
    assert flow.goodput_gbps == pytest.approx(8 * (1 << 20) / (flow.finish_us - 7) / 1000)
    assert sum(flow.plane_packets) == 256 + flow.retransmits and flow.evs_used > 8
    assert result.hosts[0].counters["tx_packets"] == result.hosts[1].counters["rx_admitted"] == 256


def test_the_same_seed_gives_the_same_files(tmp_path):
    def files(name):
        simulate(default_scenario(), tmp_path / name, pcap=True)
        result = json.loads((tmp_path / name / "result.json").read_text())
        assert result["version"] == 1 and result["ok"] and result["fabric"]["dropped"]
        return {**result, "wall_s": 0}, (tmp_path / name / "wire.pcapng").read_bytes()

    assert files("first") == files("second")


def test_the_capture_shows_a_lost_frame_on_tx_only(tmp_path):
    result = simulate(scenario({"bytes": 200_000}, fabric={"loss": 0.1}), tmp_path, pcap=True)
    with RawPcapNgReader(str(tmp_path / "wire.pcapng")) as reader:
        frames = [about for _, about in reader]
    names = [about.ifname.decode() for about in frames]
    assert set(names) == {f"h{h}p{p}.{way}" for h in "01" for p in "01" for way in ("tx", "rx")}
    sent = sum(name.endswith("tx") for name in names)
    assert 2 * sent - len(names) == result.fabric["dropped"] > 0
    times_ns = [about.tslow for about in frames]
    assert times_ns == sorted(times_ns) and {about.tsresol for about in frames} == {10**9}
    assert times_ns[-1] == pytest.approx(1000 * result.sim_time_us, rel=0.2)


def test_the_default_limit_lets_retries_run_out(tmp_path):
    result = simulate(scenario({"bytes": 100, "count": 3}, fabric={"loss": 1}), tmp_path)
    (flow,) = result.flows
    assert not result.ok and (flow.status, flow.completed, flow.flushed) == ("RETRY_EXC_ERR", 0, 2)
    assert flow.data_lost == flow.packets + flow.retransmits


def test_a_flow_cut_by_the_limit_is_unfinished(tmp_path):
    result = simulate(scenario({"bytes": 1 << 16, "count": 20}, limit_us=100), tmp_path)
    (flow,) = result.flows
    assert not result.ok and flow.status == "UNFINISHED" and 0 < flow.completed < 20
    assert flow.data_ok and result.sim_time_us == flow.finish_us == 100


def test_more_messages_than_ring_or_memory_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(places, "OWN_PLACE_LIMIT", 1 << 17)
    flows = scenario({"bytes": 33, "count": 200, "qps": 2, "dst_offset": 4090})
    assert places.places_per_qp(flows) == [4]
    result = simulate(flows, tmp_path)
    assert result.ok and result.flows[0].completed == 400


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda data: data[:-1], "byte 999 is 0x00"), (lambda data: data + b"\0", "guard byte")],
)
def test_a_nic_that_writes_wrongly_fails_the_run(tmp_path, monkeypatch, damage, message):
    write = HostMemory.write

    def faulty(memory, address, data):
        is_payload = address % 4096 == 77 and len(data) == 1000 and any(data)
        write(memory, address, damage(data) if is_payload else data)

    monkeypatch.setattr(HostMemory, "write", faulty)
    result = simulate(scenario({"bytes": 1000, "dst_offset": 77}), tmp_path)
    assert not result.ok and not result.flows[0].data_ok and message in result.errors[0]


def test_an_earlier_run_leaves_nothing_and_an_interrupted_one_neither(tmp_path):
    for name in ("wire.pcapng", "host7.trace.jsonl", "waves.vcd", "result.json", "notes.txt"):
        (tmp_path / name).write_text("old")

    def interrupt(progress):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulate(scenario({"bytes": 0}), tmp_path, pcap=True, on_progress=interrupt)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_run_whose_folder_a_later_one_took_says_so_and_leaves_its_files(tmp_path):
    def later(_):
        simulate(scenario({"bytes": 0, "count": 2}), tmp_path)

    with pytest.raises(InputError, match="an output folder of its own"):
        simulate(scenario({"bytes": 0}), tmp_path, pcap=True, on_progress=later)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "result.json"]
    assert json.loads((tmp_path / "result.json").read_text())["flows"][0]["completed"] == 2


@pytest.mark.parametrize(
    "fabric", [{"routing": "structured"}, {"routing": "srv6"}, {"routing": "srv6", "srh": True}]
)
def test_hosts_get_evs_that_suit_the_routing(tmp_path, fabric):
    flows = scenario({"bytes": 1 << 19}, fabric=fabric)
    result = run_flows(Engine(flows), lambda _: None, out=tmp_path, pcap=False)
    (flow,) = result.flows
    assert result.ok and result.fabric["dropped"] == 0
    assert flow.steady_gbps == pytest.approx(flow.wire_limit_gbps, rel=0.02)


def test_receives_are_kept_posted_for_writes_with_immediate(tmp_path, monkeypatch):
    monkeypatch.setattr(places, "OWN_PLACE_LIMIT", 1 << 18)
    flows = scenario({"bytes": 5000, "count": 60, "op": "write_imm"}, fabric={"loss": 0.05})
    result = run_flows(Engine(flows), lambda _: None, out=tmp_path, pcap=False)
    assert result.ok and result.flows[0].completed == 60


def test_the_manual_names_every_key_of_the_result(tmp_path, request):
    simulate(scenario({"bytes": 0}), tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    page = request.config.rootpath / "docs/reference/commands.md"
    named = re.findall(r"`(\w+)`", page.read_text())
    assert {*result, *result["fabric"], *result["flows"][0], *result["hosts"][0]} <= set(named)
