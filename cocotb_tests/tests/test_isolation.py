"""Keys, bus errors, and resources that change with packets in flight."""

import pytest
from wire_tools import MTU, counters, forge_write, frames, inject, mute, packets, quick, stall

from mrc_driver import DriverError, QpFailed, Sge, State, Status
from mrc_driver.rings import WQE


@pytest.mark.parametrize("wrong", ["key", "below", "above", "wraps", "rights", "pd"])
@quick()
def test_a_write_without_the_right_writes_nothing(net, wrong):
    a, b = net.connect()
    before = net.write(a, 300)
    net.wait()
    message = net.message(a, 100)
    start = message.target.address
    region = b.host.nic.register_memory(
        start + (wrong == "below"),
        100 - (wrong == "above"),
        remote_write=wrong != "rights",
        pd=int(wrong == "pd"),
    )
    message.r_key = region.r_key ^ (wrong == "key") << 31
    if wrong == "wraps":
        message.remote_address = 2**64 - 1
    message.post()
    net.run_until(lambda: message.status)
    after = net.write(a, 300)
    assert net.wait(before, message, after) == [0, Status.REM_ACCESS_ERR, Status.WR_FLUSH_ERR]
    assert message.untouched and after.untouched
    assert counters(b)["drop_access"] == 1 and b.qp.state is State.ERROR


@pytest.mark.parametrize("wrong", ["key", "bounds", "pd"])
@quick()
def test_a_local_key_fault_waits_its_turn_and_sends_nothing(net, wrong):
    a, _ = net.connect()
    net.write(a, 3 * MTU)
    bad = net.message(a, 100)
    region = a.host.nic.register_memory(bad.source.address, 100, pd=int(wrong == "pd"))
    sge = region.sge(50, 50 + (wrong == "bounds"))
    bad.sges = [
        Sge(bad.source.address, 50, net.regions[0].l_key),
        sge._replace(l_key=sge.l_key ^ (wrong == "key") << 23),
    ]
    bad.post()
    net.write(a, 100)
    assert net.wait() == [Status.SUCCESS, Status.LOC_PROT_ERR, Status.WR_FLUSH_ERR]
    assert len(frames(net, "data")) == 3


