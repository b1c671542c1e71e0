"""Frames and choices that other implementations have, and our own NIC never makes."""

from dataclasses import replace
from ipaddress import IPv6Address

import pytest
from wire_tools import (
    MTU,
    all_succeed,
    counters,
    forge,
    forge_write,
    frames,
    inject,
    lone_responder,
    nth,
    packets,
    quick,
    settings,
)

from mrc_driver import Ev, EvMode, ProbeAnswered, State, registers
from mrc_golden.wire.icrc import icrc
from mrc_golden.wire.packets import ENDPOINT_QP, Ack, Endpoint, Opcode, Probe, Sack

BTH = 54 + 8


def edited(frame, at, new):
    """With its iCRC made good."""
    frame = frame[:at] + new + frame[at + len(new) : -4]
    return frame + icrc(frame[14:], True)


@quick()
def test_other_transports_versions_and_partitions_are_dropped_and_harm_no_qp(net):
    a, b = net.connect()
    victim = net.message(a, 8)
    good = forge_write(victim, 0)
    others = [edited(good, BTH, bytes([opcode])) for opcode in (0x81, 0x0A, 0x11, 0x4A, 0xEA)]
    others += [edited(good, BTH + 1, bytes([1 << bit])) for bit in range(4)]
    others += [edited(good, BTH + 2, (0xFFFF ^ 1 << bit).to_bytes(2)) for bit in range(15)]
    inject(net, b, *others, settle_us=6)
    assert victim.untouched and not net.frames and counters(b)["drop_foreign"] == len(others)
    inject(net, b, edited(good, BTH + 2, b"\x7f\xff"))  # a limited member of our partition
    assert victim.target.read() == victim.source.read() and b.qp.state is State.RTS


@quick()
def test_control_packets_have_a_p_key_of_their_own(net):
    a, b = net.connect()
    for end in (a, b):
        end.host.nic.control.set(registers.P_KEY, 0x8123)
        end.host.nic.control.set(registers.CONTROL_P_KEY, 0x8456)
    net.drop(nth("data", 0, 1))
    net.write(a, 2 * MTU)
    a.host.nic.controller.probe(a.qp.peer, a.qp.profile, 0)
    assert all_succeed(net)
    keys = {(f.kind, f.frame[BTH + 2 : BTH + 4].hex()) for f in net.frames}
    control = ("sack", "probe", "endpoint_request", "endpoint_response")
    assert keys == {("data", "8123"), ("ack", "8123"), *((kind, "8456") for kind in control)}

    probe, write = forge(b, Opcode.PROBE, 0, Probe(1)), forge_write(net.message(a, 8), 2)
    ack = forge(b, Opcode.ACK, 0, Ack(0x1F, 0))
    for frame, key, drops in (
        (probe, 0x123, 0),
        (probe, 0x457, 1),
        (write, 0x456, 2),
        (ack, 0x456, 3),
    ):
        inject(net, b, edited(frame, BTH + 2, key.to_bytes(2)))
        assert counters(b)["drop_foreign"] == drops


@pytest.mark.parametrize("first", [0, 1, 0x7FFF, 0xFFFE])
@pytest.mark.parametrize("order", ["0123", "3210", "2031", "1302"])
@quick()
def test_a_peer_may_count_its_rqmsn_from_anywhere(net, first, order):
    a, b = lone_responder(net, max_wimm=4, recv_depth=8)
    for wr_id in range(8):
        b.qp.post_receive(wr_id)
    b.host.nic.control.fence()
    for n in [*map(int, order), *(4 + int(n) for n in reversed(order))]:
        header = {"rqmsn": first + n & 0xFFFF, "msn": n, "immdt": 100 + n}
        frame = forge_write(net.message(a, 8), n, Opcode.WRITE_ONLY_IMM, header=header)
        inject(net, b, frame, settle_us=1)
    net.run_for(3)
    assert [(c.wr_id, c.immediate) for c in b.completions] == [(n, 100 + n) for n in range(8)]


@pytest.mark.parametrize(("receives", "span", "syndrome"), [(8, 4, 0), (8, 5, 0x61), (3, 4, 0x63)])
@quick()
def test_an_older_immediate_that_comes_late_counts_against_the_limits(
    net, receives, span, syndrome
):
    a, b = lone_responder(net, max_wimm=4, recv_depth=8)
    for wr_id in range(receives):
        b.qp.post_receive(wr_id)
    b.host.nic.control.fence()
    for n in (span, 1):
        header = {"rqmsn": n - 3 & 0xFFFF}
        inject(net, b, forge_write(net.message(a, 8), n, Opcode.WRITE_ONLY_IMM, header=header))
    naks = [(p.psn, p.header.syndrome) for p in packets(net, "ack")]
    assert naks == [(1, syndrome)] * bool(syndrome)


