"""Frames that are not MRC, to and from the host."""

import random

from wire_tools import MTU, all_succeed, counters, forge, inject, quick, stall

from mrc_driver import registers
from mrc_driver.commands import Op
from mrc_driver.config import FRAME_SLOTS, MAX_FRAME
from mrc_driver.ports.slow_path import QUEUED_FRAMES
from mrc_driver.rings import CQE, CqeKind
from mrc_golden.wire.packets import ENDPOINT_QP, Endpoint, Opcode

BROADCAST = (1 << 48) - 1


def frame(to, length, seed=0):
    """Of the type for local experiments."""
    head = to.to_bytes(6) + bytes.fromhex("0200000000aa88b5")
    return head + random.Random(length << 16 | seed).randbytes(length - len(head))


def listen(host):
    heard = []
    host.nic.ports.on_frame = lambda *arrival: heard.append(arrival)
    host.nic.control.fence()
    return heard


def own_event_ring(host, log_size):
    """Gives the NIC an event ring that the driver does not poll. Returns its reader."""
    base = host.memory.alloc(4096)
    host.nic.control.command(Op.SET_CQ, 0, base=base, log_size=log_size)
    host.nic.control.fence()

    def entries():
        raw = (host.memory.read(base + 32 * n, 32) for n in range(1 << log_size))
        found = (CQE.unpack(int.from_bytes(entry, "little")) for entry in raw)
        return [(e["kind"], e["value"], e["length"], e["status"]) for e in found if e["kind"]]

    return entries


@quick(stalls=0.2)
def test_frames_of_any_length_pass_from_host_to_host(net):
    sender, heard = net.hosts[0].nic, listen(net.hosts[1])
    lengths = [14, *range(59, 70), 127, 128, 129, 1514, 2048, 4097, MAX_FRAME]
    sent = [(n % 2, frame(net.hosts[1].nic.mac, size)) for n, size in enumerate(lengths)]
    assert all(sender.ports.send(*departure) for departure in sent)
    net.run_until(lambda: len(heard) == len(sent))
    by_plane = sorted(heard, key=lambda arrival: arrival[0])
    assert by_plane == [(p, f.ljust(60, b"\0")) for p, f in sorted(sent, key=lambda s: s[0])]
    net.run_for(1)
    assert sender.counters()["tx_slow"] == net.hosts[1].nic.counters()["rx_slow"] == len(sent)


@quick()
def test_only_sound_frames_to_us_or_to_a_group_reach_the_host(net):
    _, b = net.connect()
    mac = b.host.nic.mac
    inject(net, b, frame(mac, 60), frame(BROADCAST, 60))
    assert counters(b)["drop_foreign"] == 2  # it is not open yet
    heard = listen(b.host)
    wanted = [frame(to, 64) for to in (mac, BROADCAST, 0x333300000001)]
    wanted.append(forge(b, Opcode.PROBE, 0, None, route={"dest_ip": 5}))
    inject(net, b, frame(mac + 1, 64), frame(mac, 59), *wanted, frame(mac, MAX_FRAME + 1))
    b.host.card.receive(0, frame(mac, 64), True)
    net.run_for(2)
    assert heard == [(0, f) for f in wanted]
    names = ("drop_foreign", "drop_runt", "drop_oversize", "drop_mac_error", "drop_slow")
    assert [counters(b)[name] for name in names] == [3, 1, 1, 1, 0]


@quick()
def test_a_flood_is_dropped_and_counted_and_slows_no_qp(net):
    a, b = net.connect()

    def write():
        began = net.now_us
        net.write(a, 100 * MTU)
        assert all_succeed(net)
        return net.now_us - began

    def flood(left):
        for plane in (0, 1):
            b.host.card.receive(plane, frame(BROADCAST, 60, left))
        if left > 1:
            net.kernel.at(net.kernel.now + 50_000 * (1 if left > 260 else 3), flood, left - 1)

    write()
    alone, heard = write(), listen(b.host)
    b.host.nic.ports.tend, tend = lambda: None, b.host.nic.ports.tend  # the host is too busy
    flood(280)
    assert write() < 1.05 * alone
    b.host.nic.ports.tend = tend
    b.host.nic.tend()
    assert write() < 1.05 * alone
    net.run_for(15)
    seen = counters(b)
    assert seen["rx_slow"] == len(heard) > 4 * FRAME_SLOTS and seen["drop_slow"] > 100
    assert seen["rx_slow"] + seen["drop_slow"] == 560
    assert seen["drop_event"] == seen["rx_no_buffer"] == counters(a)["tx_retransmits"] == 0


