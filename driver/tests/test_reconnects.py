"""No packet, completion or event of an old connection reaches a new one."""

from itertools import combinations

import numpy as np
import pytest

from mrc_driver import Nic, QpFailed, QpOptions, Sge, State, Status, preset
from mrc_driver.verbs import Access, CompletionError, QpState, WaitTimeout, connect
from mrc_sim.devices import open_devices
from mrc_sim.engines.golden import GoldenNic
from mrc_sim.hosts.host import CardDevice
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.kernel import US, Kernel

PSNS, CLEAR = 1 << 24, 1 << 15


def apart(a, b):
    return min((a - b) % PSNS, (b - a) % PSNS)


def lone_nic(name="tiny", kernel=None):
    memory = HostMemory()
    card = GoldenNic(preset(name), kernel or Kernel(), memory, lambda *_: None, US)
    return Nic(CardDevice(card, memory), mac=2, ipv6="fd00::1", seed=1)


class Pair:
    """Two devices. The second has one QP number left, so each new QP there reuses it."""

    def __init__(self, devices):
        self.a, self.b = devices
        self.pds = [device.alloc_pd() for device in devices]
        self.cqs = [device.create_cq() for device in devices]
        self.source, self.target = np.arange(1, 256, dtype="u1"), np.zeros(255, "u1")
        self.pds[0].reg_mr(self.source)
        self.mr = self.pds[1].reg_mr(self.target, Access.REMOTE_WRITE)
        for _ in range(self.b.query_device().qps - 1):
            self.pds[1].create_qp(self.cqs[1])

    def connect(self, **options):
        x, y = (pd.create_qp(cq, **options) for pd, cq in zip(self.pds, self.cqs, strict=True))
        connect(x, y)
        return x, y

    def write(self, qp, n):
        qp.post_send(self.source[n : n + 1], self.mr.remote(self.target[n : n + 1]), wr_id=n)

    def landed(self):
        self.mr.sync()
        return list(np.flatnonzero(self.target))


@pytest.fixture
def pair():
    with open_devices(2, on="golden", fabric={"link_delay_ns": 10_000}) as devices:
        yield Pair(devices)


@pytest.mark.parametrize("closing", [True, False])
@pytest.mark.parametrize("idle_lives", [0, 1, 255, 512])
def test_a_packet_on_the_wire_misses_every_later_life(pair, closing, idle_lives):
    x, y = pair.connect()
    pair.write(x, 0)
    pair.a.sleep(3)
    for _ in range(idle_lives + 1):
        if closing:
            x.close(), y.close()
            x, y = pair.connect()
        else:
            x.to_reset(), y.to_reset()
            connect(x, y)
    pair.write(x, 1)
    assert [c.wr_id for c in pair.cqs[0].wait()] == [1]
    pair.a.sleep(300)
    assert pair.landed() == [1]


def test_senders_that_still_retry_miss_the_successors_of_their_peer(pair):
    for n in range(0, 20, 2):
        x, y = pair.connect()
        pair.write(x, n)
        assert [c.wr_id for c in pair.cqs[0].wait()] == [n]
        pair.write(x, n + 1)
        y.close()
    assert pair.a.nic.counters()["tx_retransmits"] > 0
    assert pair.landed() == list(range(0, 20, 2))


def test_a_sender_that_lost_its_peer_is_stopped_before_its_psn_fits_again(pair):
    old, y = pair.connect(first_psn=5)
    y.close()
    pair.write(old, 0)
    new, y = pair.pds[0].create_qp(pair.cqs[0], first_psn=4), pair.pds[1].create_qp(pair.cqs[1])
    connect(new, y)
    with pytest.raises(CompletionError, match="WR_FLUSH_ERR"):
        pair.cqs[0].wait()
    for n in (1, 2):
        pair.write(new, n)
    pair.cqs[0].wait(2)
    assert pair.landed() == [1, 2] and old.state is QpState.ERR


