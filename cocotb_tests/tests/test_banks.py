"""A requestor of several banks must look like one engine from outside."""

import random

import pytest
from wire_tools import MTU, all_succeed, counters, frames, parse, quick

from mrc_driver import FixedWindow, Status

# Few slots, so that the QPs of a bank must wait for each other's.
# One RTL host, because Verilator compiles the whole NIC again for each.
BANKS = {"parameters": {"banks": 4, "pages": 64, "wqes": 64}, "rtl_hosts": [0]}
NOISY = {"loss": 0.05, "duplicate": 0.02, "jitter_ns": 500}


@pytest.mark.parametrize("seed", range(4))
@quick(nic=BANKS, fabric=NOISY, stalls=0.1)
def test_all_banks_complete_their_work_under_loss(net, seed):
    rng = random.Random(seed)
    ends = [end for _ in range(9) for end in net.connect(ev_events=True)]
    for _ in range(150):
        net.write(rng.choice(ends), rng.choice([0, 64, rng.randrange(8 * MTU)]))
    assert set(net.wait(limit_us=5000)) == {Status.SUCCESS}


@quick(nic=BANKS)
def test_counters_lose_nothing_when_banks_count_at_once(net):
    ends = [net.connect()[0] for _ in range(8)]
    for end in ends * 10:
        net.write(end, 2 * MTU)
    assert all_succeed(net)
    assert counters(ends[0])["tx_packets"] == 160


@quick(nic=BANKS)
def test_a_reset_in_one_bank_leaves_the_others_alone(net):
    ends = [net.connect()[0] for _ in range(5)]
    for _ in range(6):
        net.write(ends[0], 4 * MTU).checked = False
    others = [net.write(end, 4 * MTU) for end in ends[1:] * 6]
    ends[0].qp.reset()
    ends[0].waiting.clear()
    assert set(net.wait(*others)) == {Status.SUCCESS}


@quick(nic=BANKS | {"timeout_us": 100}, on=("verilator",))
def test_the_batches_of_stalled_qps_leave_a_banks_reserve_to_others(net):
    ends = [net.connect(congestion=FixedWindow(1 << 20))[0] for _ in range(9)]
    *stalled, other = ends[::4]  # all of one bank
    net.drop(lambda frame: frame.dest_qp != other.qp.number, times=None)
    for end in stalled:
        message = net.message(end, 64)
        for n in range(16):
            end.qp.post_write(message.sges, message.remote_address, message.r_key, more=n < 15)
        net.run_for(5)
    assert net.wait(net.write(other, 64), limit_us=50) == [Status.SUCCESS]
    for end in stalled:
        end.qp.reset()


@quick(nic=BANKS, on=("verilator",))
def test_path_probes_of_all_banks_leave_room_for_data(net):
    ends = [net.connect(probe_interval_ns=2000)[0] for _ in range(16)]
    net.drop(lambda frame: frame.plane == 1, times=None)
    for end in ends:
        net.write(end, 16 * MTU)
    # One port carries this in 80 us.
    assert set(net.wait(limit_us=400)) == {Status.SUCCESS}
    assert net.now_us < 400
    assert counters(ends[0])["tx_probes"] > 50


@quick(on=("verilator",))
def test_a_batch_of_short_writes_asks_for_few_replies(net):
    a, _ = net.connect(send_depth=256)
    message = net.message(a, 64)
    for _ in range(199):
        a.qp.post_write(
            message.sges, message.remote_address, message.r_key, signalled=False, more=True
        )
    assert net.wait(net.write(a, 64)) == [Status.SUCCESS]
    asks = [parse(net, frame).ack_req for frame in frames(net, "data")]
    assert len(asks) == 200
    assert asks[-1]
    # The ports take 15 cycles a write. After a burst of 16, one in 40 cycles may ask: 91 in all.
    assert sum(asks) <= 100


@pytest.mark.parametrize("size", [2, 8, 16])
@quick(nic=BANKS, on=("verilator",))
def test_batches_of_completions_neither_overrun_a_ring_nor_wait_for_a_larger_one(net, size):
    cq = net.hosts[0].nic.create_cq(size)
    a, _ = net.connect(cq=cq, send_depth=64)
    for _ in range(50):
        net.write(a, 64)
    seen = []
    for take in [3, size, 1, size - 1] * 15:
        net.run_for(6)
        for completion in cq.poll(take):
            seen.append(completion.wr_id)
            a.host.deliver(completion)
    assert seen == list(range(50))


@pytest.mark.parametrize("depth", [2, 4, 32])
@quick(nic=BANKS, on=("verilator",))
def test_a_batch_keeps_what_is_special_about_each_request(net, depth):
    rng = random.Random(depth)
    a, b = net.connect(send_depth=depth, recv_depth=128, max_wimm=4)
    signalled, immediates = [], []
    for n in range(120):
        net.run_until(lambda: a.qp.send_room)
        message = net.message(a, rng.choice([0, 64, 64, MTU + 1]))
        message.signalled = n % depth == depth - 1 or n == 119 or rng.random() < 0.6
        signalled += [message.number] * message.signalled
        if immediate := rng.random() < 0.1:
            b.qp.post_receive()
            immediates.append(n)
        message.post(n if immediate else None)
    assert all_succeed(net)
    net.run_for(5)
    assert [completion.wr_id for completion in a.completions] == signalled
    assert [completion.immediate for completion in b.completions] == immediates
