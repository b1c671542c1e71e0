"""Port status updates heal by themselves when they are lost, late or out of date."""

import pytest

from mrc_driver import PortsChanged
from mrc_driver.verbs import connect
from mrc_sim.devices import open_devices

BOTH, SECOND = frozenset({1, 2}), frozenset({2})
PERIOD_US = 1000


class Peers:
    """`a` reports and `b` listens. `fate` decides what becomes of each report."""

    def __init__(self, a, b):
        self.a, self.b, self.ports = a, b, a.nic.controller
        self.reports, self.fate = 0, lambda packet: None
        a.clock.fabric.hooks.append(self._on_the_wire)
        self.qps = [device.alloc_pd().create_qp(device.create_cq()) for device in (a, b)]

    def _on_the_wire(self, packet):
        if packet.kind == "endpoint_request":
            self.reports += 1
            self.fate(packet)

    def heard_in(self, us):
        self.b.sleep(us)
        return [e.ports for e in self.b.get_async_events() if isinstance(e, PortsChanged)]


@pytest.fixture
def peers():
    with open_devices(2, on="golden") as devices:
        yield Peers(*devices)


def test_a_lost_report_is_repeated_and_stays_in_force(peers):
    connect(*peers.qps)
    peers.fate = lambda packet: packet.drop()
    peers.ports.deny_port(1)
    assert peers.heard_in(20) == []
    peers.fate = lambda packet: None
    assert peers.heard_in(60) == [SECOND]
    assert peers.heard_in(20 * PERIOD_US) == [] and peers.reports < 70


def test_a_report_expires_when_its_sender_falls_silent(peers):
    connect(*peers.qps)
    peers.ports.deny_port(1)
    assert peers.heard_in(20) == [SECOND]
    peers.fate = lambda packet: packet.drop()
    assert peers.heard_in(3.9 * PERIOD_US) == []
    assert peers.heard_in(0.2 * PERIOD_US) == [BOTH]
    assert peers.b.nic.controller.peer_ports(peers.a.nic.ip(6)) == 0b11


def test_an_overtaken_report_is_put_right_and_then_the_repeats_end(peers):
    connect(*peers.qps)
    peers.fate = lambda packet: packet.delay(20_000)
    peers.ports.deny_port(1)
    assert peers.heard_in(5) == []
    peers.fate = lambda packet: None
    peers.ports.restore_port(1)
    assert peers.heard_in(100) == [SECOND, BOTH]
    peers.heard_in(2 * PERIOD_US)
    sent = peers.reports
    assert peers.heard_in(20 * PERIOD_US) == [] and peers.reports == sent


def test_a_report_with_a_lower_id_counts(peers):
    connect(*peers.qps)
    for _ in range(4):
        peers.ports.announce_ports()
    peers.heard_in(20)
    peers.ports._status_id = 0  # as after a restart
    peers.ports.deny_port(1)
    assert peers.heard_in(20) == [SECOND]


@pytest.mark.parametrize(("late_us", "within_us"), [(0, 20), (5000, PERIOD_US + 20)])
def test_a_peer_that_connects_after_a_change_learns_of_it(peers, late_us, within_us):
    x, y = peers.qps
    peers.ports.deny_port(1)
    x.to_init(), x.to_rtr(y.address())
    assert peers.heard_in(late_us) == []
    y.to_init(), y.to_rtr(x.address())
    assert peers.heard_in(within_us) == [SECOND]


def test_nothing_is_sent_while_all_ports_work_or_to_a_peer_that_has_gone(peers):
    connect(*peers.qps)
    assert peers.heard_in(5 * PERIOD_US) == [] and peers.reports == 0
    peers.ports.deny_port(1)
    peers.qps[0].close()
    assert peers.heard_in(5 * PERIOD_US) == [SECOND, BOTH] and peers.reports == 2