def test_it_is_left_alone_until_the_new_connection_has_come_round_to_it():
    nic = lone_nic()
    cq = nic.create_cq()
    old, new, peer = (nic.create_qp(cq, QpOptions(mtu=256)) for _ in range(3))
    old.connect(peer.address())
    old.post_write([], 0, 0)
    peer.reset()
    new.connect(peer.address())
    states = []
    for _ in range(2):
        new.post_write(Sge(0, 256 * PSNS // 2, 0), 0, 0)
        states.append(old.state)
    assert states == [State.RTS, State.ERROR]


def test_first_psns_keep_clear_of_what_was_sent_even_among_a_thousand_idle_qps():
    nic, rng = lone_nic("100g"), np.random.default_rng(1)
    cq, spans = nic.create_cq(), []
    for _ in range(1000):
        nic.create_qp(cq, send_depth=1).address()
    for life in range(600):
        qp = nic.create_qp(cq, QpOptions(mtu=256), send_depth=1)
        first, packets = qp.address().first_psn, int(rng.integers(1, CLEAR))
        for start, length in spans[:10] + spans[-100:]:
            assert CLEAR + length <= (first - start) % PSNS <= PSNS - CLEAR
        spans.append((first, packets))
        qp.connect(qp.address())
        qp.post_write(Sge(0, 256 * packets, 0), 0, 0)
        if life >= 10:
            nic.destroy_qp(qp)


def test_a_given_first_psn_holds_for_one_life_and_a_chosen_one_is_never_copied():
    nic = lone_nic()
    cq = nic.create_cq()
    qp = nic.create_qp(cq, QpOptions(first_psn=0))
    qp.connect(qp.address())
    qp.post_write([], 0, 0)
    firsts = [qp.address().first_psn]
    qp.reset()
    firsts += [qp.options.first_psn, nic.create_qp(cq, qp.options).address().first_psn]
    assert firsts[0] == 0 and all(apart(a, b) >= CLEAR for a, b in combinations(firsts, 2))
    qp.reset(qp.options.first_psn)
    assert qp.address().first_psn == firsts[1]


def test_a_restart_with_the_same_seed_moves_the_psns_and_a_rerun_does_not():
    def first_psn(at_us):
        kernel = Kernel()
        kernel.run_to(at_us * US)
        nic = lone_nic(kernel=kernel)
        return nic.create_qp(nic.create_cq()).address().first_psn

    assert first_psn(0) == first_psn(0)
    assert all(apart(first_psn(0), first_psn(us)) >= CLEAR for us in (1, 5, 1000))


@pytest.mark.parametrize("resets", [1, 127, 128, 129, 256])
@pytest.mark.parametrize("seen", [True, False])
def test_a_completion_ends_with_its_life_and_a_neighbours_stays(pair, resets, seen):
    (x, y), cq = pair.connect(), pair.cqs[0]
    neighbour = pair.pds[0].create_qp(cq, max_recv_wr=1)
    neighbour.to_init(), neighbour.post_recv(9)
    pair.write(x, 0)
    if seen:
        with pytest.raises(WaitTimeout, match="1 of 2"):
            cq.wait(2, timeout_us=200)
    else:
        pair.a.sleep(200)
    neighbour.to_err()
    for _ in range(resets):
        x.to_reset(), y.to_reset()
        connect(x, y)
        pair.a.sleep(1)
    pair.write(x, 1)
    pair.a.sleep(200)
    assert [(c.wr_id, c.status) for c in cq.poll()] == [
        (9, Status.WR_FLUSH_ERR),
        (1, Status.SUCCESS),
    ]


def test_the_generation_does_not_wrap_onto_an_entry_on_its_way_to_memory(pair):
    x, y = pair.connect()
    x.to_err()
    for _ in range(128):
        x.to_reset(), y.to_reset()
        connect(x, y)
    pair.a.sleep(10)
    assert pair.a.get_async_events() == [] and x.state is QpState.RTS


def test_an_event_ends_with_its_life(pair):
    x, y = pair.connect()
    for end in (x, y):
        end.to_err()
    pair.a.sleep(10)
    x.to_reset()
    assert pair.a.get_async_events() == []
    assert pair.b.get_async_events() == [QpFailed(y.qp_num, Status.WR_FLUSH_ERR)]


def test_a_connect_does_not_hide_a_neighbours_completion_from_the_interrupt(pair):
    x, _ = pair.connect()
    pair.write(x, 0)
    pair.a.sleep(200)
    looped = pair.pds[0].create_qp(pair.cqs[0])
    looped.to_init(), looped.to_rtr(looped.address())
    pair.cqs[0].req_notify()
    assert pair.a.nic.device.read32.__self__.irq


def test_the_defaults_ride_out_an_outage_of_a_second():
    options = QpOptions()
    assert (1024 << options.timeout) << options.retry_exponential > 1e9
    # Probes make a whole second slow to simulate, so they are spaced out.
    fault = [{"target": f"port:1:{plane}", "for_us": 1_000_000} for plane in range(2)]
    with open_devices(2, on="golden", fault=fault) as devices:
        pair = Pair(devices)
        pair.write(pair.connect(probe_interval_ns=4e6)[0], 0)
        assert pair.cqs[0].wait()[0].status is Status.SUCCESS
        assert pair.a.clock.now_us > 1_000_000 and pair.landed() == [0]
