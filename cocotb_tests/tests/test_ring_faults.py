"""Rings that are full or out of reach, which the driver would not let happen."""

from wire_tools import counters, forge, forge_write, inject, mute, quick

from mrc_driver import State, Status, registers
from mrc_driver.commands import Op
from mrc_driver.config import FIRST_QP
from mrc_golden.wire.packets import ENDPOINT_QP, Endpoint, Opcode


def shrink(end, ring, log_size):
    """Give the NIC a ring of that size which nobody polls."""
    base = end.host.memory.alloc(4096)
    end.host.nic.control.command(Op.SET_CQ, ring.number, base=base, log_size=log_size)
    return base


def entries(end, base):
    return sum(bool(end.host.memory.read(base + 32 * n, 1)[0]) for n in range(128))


@quick()
def test_events_beyond_a_full_ring_are_counted_and_not_written(net):
    _, b = net.connect()
    base = shrink(b, b.host.nic.events, 1)
    answer = forge(b, Opcode.ENDPOINT_RESPONSE, 1, Endpoint(1), dest_qp=ENDPOINT_QP)
    report = forge(b, Opcode.ENDPOINT_REQUEST, 1, Endpoint(0, 3), dest_qp=ENDPOINT_QP)
    inject(net, b, *[answer, report] * 3)
    assert (entries(b, base), counters(b)["drop_event"]) == (2, 4)


@quick()
def test_a_receive_completion_with_no_room_fails_its_qp_at_both_ends(net):
    a, b = net.connect(max_wimm=4, recv_depth=4)
    base = shrink(b, b.host.cq, 0)
    messages = []
    for n in range(2):
        b.qp.post_receive()
        messages.append(net.message(a, 10).post(immediate=n))
        net.wait()
    net.run_for(2)
    assert [message.status for message in messages] == [Status.SUCCESS, Status.REM_OP_ERR]
    # The second is the entry that would have reported the flush.
    assert (entries(b, base), counters(b)["drop_receive_completion"]) == (1, 2)
    assert b.qp.state is State.ERROR


@quick(on=("verilator",))
def test_a_completion_that_memory_refuses_is_counted(net):
    a, _ = net.connect()
    a.host.memory.fail(a.host.cq.address, a.host.cq.ring_bytes)
    message = net.write(a, 10)
    net.run_for(10)
    assert counters(a)["ring_write_faults"] == 1 and message.status is None
    assert message.target.read() == message.source.read()


@quick()
def test_a_doorbell_for_a_qp_that_is_not_running_does_nothing(net):
    a, b = net.connect(max_wimm=2, recv_depth=2)
    mute(net, 1)
    b.qp.fail()
    for doorbell in (registers.SQ_DOORBELL, registers.RQ_DOORBELL):
        b.host.nic.control.ring(doorbell, b.qp.number - FIRST_QP + 1, 5)
    message = net.message(a, 8)
    inject(net, b, forge_write(message, 0, dest_qp=b.qp.number + 1))
    assert message.untouched and counters(b)["drop_request_qp"] == 1 and not net.frames