@quick()
def test_an_unknown_operation_is_blamed_before_a_wrong_key(net):
    a, _ = net.connect()
    message, entry = net.message(a, 8), a.qp._sq._next_entry
    message.sges = [sge._replace(l_key=sge.l_key ^ 1 << 23) for sge in message.sges]
    message.post()
    a.host.memory.write(entry + WQE.fields["op"].offset // 8, b"\x7f")
    assert net.wait(message) == [Status.LOC_QP_OP_ERR]


@pytest.mark.parametrize(
    ("where", "status", "counter"),
    [
        ("source", Status.LOC_PROT_ERR, "read_faults"),
        ("target", Status.REM_OP_ERR, "write_faults"),
        ("ring", Status.LOC_QP_OP_ERR, "qp_errors"),
    ],
)
@quick()
def test_a_bus_error_fails_one_qp_and_no_other(net, where, status, counter):
    a, b = net.connect()
    other, _ = net.connect()
    message = net.message(a, 6 * MTU)
    message.checked = False
    host = b.host if where == "target" else a.host
    address = a.qp._sq.address if where == "ring" else getattr(message, where).address + 2 * MTU
    message.post()
    host.memory.fail(address, 8)
    assert net.wait(message, net.write(other, 9 * MTU)) == [status, Status.SUCCESS]
    assert host.nic.counters()[counter] == 1
    ours = [p for p in packets(net, "sack") + packets(net, "ack") if p.dest_qp == a.qp.number]
    assert all(packet.psn in (0xFFFFFF, 0, 1) for packet in ours)
    assert QpFailed(a.qp.number, status) in a.host.events


@quick(nic={"host_latency_ns": 1000})
def test_nothing_lands_once_memory_is_deregistered(net):
    a, b = net.connect()
    message = net.message(a, 100 * MTU)
    region = b.host.nic.register_memory(message.target.address, 100 * MTU, remote_write=True)
    message.r_key = region.r_key
    message.post()
    net.run_until(lambda: message.target.read()[10 * MTU])
    with pytest.raises(DriverError, match="unfinished work requests"):
        a.host.nic.deregister_memory(net.regions[0])
    b.host.nic.deregister_memory(region)
    message.target.clear()
    assert net.wait() == [Status.REM_ACCESS_ERR]
    net.run_for(5)
    assert message.untouched


@pytest.mark.parametrize("after_us", [0, 0.3, 2, 6])
@quick()
def test_a_qp_is_reset_and_reused_with_packets_in_flight(net, after_us):
    a, b = net.connect(max_wimm=2, recv_depth=4)
    # More lives than the pools have slots and pages, had a reset leaked them.
    for life in range(1, 5):
        net.drop(lambda frame: frame.kind == "data")
        for _ in range(30):
            net.write(a, 5 * MTU)
        net.run_for(after_us)
        for end in (a, b):
            end.qp.reset(first_psn=life << 20)
            end.waiting.clear()
            end.completions.clear()
        net.join(0, a.qp, 1, b.qp)
        b.qp.post_receive(life)
        message = net.message(a, 5 * MTU).post(immediate=7)
        assert net.wait(message) == [Status.SUCCESS]
        net.run_for(1)
        assert [c.wr_id for c in a.completions + b.completions] == [message.number, life]


@quick()
def test_the_host_fails_a_qp(net):
    a, b = net.connect()
    net.write(a, 200 * MTU)
    net.write(a, 8)
    net.run_for(4)
    a.qp.fail()
    assert net.wait() == [Status.WR_FLUSH_ERR] * 2
    late = net.write(b, 8)
    net.run_for(4)
    assert late.untouched and counters(a)["drop_request_qp"] > 0
    b.qp.reset()


@quick(nic={"mtu": 1024})
def test_hostile_frames_do_not_slow_another_qp(net):
    bystander, _ = net.connect()
    a, b = net.connect()
    victim = net.message(a, 16)
    hostile = [
        forge_write(victim, 0, route={"source_ip": 5}),
        forge_write(victim, 0, header={"r_key": 1}),
        forge_write(victim, 1),  # by now the QP is in ERROR
        forge_write(victim, 0, dest_qp=17),
    ]

    def time_a_write():
        began = net.now_us
        assert net.wait(net.write(bystander, 60 * 1024)) == [Status.SUCCESS]
        return net.now_us - began

    alone = time_a_write()
    for n in range(12):
        net.kernel.at(
            net.kernel.now + 2_000_000 * (n + 1), net.fabric.inject, 1, n % 2, hostile[n % 4]
        )
    assert time_a_write() < 1.04 * alone
    assert victim.untouched and b.qp.state is State.ERROR


@quick(on=("verilator",))
def test_of_many_read_faults_one_is_blamed_and_no_sound_message(net):
    (a, _), sound = net.connect(), 3
    mute(net, 0)
    messages = [net.message(a, 8) for _ in range(sound + 8)]
    for message in messages[sound:]:
        a.host.memory.fail(message.source.address, 8)
    # The faults then come together, and some while the sound messages are being flushed.
    stall(a, 600, "data0_r", "data1_r")
    for message in messages:
        message.checked = False
        message.post()
    statuses = net.wait(*messages)
    (blamed,) = (n for n, status in enumerate(statuses) if status is not Status.WR_FLUSH_ERR)
    assert statuses[blamed] is Status.LOC_PROT_ERR and blamed >= sound


@quick(on=("verilator",))
def test_read_faults_on_both_planes_at_once_each_fail_their_qp(net):
    messages = [net.message(net.connect()[0], 8) for _ in range(2)]
    host = net.hosts[0]
    stall(messages[0].end, 800, "data0_r", "data1_r")
    for message in messages:
        host.memory.fail(message.source.address, 8)
        message.checked = False
    for port, message in zip((2, 1), messages, strict=True):
        host.nic.controller.deny_port(port)
        message.post()
        net.run_for(1)
        host.nic.controller.restore_port(port)
    assert net.wait() == [Status.LOC_PROT_ERR] * 2


@pytest.mark.parametrize("plane", [0, 1])
@quick()
def test_a_write_fault_is_found_on_each_plane(net, plane):
    a, b = net.connect()
    mute(net, 1)
    message = net.message(a, 8)
    b.host.memory.fail(message.target.address, 8)
    inject(net, b, forge_write(message, 0), plane=plane)
    assert counters(b)["write_faults"] == 1 and b.qp.state is State.ERROR
    message.checked = False


@quick(on=("verilator",))
def test_deregistering_waits_for_the_writes_that_memory_has_not_taken(net):
    a, b = net.connect()
    mute(net, 1)
    message = net.message(a, 100)
    region = b.host.nic.register_memory(message.target.address, 100, remote_write=True)
    message.r_key = region.r_key
    stall(b, 1500, "data0_w")
    inject(net, b, forge_write(message, 0), settle_us=2)
    assert message.untouched
    b.host.nic.deregister_memory(region)
    assert message.target.read() == message.source.read()


@quick(on=("verilator",))
def test_a_read_that_fails_after_a_reset_does_not_fail_the_qps_next_life(net):
    a, b = net.connect()
    stall(a, 4000, "data0_r", "data1_r")
    message = net.message(a, 8)
    a.host.memory.fail(message.source.address, 8)
    message.checked = False
    message.post()
    net.run_for(3)
    for end in (a, b):
        end.qp.reset(first_psn=1 << 16)
        end.waiting.clear()
    net.join(0, a.qp, 1, b.qp)
    assert net.wait(net.write(a, 8)) == [Status.SUCCESS]
    assert counters(a)["read_faults"] == 1
