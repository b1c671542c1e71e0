"""What the driver refuses, and the values that it computes."""

from collections import Counter
from dataclasses import replace
from ipaddress import IPv6Address

import numpy as np
import pytest

from mrc_driver import (
    ConfigError,
    DriverError,
    Ev,
    EvField,
    EvMode,
    FixedWindow,
    Nic,
    QpOptions,
    Sge,
    expand,
    generated_evs,
    preset,
    registers,
)
from mrc_driver.entropy import reflected_entropy
from mrc_driver.header import LAYOUTS
from mrc_driver.rings import WQE
from mrc_sim.engines.golden import GoldenNic
from mrc_sim.hosts.host import CardDevice
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.kernel import Kernel


def device():
    memory = HostMemory()
    return CardDevice(GoldenNic(preset("tiny"), Kernel(), memory, lambda *_: None, 1000), memory)


@pytest.fixture
def nic():
    return Nic(device(), mac=2, ipv6="fd00::1", seed=1)


def connected(nic, **arguments):
    qp = nic.create_qp(nic.create_cq(), **arguments)
    qp.connect(qp.address())
    return qp


def test_field_expansion():
    fields = [EvField(16, 0xA000, 0x00F3), EvField(16, 0xC000, 0x03FF)]
    assert expand(EvMode.STRUCTURED, fields, bytes.fromhex("B6D5")) == 0xA0B1C2D5
    hops = [EvField(16, 0x1000, 0x0007), EvField(16, 0x2000, 0x0F1F), EvField(16, 0x3042)]
    value = expand(EvMode.SRV6, [EvField(32, 0xFCBBBB00), *hops], bytes.fromhex("AD30"))
    assert IPv6Address(value) == IPv6Address("fcbb:bb00:1005:2613:3042::")
    assert expand(EvMode.UDP, [EvField(4, 0, 0xF, slot=8)], b"\xa0") == 0x0A00


def test_generated_evs_keep_to_their_ranges_and_use_them_evenly():
    fields = [EvField(8, 0, 0xFF), EvField(8, 0, 0x07, min=2, max=5)]
    evs = generated_evs(EvMode.UDP, fields, [1, 2], 64)
    assert len(set(evs)) == 64
    assert set(Counter((ev.port, ev.value & 0xFF) for ev in evs).items()) == {
        ((port, value), 8) for port in (1, 2) for value in range(2, 6)
    }


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda nic: EvField(33), "1 to 32 bits"),
        (lambda nic: EvField(4, init=16), "init"),
        (lambda nic: EvField(4, mask=3, max=4), "max 4"),
        (lambda nic: expand(EvMode.UDP, [EvField(17)], b""), "17 bits"),
        (lambda nic: expand(EvMode.UDP, [EvField(9, 0, 0x1FF)], b"a"), "too short"),
        (lambda nic: nic.create_ev_profile([Ev(1, 3)]), "port 3 does not exist"),
        (lambda nic: nic.create_ev_profile([Ev(1 << 16, 1)]), "16 bits"),
        (lambda nic: nic.create_ev_profile([Ev(1, 1)] * 9), "holds 8"),
        (lambda nic: nic.create_ev_profile([Ev(1, 1)], min_active=2), "min_active"),
        (lambda nic: nic.auto_profile().deny(16), "EV 16"),
        (lambda nic: nic.controller.deny_port(0), "port 0"),
        (lambda nic: generated_evs(EvMode.UDP, [], [], 4), "0 ports"),
        (
            lambda nic: nic.destroy_qp(connected(Nic(device(), mac=3, ipv6="::3"))),
            "another NIC",
        ),
        (
            lambda nic: nic.destroy_ev_profile(Nic(device(), mac=3).auto_profile()),
            "another NIC",
        ),
        (lambda nic: nic.create_qp(Nic(device(), mac=3).create_cq()), "another NIC"),
        (lambda nic: connected(nic, options=QpOptions(congestion=FixedWindow(9.5))), "not 9.5"),
        (lambda nic: nic.create_cq(0), "from 1 to 32768"),
        (lambda nic: nic.register_memory(2**64 - 1, 2), "wraps"),
        (lambda nic: connected(nic, options=QpOptions(mtu=1500)), "mtu must be one of"),
        (lambda nic: connected(nic, options=QpOptions(mpr=256)), "up to 128"),
        (lambda nic: connected(nic, options=QpOptions(timeout_ns=1e11)), "timeout"),
        (lambda nic: connected(nic, recv_depth=1), "max_wimm"),
        (lambda nic: connected(nic, options=QpOptions(max_wimm=1), recv_depth=999), "1256 entries"),
        (lambda nic: connected(nic).address(4), "IPv4"),
        (lambda nic: connected(nic).set_mpr(128), "dynamic_mpr"),
        (lambda nic: connected(nic).post_write([Sge(0, 1, 0)] * 4, 0, 0), "at most 3"),
        (lambda nic: connected(nic).post_write(Sge(0, 2**31 + 1, 0), 0, 0), "2147483648"),
        (lambda nic: connected(nic).post_write([], -1, 0), "remote_address"),
        (lambda nic: connected(nic).post_write([], 0, 0, immediate=1), "max_wimm is 0"),
        (lambda nic: nic.create_qp(nic.create_cq()).post_write([], 0, 0), "connect it first"),
        (lambda nic: Nic(device(), mac=1, settings={"mtu": 1}), "no setting"),
    ],
)
def test_a_bad_call_names_its_cause(nic, call, message):
    with pytest.raises(DriverError, match=message):
        call(nic)


