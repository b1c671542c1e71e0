"""Closed objects give back what they held, calls do not slow down, and NumPy's numbers work."""

import sys
from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pytest

from mrc_driver import (
    DriverError,
    Ev,
    EvField,
    EvMode,
    Nic,
    NicConfig,
    Nscc,
    QpAddress,
    QpOptions,
    Sge,
    auto_evs,
    expand,
    generated_evs,
    preset,
)
from mrc_driver.verbs import Access, Context, connect
from mrc_sim.devices import open_devices
from mrc_sim.engines.golden import GoldenNic
from mrc_sim.hosts.host import CardDevice
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.kernel import US, Kernel


class Looped:
    """A golden NIC whose ports are looped back, as a `Device` and a `Clock` that keep accounts."""

    def __init__(self, name="tiny", *, free=True):
        self.kernel, self.memory = Kernel(), HostMemory()
        self.card = card = GoldenNic(preset(name), self.kernel, self.memory, self._loop, US)
        self.inner, self.allocated, self.writes = CardDevice(card, self.memory), {}, []
        self.device = SimpleNamespace(
            read32=card.read32,
            write32=lambda *write: self.writes.append(write) or card.write32(*write),
            alloc=self._alloc,
            read=self.inner.read,
            write=self.inner.write,
        )
        if free:
            self.device.free = lambda at: self.allocated.pop(at) and self.inner.free(at)

    def _loop(self, plane, frame):
        frame = frame if isinstance(frame, bytes) else frame.frame
        self.kernel.at(self.kernel.now + US, self.card.receive, plane, frame)

    def _alloc(self, size):
        self.allocated[address := self.inner.alloc(size)] = size
        return address

    def advance(self, done, for_us):
        return self.kernel.run_until(done, self.kernel.now + round(for_us * US))

    def open(self):
        return Context(Nic(self.device, mac=2, ipv6="fd00::1", seed=1), clock=self)


@pytest.mark.parametrize("free", [True, False])
def test_churn_uses_bounded_memory_and_moves_the_right_data(free):
    looped, rng = Looped(free=free), np.random.default_rng(1)
    context = looped.open()
    before = dict(looped.allocated)
    for n in range(300):
        source = rng.integers(1, 256, rng.integers(1, 30_000), "u1")
        target = np.zeros_like(source)
        with context.alloc_pd() as pd, context.create_cq(1 << n % 9) as cq:
            with pd.reg_mr(source), pd.reg_mr(target, Access.REMOTE_WRITE) as mr:
                with pd.create_qp(cq) as x, pd.create_qp(cq) as y:
                    connect(x, y)
                    x.post_send(source, mr.remote(), wr_id=n)
                    assert [c.wr_id for c in cq.wait()] == [n] and cq.poll() == []
                    mr.sync()
                    assert np.array_equal(source, target)
                    x.post_send(source, mr.remote())
        assert len(looped.allocated) < 60
    context.sleep(200)
    context.get_async_events()
    assert not free or looped.allocated == before
    assert context.nic.counters()["ring_write_faults"] == 0


@pytest.mark.parametrize("free", [True, False])
def test_memory_is_not_reused_under_a_completion_that_is_on_its_way(free):
    looped = Looped(free=free)
    nic = looped.open().nic
    cq = nic.create_cq(16)
    qp = nic.create_qp(cq, QpOptions(max_wimm=1), send_depth=1, recv_depth=1)
    qp.connect(qp.address())
    qp.fail()
    with pytest.raises(DriverError, match="destroy its QPs first"):
        nic.destroy_cq(cq)
    nic.destroy_qp(qp)
    nic.destroy_cq(cq)
    successors = [nic.create_cq(16) for _ in range(3)]
    looped.advance(lambda: False, 200)
    assert not any(any(looped.memory.read(s.address, s.ring_bytes)) for s in successors)
    assert nic.counters()["ring_write_faults"] == 0
    assert cq.address in [successor.address for successor in successors]
    for call in (cq.poll, cq.arm, lambda: nic.destroy_cq(cq), lambda: nic.create_qp(cq)):
        with pytest.raises(DriverError, match="destroyed"):
            call()


