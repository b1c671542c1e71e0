"""The RoCE baseline: its frames, go-back-N, DCQCN and PFC."""

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP
from scapy.layers.l2 import Ether

from mrc_cocotb.cosim import cosimulate
from mrc_sim.errors import InputError
from mrc_sim.fabric import Packet
from mrc_sim.kernel import US
from mrc_sim.rc import frames
from mrc_sim.rc.dcqcn import Dcqcn
from mrc_sim.runner import simulate
from mrc_sim.scenario import parse_scenario

MIB = 1 << 20


def scenario(*flows, nic=(), **tables):
    nic = {"preset": "100g", "transport": "rc", **dict(nic)}
    flows = [{"src": 0, "dst": 1, **flow} for flow in flows]
    return parse_scenario({"nic": nic, "flow": flows, **tables})


def counter(result, name):
    return sum(host.counters[name] for host in result.hosts)


def test_scapy_agrees_with_the_frames():
    frame = frames.Framer(4, 0, 1, 0xC123, 7).frame(frames.MIDDLE, 1 << 24 | 9, b"hello", True)
    parsed = Ether(frame)
    bth = parsed[BTH]
    assert (bth.opcode, bth.dqpn, bth.psn, bth.ackreq, bth.padcount) == (7, 7, 9, 1, 3)
    parsed[IP].chksum = bth.icrc = None
    assert bytes(parsed) == frame
    assert frames.checked_body(Packet(0, 0, frame, 0)) == b"hello"


@pytest.mark.parametrize(("qps", "planes"), [(1, [1024, 0]), (4, [512, 512])])
def test_each_qp_keeps_one_path_and_fills_its_plane(tmp_path, qps, planes):
    flows = scenario({"bytes": 4 * MIB // qps, "qps": qps}, nic={"preset": "200g"})
    result = simulate(flows, tmp_path)
    (flow,) = result.flows
    assert result.ok and (flow.plane_packets, flow.evs_used) == (planes, qps)
    assert flow.steady_gbps == pytest.approx(min(qps, 2) * 100 * 4096 / 4198, rel=0.005)


@pytest.mark.parametrize("ip", [4, 6])
@pytest.mark.parametrize("pfc", [False, True])
def test_data_survives_a_hostile_fabric(tmp_path, ip, pfc):
    noise = {"loss": 0.02, "corrupt": 0.02, "duplicate": 0.02, "jitter_ns": 100, "pfc": pfc}
    flows = scenario(
        {"bytes": 5001, "count": 40, "qps": 2, "op": "write_imm", "dst_offset": 4001},
        {"src": 1, "dst": 0, "bytes": 0, "count": 20},
        nic={"ip": ip, "mtu": 1024, "first_psn": 0xFFFFF0},
        fabric=noise,
    )
    result = simulate(flows, tmp_path)
    assert result.ok and [flow.packets for flow in result.flows] == [400, 20]
    assert counter(result, "rx_bad_icrc") == result.fabric["corrupted"] > 0


def test_a_loss_costs_one_round_trip_of_packets(tmp_path):
    blip = {"target": "plane:0", "at_us": 50, "for_us": 0.1}
    result = simulate(scenario({"bytes": 2 * MIB}, fault=[blip]), tmp_path)
    assert result.ok and (counter(result, "naks"), counter(result, "timeouts")) == (1, 0)
    # The round trip is 9.9 us with the receiver's memory, and a packet takes 0.336 us.
    assert 29 <= result.flows[0].retransmits <= 35


@pytest.mark.parametrize("target", ["plane:0", "port:0:0"])
def test_a_dead_path_uses_up_the_retries(tmp_path, target):
    flows = scenario({"bytes": MIB, "count": 3}, fault=[{"target": target, "at_us": 20}])
    result = simulate(flows, tmp_path)
    assert (result.flows[0].status, result.flows[0].flushed) == ("RETRY_EXC_ERR", 2)
    assert counter(result, "timeouts") == 8


def test_dcqcn_halves_recovers_fast_and_then_adds():
    rate = Dcqcn(40)
    rate.notified(0)
    rate.notified(50 * US)
    assert rate.gbps(104 * US) == 10
    assert [rate.gbps((50 + 55 * n) * US) for n in (1, 2, 5)] == [15, 17.5, 19.6875]
    assert rate.gbps((50 + 55 * 6) * US) == pytest.approx((19.6875 + 20.04) / 2)
    before = rate.gbps((50 + 55 * 100) * US)
    rate.notified((50 + 55 * 100) * US)
    assert rate.gbps(0) == pytest.approx(before * (1 - (255 / 256) ** 100 / 2))


def test_dcqcn_keeps_two_senders_from_filling_the_queue(tmp_path):
    flows = [{"src": src, "dst": 0, "bytes": 4 * MIB} for src in (1, 2)]
    result = simulate(scenario(*flows), tmp_path)
    assert result.ok and counter(result, "cnps") and not result.fabric["dropped"]
    assert simulate(scenario(*flows, nic={"dcqcn": False}), tmp_path).fabric["dropped"]


def test_pfc_loses_nothing_and_blocks_a_flow_that_is_not_to_blame(tmp_path):
    # Hosts 2 and 3 share one uplink. Only host 2's target is slow.
    flows = [{"src": 2, "dst": 0, "bytes": 12 * MIB}, {"src": 3, "dst": 1, "bytes": 12 * MIB}]
    fabric = {"hosts_per_t0": 2, "t1_per_plane": 1, "pfc": True}
    slow = {"target": "port:0:0", "kind": "slow", "gbps": 10}
    result = simulate(scenario(*flows, nic={"dcqcn": False}, fabric=fabric, fault=[slow]), tmp_path)
    assert result.ok and result.fabric["pauses"] and not result.fabric["dropped"]
    assert [flow.steady_gbps for flow in result.flows] == pytest.approx([9.76, 9.76], rel=0.03)


def test_the_rtl_refuses_it(tmp_path):
    with pytest.raises(InputError, match=r"nic\.transport"):
        cosimulate(scenario({"bytes": 1}), tmp_path)
