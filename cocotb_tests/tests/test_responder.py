"""The responder's own choices, with the test as its peer. `mrc conform` has what all must do."""

import pytest
from wire_tools import (
    MTU,
    counters,
    forge,
    forge_write,
    frames,
    inject,
    lone_responder,
    packets,
    quick,
    stall,
)

from mrc_driver import Status, registers
from mrc_golden.wire.packets import Opcode, Reason, Write

VLAN = b"\x81\x00\x60\x64"


def empty_write(to, psn, **fields):
    return forge(to, Opcode.WRITE_ONLY, psn, Write(0, 1, 0, 0, 0), **fields)


def sacks(net):
    return [packet.header for packet in packets(net, "sack")]


@quick(nic={"preset": "100g"})
def test_the_specifications_example_of_slices(net):
    _, b = lone_responder(net, first_psn=406, sack_threshold=1_000_000)
    # The second SACK leaves `low` at 800.
    inject(net, b, *(empty_write(b, 800, ack_req=True) for _ in range(7)))
    net.frames.clear()
    inject(net, b, *(empty_write(b, psn) for psn in (673, 704, 705)))
    assert not sacks(net)
    inject(net, b, empty_write(b, 680, ack_req=True), empty_write(b, 680))
    first, second = sacks(net)
    assert (first.cack_psn, first.sack_offset, first.ack_psn_offset) == (405, 268, 275)
    assert (first.sack_bitmap, first.ooo_count) == (0x0000000180000081, 5)
    assert (second.cack_psn + second.sack_offset, second.sack_bitmap) == (736, 0)


@quick()
def test_each_cause_of_a_sack(net):
    _, b = lone_responder(net, sack_threshold=2048)

    def causes_sack(frame):
        net.frames.clear()
        inject(net, b, frame, settle_us=2)
        return bool(sacks(net))

    # Each packet counts as 1,024 bytes at least, and the count must pass the threshold.
    assert [causes_sack(empty_write(b, psn)) for psn in range(3)] == [False, False, True]
    assert packets(net, "ack")[0].psn == 2
    assert causes_sack(empty_write(b, 3, route={"ecn": 3})) and sacks(net)[0].m == 1  # never 2
    assert causes_sack(empty_write(b, 4, rtx=True))
    assert causes_sack(empty_write(b, 7, ack_req=True)) and not frames(net, "ack")
    assert sacks(net)[0].sack_bitmap == 0b1001
    assert not causes_sack(empty_write(b, 5))
    assert causes_sack(empty_write(b, 6))  # it closes the last gap below the AckReq
    assert [(p.psn, p.header.msn) for p in packets(net, "ack")] == [(7, 8)]
    assert sacks(net)[0].mpr == 0


@quick()
def test_a_duplicate_is_counted_and_sacked_unless_it_is_too_old(net):
    a, b = lone_responder(net, first_psn=100_000)
    in_order, early = net.message(a, 40), net.message(a, 40)
    copies = forge_write(in_order, 100_000), forge_write(early, 100_005)
    inject(net, b, *copies, *copies)
    assert [sack.ack_psn_offset for sack in sacks(net)] == [0, 5]
    inject(net, b, forge_write(early, 100))  # too old for ack_psn_offset
    assert (len(sacks(net)), len(frames(net, "ack")), counters(b)["drop_duplicate"]) == (2, 3, 3)


@pytest.mark.parametrize("nack", [0, 1])
@quick()
def test_a_psn_beyond_the_window(net, nack):
    net.hosts[1].nic.control.set(registers.NACK_OUT_OF_WINDOW, nack)
    a, b = lone_responder(net)
    inside, beyond = net.message(a, 9), net.message(a, 9)
    inject(net, b, forge_write(inside, 127), forge_write(beyond, 128), forge_write(beyond, 1 << 23))
    assert counters(b)["drop_out_of_window"] == 2
    found = [(p.header.reason, p.header.nack_psn, p.udp_length) for p in packets(net, "nack")]
    assert sorted(found) == [(0x0B, 128, 44), (0x0B, 1 << 23, 44)] * nack


