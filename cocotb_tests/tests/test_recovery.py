"""The requestor under loss: the MPR window, resends, NACKs and the timer."""

from itertools import combinations, pairwise

import pytest
from wire_tools import MTU, counters, forge, frames, inject, mute, nth, packets, quick

from mrc_driver import Ev, FixedWindow, QpFailed, Status, registers
from mrc_golden.wire.packets import Ack, Nack, Opcode, Reason, Sack

# With a SACK and an ACK for each packet. Resends and their replies are numbered on.
FRAMES = [(kind, src, n) for kind, src in (("data", 0), ("sack", 1), ("ack", 1)) for n in range(3)]


def resent(net):
    return [frame.psn for frame in frames(net, "data") if frame.rtx]


def sack(cack_psn, cause, offset=0, bitmap=1, **fields):
    return Sack(0, 0, cause - cack_psn, 0, cack_psn, 0, offset, bitmap, 0, 0)._replace(**fields)


@quick()
def test_three_packets_with_each_frame_dropped_singly_and_in_pairs(net):
    a, _ = net.connect(sack_threshold=0)
    for lost in [
        *combinations(FRAMES, 1),
        *combinations(FRAMES, 2),
        *((f, ("data", 0, 3)) for f in FRAMES[:3]),
    ]:
        matchers, dropped = [nth(*frame) for frame in lost], []

        def hook(frame, matchers=matchers, dropped=dropped):
            if any([match(frame) for match in matchers]):
                frame.drop()
                dropped.append(frame)

        net.fabric.hooks.append(hook)
        assert net.wait(net.write(a, 3 * MTU)) == [Status.SUCCESS], lost
        net.run_for(1)
        net.fabric.hooks.remove(hook)
        assert dropped, lost
    assert len(a.completions) == 9 + 36 + 3


@quick(nic={"timeout_us": 100})
def test_the_sender_stops_at_the_windows_edge_and_then_finishes(net):
    # A whole window waits in the lanes for so long that an early tail probe would overtake it.
    a, _ = net.connect(congestion=FixedWindow(1 << 20), first_psn=5, tail_probe_ns=20_000)
    net.drop(lambda frame: frame.kind == "data" and frame.psn == 5 and net.now_us < 40, times=None)
    net.write(a, 3 * 128 * MTU)
    net.run_for(40)
    assert {frame.psn for frame in frames(net, "data")} == set(range(5, 5 + 128))
    assert max(packets(net, "data"), key=lambda packet: packet.psn).ack_req
    assert resent(net) == [5]  # a fast resend fires once, and the rest is the timer's
    assert net.wait() == [Status.SUCCESS]
    assert resent(net) == [5, 5]


@quick(nic={"timeout_us": 100})
def test_a_stalled_qp_leaves_the_pools_to_others(net):
    stalled = [net.connect(congestion=FixedWindow(1 << 20))[0] for _ in range(3)]
    other, _ = net.connect()
    net.drop(lambda frame: frame.dest_qp != other.qp.number, times=None)
    for end in stalled * 40:
        net.write(end, 4 * MTU)
    net.run_for(25)
    assert net.wait(*(net.write(other, 3 * MTU) for _ in range(40)))[-1] is Status.SUCCESS
    for end in stalled:
        assert not end.completions
        end.qp.reset()


@quick(nic={"cc": "fixed", "cwnd": 1500})
def test_the_congestion_window_counts_nominal_bytes(net):
    a, _ = net.connect(sack_threshold=1000)
    net.drop(lambda frame: frame.src == 1 and net.now_us < 3, times=None)
    net.write(a, 20 * MTU)
    net.run_for(3)
    # 344 nominal bytes each, and one may go while the window exceeds what is in flight.
    first = sorted(packets(net, "data"), key=lambda packet: packet.psn)
    assert [packet.ack_req for packet in first] == [False, False, False, True, True]
    assert net.wait() == [Status.SUCCESS]


@quick(nic={"timeout_us": 100})
def test_only_lost_packets_are_resent_and_a_late_one_is_not(net):
    a, _ = net.connect()
    net.drop(lambda frame: frame.kind == "data" and frame.psn in (3, 4, 30), times=3)
    net.fabric.hooks.append(
        lambda frame: frame.kind == "data" and frame.psn == 9 and frame.delay(700)
    )
    net.write(a, 80 * MTU)
    assert net.wait() == [Status.SUCCESS]
    assert sorted(resent(net)) == [3, 4, 30] and counters(a)["timeouts"] == 0


@pytest.mark.parametrize("kind", ["data", "ack"])
@quick(nic={"timeout_us": 100})
def test_a_probe_finds_a_lost_tail_before_the_timer(net, kind):
    a, _ = net.connect()
    net.drop(lambda frame: frame.kind == kind and frame.psn == 1)
    net.write(a, 2 * MTU)
    assert net.wait(limit_us=25) == [Status.SUCCESS]
    assert resent(net) == ([1] if kind == "data" else []) and frames(net, "probe", 0)


