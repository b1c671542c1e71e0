"""Seeded random traffic, host actions and forged frames. Lockstep is the judge."""

import random

import pytest
from wire_tools import MTU, forge, forge_write, frames, quick

from mrc_driver import FixedWindow, Nscc, State, Status, registers
from mrc_golden.wire.packets import Ack, Nack, Opcode, Probe, Sack

NOISY = {"loss": 0.06, "duplicate": 0.03, "corrupt": 0.02, "jitter_ns": 1500, "trimming": True}


def random_options(rng):
    nscc = Nscc(
        rng.choice([1500, 5000]), 20, MTU, rng.random() < 0.5, disable_qa=rng.random() < 0.2
    )
    return {
        "first_psn": rng.choice([0xFFFFC0, rng.getrandbits(24)]),
        "congestion": rng.choice([nscc, nscc, FixedWindow(rng.choice([700, 60_000]))]),
        "sack_threshold": rng.choice([0, 3000, 30_000]),
        "timeout_ns": rng.choice([4000, 16_000]),
        "retry_exponential": 10,  # the short timers below are far under the RTT
        "reorder_ns": rng.choice([200, 2000]),
        "probe_interval_ns": rng.choice([2000, 8000]),
        "max_wimm": rng.choice([1, 3, 32]),
        "dynamic_mpr": rng.random() < 0.5,
        "ev_events": rng.random() < 0.5,
        "recv_depth": 64,
        "send_depth": 32,
    }


def post_some(net, rng, end):
    for _ in range(min(end.qp.send_room, rng.randrange(6))):
        length = rng.choice([0, rng.randrange(600), rng.randrange(30 * MTU)])
        message = net.message(end, length, rng.randrange(4096), rng.randrange(4096))
        with_immediate = rng.random() < 0.3
        if with_immediate:
            end.peer.qp.post_receive()
        yield message.post(rng.getrandbits(32) if with_immediate else None)


@pytest.mark.parametrize("seed", range(3))
@quick(fabric=NOISY, stalls=0.05)
def test_every_message_survives_noise_marks_and_the_controller(net, seed):
    rng = random.Random(seed)
    net.hosts[1].nic.control.set(registers.PENALTY_START, 2)
    net.fabric.hooks.append(
        lambda f: f.kind in ("data", "probe") and rng.random() < 0.15 and f.mark()
    )
    net.fabric.hooks.append(
        lambda f: f.kind == "data" and rng.random() < 0.05 and f.trim(rng.choice([44, 46]))
    )
    ends = [end for _ in range(3) for end in net.connect(**random_options(rng))]
    # A doorbell may wait behind the controller's commands, so receives are posted well ahead.
    for end in ends * 16:
        end.qp.post_receive()
    net.run_for(10)
    for _ in range(25):
        end = rng.choice(ends)
        list(post_some(net, rng, end))
        ev, port, nic = rng.randrange(16), rng.choice([1, 2]), end.host.nic
        end.qp.profile.deny(ev)
        if rng.random() < 0.2:
            nic.controller.deny_port(port)
        net.run_for(4 * rng.random())
        end.qp.profile.restore(ev)
        nic.controller.restore_port(port)
    assert set(net.wait(limit_us=5000)) == {Status.SUCCESS}


def hostile_frame(net, rng, to):
    """Plausible enough to get past the first checks, for either half of the QP."""
    theirs = [f.psn for f in frames(net, "data")[-40:] if f.dest_qp == to.peer.qp.number] or [0]
    near = rng.choice(theirs) + rng.choice([0, 0, 0, -1, 1, 40, -200, 1 << 23]) & 0xFFFFFF
    common = {"rtx": rng.random() < 0.3, "tx_timestamp": rng.choice([0, rng.getrandbits(16)])}
    choice = rng.random()
    if choice < 0.6:
        sack = Sack(
            m=rng.randrange(4),
            pr=rng.random() < 0.3,
            ack_psn_offset=rng.choice([rng.randrange(-3, 40), rng.randrange(-32768, 32768), 256]),
            entropy=0,
            cack_psn=near - rng.randrange(30) & 0xFFFFFF,
            mpr=rng.choice([0, 1, 200]),
            sack_offset=rng.choice([0, 1, rng.randrange(-70, 130), -32768]),
            sack_bitmap=rng.getrandbits(64),
            ooo_count=0,
            rcvd_bytes=rng.choice([0, rng.randrange(300), rng.getrandbits(24)]),
            restore_cwnd=rng.getrandbits(1),
            rcv_cwnd_pen=rng.choice([0, rng.getrandbits(7)]),
        )
        return forge(to, Opcode.SACK, near, sack, **common)
    if choice < 0.8:
        return forge(to, Opcode.NACK, near, Nack(rng.choice([1, 2, 6, 11, 99]), 0, near), **common)
    if choice < 0.85:
        return forge(to, Opcode.ACK, near, Ack(rng.choice([0x1F, 0x1F, 0, 0x9F, 0x62]), 0))
    if choice < 0.9:
        return forge(to, Opcode.PROBE, near, Probe(rng.getrandbits(16)), **common)
    message = net.message(to.peer, rng.choice([0, 9, MTU]))
    opcode, header = rng.randrange(0xC6, 0xCD), {"rqmsn": rng.randrange(8)}
    return forge_write(message, near, opcode, header=header, **common)


@pytest.mark.parametrize("seed", range(4))
@quick(fabric=NOISY)
def test_forged_frames_and_resets_never_part_the_rtl_from_the_model(net, seed):
    rng = random.Random(seed)
    bystander, _ = net.connect()
    ends = net.connect(**random_options(rng))
    for _ in range(60):
        end = rng.choice(ends)
        if State.ERROR in (end.qp.state, end.peer.qp.state) or rng.random() < 0.04:
            for each in ends:
                each.qp.reset(first_psn=rng.getrandbits(24))
                each.waiting.clear()
            net.join(0, ends[0].qp, 1, ends[1].qp)
        # A forged ACK completes a message that has not arrived.
        for message in post_some(net, rng, end):
            message.checked = False
        for _ in range(rng.randrange(6)):
            end.host.card.receive(rng.randrange(2), hostile_frame(net, rng, end))
            net.run_for(rng.random())
    for end in ends:
        end.qp.reset()
    assert net.wait(net.write(bystander, 20 * MTU)) == [Status.SUCCESS]