@pytest.mark.parametrize(
    ("ip", "tag", "encapsulation"), [(6, VLAN, 0), (4, VLAN, 0), *((4, b"", n) for n in range(3))]
)
@quick()
def test_a_vlan_tag_and_ipv4_under_srv6_are_taken(net, ip, tag, encapsulation):
    a, b = lone_responder(net)
    b.qp.reset()
    b.qp.connect(a.qp.address(ip))
    message = net.message(a, 13, dst_offset=3)
    frame = forge_write(message, 0, ip=ip, route={"encapsulation": encapsulation})
    inject(net, b, frame[:12] + tag + frame[12:] + b"\xee" * 7)
    assert message.target.read() == message.source.read()


@quick(on=("golden", "verilator", "icarus"))
def test_each_kind_of_bad_frame_is_counted_and_a_good_one_follows(net):
    a, b = net.connect()
    victim = net.message(a, 64)
    good = forge_write(victim, 0)
    bad = {
        "drop_runt": good[:59],
        "drop_oversize": good.ljust(4289, b"\0"),
        "drop_foreign": forge_write(victim, 0, route={"dest_ip": 5}),
        "drop_malformed": good[:-4],
        "drop_icrc": good[:-9] + b"?" + good[-8:],
        "drop_request_qp": forge_write(victim, 0, dest_qp=b.qp.number + 1),
        "drop_request_source": forge_write(victim, 0, route={"source_ip": 5}),
    }
    b.host.card.receive(0, good, bad=True)
    inject(net, b, *bad.values(), forge_write(victim, 0, dest_qp=0x10003), settle_us=6)
    assert victim.untouched and not net.frames
    dropped = {name: n for name, n in counters(b).items() if name.startswith("drop") and n}
    assert dropped == {**dict.fromkeys(bad, 1), "drop_mac_error": 1, "drop_request_qp": 2}
    assert net.wait(victim.post()) == [Status.SUCCESS]


@pytest.mark.parametrize(
    ("opcode", "length", "whole", "check_length"),
    [
        (Opcode.WRITE_FIRST, MTU - 4, 1000, False),
        (Opcode.WRITE_MIDDLE, MTU + 4, 1000, False),
        (Opcode.WRITE_LAST, 0, MTU, False),
        (Opcode.WRITE_ONLY, MTU + 1, MTU + 1, False),
        (Opcode.WRITE_ONLY, 8, 9, False),
        (Opcode.WRITE_FIRST, MTU, MTU, True),
        (Opcode.WRITE_LAST, 8, MTU + 9, True),
        (Opcode.WRITE_LAST, 8, 7, False),
        (Opcode.WRITE_MIDDLE, MTU, MTU - 1, False),
        (0xC4, 8, 8, False),  # a Send, which MRC does not have
    ],
)
@quick()
def test_an_invalid_request_writes_nothing_and_is_fatal(net, opcode, length, whole, check_length):
    a, b = lone_responder(net, check_length=check_length)
    message, later = net.message(a, length), net.message(a, 8)
    inject(net, b, forge_write(message, 3, opcode, header={"dma_length": whole}))
    inject(net, b, forge_write(later, 0))
    assert message.untouched and later.untouched
    assert [(p.psn, p.header.syndrome) for p in packets(net, "ack")] == [(3, 0x61)]


@quick()
def test_the_dma_length_may_be_per_packet_unless_it_is_checked(net):
    a, b = lone_responder(net)
    message = net.message(a, MTU)
    inject(net, b, forge_write(message, 0, Opcode.WRITE_FIRST))
    assert message.target.read() == message.source.read()


@pytest.mark.parametrize(("dscp", "reason"), [(44, 1), (46, 2)])
@quick()
def test_each_trim_has_its_own_reason_unless_nacks_are_off(net, dscp, reason):
    a, b = lone_responder(net, service_time=False)
    message = net.message(a, 200)
    intact = forge_write(message, 0, route={"dscp": dscp}, tx_timestamp=77)
    inject(net, b, intact[: 54 + 28], intact)
    assert [(p.header.reason, p.tx_timestamp) for p in packets(net, "nack")] == [(reason, 77)] * 2

    c, d = net.connect(trim_nack=False)
    inject(net, d, forge_write(net.message(c, 200), 0, route={"dscp": dscp}))
    assert len(net.frames) == 2 and counters(d)["drop_trimmed"] == 3