@pytest.mark.parametrize(("ip", "kept"), [(6, 20), (6, 24), (6, 27), (4, 24)])
@quick()
def test_a_packet_trimmed_to_its_bth_is_nacked_with_no_timestamp(net, ip, kept):
    a, b = lone_responder(net)
    b.qp.reset()
    b.qp.connect(a.qp.address(ip))
    frame = forge_write(net.message(a, 200), 5, ip=ip, route={"dscp": 44}, tx_timestamp=77)
    inject(net, b, frame[: (54 if ip == 6 else 34) + kept].ljust(60, b"\xff"))
    (nack,) = packets(net, "nack")
    assert (nack.header.nack_psn, nack.udp_length, nack.tx_timestamp) == (5, 248, 0)


@quick()
def test_a_probe_that_is_marked_as_trimmed_gets_its_sack(net):
    _, b = lone_responder(net, service_time=False)
    probe = forge(b, Opcode.PROBE, 0, Probe(0x1357), route={"dscp": 44}, tx_timestamp=77)
    inject(net, b, probe, probe[: 54 + 28], probe[: 54 + 27])
    found = [(p.header.pr, p.header.ack_psn_offset, p.tx_timestamp) for p in packets(net, "sack")]
    assert found == [(1, 0x1357, 77), (1, 0x1357, 0)] and counters(b)["drop_malformed"] == 1


@pytest.mark.parametrize("ip", [4, 6])
@pytest.mark.parametrize("tag", [b"", b"\x81\x00\x60\x64"])
@quick()
def test_an_srh_may_have_two_segments(net, ip, tag):
    a, b = lone_responder(net, max_wimm=1, recv_depth=1)
    b.qp.reset()
    b.qp.post_receive()
    b.qp.connect(a.qp.address(ip))
    message, route = net.message(a, 77, dst_offset=5), {"encapsulation": 2}

    def with_segments(frame, count):
        more, frame = 16 * (count - 1), bytearray(frame)
        frame[18:20] = (int.from_bytes(frame[18:20]) + more).to_bytes(2)
        frame[55], frame[58], frame[78:78] = 2 * count, count - 1, b"\x5a" * more
        return bytes(frame[:12] + tag + frame[12:])

    write = forge_write(message, 0, Opcode.WRITE_ONLY_IMM, ip=ip, route=route, tx_timestamp=1)
    inject(net, b, with_segments(write, 3))
    assert message.untouched and counters(b)["drop_foreign"] == 1
    inject(net, b, with_segments(write, 2))
    assert message.target.read() == message.source.read() and len(b.completions) == 1


def ev_probe(to, request_id, source=None, **fields):
    route = {"source_ip": int(source)} if source else {}
    fields |= {"dest_qp": ENDPOINT_QP, "route": route}
    return forge(to, Opcode.ENDPOINT_REQUEST, request_id, Endpoint(1), **fields)


@quick(nic={"host_latency_ns": 2000})
def test_an_endpoint_response_allows_for_its_service_time(net):
    a, b = lone_responder(net)
    kinds = ({"tx_timestamp": 1000}, {}, {"tx_timestamp": 1000, "tsr": True})
    # Behind a write, for which it waits.
    inject(net, b, forge_write(net.message(a, 8), 0), *(ev_probe(b, 1, **k) for k in kinds))
    corrected, bare, private = (p.tx_timestamp for p in packets(net, "endpoint_response"))
    assert 13 <= corrected - 1000 <= 20 and 13 <= bare <= 20 and private == 1000


@quick(fabric={"routing": "srv6", "srh": True})
def test_an_ev_probe_is_answered_over_srv6(net):
    a, _ = net.connect()
    ids = [a.host.nic.controller.probe(a.qp.peer, a.qp.profile, ev) for ev in range(16)]
    net.run_for(10)
    assert sorted(e.id for e in a.host.events if isinstance(e, ProbeAnswered)) == ids
    routes = [packet.route for packet in packets(net, "endpoint_response")]
    assert {route.encapsulation for route in routes} == {2}
    assert len({route.srh_segment for route in routes}) > 1


@quick(fabric={"routing": "srv6"}, fault=[{"target": "t1:0:2"}])
def test_the_answer_to_an_ev_probe_avoids_a_path_that_is_known_to_be_dead(net):
    a, b = net.connect()
    for _ in range(3):
        net.write(b, 60 * MTU)
    assert all_succeed(net) and counters(b)["evs_retired"]
    profile, controller = a.qp.profile, a.host.nic.controller
    ev = next(n for n, e in enumerate(profile.evs) if e.port == 1 and e.value >> 64 & 3 != 2)
    ids = [controller.probe(a.qp.peer, profile, ev) for _ in range(16)]
    net.run_for(10)
    answered = [e.id for e in a.host.events if isinstance(e, ProbeAnswered)]
    assert answered == ids


