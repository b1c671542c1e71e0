"""Windows below one packet, and more senders than a port can take."""

from itertools import pairwise
from statistics import mean

import pytest
from wire_tools import MTU, all_succeed, counters, frames, quick

from mrc_driver import FixedWindow, Nscc


@quick()
def test_a_quarter_of_a_packet_sends_one_in_four_round_trips(net):
    # A window that never changes is paced on the RTT that the QP began with: its tail probe's.
    a, _ = net.connect(congestion=FixedWindow(MTU // 4), tail_probe_ns=3200)
    net.write(a, 13 * MTU)
    assert all_succeed(net)
    gaps = [(b.time_ps - a.time_ps) / 1000 for a, b in pairwise(frames(net, "data"))]
    assert len(gaps) == 12 and mean(gaps) == pytest.approx(4 * 3200, rel=0.25)
    assert 1.9 * 3200 < min(gaps) < 0.8 * max(gaps)  # uneven, to break up a crowd


@quick(fabric={"hosts": 4, "hosts_per_t0": 4})
def test_senders_that_start_together_fall_out_of_step(net):
    options = {"congestion": FixedWindow(MTU // 4), "tail_probe_ns": 3200}
    ends = [net.connect(sender, sender + 1, **options)[0] for sender in (0, 2)]
    for end in ends:
        net.write(end, 30 * MTU)
    assert all_succeed(net)
    times = sorted(frame.time_ps / 1000 for frame in frames(net, "data"))
    assert len(times) == 60
    assert sum(b - a < 128 for a, b in pairwise(times)) < 15  # of 30 pairs, were they in step


def check_incast(net, trimming):
    """15 senders, where the receiver's ports hold about as many packets in a round trip."""
    packets, mtu = 12, net.options.mtu
    nscc = Nscc(net.options.base_rtt_ns, 20, mtu, trimming, initial_cwnd=packets * mtu)
    ends = [
        net.connect(sender, 0, congestion=nscc, timeout_ns=30_000, retry_exponential=16)[0]
        for sender in range(1, 16)
    ]
    began = net.now_us
    for end in ends:
        net.write(end, packets * mtu)
    assert all_succeed(net)
    assert net.now_us - began < 2 * len(ends) * packets * mtu * 8 / 20_000
    found = [counters(end) for end in ends]
    # Most of the first burst is lost, and little after it.
    assert 0 < sum(c["tx_retransmits"] for c in found) < 1.5 * len(ends) * packets
    assert sum(c["evs_retired"] for c in found) < 0.02 * len(ends) * 16  # of their EVs


@quick(nic={"mtu": 1024}, fabric={"hosts": 16, "hosts_per_t0": 16, "trimming": True})
def test_an_incast_with_trimming_completes_and_keeps_its_paths(net):
    check_incast(net, trimming=True)


@quick(nic={"mtu": 1024}, fabric={"hosts": 16, "hosts_per_t0": 16})
def test_an_incast_with_drops_completes_and_keeps_its_paths(net):
    check_incast(net, trimming=False)