@quick(nic={"host_latency_ns": 2000})
def test_replies_wait_for_memory_and_report_that_as_service_time(net):
    a, b = lone_responder(net)
    message = net.message(a, 8)
    for psn, fields in enumerate(({"tx_timestamp": 1000}, {}, {"tx_timestamp": 1000, "tsr": True})):
        inject(net, b, forge_write(message, psn, ack_req=True, **fields), settle_us=2)
        assert len(sacks(net)) == psn
        net.run_for(2)
    corrected, bare, private = (packet.tx_timestamp for packet in packets(net, "sack"))
    assert 15 <= corrected - 1000 <= 20 and 15 <= bare <= 20 and private == 1000


@quick(on=("verilator",), nic={"mtu": 4096})
def test_a_full_buffer_nacks_and_slow_memory_asks_for_a_penalty(net):
    a, b = net.connect()
    for plane in range(2):
        b.host.card.stall(f"data{plane}_w", 9000)
    net.write(a, 16 * 4096)
    assert net.wait() == [Status.SUCCESS]
    assert {packet.header.reason for packet in packets(net, "nack")} == {Reason.NO_PKT_BUFFER}
    assert counters(b)["rx_no_buffer"] == len(frames(net, "nack"))
    assert sacks(net)[0].rcv_cwnd_pen > 0
    assert (sacks(net)[-1].rcv_cwnd_pen, sacks(net)[-1].restore_cwnd) == (0, 1)


@pytest.mark.parametrize(("ip", "encapsulation"), [(4, 0), (6, 0), (6, 1)])
@pytest.mark.parametrize("tag", [b"", VLAN])
@quick()
def test_the_ip_version_must_be_that_of_the_ethertype(net, ip, encapsulation, tag):
    a, b = lone_responder(net)
    message = net.message(a, 8)
    frame = forge_write(message, 0, ip=ip, route={"encapsulation": encapsulation})
    wrong = [bytes([version << 4 | frame[14] & 15]) for version in range(16) if version != ip]
    inject(net, b, *(frame[:12] + tag + frame[12:14] + first + frame[15:] for first in wrong))
    assert counters(b)["drop_foreign"] == 15 and message.untouched


@quick(on=("verilator",), nic={"mtu": 4096})
def test_a_frame_that_met_a_full_buffer_is_refused_although_room_comes_before_its_end(net):
    a, b = lone_responder(net)
    messages = [net.message(a, length) for length in (4096, 4096, 4096, 3000, 4096)]
    # The last frame fills the buffer with its first quarter, and the stall ends in its second half.
    stall(b, 2300, "data0_w")
    inject(net, b, *(forge_write(m, psn) for psn, m in enumerate(messages)), settle_us=26)
    assert [packet.header.reason for packet in packets(net, "nack")] == [Reason.NO_PKT_BUFFER]
    assert messages[-1].untouched


@quick(on=("verilator",))
def test_more_bursts_than_a_lane_tracks_wait_for_their_responses(net):
    a, b = lone_responder(net)
    # The first 50 cross a page, and so take two bursts.
    messages = [net.message(a, 8, dst_offset=4092 * (n < 50)) for n in range(100)]
    stall(b, 3200, "data0_b")
    inject(net, b, *(forge_write(m, psn) for psn, m in enumerate(messages)), settle_us=22)
    assert all(message.target.read() == message.source.read() for message in messages)
    # One response too many would have the next write acknowledged before memory has it.
    stall(b, 600, "data0_b")
    replies = len(net.frames)
    inject(net, b, forge_write(net.message(a, 8), 100, ack_req=True), settle_us=2)
    assert len(net.frames) == replies
    net.run_for(3)
    assert sacks(net)[-1].cack_psn == 100
