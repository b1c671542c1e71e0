"""Planes that are slow or silently dead, and peers that are."""

from itertools import pairwise

import pytest
from wire_tools import MTU, all_succeed, counters, frames, mute, quick

from mrc_driver import Status


def plane_gbps(net, plane, start_us, end_us):
    """Of first transmissions, with their headers."""
    sent = [f for f in frames(net, "data", 0) if f.plane == plane and not f.rtx]
    size = sum(f.length + 24 for f in sent if start_us <= f.time_ps / 1e6 < end_us)
    return 8 * size / (end_us - start_us) / 1000


@quick(nic={"mtu": 1024}, fault=[{"kind": "slow", "target": "plane:1", "gbps": 3}])
def test_a_slow_plane_carries_its_share_and_holds_back_no_other(net):
    a, _ = net.connect()
    net.write(a, 400 * 1024)
    assert all_succeed(net)
    assert plane_gbps(net, 0, 100, 260) > 9
    assert plane_gbps(net, 1, 100, 260) == pytest.approx(3, rel=0.25)


@quick(nic={"mtu": 1024}, fault=[{"target": "plane:1", "at_us": 20, "for_us": 100}])
def test_a_dead_plane_costs_no_stall_and_comes_back(net):
    a, _ = net.connect()
    net.write(a, 450 * 1024)
    assert all_succeed(net)
    alive = [f.time_ps / 1e6 for f in frames(net, "data") if f.plane == 0]
    assert max(b - a for a, b in pairwise(alive)) < 2 * net.options.base_rtt_ns / 1000
    assert plane_gbps(net, 0, 60, 120) > 9 and plane_gbps(net, 1, 60, 120) == 0
    assert plane_gbps(net, 1, 240, 280) == pytest.approx(plane_gbps(net, 0, 240, 280), rel=0.1)


@quick(nic={"timeout_us": 16, "retry_linear": 2, "retry_exponential": 3})
def test_a_dead_peer_is_sent_one_packet_and_one_probe_for_each_timeout(net):
    a, _ = net.connect()
    net.wait(net.write(a, 8 * MTU))
    mute(net, 1)
    message = net.write(a, 20 * MTU)
    assert net.wait(message) == [Status.RETRY_EXC_ERR]
    found = counters(a)
    assert found["tx_retransmits"] == 5
    assert 1 <= found["tx_probes"] <= 6
