"""What one QP's trouble or appetite may cost the others of its NIC."""

from itertools import groupby

import numpy as np
import pytest
from wire_tools import MTU, all_succeed, frames, quick

from mrc_driver import FixedWindow, Status, registers
from mrc_driver.verbs import Access, connect
from mrc_sim.devices import open_devices


def time_us(net, end, count, length):
    began = net.now_us
    assert set(net.wait(*[net.write(end, length) for _ in range(count)])) == {Status.SUCCESS}
    return net.now_us - began


@pytest.mark.parametrize(("count", "length"), [(1, 128 * MTU), (16, 8 * MTU)])
@quick(fabric={"hosts": 3}, nic={"retry_exponential": 16})
def test_qps_to_a_dead_peer_leave_a_bystander_its_turns_slots_and_pages(net, count, length):
    bystander, _ = net.connect()
    alone = time_us(net, bystander, 16, 8 * MTU)
    stuck = [net.connect(0, 2, send_depth=16)[0] for _ in range(14)]
    net.drop(lambda frame: frame.src == 0 and frame.dest_qp != bystander.peer.qp.number, times=None)
    net.drop(lambda frame: frame.src == 2, times=None)
    for end in stuck * count:
        net.write(end, length).checked = False
    net.run_for(120)  # until their first windows have timed out
    # Packets this small leave the RTL's engine little time for the others' timers.
    assert time_us(net, bystander, 16, 8 * MTU) < 1.5 * alone
    for end in stuck:
        assert not end.completions
        end.qp.reset()


@pytest.mark.parametrize("count", [7, 14])
@pytest.mark.parametrize("on", ["golden", "rtl"])
def test_qps_on_a_full_cq_do_not_stop_a_qp_on_another(on, count, tmp_path):
    source = np.ones(8)
    with open_devices(2, on=on, out=tmp_path) as (a, b):
        a_pd, b_pd, unread, b_cq = a.alloc_pd(), b.alloc_pd(), a.create_cq(2), b.create_cq()
        a_pd.reg_mr(source)
        remote = b_pd.reg_mr(np.zeros(8), Access.REMOTE_WRITE).remote()
        *others, bystander = [a_pd.create_qp(cq) for cq in [unread] * count + [a.create_cq()]]
        for qp in (*others, bystander):
            connect(qp, b_pd.create_qp(b_cq))
        for qp in others:
            for _ in range(40):
                qp.post_send(source, remote)
            a.sleep(20)
        for _ in range(8):
            bystander.post_send(source, remote)
        assert len(bystander.send_cq.wait(8, timeout_us=150)) == 8
        assert {c.status for c in unread.wait(40 * count)} == {Status.SUCCESS}


@quick(nic={"mtu": 1024})
def test_a_qp_that_wakes_waits_for_one_turn_and_not_for_every_bulk_qp(net):
    mouse, _ = net.connect()
    bulk = [net.connect(congestion=FixedWindow(1 << 20))[0] for _ in range(12)]

    def worst_us(beside, packets):
        for end in beside:
            net.write(end, packets * 1024)
        net.run_for(30)  # until the bulk QPs have had their own first turns
        worst = max(time_us(net, mouse, 1, 8) for _ in range(2))
        assert any(end.waiting for end in beside) and all_succeed(net)
        return worst

    turn_us = mouse.host.nic.control.get(registers.BURST) * 1150 * 8 / 20_000
    assert worst_us(bulk, 24) < worst_us(bulk[:1], 120) + 1.5 * turn_us


@quick(on=("verilator",))
def test_a_lower_burst_holds_from_the_next_turn(net):
    ends = [net.connect(congestion=FixedWindow(1 << 20))[0] for _ in range(2)]
    control = ends[0].host.nic.control
    control.set(registers.BURST, 40)
    for end in ends:
        net.write(end, 100 * MTU)
    net.run_until(lambda: len(frames(net, "data")) == 22)  # each has had its short first turn
    control.set(registers.BURST, 1)
    assert all_succeed(net)
    turns = [len(list(run)) for _, run in groupby(f.dest_qp for f in frames(net, "data")[:120])]
    assert max(turns) >= 38 and max(turns[-20:]) <= 3  # two ports can swap neighbours
