"""SRv6 to many peers from one profile: the QP supplies the part of each EV that names its peer."""

from wire_tools import MTU, all_succeed, quick

from mrc_driver import PortsChanged, ProbeAnswered

FABRIC = {"routing": "srv6", "hosts": 13, "hosts_per_t0": 1}


def check_many_peers(net):
    ends = []
    for peer in range(1, net.scenario.fabric.hosts):
        a, b = net.connect(0, peer)
        for end in (a, b):
            end.qp.reset()
        net.join(0, a.qp, peer, b.qp, shared=True)
        a.host.nic.destroy_ev_profile(net.profile(0, peer))
        ends.append(a)
    nic = ends[0].host.nic
    assert len(ends) > nic.config.profiles and len({end.qp.profile for end in ends}) == 1
    for end in ends:
        net.write(end, 3 * MTU)
        net.write(end.peer, MTU)
    assert all_succeed(net)
    assert net.fabric.counts.dropped == 0

    ids = [nic.controller.probe(end.qp.peer, end.qp.profile, 1) for end in ends[:4]]
    net.run_for(8)
    answers = {(e.id, e.peer) for e in ends[0].host.events if isinstance(e, ProbeAnswered)}
    assert answers == {(n, end.qp.peer.ip) for n, end in zip(ids, ends, strict=False)}

    nic.controller.deny_port(1)
    report = PortsChanged(nic.ip(6), frozenset({2}))
    net.run_until(lambda: all(report in end.peer.host.events for end in ends), limit_us=200)
    assert net.fabric.counts.dropped == 0


@quick(fabric=FABRIC)
def test_one_profile_carries_writes_probes_and_reports_to_more_peers_than_profiles(net):
    check_many_peers(net)


@quick(fabric=FABRIC | {"srh": True})
def test_the_same_with_an_srh(net):
    check_many_peers(net)