@quick(nic={"timeout_us": 16})
def test_a_packet_is_resent_to_draw_a_lost_ack(net):
    a, _ = net.connect(tail_probe_ns=100_000)
    net.drop(lambda frame: frame.kind == "ack")
    net.write(a, MTU)
    assert net.wait() == [Status.SUCCESS]
    assert resent(net) == [0] and counters(a)["timeouts"] == 1


@pytest.mark.parametrize("silent", ["data", "ack"])
@quick(
    nic={"timeout_us": 4, "retry_linear": 2, "retry_exponential": 2}, fabric={"link_delay_ns": 10}
)
def test_back_off_then_retry_exhaustion_and_flush(net, silent):
    a, _ = net.connect()
    net.drop(lambda frame: frame.kind in (silent, "probe"), times=None)
    messages = [net.write(a, 8) for _ in range(3)]
    assert net.wait() == [Status.RETRY_EXC_ERR, Status.WR_FLUSH_ERR, Status.WR_FLUSH_ERR]
    psn = 0 if silent == "data" else 2
    times = [frame.time_ps for frame in frames(net, "data") if frame.psn == psn]
    waits = [round((b - a) / 4_096_000) for a, b in pairwise([*times, net.fabric.now_ps])]
    assert waits == [1, 1, 1, 2, 4]
    assert net.wait(net.write(a, 8)) == [Status.WR_FLUSH_ERR]
    assert QpFailed(a.qp.number, Status.RETRY_EXC_ERR) in a.host.events
    assert all(message.untouched for message in messages) == (silent == "data")


@quick(on=("golden",), nic={"timeout_us": 1, "retry_linear": 0, "retry_exponential": 25})
def test_25_exponential_retries_are_forever(net):
    a, b = net.connect()
    a.qp.reset()
    # One EV cannot be retired, so there are no path probes to simulate.
    a.qp.connect(b.qp.address(), a.host.nic.create_ev_profile([Ev(0xC000, 1)]))
    mute(net, 0)
    net.write(a, 8)
    net.run_for(200e6)
    gaps = [b.time_ps - a.time_ps for a, b in pairwise(frames(net, "data"))]
    assert len(gaps) > 32 and not a.completions
    assert max(gaps) == pytest.approx(1_024_000 << 24, rel=1e-3)
    a.qp.reset()


def silent_peer(net, packets_sent=4, **options):
    """A requestor that has sent a write into the void, with no timer or probe about to fire."""
    a, _ = net.connect(timeout_ns=1e6, tail_probe_ns=1e6, **options)
    mute(net, 0)
    message = net.write(a, packets_sent * MTU)
    message.checked = False
    net.run_for(5)
    return a


@pytest.mark.parametrize("reason", [0x01, 0x02, 0x06, 0x07, 0x0A, 0x0B])
@quick()
def test_a_nack_has_its_packet_resent_at_once_on_another_ev(net, reason):
    a = silent_peer(net, congestion=FixedWindow(8 * MTU))  # NSCC would pace it after a trim
    nack = forge(a, Opcode.NACK, 2, Nack(reason, 0, 2))
    inject(net, a, nack, settle_us=2)
    first, again = (frame for frame in frames(net, "data") if frame.psn == 2)
    assert again.ev != first.ev
    unknown, unsent = (forge(a, Opcode.NACK, 1, Nack(*n)) for n in ((0x55, 0, 1), (reason, 0, 4)))
    inject(net, a, nack, unknown, unsent)
    assert resent(net) == [2]
    assert (counters(a)["drop_response_psn"], counters(a)["evs_retired"]) == (3, 0)


@pytest.mark.parametrize(
    ("opcode", "header", "status"),
    [
        (Opcode.ACK, Ack(0x61, 0), Status.REM_INV_REQ_ERR),
        (Opcode.ACK, Ack(0x62, 0), Status.REM_ACCESS_ERR),
        (Opcode.ACK, Ack(0x63, 0), Status.REM_OP_ERR),
        (Opcode.ACK, Ack(0x60, 0), Status.BAD_RESP_ERR),
        (Opcode.ACK, Ack(0x21, 0), Status.BAD_RESP_ERR),
        (Opcode.NACK, Nack(Reason.UNEXP_EVENT, 0, 2), Status.REM_OP_ERR),
    ],
)
@quick()
def test_a_fatal_response_blames_its_own_message_and_acknowledges_nothing(
    net, opcode, header, status
):
    a = silent_peer(net, 1)
    for _ in range(3):
        net.write(a, 8)
    net.run_for(3)
    inject(net, a, forge(a, Opcode.ACK, 0, Ack(0x1F, 1)), forge(a, opcode, 2, header))
    assert net.wait() == [Status.SUCCESS, Status.WR_FLUSH_ERR, status, Status.WR_FLUSH_ERR]