@quick()
def test_each_peer_is_answered_by_its_own_sid_for_as_long_as_it_has_a_qp(net):
    a, b = lone_responder(net)
    nic = b.host.nic
    profile = nic.create_ev_profile([Ev(0xFC << 120 | n, 1) for n in (1, 2, 3)], EvMode.SRV6)
    # The first four are in one list.
    ips = [IPv6Address(f"fd00::{low}") for low in ("10", "100", "1:0", "23", "77")]
    qps = []
    for n, ip in enumerate([*ips[:3], ips[1], ips[4]]):
        qps.append(nic.create_qp(b.host.cq))
        qps[-1].connect(replace(a.qp.address(), ip=ip, peer_sid=n + 1 << 16), profile)

    def sids():
        nic.control.fence()
        net.frames.clear()
        inject(net, b, *(ev_probe(b, n, ip) for n, ip in enumerate(ips)), settle_us=6)
        assert [f.destination for f in net.frames] == [ip.packed for ip in ips]
        return [f.inner > 14 and int.from_bytes(f.frame[50:54]) for f in net.frames]

    assert sids() == [0x10001, 0x20002, 0x30003, False, 0x50001]
    for gone in (1, 0, 4):
        nic.destroy_qp(qps[gone])
    profile.deny(1)
    assert sids() == [False, 0x40003, 0x30003, False, False]


@pytest.mark.parametrize(
    ("options", "first", "again"),
    [
        ({"dscp": 10}, 10, 10),
        ({"dscp_retx": 11}, 24, 11),
        ({"dscp_retx": 11, "trimming": True}, 26, 11),
        ({"dscp": 0, "dscp_retx": 63}, 0, 63),
    ],
)
@quick()
def test_a_qp_and_its_resends_may_have_their_own_dscps(net, options, first, again):
    a, _ = net.connect(**options)
    net.drop(nth("data", 0, 1))
    net.write(a, 2 * MTU)
    assert all_succeed(net)
    found = {(f.kind, f.rtx, f.traffic_class >> 2) for f in net.frames if f.src == 0}
    assert found == {("data", False, first), ("probe", False, first), ("data", True, again)}


@quick(nic={"preset": "100g", "cc": "fixed", "cwnd": 1 << 20})
def test_a_peers_mpr_is_ignored_without_dynamic_mpr(net):
    a, _ = lone_responder(net, timeout_ns=100_000, tail_probe_ns=100_000)
    net.write(a, 1)
    net.run_for(2)
    inject(net, a, forge(a, Opcode.SACK, 0, Sack(0, 0, 0, 0, 0, 1, 0, 1, 0, 1)))
    net.write(a, 200 * MTU)
    net.run_for(20)
    assert counters(a)["rx_sacks"] == 1 and len(frames(net, "data")) == 201


def check_dialect(net, port, mask, per_direction, restarts):
    a, b = net.connect(timeout_ns=32_000)
    net.drop(lambda frame: frame.kind == "data" and frame.psn == 0, times=2)
    net.write(a, 40 * MTU)
    assert all_succeed(net)
    assert {f.frame[56:58] for f in net.frames} == {port.to_bytes(2)}
    first, fast, third = (f.time_ps / 1e6 for f in frames(net, "data") if f.psn == 0)
    assert 3 < fast - first < 20 and third - first > 32
    assert third - fast == pytest.approx(32.8, abs=1) if restarts else third - fast < 30

    a.host.nic.controller.deny_port(1)
    net.run_for(8)
    assert packets(net, "endpoint_request")[0].header.port_status_mask == mask
    assert b.host.events[-1].ports == {2}

    b.qp.reset()
    b.qp.connect(replace(a.qp.address(), trim_nack=False))
    trimmed = {"dscp": settings(b.host)["dscp_trimmed"]}
    inject(net, b, forge_write(net.message(a, 200), 0, route=trimmed), plane=1)
    assert (len(frames(net, "nack")), counters(b)["drop_trimmed"]) == (per_direction, 1)


@quick()
def test_the_default_dialect(net):
    check_dialect(net, 4791, 0b10, per_direction=False, restarts=False)


@quick(nic={"dialect": "spec"})
def test_the_dialect_of_the_specifications_letter(net):
    check_dialect(net, 4971, 0b100, per_direction=True, restarts=True)
    a, _ = net.connect()
    net.frames.clear()
    for _ in range(6):
        net.write(a, 8)
    assert all_succeed(net) and all(packet.ack_req for packet in packets(net, "data"))


@quick(nic={"dialect": "dpdk"})
def test_the_dialect_of_the_dpdk_stack(net):
    check_dialect(net, 4971, 0b10, per_direction=True, restarts=False)
    found = settings(net.hosts[0])
    assert (found["dscp_trimmed"], found["nack_out_of_window"]) == (49, 1)


@pytest.mark.parametrize("number", [0xAAAAAA, 0x555555])
@quick()
def test_a_peers_qp_number_may_have_any_of_its_24_bits(net, number):
    a, b = net.connect()
    a.qp.reset()
    a.qp.connect(replace(b.qp.address(), qp=number))
    net.write(a, 8).checked = False
    net.run_for(3)
    assert [frame.dest_qp for frame in frames(net, "data")] == [number]
    a.qp.reset()
