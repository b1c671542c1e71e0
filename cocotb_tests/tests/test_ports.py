"""Each plane's own MAC address, next hop and VLAN tag, and gateways in a routed fabric."""

from itertools import pairwise

import pytest
from wire_tools import MTU, all_succeed, counters, frames, quick

from mrc_driver import ProbeAnswered
from mrc_sim.fabric.addressing import gateway_mac, host_mac, port_mac

ROUTED = {"routed": True}


def links_of(sent):
    """The planes and Ethernet headers, up to the type, that these frames had."""
    return {
        (f.plane, f.dest_mac, int.from_bytes(f.frame[6:12]), f.frame[12:-2][: f.outer - 14])
        for f in sent
    }


def exchange_through_gateways(net, tag):
    a, b = net.connect()
    for end in (a, b):
        net.write(end, 20 * MTU + 3, src_offset=5)
    for ev in (0, len(a.qp.profile.evs) - 1):
        a.host.nic.controller.probe(a.qp.peer, a.qp.profile, ev)
    assert all_succeed(net)
    assert sum(isinstance(event, ProbeAnswered) for event in a.host.events) == 2
    for host in (0, 1):
        mrc = [f for f in net.frames if f.src == host and f.kind != "other"]
        assert links_of(mrc) == {(n, gateway_mac(host, n), port_mac(host, n), tag) for n in (0, 1)}
    assert net.fabric.counts.dropped == 0


@quick(fabric=ROUTED)
def test_each_plane_has_its_own_mac_address_and_gateway(net):
    exchange_through_gateways(net, b"")


@quick(nic={"ip": 4}, fabric={**ROUTED, "vlan": 0xABC, "routing": "srv6", "srh": True})
def test_every_frame_has_the_planes_vlan_tag(net):
    exchange_through_gateways(net, bytes.fromhex("81000abc"))


@pytest.mark.parametrize("wrong", [{"next_hop": 0x0200000000EE}, {"mac": host_mac(0)}, {"vlan": 9}])
@quick(on=("golden",), fabric=ROUTED)
def test_a_routed_fabric_drops_frames_with_a_wrong_address_or_tag(net, wrong):
    a, _ = net.connect()
    a.host.nic.ports.configure(1, **{"next_hop": gateway_mac(0, 1), **wrong})
    net.frames.clear()
    net.write(a, 20 * MTU)
    assert all_succeed(net)
    net.drain()
    astray = [f for f in net.frames if (f.src, f.plane) == (0, 1)]
    assert net.fabric.counts.wrong_mac == len(astray) > 3
    assert counters(a)["tx_retransmits"] > 0


@quick()
def test_a_next_hop_replaces_the_peers_address_on_its_plane_alone(net):
    a, b = net.connect()
    a.host.nic.ports.configure(1, next_hop=0x0200000000EE)
    net.write(a, 20 * MTU)
    assert all_succeed(net)
    assert {(f.plane, f.dest_mac) for f in frames(net, "data")} == {
        (0, host_mac(1)),
        (1, 0x0200000000EE),
    }
    assert net.fabric.counts.wrong_mac > 0 == counters(b)["drop_foreign"]

    b.host.nic.ports.configure(1, mac=0x0200000000EE)
    net.run_for(5)
    wrong, taken = net.fabric.counts.wrong_mac, counters(b)["rx_admitted"]
    net.frames.clear()
    a, _ = net.connect()
    net.write(a, 20 * MTU)
    assert all_succeed(net)
    assert net.fabric.counts.wrong_mac == wrong and counters(b)["rx_admitted"] == taken + 20
    assert sorted({f.plane for f in frames(net, "data")}) == [0, 1]
    assert len(frames(net, "data")) == 20

    a.host.nic.ports.configure(1, next_hop=0)
    assert a.host.nic.ports.next_hop(1) is None
    net.frames.clear()
    net.write(a, 20 * MTU)
    assert all_succeed(net)
    assert {f.dest_mac for f in frames(net, "data")} == {host_mac(1)}
    assert counters(b)["drop_foreign"] > 0  # the plane no longer has that address


@quick(fabric=ROUTED, fault=[{"target": "port:0:1", "at_us": 10, "for_us": 5}])
def test_a_plane_is_not_used_until_its_gateway_answers_again(net):
    a, _ = net.connect()
    ports = a.host.nic.ports
    ports.retry_ns = 4000
    lost = net.drop(lambda f: (f.src, f.plane, f.kind) == (0, 1, "other"), times=4)
    net.run_until(lambda: lost)
    assert ports.next_hop(1) is None and ports.next_hop(0) == gateway_mac(0, 0)
    net.frames.clear()
    net.write(a, 10 * MTU)
    assert all_succeed(net) and {f.plane for f in frames(net, "data")} == {0}

    net.run_until(lambda: ports.next_hop(1))
    # The first left late, behind the commands that the link's return set off.
    first, *gaps = (round((b.time_ps - a.time_ps) / 1e6, 1) for a, b in pairwise(lost))
    assert 3 < first <= 4 and gaps == [4, 4] and ports.next_hop(1) == gateway_mac(0, 1)
    net.write(a, 20 * MTU)
    assert all_succeed(net) and {f.plane for f in frames(net, "data")} == {0, 1}
    assert net.fabric.counts.wrong_mac == 0


@quick(on=("golden",))
def test_a_gateway_is_refreshed_and_followed_to_a_new_address(net):
    ports, router = net.hosts[0].nic.ports, net.hosts[1].nic.ports
    ports.retry_ns, ports.refresh_ns = 10_000, 100_000
    router.configure(0, mac=0x020000000051, address="192.0.2.1")
    ports.configure(0, gateway="192.0.2.1")
    net.run_for(5)
    assert ports.next_hop(0) == 0x020000000051

    announcements = net.drop(lambda f: f.src == 1, times=3)
    router.configure(0, mac=0x020000000052)
    net.run_for(90)
    assert ports.next_hop(0) == 0x020000000051 and len(announcements) == 3
    net.run_for(15)
    assert ports.next_hop(0) == 0x020000000052

    asked = net.drop(lambda f: f.src == 0, times=None)
    net.run_for(310)
    gaps = [round((b.time_ps - a.time_ps) / 1e6) for a, b in pairwise(asked)]
    assert gaps == [10, 10, 10, 10, 80, 80] and ports.next_hop(0) == 0x020000000052


@pytest.mark.parametrize("ip", [4, 6])
@quick()
def test_a_neighbour_is_resolved_and_a_missing_one_given_up(net, ip):
    ports, peer = net.hosts[0].nic.ports, net.hosts[1].nic
    ports.retry_ns = 5000
    peer.ports.configure(1, mac=0x020000000077)
    assert ports.neighbour(peer.ip(ip)) is None
    net.run_for(8)
    assert [ports.neighbour(peer.ip(ip), n) for n in (None, 1)] == [peer.mac, 0x020000000077]
    net.frames.clear()
    assert ports.neighbour(peer.ip(ip) + 1) is None
    net.run_for(50)
    assert sorted((f.src, f.plane) for f in net.frames) == [(0, 0)] * 5 + [(0, 1)] * 5