@quick()
def test_only_a_sound_ack_from_the_peer_completes(net):
    a = silent_peer(net)
    ack = Ack(0x1F, 1)
    inject(
        net,
        a,
        forge(a, Opcode.SACK, 3, sack(3, 3)),
        forge(a, Opcode.SACK, 1, sack(1, 1)),  # overtaken
        forge(a, Opcode.SACK, 9, sack(9, 9)),
        forge(a, Opcode.SACK, 3, sack(3, 30_000, -30_000, 2**64 - 1)),
        forge(a, Opcode.ACK, 4, ack),
        forge(a, Opcode.ACK, 3, ack, route={"source_ip": 5}),
        forge(a, Opcode.ACK, 3, ack, dest_qp=a.qp.number + 1),
    )
    assert not a.completions
    found = counters(a)
    assert [found[f"drop_response_{why}"] for why in ("psn", "source", "qp")] == [2, 1, 1]
    inject(net, a, forge(a, Opcode.ACK, 3, ack))
    assert net.wait() == [Status.SUCCESS]


@quick(nic={"cc": "fixed", "cwnd": 1000})
def test_a_queued_resend_is_cancelled_when_its_packet_arrives(net):
    a = silent_peer(net, 3, reorder_ns=1)
    a.host.nic.controller.deny_port(1)
    a.host.nic.controller.deny_port(2)
    net.run_for(3)
    inject(net, a, forge(a, Opcode.NACK, 1, Nack(Reason.NO_RESOURCE, 0, 1)))
    inject(
        net, a, forge(a, Opcode.SACK, 0xFFFFFF, sack(0xFFFFFF, 0x1000001, 1, 0b10, rcvd_bytes=2))
    )
    a.host.nic.controller.restore_port(1)
    net.run_for(4)
    assert resent(net) == []


@quick(nic={"preset": "100g", "cc": "fixed", "cwnd": 1 << 22})
def test_dynamic_mpr_follows_the_responder(net):
    a, b = net.connect(dynamic_mpr=True, timeout_ns=20_000)
    first = 0
    for window in (128, 256):
        b.qp.set_mpr(window)
        net.wait(net.write(a, 1))
        # The receiver probes the paths of its replies, and the answers carry the other end's MPR.
        data_sacks = [sack.header for sack in packets(net, "sack") if not sack.header.pr]
        assert data_sacks[-1].mpr == window // 128
        hole, until = first + 1, net.now_us + 14
        net.drop(
            lambda f, hole=hole, until=until: (
                f.psn == hole and f.kind == "data" and net.now_us < until
            ),
            times=None,
        )
        net.write(a, 300 * MTU)
        net.run_for(14)
        assert max(frame.psn for frame in frames(net, "data")) == first + window
        assert set(net.wait()) == {Status.SUCCESS}
        first += 301


@quick()
def test_an_mpr_of_0_is_counted_and_changes_nothing(net):
    a = silent_peer(net, dynamic_mpr=True)
    inject(net, a, forge(a, Opcode.SACK, 1, sack(1, 1)))
    net.write(a, MTU)
    net.run_for(3)
    assert (counters(a)["rx_mpr_zero"], len(frames(net, "data"))) == (1, 5)


@pytest.mark.parametrize("psn", [1, 2])
@quick(on=("verilator",))
def test_a_resend_queues_for_the_other_plane_although_its_own_is_idle(net, psn):
    a = silent_peer(net)
    (lost_on,) = (frame.plane for frame in frames(net, "data") if frame.psn == psn)
    a.host.nic.control.set(registers.TX_BACKLOG, MTU)
    a.host.card.stall(f"tx{1 - lost_on}", 1000)
    net.write(a, 2 * MTU).checked = False  # one packet makes the stalled lane busy
    net.run_for(2)
    inject(net, a, forge(a, Opcode.NACK, psn, Nack(Reason.NO_PKT_BUFFER, 0, psn)), settle_us=5)
    assert [frame.plane for frame in frames(net, "data") if frame.rtx] == [1 - lost_on]


@quick()
def test_bytes_in_flight_wrap_as_the_sacks_count_does(net):
    a = silent_peer(net, congestion=FixedWindow(7 * MTU))
    # Together they claim 512 bytes less than 2^32, which is to take 512 back.
    for rcvd_bytes in (2**23 - 1, 2**24 - 2):
        header = sack(0xFFFFFF, 0xFFFFFF, bitmap=0, rcvd_bytes=rcvd_bytes)
        inject(net, a, forge(a, Opcode.SACK, 0xFFFFFF, header), settle_us=1)
    net.write(a, MTU).checked = False
    net.run_for(3)
    assert len(frames(net, "data")) == 4