@quick(on=("verilator",), nic={"mtu": 4096})
def test_a_flood_leaves_half_of_the_buffer_to_the_qps_while_memory_stalls(net):
    a, b = net.connect()
    heard = listen(b.host)
    stall(b, 4000, "data0_w", "data1_w")
    for plane in (0, 1):
        inject(net, b, *[frame(BROADCAST, 1500, n) for n in range(12)], plane=plane, settle_us=0)
    net.run_for(12)
    net.write(a, 2 * 4096)
    assert all_succeed(net)
    seen = counters(b)
    assert (len(heard), seen["drop_slow"], seen["rx_no_buffer"]) == (10, 14, 0)


@quick(on=("verilator",))
def test_a_frame_finds_room_in_a_lane_that_is_full_of_writes(net):
    a, b = net.connect()
    heard = listen(b.host)
    a.host.nic.ports.open()
    stall(a, 3000, "tx0", "tx1")
    for _ in range(64):
        net.write(a, 8)
    net.run_for(12)
    sent = [(plane, frame(BROADCAST, 300, plane)) for plane in (0, 1)]
    assert all(a.host.nic.ports.send(*departure) for departure in sent)
    assert all_succeed(net)
    assert sorted(heard) == sent


@quick(on=("golden",))
def test_send_drops_a_frame_when_its_queue_is_full(net):
    ports, heard = net.hosts[0].nic.ports, listen(net.hosts[1])
    taken = [ports.send(0, frame(BROADCAST, 60, n)) for n in range(QUEUED_FRAMES + 3)]
    assert taken == [True] * (QUEUED_FRAMES + 1) + [False] * 2
    net.run_for(100)
    assert heard == [(0, frame(BROADCAST, 60, n)) for n in range(QUEUED_FRAMES + 1)]


@quick()
def test_the_event_of_a_frame_waits_for_room_in_the_ring(net):
    _, b = net.connect()
    b.host.nic.ports.open()
    entries = own_event_ring(b.host, 0)
    inject(net, b, forge(b, Opcode.ENDPOINT_RESPONSE, 1, Endpoint(1), dest_qp=ENDPOINT_QP))
    inject(net, b, frame(BROADCAST, 77), plane=1)
    assert [kind for kind, *_ in entries()] == [CqeKind.ENDPOINT_REPLY]
    b.host.nic.control.ring(registers.CQ_DOORBELL, 0, 1)
    net.run_for(2)
    assert entries() == [(CqeKind.FRAME_RECEIVED, 1, 77, 0)] and counters(b)["drop_event"] == 0


@quick()
def test_bad_commands_do_nothing_and_bus_errors_are_reported(net):
    a, _ = net.connect()
    control, memory = a.host.nic.control, a.host.memory
    entries, good, bad = own_event_ring(a.host, 3), memory.alloc(8192), memory.alloc(4096)
    memory.write(good + 4093, frame(BROADCAST, 99))
    memory.fail(bad, 4096)
    for plane, length in ((0, 0), (0, 59), (0, MAX_FRAME + 1), (2, 60), (1, 99), (1, 60)):
        control.command(Op.SEND_FRAME, plane, address=good + 4093, length=length)
    net.run_for(3)
    control.command(Op.SEND_FRAME, 0, address=bad, length=60)
    control.command(Op.OPEN_FRAME_RING, 0, base=0)  # no memory is there
    net.run_for(3)
    inject(net, a, frame(BROADCAST, 61))
    assert [(f.plane, f.frame) for f in net.frames] == [(1, frame(BROADCAST, 99))]
    sent, received = CqeKind.FRAME_SENT, CqeKind.FRAME_RECEIVED
    assert entries() == [(sent, 1, 0, 0), (sent, 0, 0, 1), (received, 0, 61, 1)]
    net.write(a, MTU)
    assert all_succeed(net) and counters(a)["read_faults"] == 0


@quick()
def test_a_frame_raises_the_interrupt(net):
    _, b = net.connect()
    b.host.nic.ports.open()
    b.host.nic.events.arm()
    net.run_for(2)
    assert not b.host.card.irq
    inject(net, b, frame(BROADCAST, 60))
    assert b.host.card.irq
