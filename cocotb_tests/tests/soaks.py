"""Long runs, for the last rows of queues and the upper bits of counts.

They are too slow for `make test`. `make coverage` runs them on the compiled loop.
"""

import random
from itertools import count, islice

import pytest
from wire_tools import (
    MTU,
    all_succeed,
    counters,
    forge,
    forge_write,
    inject,
    mute,
    parse,
    quick,
    stall,
)

from mrc_driver import FixedWindow, Sge, State, Status
from mrc_golden.wire.packets import Ack, Nack, Opcode, Reason

soak = quick(on=("verilator",))


def reconnect(net, a, b, life):
    for end in (a, b):
        end.qp.reset(first_psn=life << 16)
        end.waiting.clear()
    net.join(0, a.qp, 1, b.qp)


@pytest.mark.parametrize("plane", [0, 1])
@soak
def test_whole_windows_of_write_faults(net, plane):
    a, b = net.connect()
    mute(net, 1)
    for life in range(1, 7):
        reconnect(net, a, b, life)
        faulty, message = life <= 3, net.message(a, 8)
        if faulty:
            b.host.memory.fail(message.target.address, 8)
            message.checked = False
        stall(b, 3400, f"data{plane}_b")
        writes = (forge_write(message, (life << 16) + n) for n in range(120))
        inject(net, b, *writes, plane=plane, settle_us=24)
        assert (b.qp.state is State.ERROR) == faulty


@quick(on=("verilator",), nic={"evs": 2})
def test_every_qp_fails_again_and_again(net):
    links, rng = [net.connect() for _ in range(16)], random.Random(1)
    for life in range(1, 13):
        reads, messages = life % 2, []
        for a, b in rng.sample(links, len(links)):
            reconnect(net, a, b, life)
            messages.append(message := net.message(a, 8))
            buffer = message.source if reads else message.target
            buffer.memory.fail(buffer.address, 8)
            message.checked = False
            message.post()
        assert set(net.wait(*messages)) == {Status.LOC_PROT_ERR if reads else Status.REM_OP_ERR}


@quick(on=("verilator",), nic={"ip": 4})
def test_floods_are_counted_exactly(net):
    a, b = net.connect(trimming=True)
    mute(net, 1)
    message, frames = net.message(a, 4), 1025

    def write(psn=0, **fields):
        return forge_write(message, psn, ip=4, **fields)

    def reply(opcode, header, **fields):
        return forge(b, opcode, 5, header, ip=4, **fields)

    good, ack, nowhere = write(), Ack(0x1F, 0), b.qp.number + 1
    floods = {
        "drop_runt": good[:59],
        "drop_foreign": write(route={"dest_ip": 5}),
        "drop_malformed": good[:-4],
        "drop_icrc": good[:-5] + b"?" + good[-4:],
        "drop_request_qp": write(dest_qp=nowhere),
        "drop_request_source": write(route={"source_ip": 5}),
        "drop_out_of_window": write(500),
        "drop_duplicate": write(0xFFFFFF),
        "drop_trimmed": write(route={"dscp": b.host.nic.setting("dscp_trimmed")}),
        "drop_response_qp": reply(Opcode.ACK, ack, dest_qp=nowhere),
        "drop_response_source": reply(Opcode.ACK, ack, route={"source_ip": 5}),
        "drop_response_psn": reply(Opcode.NACK, Nack(Reason.TRIMMED, 0, 5)),
    }
    for name, frame in floods.items():
        for _ in range(frames // 25):
            inject(net, b, *[frame] * 25, settle_us=3)
        assert counters(b)[name] == frames, name
    for _ in range(frames):
        b.host.card.receive(0, good, bad=True)
    net.run_for(100)
    assert counters(b)["drop_mac_error"] == frames


@soak
def test_the_longest_gather_lists_start(net):
    a, b = net.connect(congestion=FixedWindow(2 * MTU), timeout_ns=1e6, tail_probe_ns=1e6)
    mute(net, 0)
    source = a.host.memory.alloc(1 << 31)
    key = a.host.nic.register_memory(source, 1 << 31).l_key
    for life, lengths in enumerate([(2**31 - 1, 0, 0), (1, 1, 1), (1, 2**31 - 3, 1), (3, 3, 3)], 1):
        reconnect(net, a, b, life)
        start = len(net.frames)
        a.qp.post_write([Sge(source, length, key) for length in lengths], 0, 0)
        net.run_for(4)
        sent = next(frame for frame in net.frames[start:] if frame.kind == "data")
        assert parse(net, sent).header.dma_length == sum(lengths)
    a.qp.reset()


@quick(on=("verilator",), nic={"mtu": 4096})
def test_a_whole_window_of_the_largest_packets_times_out_at_once(net):
    a, _ = net.connect(congestion=FixedWindow(1 << 20), timeout_ns=300_000, tail_probe_ns=1e6)
    for packets in (127, 64, 3):
        lost = net.drop(lambda frame: frame.kind == "data", times=packets)
        net.write(a, packets * 4096)
        assert all_succeed(net) and len(lost) == packets


@quick(on=("verilator",), nic={"mtu": 4096})
def test_one_qp_moves_nine_mebibytes(net):
    a, _ = net.connect(send_depth=4096)
    for _ in range(2304):
        net.write(a, 4096)
    assert all_succeed(net)


@soak
def test_every_completion_that_memory_refuses_is_counted(net):
    a, _ = net.connect(send_depth=512)
    a.host.memory.fail(a.host.cq.address, a.host.cq.ring_bytes)
    for _ in range(512):
        net.write(a, 1)
    net.run_for(250)
    assert counters(a)["ring_write_faults"] == 512


@soak
def test_every_refused_request_is_counted(net):
    a, b = net.connect(max_wimm=1, recv_depth=1)
    mute(net, 1)
    message, lives = net.message(a, 8), count(1)
    wrong = {
        "drop_access": {"header": {"r_key": 1}},
        "drop_invalid_request": {"header": {"dma_length": 9}},
        "drop_no_receive": {"opcode": Opcode.WRITE_ONLY_IMM, "header": {"rqmsn": 1}},
    }
    for name, fields in wrong.items():
        for life in islice(lives, 32):
            reconnect(net, a, b, life)
            b.host.nic.control.fence()
            inject(net, b, forge_write(message, life << 16, **fields), settle_us=1)
        assert counters(b)[name] == 32, name


@quick(on=("verilator",), nic={"evs": 2})
def test_the_pool_of_pages_runs_dry_and_every_qp_finishes(net):
    options = {"congestion": FixedWindow(256 * MTU), "timeout_ns": 250_000, "tail_probe_ns": 1e6}
    ends = [net.connect(**options)[0] for _ in range(16)]
    began = net.now_us
    net.drop(lambda frame: frame.src == 1 and net.now_us < began + 200, times=None)
    for end in ends:
        net.write(end, 70 * MTU)
    net.run_for(195)
    # 32 pages of 32 packets, where the QPs would need three pages each.
    assert 16 * 32 < sum(frame.kind == "data" for frame in net.frames) <= 32 * 32
    assert all_succeed(net)