def test_a_full_send_queue_takes_nothing_more(nic):
    qp = connected(nic, send_depth=2)
    qp.post_write([], 0, 0)
    qp.post_write([], 0, 0)
    with pytest.raises(DriverError, match="full"):
        qp.post_write([], 0, 0)


def test_qps_keys_and_the_stash_are_used_again(nic):
    cq, options = nic.create_cq(), QpOptions(max_wimm=32)
    qps = [nic.create_qp(cq, options, send_depth=1, recv_depth=1) for _ in range(16)]
    assert len({qp.stash_base for qp in qps}) == 16
    with pytest.raises(DriverError, match="in use"):
        nic.create_qp(cq, send_depth=1)
    nic.destroy_qp(qps[4])
    with pytest.raises(DriverError, match="closed"):
        nic.destroy_qp(qps[4])
    again = nic.create_qp(cq, options, send_depth=1, recv_depth=1)
    assert (again.number, again.stash_base) == (qps[4].number, qps[4].stash_base)
    keys = set()
    for _ in range(200):
        region = nic.register_memory(4096, 1)
        keys.add(region.r_key)
        nic.deregister_memory(region)
    assert len(keys) == 200


@pytest.mark.parametrize(("ns", "exponent"), [(1, 0), (1024, 0), (1025, 1), (32_000, 5)])
def test_a_timeout_is_rounded_up(ns, exponent):
    assert QpOptions(timeout_ns=ns).timeout == exponent


def test_parameters_are_read_in_any_case_and_checked():
    assert preset(" 800G").with_settings({"QPS": "0x40", "trace": "True"}) == replace(
        preset("800g"), qps=64, trace=True
    )
    for settings, message in (
        ({"plane": "2"}, "nearest is 'planes'"),
        ({"qps": "many"}, "whole number"),
        ({"qps": "100"}, "power of two"),
        ({"data_width": "64"}, "cannot carry"),
    ):
        with pytest.raises(ConfigError, match=message):
            preset("800g").with_settings(settings)


def test_no_two_registers_overlap_and_every_argument_fits_the_mailbox():
    words = [r.offset + 4 * n for r in registers.REGISTERS.values() for n in range(r.words)]
    assert len(set(words)) == len(words)
    assert max(layout.bits for layout in LAYOUTS) <= registers.MAILBOX.bits


def test_congestion_profiles_are_used_again(nic):
    cq = nic.create_cq()
    kept = connected(nic)
    for n in range(20):
        qp = nic.create_qp(cq, QpOptions(base_rtt_ns=1000 * (20 + n)))
        qp.connect(qp.address())
        assert qp.cc != kept.cc
        nic.destroy_qp(qp)


def test_ecmp_evs_stay_in_the_source_port_when_the_halves_are_swapped():
    assert reflected_entropy(EvMode.UDP, 0xC123, 0, swapped=True) == 0xC123_0000


def test_numpy_numbers_give_the_same_work_request_as_pythons():
    """NumPy's integers have 64 bits, and most fields of an entry lie above those."""
    numbers = {"address1": 1 << 40, "r_key": 7, "length2": 5000}
    packed = WQE.pack(**{name: np.int64(n) for name, n in numbers.items()}, signalled=np.True_)
    assert packed == 1 << 168 | 7 << 256 | 5000 << 384 | 1 << 472


def test_a_port_that_is_disabled_at_the_start_stays_so():
    nic = Nic(device(), mac=2, settings={"port_enable": 0b10})
    assert nic.controller.enabled_ports == {2}
    nic.controller.restore_port(2)
    assert nic.control.get(registers.PORT_ENABLE) == 0b10


def test_a_ring_that_finds_no_memory_uses_up_no_qp_or_cq(nic, monkeypatch):
    def full(size):
        raise DriverError("no memory")

    cq = nic.create_cq()
    with monkeypatch.context() as patch:
        patch.setattr(nic.device, "alloc", full)
        for call in (nic.create_cq, lambda: nic.create_qp(cq)):
            with pytest.raises(DriverError, match="no memory"):
                call()
    assert {nic.create_qp(cq).number for _ in range(16)} == set(range(3, 19))
    assert {nic.create_cq().number for _ in range(14)} == set(range(2, 16))


def test_a_destroyed_profile_never_loads_its_rows_over_those_of_its_successor(nic):
    profile = nic.create_ev_profile([Ev(1, 1)])
    nic.destroy_ev_profile(profile)
    for call in (profile.deny, profile.restore):
        with pytest.raises(DriverError, match="destroyed"):
            call()
