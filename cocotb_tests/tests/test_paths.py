"""EV selection, path health, ports, routing and the controller."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from wire_tools import MTU, counters, forge, frames, inject, mute, packets, parse, quick

from mrc_driver import (
    Ev,
    EvChanged,
    EvMode,
    EvState,
    PortsChanged,
    ProbeAnswered,
    Status,
    registers,
)
from mrc_golden.wire.packets import Nack, Opcode, Reason, Sack


def explicit(net, per_port, *, ports=(1, 2), mode=EvMode.UDP, profile=None, **options):
    """A connection whose sender has EVs 0xC000, 0xC001, ... dealt over the ports in turn."""
    a, b = net.connect(ev_events=True, **options)
    evs = [Ev(0xC000 + n, ports[n % len(ports)]) for n in range(per_port * len(ports))]
    a.qp.reset()
    a.qp.connect(b.qp.address(), a.host.nic.create_ev_profile(evs, mode, **(profile or {})))
    return a, b


def in_turn(net, per_port, **arguments):
    """With EVs that name their paths, and so are never reused out of turn."""
    return explicit(net, per_port, mode=EvMode.STRUCTURED, **arguments)


def used(net, start=0, kind="data", src=0):
    """The EVs taken, by their number in `explicit`."""
    return [f.ev - 0xC000 for f in net.frames[start:] if (f.kind, f.src) == (kind, src)]


def send(net, end, count):
    start = len(net.frames)
    assert net.wait(net.write(end, count * MTU)) == [Status.SUCCESS]
    return used(net, start)


def changes(end):
    return [(e.ev, e.state) for e in end.host.events if isinstance(e, EvChanged)]


@quick()
def test_each_lap_uses_every_active_ev_once_in_a_new_order(net):
    a, _ = in_turn(net, 8, ports=(2,), profile={"backups": 2})
    order = send(net, a, 24)
    laps = [tuple(order[n : n + 6]) for n in range(0, 24, 6)]
    assert all(sorted(lap) == list(range(6)) for lap in laps)
    assert len(set(laps)) == 4
    assert {frame.plane for frame in frames(net, "data")} == {1}


@quick(nic={"preset": "100g"})
def test_one_plane_with_many_rows_of_evs(net):
    a, _ = in_turn(net, 100, ports=(1,), profile={"backups": 10})
    assert Counter(send(net, a, 180)) == dict.fromkeys(range(90), 2)
    a.qp.profile.deny(*range(99))
    a.qp.profile.restore(41)
    assert set(send(net, a, 5)) == {41}


@quick()
def test_denied_evs_and_ports_carry_nothing_until_restored(net):
    a, b = explicit(net, 4, profile={"backups": 0})
    a.qp.profile.deny(0, 2, 5)
    assert set(send(net, a, 30)) == {1, 3, 4, 6, 7}
    net.wait(net.write(b, 30 * MTU))
    assert {0, 2, 5}.isdisjoint(used(net, kind="sack"))
    assert a.qp.ev_state(5) is EvState.DENIED
    a.host.nic.controller.deny_port(2)
    assert set(send(net, a, 10)) == {4, 6}
    assert PortsChanged(a.host.nic.ip(6), frozenset({1})) in b.host.events

    a.qp.profile.deny(4, 6)
    stuck = net.write(a, MTU)
    net.run_for(20)
    assert stuck.untouched
    a.qp.profile.restore(0, 2, 4, 5, 6)
    a.host.nic.controller.restore_port(2)
    net.wait()
    net.run_for(1.024 * 2**net.options.timeout)  # until an empty plane is looked at again
    assert set(send(net, a, 30)) == set(range(8))


@pytest.mark.parametrize("news", ["ecn", "trimmed", "last hop", "always skip"])
@quick(nic={"cc": "fixed"})
def test_news_of_one_packet_changes_its_ev(net, news):
    a, _ = explicit(net, 4, ports=(1,), profile={"backups": 0}, timeout_ns=1e6, tail_probe_ns=1e6)
    mute(net, 0)
    net.write(a, 4 * MTU)
    net.run_for(4)
    ev = used(net)[1]
    if news in ("ecn", "always skip"):
        sack = Sack(1 if news == "ecn" else 2, 0, 2, 0, 0xFFFFFF, 0, 0, 1, 1, 0)
        inject(net, a, forge(a, Opcode.SACK, 0xFFFFFF, sack), settle_us=2)
    else:
        reason = Reason.TRIMMED if news == "trimmed" else Reason.TRIMMED_LASTHOP
        inject(net, a, forge(a, Opcode.NACK, 1, Nack(reason, 0, 1)), settle_us=2)
    net.write(a, 12 * MTU)
    net.run_for(6)
    turns = used(net)[4:15].count(ev)
    assert {"ecn": turns == 2, "trimmed": turns == 2, "always skip": turns == 0}.get(
        news, turns >= 2
    )
    assert changes(a) == [(ev, EvState.ASSUMED_BAD)] * (news == "always skip")
    a.qp.reset()


@quick()
def test_a_dead_ev_gives_way_to_a_backup_and_probes_bring_it_back(net):
    a, _ = in_turn(net, 4, profile={"backups": 1})
    dead = [True]
    net.drop(lambda frame: dead[0] and (frame.src, frame.ev) == (0, 0xC002), times=None)
    send(net, a, 60)
    assert changes(a) == [(2, EvState.ASSUMED_BAD)] and a.qp.ev_state(2) is EvState.ASSUMED_BAD
    assert set(send(net, a, 60)) == {0, 4, 6, 1, 3, 5}  # 6 is the backup of that plane
    dead[0], healed = False, len(net.frames)
    while len(changes(a)) == 1:
        send(net, a, 1)
    # It lost probes too, so one lucky answer is not enough.
    assert used(net, healed, "probe").count(2) in (6, 7)
    assert set(send(net, a, 30)) == set(range(6))


@quick(nic={"cc": "fixed"})
def test_the_floor_keeps_evs_active(net):
    a, _ = explicit(net, 8, profile={"min_active": 11}, timeout_ns=1e6, tail_probe_ns=1e6)
    mute(net, 0)
    net.write(a, 12 * MTU)
    net.run_for(5)
    assert len(set(used(net))) > 5
    for psn in range(12):
        always_skip = Sack(2, 0, psn + 1, 0, 0xFFFFFF, 0, 0, 1, 1, 0)
        inject(net, a, forge(a, Opcode.SACK, 0xFFFFFF, always_skip), settle_us=0.5)
    assert counters(a)["evs_retired"] == 5
    a.qp.reset()


@quick(nic={"retry_exponential": 0})
def test_timeouts_retire_no_ev(net):
    a, _ = explicit(net, 8)
    mute(net, 0)
    assert net.wait(net.write(a, 16 * MTU)) == [Status.RETRY_EXC_ERR]
    assert counters(a)["timeouts"] > 0 and counters(a)["evs_retired"] == 0


@pytest.mark.parametrize("mode", [EvMode.UDP, EvMode.STRUCTURED])
@quick(nic={"cc": "fixed"})
def test_only_under_ecmp_is_an_ev_that_came_through_unmarked_taken_again(net, mode):
    a, _ = explicit(net, 8, ports=(1,), mode=mode, profile={"backups": 0})
    taken = [ev for _ in range(4) for ev in send(net, a, 1)]
    assert len(set(taken)) == (1 if mode is EvMode.UDP else 4)
    net.fabric.hooks.append(lambda frame: frame.kind == "data" and frame.mark())
    assert len({ev for _ in range(4) for ev in send(net, a, 1)}) == 4


@quick(
    on=("golden",),
    nic={"preset": "400g", "mtu": 4096},
    fabric={"loss": 0.05, "link_delay_ns": 1000},
)
def test_random_loss_does_not_drain_the_active_set(net):
    a, _ = net.connect()
    assert net.wait(net.write(a, 5000 * 4096), limit_us=3000) == [Status.SUCCESS]
    late = frames(net, "data")[-1200:]
    for plane in range(4):
        assert len({frame.ev for frame in late if frame.plane == plane}) >= 24


@quick(fabric={"routing": "structured"}, fault=[{"target": "t1:0:1"}], nic={"timeout_us": 16})
def test_replies_leave_a_dead_path_although_their_sender_has_no_data(net):
    a, b = net.connect()
    net.wait(net.write(a, 700 * MTU))

    def share_via_dead_t1(sacks):
        return sum(frame.plane == 0 and frame.ev & 3 == 1 for frame in sacks)

    sacks = frames(net, "sack", 1)
    assert share_via_dead_t1(sacks[:60]) > 0 and share_via_dead_t1(sacks[-40:]) == 0
    assert counters(b)["evs_retired"] > 0 and counters(b)["tx_packets"] == 0


@quick(fault=[{"target": "port:1:0", "at_us": 15, "for_us": 30}])
def test_a_port_that_goes_down_is_reported_and_avoided_at_both_ends(net):
    a, b = net.connect()
    net.write(a, 400 * MTU)
    assert net.wait() == [Status.SUCCESS]
    down, up = frozenset({2}), frozenset({1, 2})
    assert b.host.events == [PortsChanged(None, down), PortsChanged(None, up)]
    assert a.host.events == [PortsChanged(b.host.nic.ip(6), ports) for ports in (down, up)]
    on_plane = [frame.time_ps / 1e6 for frame in net.frames if frame.plane == 0]
    assert not [time for time in on_plane if 25 < time < 45] and max(on_plane) > 60
    requests, answers = packets(net, "endpoint_request"), packets(net, "endpoint_response")
    assert {(p.dest_qp, p.psn, p.header.port_status_mask) for p in requests} == {
        (2, 1, 2),
        (2, 2, 3),
    }
    assert sorted(p.psn for p in answers) == sorted(p.psn for p in requests)


@quick()
def test_an_ev_probe_gives_the_round_trip_of_one_path(net):
    a, b = explicit(net, 4)
    net.fabric.hooks.append(
        lambda frame: (frame.src, frame.ev) == (0, 0xC003) and frame.delay(5000)
    )
    net.drop(lambda frame: frame.ev == 0xC004)
    a.qp.profile.deny(3)
    ids = [a.host.nic.controller.probe(b.qp.address(), a.qp.profile, ev) for ev in (2, 3, 4)]
    net.run_for(12)
    near, far = a.host.events
    assert isinstance(near, ProbeAnswered) and [near.id, far.id] == ids[:2]
    assert 800 < near.rtt_ns < 3000 and far.rtt_ns - near.rtt_ns == pytest.approx(5000, abs=400)
    assert [frame.plane for frame in frames(net, "endpoint_request")].count(1) == 1


def check_routing(net, encapsulation):
    a, b = net.connect(trimming=True)
    net.drop(lambda frame: frame.kind == "data")
    net.write(a, 40 * MTU)
    net.write(b, 5)
    assert net.wait() == [Status.SUCCESS] * 2
    assert all(net.fabric.t1_packets(plane, t1) for plane in range(2) for t1 in range(4))
    sent = [(frame.kind, frame.rtx, parse(net, frame)) for frame in net.frames]
    assert {packet.route.encapsulation for _, _, packet in sent} == {encapsulation}
    classes = {(kind, rtx and kind == "data"): p.route.dscp for kind, rtx, p in sent}
    assert classes.items() >= {("data", False): 26, ("data", True): 28, ("sack", False): 48}.items()


@quick(fabric={"routing": "structured"})
def test_structured_evs(net):
    check_routing(net, 0)


@quick(fabric={"routing": "srv6"}, nic={"ip": 4})
def test_srv6(net):
    check_routing(net, 1)


@quick(fabric={"routing": "srv6", "srh": True})
def test_srv6_with_an_srh(net):
    check_routing(net, 2)


@quick()
def test_the_registers_for_readings_that_conflict(net):
    for host in net.hosts.values():
        for register, value in (
            (registers.UDP_PORT, 4971),
            (registers.EV_SWAP, 1),
            (registers.P_KEY, 0x8001),
        ):
            host.nic.control.set(register, value)
    a, _ = explicit(net, 2, mode=EvMode.STRUCTURED)
    assert net.wait(net.write(a, 8)) == [Status.SUCCESS]
    (frame,), (sack,) = frames(net, "data"), frames(net, "sack")
    assert frame.ev >> 16 & 0xFFF0 == 0xC000 and frame.ev & 0xFFFF == 0
    assert frame.frame[frame.udp + 2 : frame.udp + 4] == (4971).to_bytes(2)
    assert sack.frame[sack.udp + 10 : sack.udp + 12] == b"\x80\x01"
    assert int.from_bytes(sack.frame[sack.udp + 24 : sack.udp + 28]) == frame.ev >> 16


@quick()
def test_optional_features_need_both_ends(net):
    a, b = net.connect(dynamic_mpr=True)
    b.qp.reset()
    b.qp.connect(replace(a.qp.address(), dynamic_mpr=False, service_time=False), net.profile(1, 0))
    net.wait(net.write(a, 8))
    (data,), (sack,) = packets(net, "data"), packets(net, "sack")
    assert (sack.header.mpr, sack.tx_timestamp) == (0, data.tx_timestamp)


@quick(
    nic={"mtu": 1024, "rtl_hosts": [0, 1]},
    fabric={"hosts": 5, "trimming": True, "link_delay_ns": 300},
)
def test_an_incast_is_trimmed_marked_and_repaired_without_a_timeout(net):
    ends = [net.connect(sender, 0, timeout_ns=100_000)[0] for sender in range(1, 5)]
    for end in ends:
        net.write(end, 48 * 1024)
    assert set(net.wait()) == {Status.SUCCESS}
    assert counters(ends[0])["rx_nacks"] > 0 and counters(ends[0].peer)["rx_ecn"] > 0
    assert sum(counters(end)["timeouts"] for end in ends) == 0


@quick()
def test_a_write_completes_although_all_the_usual_reply_paths_are_dead(net):
    b, a = explicit(net, 8, ports=(1,))
    net.drop(lambda frame: frame.src == 0 and frame.ev < 0xC004, times=None)
    assert net.wait(net.write(a, 8)) == [Status.SUCCESS]
    assert counters(b)["drop_duplicate"] > 0


@quick()
def test_backups_carry_the_data_when_all_active_evs_are_denied(net):
    a, _ = explicit(net, 8, profile={"backups": 2})
    a.qp.profile.deny(*range(12))
    assert set(send(net, a, 40)) <= {12, 13, 14, 15}


@quick()
def test_a_port_report_does_not_outlive_the_connection(net):
    a, b = net.connect()
    b.host.nic.controller.deny_port(1)
    net.run_for(5)
    for end in (a, b):
        end.qp.reset()
    b.host.nic.controller.restore_port(1)
    net.join(0, a.qp, 1, b.qp)
    net.wait(net.write(a, 8 * MTU))
    assert {frame.plane for frame in frames(net, "data")} == {0, 1}


@quick()
def test_every_bit_of_an_srv6_ev_reaches_the_wire(net):
    a, b = net.connect(timeout_ns=1e6, tail_probe_ns=1e6)
    mute(net, 0)
    pattern = random.Random(1).getrandbits(256)
    values = {pattern, pattern ^ (1 << 256) - 1}
    profile = a.host.nic.create_ev_profile([Ev(value, 1) for value in values], EvMode.SRV6_SRH)
    a.qp.reset()
    a.qp.connect(b.qp.address(), profile)
    net.write(a, 2 * MTU).checked = False
    net.run_for(3)
    # The outer destination, and the SRH's one segment.
    sent = {int.from_bytes(f.frame[38:54] + f.frame[62:78]) for f in frames(net, "data")}
    assert sent == values
    a.qp.reset()
