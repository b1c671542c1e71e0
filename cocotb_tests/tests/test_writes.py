"""Payloads arrive exactly. The script checks every target and its guard bytes."""

from dataclasses import replace
from itertools import groupby

import pytest
from wire_tools import MTU, all_succeed, counters, frames, packets, quick, stall

from mrc_driver import FixedWindow, Sge, Status, registers


@quick()
def test_lengths_0_to_256_from_every_byte_lane(net):
    a, _ = net.connect()
    for length in range(257):
        for lane in range(8):
            net.write(a, length, 4090 + lane & 4095, 4000 + (3 * lane + length) % 8)
    assert all_succeed(net)
    assert counters(a)["tx_retransmits"] == 0


@pytest.mark.parametrize("mtu", [256, 512, 1024, 2048, 4096])
@quick(nic={"mtu": 4096, "ip": 4})
def test_lengths_round_each_mtu_multiple(net, mtu):
    a, _ = net.connect(mtu=mtu)
    lengths = [multiple * mtu + step for multiple in (1, 2, 3) for step in (-1, 0, 1)]
    for n, length in enumerate(lengths):
        net.write(a, length, 4085 + n, 4095 - n)
    assert all_succeed(net)
    assert len(frames(net, "data")) == sum(-(-length // mtu) for length in lengths)


@quick(nic={"preset": "100g", "mtu": 4096})
def test_every_byte_lane_of_a_512_bit_bus(net):
    a, _ = net.connect()
    for length in range(257):
        net.write(a, length, 4032 + length % 64, 4032 + (5 * length + length // 64) % 64)
    for lane in range(64):
        net.write(a, 4096 * (1 + lane % 2) + lane % 3 - 1, lane, 4095 - lane)
    assert all_succeed(net)


@quick()
def test_msns_start_at_1_and_only_last_packets_ask_for_an_ack(net):
    a, _ = net.connect()
    net.write(a, 2 * MTU + 5)
    net.write(a, 0)
    assert all_succeed(net)
    sent = sorted(packets(net, "data"), key=lambda packet: packet.psn)
    assert [(p.header.msn, p.header.rqmsn) for p in sent] == [(1, 0)] * 3 + [(2, 0)]
    assert [packet.ack_req for packet in sent] == [False, False, True, True]
    assert packets(net, "ack")[-1].header == (0x1F, 2)


@quick()
def test_a_2_gib_write_starts_and_a_longer_one_is_refused(net):
    a, b = net.connect()
    source, target = a.host.memory.alloc(2**31), b.host.memory.alloc(2**31)
    sge = a.host.nic.register_memory(source, 2**31).sge()
    r_key = b.host.nic.register_memory(target, 2**31, remote_write=True).r_key
    a.host.memory.write(source + 19 * MTU, b"far along")
    a.qp.post_write(sge, target, r_key)
    net.run_until(lambda: b.host.memory.read(target + 19 * MTU, 9) == b"far along")
    assert {packet.header.dma_length for packet in packets(net, "data")} == {2**31}
    a.qp.reset()

    c, _ = net.connect()
    c.qp.post_write(sge, target, r_key)
    # Past the driver's own check: one more byte in the entry that the NIC is about to read.
    entry = c.qp._sq.address
    a.host.memory.write(entry + 44, (1).to_bytes(4, "little"))
    net.run_until(lambda: c.completions)
    assert c.completions[0].status is Status.LOC_LEN_ERR


@pytest.mark.parametrize("cuts", [(0, 0), (1, 2), (MTU, MTU), (MTU - 1, 2 * MTU + 3), (9, 700)])
@quick()
def test_gather_lists(net, cuts):
    a, _ = net.connect()
    message = net.message(a, 700, dst_offset=5)
    data, message.sges = message.source.read(), []
    for start, end in zip((0, *cuts), (*cuts, 700), strict=True):
        part = net.message(a, end - start, src_offset=4090 - start).source
        part.memory.write(part.address, data[start:end])
        message.sges.append(Sge(part.address, part.length, net.regions[0].l_key))
    message.post()
    assert all_succeed(net)


@quick()
def test_regions_translate_virtual_addresses(net):
    a, b = net.connect()
    message = net.message(a, 600, 7, 9)
    source = a.host.nic.register_memory(message.source.address, 600, address=2**64 - 600)
    target = b.host.nic.register_memory(message.target.address, 600, address=1, remote_write=True)
    message.sges, message.remote_address, message.r_key = [source.sge()], 1, target.r_key
    message.post()
    assert all_succeed(net)


@quick(nic={"first_psn": 0xFFFFF8}, fabric={"loss": 0.05, "jitter_ns": 500}, seed=3)
def test_psn_msn_ring_index_and_timestamp_wrap(net):
    for host in net.hosts.values():
        host.nic.control.set(registers.TIME, 2**32 - 80)
    cq = net.hosts[0].create_cq(4)
    a, _ = net.connect(first_msn=0xFFFFFD, send_depth=4, cq=cq)
    for _ in range(14):
        net.write(a, 3 * MTU)
    assert all_succeed(net)
    sent = packets(net, "data")
    assert {0xFFFFFF, 0} <= {packet.psn for packet in sent}
    assert {0xFFFF, 0} <= {packet.header.msn for packet in sent}
    assert max(packet.header.msn for packet in packets(net, "ack")[-2:]) == 10
    assert sent[0].tx_timestamp > 0xFF00 > sent[-1].tx_timestamp
    assert any(packet.rtx for packet in sent)


@quick(stalls=0.3, on=("verilator", "verilator-stock"), fabric={"loss": 0.03})
def test_random_stalls_on_every_channel(net):
    ends = [end for _ in range(2) for end in net.connect()]
    for n in range(24):
        net.write(ends[n % 4], 97 * n, n, 4090 - n)
    assert all_succeed(net)


@quick(on=("verilator",), nic={"mtu": 1024})
def test_one_port_stalled_for_10000_cycles_under_two_way_traffic(net):
    a, b = net.connect()
    a.host.card.stall("tx0", 10_000)
    for _ in range(4):
        net.write(a, 8000)
        net.write(b, 8000)
    assert all_succeed(net)
    # Everything went round it, and receive never waited for it.
    assert not [frame for frame in net.frames if (frame.src, frame.plane) == (0, 0)]
    assert counters(a)["drop_overflow"] == 0
    net.run_for(50)
    net.write(a, 8000)
    assert all_succeed(net)
    assert [frame for frame in net.frames if (frame.src, frame.plane) == (0, 0)]


@quick(nic={"mtu": 1024, "cc": "fixed"})
def test_qps_share_the_ports_evenly(net):
    ends = [net.connect()[0] for _ in range(6)]
    for end in ends:
        net.write(end, 44 * 1024)
    assert all_succeed(net)
    middle = [frame.dest_qp for frame in frames(net, "data")][48:144]
    shares = [middle.count(end.peer.qp.number) for end in ends]
    assert max(shares) - min(shares) <= 4


@quick(nic={"preset": "800g", "mtu": 4096}, fabric={"link_delay_ns": 1000})
def test_one_qp_fills_eight_planes(net):
    a, _ = net.connect()
    net.write(a, 640 * 4096)
    assert all_succeed(net)
    sent = frames(net, "data")
    middle = sent[64:-64]
    gbps = (len(middle) - 1) * 4096 * 8000 / (middle[-1].time_ps - middle[0].time_ps)
    assert gbps > 0.97 * 776.2
    assert len(sent) == 640 and len({frame.ev for frame in sent}) >= 128
    assert {sum(frame.plane == plane for frame in sent) for plane in range(8)} <= {79, 80, 81}
    assert len({frame.ev for frame in frames(net, "sack")}) > 4


@quick(nic={"preset": "800g"}, fabric={"link_delay_ns": 1000})
def test_a_flood_of_small_writes_causes_no_resend_and_no_drop(net):
    ends = [net.connect()[0] for _ in range(16)]
    for end in ends * 40:
        net.write(end, 64)
    assert all_succeed(net)
    counts = counters(ends[0])
    assert (counts["tx_retransmits"], counts["timeouts"], counts["drop_overflow"]) == (0, 0, 0)


@pytest.mark.parametrize("start", ["a short packet", "a small window"])
@quick(nic={"mtu": 4096})
def test_nscc_reaches_the_wire_limit_after(net, start):
    first = 8192 if start == "a small window" else None
    a, _ = net.connect(congestion=replace(net.options.congestion, initial_cwnd=first))
    net.wait(net.write(a, 8 if start == "a short packet" else 200 * 4096))
    net.wait(net.write(a, 60 * 4096))
    sent = frames(net, "data")[-41:]
    assert 40 * 4096 * 8000 / (sent[-1].time_ps - sent[0].time_ps) > 0.95 * 19.4


@pytest.mark.parametrize("burst", [1, 5])
@quick(on=("verilator",), nic={"cc": "fixed"})
def test_a_turn_lasts_burst_packets(net, burst):
    ends = [net.connect(congestion=FixedWindow(64 * MTU))[0] for _ in range(2)]
    nic = ends[0].host.nic
    nic.control.set(registers.BURST, burst)
    nic.controller.deny_port(2)  # so that the wire keeps the order
    for end in ends:
        net.write(end, 30 * MTU)
    assert all_succeed(net)
    turns = [len(list(run)) for _, run in groupby(f.dest_qp for f in frames(net, "data"))]
    assert turns[1] == max(1, burst // 4)  # the first turn of a QP that has just woken
    assert set(turns[2:-3]) == {burst}  # the messages end in the last three


@quick(on=("verilator",))
def test_packets_of_any_length_leave_no_backlog_behind(net):
    a, _ = net.connect()
    a.host.nic.control.set(registers.TX_BACKLOG, 1)  # a lane is used only while it is empty
    for length in [*(1 << n for n in range(9)), *(MTU - (1 << n) for n in range(8))] * 2:
        start = len(net.frames)
        assert net.wait(net.write(a, length), net.write(a, length)) == [Status.SUCCESS] * 2
        assert {f.plane for f in net.frames[start:] if f.kind == "data"} == {0, 1}


@quick(on=("verilator",), nic={"mtu": 4096})
def test_a_packet_of_three_bursts_waits_for_the_address_channels(net):
    a, b = net.connect()
    a.host.nic.controller.deny_port(2)
    stall(a, 500, "data0_ar")
    stall(b, 2200, "data0_aw")
    net.write(a, 8)  # its burst is the one that waits in front
    net.write(a, 4096, src_offset=1000, dst_offset=3000)
    assert all_succeed(net)


@pytest.mark.parametrize("length", [8, 900])
@quick(on=("verilator",), nic={"mtu": 1024})
def test_a_stalled_ports_queue_and_buffer_fill_and_lose_nothing(net, length):
    patient = {"congestion": FixedWindow(1 << 20), "timeout_ns": 1e6, "tail_probe_ns": 1e6}
    a, *_ = ends = [net.connect(**patient)[0] for _ in range(8)]
    a.host.nic.control.set(registers.TX_BACKLOG, 1 << 17)
    stall(a, 6000, "tx0", "tx1")
    for end in ends * 20:
        net.write(end, length)
    assert all_succeed(net)
    assert counters(a)["tx_retransmits"] == 0