def lines_run(action):
    """Of the driver's own code."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace if "mrc_driver" in frame.f_code.co_filename else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return count


def test_a_qp_costs_as_much_beside_a_thousand_others_as_alone():
    context = Looped("100g").open()
    pd, cq = context.alloc_pd(), context.create_cq(4096)

    def join(**options):
        qp = pd.create_qp(cq, max_send_wr=1, max_recv_wr=2, **options)
        qp.to_init(), qp.to_rtr(qp.address())
        return qp

    def cost(rtt_ns):
        return lines_run(lambda: join(base_rtt_ns=rtt_ns).close())

    join()
    alone = cost(20_000)
    for _ in range(1000):
        join()
    assert cost(30_000) < 1.15 * alone


def run_everything(n):
    """Every number is `n(value)`. Returns all that the driver wrote to the registers."""
    looped = Looped()
    nic = Nic(
        looped.device,
        mac=n(2),
        ipv6="fd00::1",
        host_latency_ns=n(250),
        settings={"burst": n(200), "port_enable": n(3)},
        seed=n(255),
        port_mask_shift=n(7),
        port_report_ns=n(60_000),
    )
    ports = [n(1), n(2)]
    field = EvField(n(16), n(0xC000), n(0xFF), n(0), n(255), n(16))
    evs = generated_evs(EvMode.UDP, [field], ports, n(4), n(1)) + auto_evs(ports, n(4), n(1))
    evs.append(Ev(n(expand(EvMode.UDP, [field], b"\x07")), n(2)))
    profile = nic.create_ev_profile(evs, backups=n(1), min_active=n(2))
    profile.deny(n(1), n(2)), profile.restore(n(1))
    base = looped.inner.alloc(n(65_535))
    region = nic.register_memory(n(base), n(65_535), remote_write=True, pd=n(255), address=n(255))
    options = QpOptions(
        mtu=n(256),
        first_psn=n(255),
        first_msn=n(255),
        mpr=n(128),
        max_wimm=n(3),
        base_rtt_ns=n(60_000),
        timeout_ns=n(65_000),
        dynamic_mpr=True,
        congestion=Nscc(n(60_000), n(20), n(256), initial_cwnd=n(65_000)),
    )
    cq = nic.create_cq(n(1000))
    qp = nic.create_qp(cq, options, send_depth=n(255), recv_depth=n(255), pd=n(255))
    qp.reset(n(65_535))
    peer = {f.name: getattr(qp.address(), f.name) for f in fields(QpAddress)}
    peer = QpAddress(**{k: n(v) if type(v) is int else v for k, v in peer.items()})
    qp.connect(peer, profile)
    qp.set_mpr(n(128)), qp.post_receive(n(1))
    sges = [region.sge(n(200), n(200)), Sge(n(255), n(200), n(region.l_key))]
    qp.post_write(sges, n(5000), n(region.r_key), wr_id=n(2), immediate=n(255))
    nic.controller.deny_port(n(2)), nic.controller.restore_port(n(2))
    nic.controller.probe(peer, profile, n(0), n(63))
    context = Context(nic, ip_version=n(6), clock=looped, timeout_us=n(250))
    context.sleep(n(100))
    done = cq.poll(n(2))
    assert sorted((c.wr_id, c.length) for c in done) == [(1, 400), (2, 400)]
    assert looped.inner.read(n(base), n(1)) == b"\0"

    pd, verbs_cq = context.alloc_pd(), context.create_cq(n(255))
    mr = pd.reg_mr(np.ones(8), n(3))
    x = pd.create_qp(verbs_cq, max_send_wr=n(64), max_recv_wr=n(8), timeout_ns=n(60_000))
    x.to_init(), x.to_rtr(x.address())
    x.to_rts(timeout=n(9), retry_linear=n(1), retry_exponential=n(2))
    x.post_recv(n(1))
    x.post_send(mr.buffer, type(mr.remote())(*map(n, mr.remote())), imm_data=n(1))
    done += verbs_cq.wait(n(2), n(200))
    return done, context.probe_ev(peer, profile, [n(0)], timeout_us=n(200)), looped.writes


@pytest.mark.parametrize("kind", [np.int64, np.uint64, lambda v: np.min_scalar_type(v).type(v)])
def test_numpy_integers_do_what_ints_do(kind):
    assert run_everything(kind) == run_everything(int)
    assert NicConfig(planes=kind(2), qps=kind(64)) == NicConfig(planes=2, qps=64)
    with open_devices(kind(2), on="golden", seed=kind(3), nic={"mtu": kind(256)}) as (a, _):
        assert a.options.mtu == 256
