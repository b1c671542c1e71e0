"""The states of profiles, NSCC's parameters and dialects, as a controller meets them."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from mrc_driver import (
    DIALECTS,
    CcProfile,
    DriverError,
    Ev,
    EvMode,
    FixedWindow,
    Nic,
    Nscc,
    ProfileState,
    QpOptions,
    Status,
    preset,
)
from mrc_golden import revision1
from mrc_sim.engines.engine import Engine
from mrc_sim.engines.golden import GoldenNic
from mrc_sim.hosts.host import CardDevice
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.kernel import Kernel
from mrc_sim.runner import simulate
from mrc_sim.scenario import NicSpec, parse_scenario
from mrc_sim.traffic.script import Script


@pytest.fixture
def net():
    return Script(Engine(parse_scenario({"nic": {"preset": "tiny", "mtu": 256}})))


def ports_used(net, end, profile):
    for one in (end, end.peer):
        one.qp.reset()
    end.peer.qp.connect(end.qp.address())
    end.qp.connect(end.peer.qp.address(), profile)
    net.frames.clear()
    assert net.wait(net.write(end, 4096)) == [Status.SUCCESS]
    return {frame.ev for frame in net.frames if frame.kind == "data"}


def test_an_ev_profile_goes_from_init_to_online_and_back(net):
    a, _ = net.connect()
    nic = a.host.nic
    profile = nic.create_ev_profile()
    assert (profile.state, profile.evs) == (ProfileState.INIT, ())
    with pytest.raises(DriverError, match="in INIT; bring_online needs OFFLINE"):
        profile.bring_online()
    profile.configure([Ev(50_000, 1), Ev(50_001, 1), Ev(50_002, 2)])
    profile.deny(1)
    with pytest.raises(DriverError, match="in OFFLINE; a QP or a probe needs ONLINE"):
        ports_used(net, a, profile)
    with pytest.raises(DriverError, match="needs ONLINE"):
        nic.controller.probe(a.peer.qp.address(), profile, 0)
    profile.bring_online()
    assert ports_used(net, a, profile) == {50_000, 50_002}

    with pytest.raises(DriverError, match="in use"):
        profile.take_offline()
    with pytest.raises(DriverError, match="configure needs INIT or OFFLINE"):
        profile.configure([Ev(1, 1)])
    a.qp.reset()
    profile.take_offline()
    with pytest.raises(DriverError, match="port 3 does not exist"):
        profile.configure([Ev(1, 3)])
    assert len(profile.evs) == 3
    profile.configure([Ev(60_000, 2)])
    profile.bring_online()
    assert ports_used(net, a, profile) == {60_000}

    a.qp.reset()
    profile.take_offline()
    profile.clear()
    assert (profile.state, profile.evs) == (ProfileState.INIT, ())
    nic.destroy_ev_profile(profile)
    with pytest.raises(DriverError, match="destroyed"):
        profile.configure([Ev(1, 1)])
    with pytest.raises(DriverError, match="in use"):
        nic.auto_profile().take_offline()


def test_a_congestion_profile_has_the_same_states(net):
    profile = CcProfile()
    profile.configure(FixedWindow(1234))
    with pytest.raises(DriverError, match="needs ONLINE"):
        net.connect(congestion=profile)
    profile.bring_online()
    a, b = net.connect(congestion=profile)
    assert net.engine.models[0].requestor.qp(a.qp.number - 3).cwnd == 1234
    for end in (a, b):
        with pytest.raises(DriverError, match="in use"):
            profile.take_offline()
        end.qp.reset()
    profile.take_offline()
    profile.clear()
    assert profile.state is ProfileState.INIT


def test_nscc_takes_each_parameter_of_the_controller_api():
    plain = Nscc(12_800, 100)
    chosen = replace(plain, eta=0, fi=5000.4, fi_scale=0.5, qa_threshold_ns=1280)
    chosen = replace(chosen, adjust_bytes_threshold=999, adjust_period_threshold_ns=640)
    changed = dict(chosen.fields().items() - plain.fields().items())
    wanted = {"eta": 0, "fi": 5000, "fi_scale": 128, "qa_threshold": 10}
    assert changed == wanted | {"adjust_bytes": 999, "adjust_period": 5}
    for wrong in ({"eta": -1}, {"fi_scale": 256}, {"max_cwnd": 4095}, {"fi": float("nan")}):
        with pytest.raises(DriverError, match=next(iter(wrong))):
            replace(plain, **wrong).fields()


@pytest.mark.parametrize("base_rtt_ns", [QpOptions().base_rtt_ns, 30_000])
def test_the_window_never_passes_max_cwnd(net, base_rtt_ns):
    a, _ = net.connect(congestion=Nscc(base_rtt_ns, 20, 256, max_cwnd=3000))
    qp, windows = net.engine.models[0].requestor.qp(a.qp.number - 3), set()
    net.fabric.hooks.append(lambda _: windows.add(qp.cwnd))
    assert net.wait(net.write(a, 100_000), limit_us=9000) == [Status.SUCCESS]
    assert max(windows) == 3000


def test_a_nics_own_arguments_override_its_dialect():
    def open_nic(**arguments):
        card = GoldenNic(preset("tiny"), Kernel(), memory := HostMemory(), lambda *_: None, 0)
        return Nic(CardDevice(card, memory), mac=1, **arguments)

    nic = open_nic(dialect="dpdk", settings={"udp_port": 7})
    assert (nic.setting("udp_port"), nic.setting("dscp_trimmed")) == (7, 49)
    assert open_nic(dialect=replace(DIALECTS["spec"], ev_swap=True)).setting("ev_swap") == 1
    with pytest.raises(DriverError, match="default, spec, dpdk, not 'ocp'"):
        open_nic(dialect="ocp")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_switches_trim_in_the_dialect_of_the_scenario(tmp_path, dialect):
    assert get_args(NicSpec.model_fields["dialect"].annotation) == tuple(DIALECTS)
    flows = [{"src": n, "dst": 8 + n, "bytes": 1 << 19} for n in range(8)]
    fabric = {"trimming": True, "hosts_per_t0": 8, "t1_per_plane": 1}
    tables = {"nic": {"preset": "100g", "dialect": dialect}, "fabric": fabric, "flow": flows}
    result = simulate(parse_scenario(tables), tmp_path)
    assert result.ok
    assert sum(host.counters["tx_nacks"] for host in result.hosts) == result.fabric["trimmed"] > 0


def test_numpy_numbers_give_the_same_congestion_profile():
    narrow = Nscc(np.uint16(12_000), np.uint16(800), np.uint16(4096))
    assert narrow.fields() == Nscc(12_000, 800, 4096).fields()


@pytest.mark.parametrize(
    ("options", "peer"),
    [({}, {"max_wimm": 1.5}), ({}, {"qp": 3.5}), ({}, {"ip": "fd00::2"}), ({"ev_events": 2}, {})],
)
def test_a_connect_that_fails_holds_nothing(net, options, peer):
    a, _ = net.connect()
    nic = a.host.nic
    profile = nic.create_ev_profile([Ev(5 << 100, 1)], EvMode.SRV6)
    qp = nic.create_qp(a.host.cq, QpOptions(**options))
    with pytest.raises(DriverError, match=next(iter(options | peer))):
        qp.connect(replace(a.qp.peer, **peer), profile)
    assert qp.peer is None
    nic.destroy_ev_profile(profile)
    nic.destroy_qp(qp)


def test_what_a_nic_of_revision_1_would_ignore_is_refused(monkeypatch):
    monkeypatch.setattr("mrc_sim.engines.golden.nic.Model", revision1.Model)
    net = Script(Engine(parse_scenario({"nic": {"preset": "tiny"}})))
    with pytest.raises(DriverError, match="revision 1, which cannot take a dscp"):
        net.connect(dscp=0)
    with pytest.raises(DriverError, match="restart_timer"):
        Script(Engine(parse_scenario({"nic": {"preset": "tiny", "dialect": "spec"}})))
