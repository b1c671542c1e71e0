"""RTTs that nobody has configured, and responses that must not be believed."""

import numpy as np
import pytest
from wire_tools import MTU, counters, forge, frames, inject, mute, parse, quick

from mrc_driver import QpOptions, Status
from mrc_driver.verbs import Access, connect
from mrc_golden.wire.packets import Nack, Opcode, Reason, Sack
from mrc_sim.devices import open_devices


def transfer(size, *, tuned=False, count=1, **arguments):
    """The time of the last of `count` writes, its resends, and the resends of those before."""
    with open_devices(2, **arguments) as (a, b):
        if not tuned:
            a.options = b.options = QpOptions()
        a_pd, b_pd, cq = a.alloc_pd(), b.alloc_pd(), a.create_cq()
        source = np.random.default_rng(1).integers(1, 256, size, "u1")
        target = np.zeros_like(source)
        a_pd.reg_mr(source)
        region = b_pd.reg_mr(target, Access.REMOTE_WRITE)
        qp = a_pd.create_qp(cq)
        connect(qp, b_pd.create_qp(b.create_cq()))
        for _ in range(count):
            began, before = a.clock.now_us, a.nic.counters()["tx_retransmits"]
            qp.post_send(source, region.remote())
            assert [c.status for c in cq.wait(timeout_us=1e7)] == [Status.SUCCESS]
        took = a.clock.now_us - began
        region.sync()
        assert (target == source).all()
        return took, a.nic.counters()["tx_retransmits"] - before, before


@pytest.mark.parametrize("on", ["golden", "rtl"])
def test_default_options_keep_up_with_tuned_ones_on_long_links(on, tmp_path):
    fabric = {"link_delay_ns": 10_000}
    tuned, _, _ = transfer(1 << 20, tuned=True, on="golden", fabric=fabric)
    took, resends, _ = transfer(1 << 20, on=on, out=tmp_path, fabric=fabric)
    assert took < 1.5 * tuned and resends <= 2  # of 256, before any RTT is known


@pytest.mark.parametrize(("on", "rtt_us"), [("golden", 1000), ("golden", 4000), ("rtl", 200)])
def test_default_options_learn_a_long_rtt(on, rtt_us, tmp_path):
    fabric = {"link_delay_ns": rtt_us * 1000 / 8}
    took, resends, _ = transfer(64 * 4096, count=2, on=on, out=tmp_path, fabric=fabric)
    assert took < 1.5 * rtt_us + 110 and resends == 0  # 110 us on the wire


@quick(on=("golden",), nic={"mtu": 4096})
def test_an_rtt_that_the_stamps_cannot_hold_still_works(net):
    net.options = QpOptions()
    a, _ = net.connect()
    net.fabric.hooks.append(lambda frame: frame.delay(10e6))
    assert net.wait(net.write(a, 64 * 4096), limit_us=1e6) == [Status.SUCCESS]
    began, before = net.now_us, counters(a)["tx_retransmits"]
    assert net.wait(net.write(a, 64 * 4096), limit_us=1e6) == [Status.SUCCESS]
    assert net.now_us - began < 3 * 20_000 and counters(a)["tx_retransmits"] == before


def test_default_options_ride_out_an_outage_of_a_second():
    fault = [{"target": f"plane:{n}", "at_us": 200, "for_us": 1e6} for n in range(2)]
    took, resends, _ = transfer(1 << 20, on="golden", fault=fault)
    assert 1e6 < took < 2.2e6  # the waits double
    assert resends < 100


def time_us(net, end):
    began = net.now_us
    assert net.wait(net.write(end, 100 * MTU)) == [Status.SUCCESS]
    return net.now_us - began


@pytest.mark.parametrize("kind", ["sack", "nack"])
@quick()
def test_an_echo_that_we_never_sent_does_not_slow_the_qp(net, kind):
    usual = time_us(net, net.connect()[0])
    a, _ = net.connect()
    for stray in (None, -3000, 3000):
        lost = net.drop(lambda frame: frame.kind == "data")
        message = net.write(a, MTU)
        net.run_until(lambda lost=lost: lost)
        psn, stamp = lost[0].psn, parse(net, lost[0]).tx_timestamp
        echo = 0 if stray is None else stamp + stray & 0xFFFF
        if kind == "nack":
            frame = forge(a, Opcode.NACK, psn, Nack(Reason.NO_RESOURCE, 0, psn), tx_timestamp=echo)
        else:
            # It names the packet as its cause, so the packet must arrive after all.
            cack_psn = psn - 1 & 0xFFFFFF
            sack = Sack(0, 0, 1, 0, cack_psn, 0, 0, 0, 0, 0)
            frame = forge(a, Opcode.SACK, cack_psn, sack, tx_timestamp=echo)
            net.fabric.inject(1, lost[0].plane, lost[0].frame)
        inject(net, a, frame, settle_us=0)
        assert net.wait(message, limit_us=25) == [Status.SUCCESS]
    assert counters(a)["drop_response_psn"] == 0
    # A false long RTT would show in how late a lost tail is found.
    net.drop(lambda frame: frame.kind == "data")
    assert net.wait(net.write(a, MTU), limit_us=25) == [Status.SUCCESS]
    assert time_us(net, a) < 1.15 * usual


@pytest.mark.parametrize(("behind", "dropped"), [(2**14 - 1, 0), (2**14, 1), (2**22, 1)])
@quick()
def test_a_sack_far_behind_is_dropped(net, behind, dropped):
    a, _ = net.connect(timeout_ns=1e6, tail_probe_ns=1e6)
    mute(net, 0)
    net.write(a, MTU)
    net.run_for(3)
    (sent,) = frames(net, "data")
    cack_psn = sent.psn - behind & 0xFFFFFF
    inject(net, a, forge(a, Opcode.SACK, cack_psn, Sack(0, 0, 0, 0, cack_psn, 0, 0, 0, 0, 0)))
    found = counters(a)
    assert (found["drop_response_psn"], found["rx_sacks"]) == (dropped, 1 - dropped)
    a.qp.reset()


@pytest.mark.parametrize("first", ["long", "marked", "short"])
@quick(nic={"mtu": 2048})
def test_the_first_rtt_opens_the_window_only_if_it_is_long_and_unmarked(net, first):
    net.options = QpOptions(mtu=2048, timeout_ns=1e6, tail_probe_ns=1e6)
    a, _ = net.connect()

    def queue(frame):
        if frame.kind == "data":
            case = first if frame.psn == frames(net, "data")[0].psn else "long"
            frame.delay(0 if case == "short" else 60_000)
            if case == "marked":
                frame.mark()

    net.fabric.hooks.append(queue)
    net.wait(net.write(a, 2048))
    message = net.write(a, 64 * 2048)
    net.run_for(60)
    assert (len(frames(net, "data")) == 1 + 64) == (first == "long")  # none is answered yet
    assert net.wait(message) == [Status.SUCCESS]
