"""Completion rings, Write with Immediate and the interrupt."""

from wire_tools import MTU, counters, forge_write, frames, inject, mute, packets, quick

from mrc_driver import CompletionOp, Status, registers
from mrc_golden.wire.packets import Opcode


def receives(end):
    return [c for c in end.completions if c.op is CompletionOp.RECEIVE]


@quick()
def test_a_full_ring_is_never_overwritten_and_holds_up_no_other(net):
    cq = net.hosts[0].nic.create_cq(2)
    a, _ = net.connect(cq=cq)
    other, _ = net.connect()
    for _ in range(7):
        net.write(a, 10)
    net.run_for(10)
    ring = a.host.memory.read(cq.address, cq.ring_bytes)
    assert net.wait(net.write(other, 10)) == [Status.SUCCESS]
    assert a.host.memory.read(cq.address, cq.ring_bytes) == ring
    for expected in ([0, 1], [2, 3], [4, 5], [6], []):
        polled = cq.poll()
        assert [completion.wr_id for completion in polled] == expected
        for completion in polled:
            a.host.deliver(completion)
        net.run_for(3)


@quick()
def test_unsignalled_requests_complete_in_silence_unless_they_fail(net):
    a, _ = net.connect()
    messages = [net.message(a, 300) for _ in range(4)]
    for message in messages:
        message.signalled = message is messages[2]
    for message in messages[:3]:
        message.post()
    assert net.wait() == [Status.SUCCESS] * 3
    messages[3].r_key ^= 1 << 20
    assert net.wait(messages[3].post()) == [Status.REM_ACCESS_ERR]
    assert [completion.wr_id for completion in a.completions] == [2, 3]


@quick()
def test_an_armed_ring_interrupts_once(net):
    cq = net.hosts[0].nic.create_cq(8)
    a, _ = net.connect(cq=cq)
    card, nic = a.host.card, a.host.nic
    cq.arm()
    net.run_for(2)
    assert not card.irq
    net.write(a, 10)
    net.run_until(lambda: card.irq)
    nic.clear_irq()
    net.write(a, 10)
    net.run_for(10)
    assert not card.irq
    cq.arm()  # with entries waiting
    net.run_for(1)
    assert card.irq
    for completion in cq.poll():
        a.host.deliver(completion)
    assert len(a.completions) == 2


@quick()
def test_receives_complete_in_order_after_all_earlier_data(net):
    a, b = net.connect(max_wimm=4, recv_depth=8, first_msn=0xFFFF)
    for wr_id in (70, 71, 72):
        b.qp.post_receive(wr_id)
    net.drop(lambda frame: frame.kind == "data" and frame.psn == 0)
    plain = net.write(a, 2 * MTU)
    for n, length in enumerate((MTU + 1, 0, 5)):
        net.message(a, length).post(immediate=0xABC0 + n)
    net.run_until(lambda: receives(b))
    assert plain.target.read() == plain.source.read()
    assert set(net.wait()) == {Status.SUCCESS}
    found = [(c.wr_id, c.immediate, c.length) for c in receives(b)]
    assert found == [(70, 0xABC0, MTU + 1), (71, 0xABC1, 0), (72, 0xABC2, 5)]
    by_psn = {packet.psn: packet for packet in packets(net, "data")}
    assert [by_psn[psn].header.rqmsn for psn in range(6)] == [0, 0, 0xFFFF, 0xFFFF, 0, 1]


@quick(nic={"timeout_us": 30})
def test_max_wimm_is_freed_by_the_ack_and_not_the_sack(net):
    a, b = net.connect(max_wimm=3, recv_depth=8, tail_probe_ns=100_000)
    for n in range(8):
        b.qp.post_receive()
        net.message(a, 8).post(immediate=n)
    net.drop(lambda frame: frame.kind == "ack" and net.now_us < 15, times=None)
    net.run_for(15)
    assert len(frames(net, "data")) == 3 == len(frames(net, "sack"))
    assert set(net.wait()) == {Status.SUCCESS}
    assert [completion.immediate for completion in receives(b)] == list(range(8))


@quick(fabric={"loss": 0.08, "duplicate": 0.05, "jitter_ns": 1500}, seed=5)
def test_a_full_stash_of_32_under_loss(net):
    a, b = net.connect(max_wimm=32, recv_depth=64)
    net.drop(lambda frame: frame.kind == "data" and frame.psn == 0, times=2)
    for n in range(50):
        b.qp.post_receive(n)
        net.message(a, n).post(immediate=n)
    assert set(net.wait()) == {Status.SUCCESS}
    net.run_for(2)
    assert [(c.wr_id, c.immediate, c.length) for c in receives(b)] == [(n, n, n) for n in range(50)]


@quick()
def test_no_receive_posted(net):
    a, b = net.connect(max_wimm=2, recv_depth=2)
    message = net.message(a, 50).post(immediate=1)
    assert net.wait() == [Status.REM_OP_ERR]
    assert message.untouched and counters(b)["drop_no_receive"] == 1


@quick()
def test_a_peer_that_overruns_the_stash_fails_the_qp_and_flushes_its_receives(net):
    a, b = net.connect(max_wimm=2, recv_depth=4)
    mute(net, 1)
    for wr_id in range(4):
        b.qp.post_receive(wr_id)
    net.run_for(1)
    held, message = net.message(a, 50), net.message(a, 50)
    inject(net, b, forge_write(held, 1, Opcode.WRITE_ONLY_IMM, header={"rqmsn": 1}))
    inject(net, b, forge_write(message, 2, Opcode.WRITE_ONLY_IMM, header={"rqmsn": 3}))
    assert [(p.psn, p.header.syndrome) for p in packets(net, "ack")] == [(2, 0x61)]
    assert message.untouched
    assert [(c.wr_id, c.status) for c in receives(b)] == [(n, 5) for n in range(4)]
    b.qp.post_receive(9)
    assert [(c.wr_id, c.status) for c in b.qp.recv_cq.poll()] == [(9, Status.WR_FLUSH_ERR)]


@quick()
def test_a_doorbell_for_a_ring_that_was_never_opened_raises_no_interrupt(net):
    host = net.hosts[0]
    host.nic.control.ring(registers.CQ_DOORBELL, host.nic.config.cqs - 1, 5, arm=True)
    net.run_for(3)
    assert not host.card.irq
