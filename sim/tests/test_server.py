"""`mrc serve`, with Python programs as its clients."""

import os
import signal
import socket
import stat
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from served import MRC, End, join, served

from mrc_driver import DriverError, EvState, PortsChanged, Status, auto_evs
from mrc_driver.verbs import Access, CompletionError, QpState, WaitTimeout, open_device
from mrc_sim.captures import check_capture
from mrc_sim.lockstep import check_file


@pytest.fixture(scope="module")
def server():
    with served() as running:
        yield running


@pytest.fixture
def pair(server):
    with End(server, 0) as a, End(server, 1) as b:
        join(a, b)
        yield a, b


def cpu_s(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def is_idle(process):
    before = cpu_s(process)
    time.sleep(1)
    return cpu_s(process) - before < 0.05


def spin(done):
    """As a program does that watches its memory: it makes no call."""
    deadline = time.monotonic() + 120
    while not done():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize("engine", [[], ["--engine", "rtl", "--check"]], ids=["golden", "rtl"])
def test_unsignalled_writes_survive_loss_while_no_client_calls(engine):
    with served("--set", "fabric.loss=0.1", *engine) as server:
        with End(server, 0) as a, End(server, 1) as b:
            join(a, b)
            for number in range(1, 21):
                a.array[:9000] = number
                a.qp.post_send(a.array[:9000], b.mr.remote(), signaled=False)
                spin(lambda: np.array_equal(a.array, b.array))
            spin(lambda: is_idle(server.process))
        result = server.stop()
        (flow,) = result["flows"]
        assert result["ok"] and flow["packets"] == 60 and flow["retransmits"] > 0
        assert flow["data_ok"] is None and "unchecked" in (server.out / "report.html").read_text()
        assert check_capture(server.out / "wire.pcapng").verdict == "ok"
        if engine:
            assert check_file(server.out / "host0.trace.jsonl") > 100


def test_a_write_waits_for_a_peer_that_connects_late(server):
    with End(server, 0) as a, End(server, 1) as b:
        a.connect(b.qp.address())
        a.array[:] = 7
        a.qp.post_send(a.array, b.mr.remote())
        time.sleep(0.3)
        b.connect(a.qp.address())
        a.cq.wait()
        assert (b.array == 7).all()


def test_two_clients_of_one_device_write_to_each_other(server):
    with End(server, 1) as a, End(server, 1) as b:
        join(a, b)
        b.qp.post_recv(5)
        a.array[:] = 9
        a.qp.post_send(a.array, b.mr.remote(), imm_data=np.uint32(77))
        assert [(c.wr_id, c.immediate) for c in b.cq.wait()] == [(5, 77)]
        assert (b.array == 9).all()


def test_a_failure_reaches_its_owner_alone_and_a_reset_qp_works_again(server, pair):
    a, b = pair
    with End(server, 1) as other:
        a.qp.post_send(a.array, other.mr.remote())
        with pytest.raises(CompletionError, match="REM_ACCESS_ERR"):
            a.cq.wait()
        assert a.qp.state is QpState.ERR and not other.array.any()
        b.context.sleep(20)
        assert [event.qp for event in b.context.get_async_events()] == [b.qp.qp_num]
        assert other.context.get_async_events() == []
    for end in pair:
        end.qp.to_reset()
    join(a, b)
    a.qp.post_send(a.array, b.mr.remote())
    assert a.cq.wait()[0].status is Status.SUCCESS


def test_waits_end_and_the_drivers_refusals_come_through(pair):
    a, b = pair
    assert a.cq.poll() == []
    with pytest.raises(WaitTimeout):
        a.cq.wait(timeout_us=20_000)
    before = a.context.clock.now_us
    a.context.sleep(300)
    assert 300 <= a.context.clock.now_us - before < 400
    with pytest.raises(DriverError, match="mtu must be one of"):
        a.pd.create_qp(a.cq, mtu=300)
    a.qp.post_send(a.array, b.mr.remote(), signaled=False)
    with pytest.raises(DriverError, match="unfinished work requests read this region"):
        a.mr.close()


def test_the_scenarios_faults_wait_for_the_traffic(tmp_path):
    scenario = tmp_path / "faults.toml"
    scenario.write_text(
        'nic.preset = "tiny"\nfabric.routing = "srv6"\n'
        '[[fault]]\ntarget = "port:0:1"\nat_us = 150\nfor_us = 100\n'
    )
    with served(scenario) as server, End(server, 0, 1 << 20) as a, End(server, 1, 1 << 20) as b:
        time.sleep(0.5)
        join(a, b)
        a.array[:] = np.arange(a.array.size)
        a.qp.post_send(a.array, b.mr.remote())
        a.cq.wait()
        assert np.array_equal(a.array, b.array)
        down, up = (PortsChanged(None, frozenset(ports)) for ports in ({1}, {1, 2}))
        assert a.context.get_async_events() == [down, up]


def test_a_client_has_its_own_ev_profiles_and_probes(server):
    with End(server, 0, ev_events=True) as a, End(server, 1) as b:
        profile = a.context.nic.create_ev_profile(auto_evs([1, 2], 4, 1))
        assert None not in a.context.probe_ev(b.qp.address(), profile, range(4))
        profile.deny(2)
        a.connect(b.qp.address(), profile)
        assert [a.qp.ev_state(ev) for ev in (1, 2)] == [EvState.GOOD, EvState.DENIED]
        with pytest.raises(DriverError, match="belongs to another NIC"):
            b.qp.to_init(profile)


def test_a_client_whose_server_dies_gets_an_error():
    with served() as server:
        end = End(server, 0)
        killer = subprocess.Popen(["sh", "-c", f"sleep 0.3; kill -9 {server.process.pid}"])
        with pytest.raises(DriverError, match="has gone"):
            end.cq.wait()
        killer.wait(), server.process.wait()
        with pytest.raises(DriverError, match="has gone"):
            end.context.close()
        assert end.context.closed
        with pytest.raises(DriverError, match=r"no server answers.*Start `mrc serve`"):
            open_device(server=server.socket)


def test_a_device_that_is_not_there_is_named(server):
    with pytest.raises(DriverError, match="no mrc2; the last device is mrc1"):
        open_device("mrc2", server=server.socket)
    with pytest.raises(DriverError, match="not 'eth0'"):
        open_device("eth0", server=server.socket)


def test_the_socket_is_its_owners_and_no_other_file_is_replaced(server, tmp_path):
    assert stat.S_IMODE(server.socket.stat().st_mode) == 0o600
    (notes := server.socket.with_name("notes")).write_text("mine")
    for path, reason in (
        (server.socket, "is in use"),
        (notes, "is not a socket"),
        (tmp_path / ("x" * 110), "at most 107 bytes"),
    ):
        ran = subprocess.run(
            [*MRC, "serve", "--socket", path], cwd=tmp_path, capture_output=True, text=True
        )
        assert ran.returncode == 2 and reason in ran.stderr
    assert notes.read_text() == "mine" and list(tmp_path.iterdir()) == []
    open_device(server=server.socket).close()


def test_the_default_socket_replaces_a_dead_servers(server, monkeypatch):
    folder = server.socket.parent
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    monkeypatch.delenv("MRC_SERVER", raising=False)
    (folder / "mrc").mkdir()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(folder / "mrc/server.sock"))
    with subprocess.Popen([*MRC, "serve"], cwd=folder, stderr=subprocess.PIPE, text=True) as second:
        try:
            assert "Serving mrc0 to mrc1" in second.stderr.readline()
            with open_device("mrc1") as context:
                context.alloc_pd().reg_mr(bytearray(8), Access.REMOTE_WRITE)
        finally:
            second.send_signal(signal.SIGTERM)
    assert second.returncode == 0 and list((folder / "mrc").iterdir()) == []


def interrupt(wait):
    """As Ctrl-C does."""
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            wait()
    finally:
        signal.signal(signal.SIGALRM, before)


def test_ctrl_c_in_a_wait_loses_no_completion(pair):
    a, b = pair
    b.qp.post_recv()
    interrupt(b.cq.wait)
    a.qp.post_send(a.array[:8], b.mr.remote(), imm_data=7)
    a.cq.wait()
    assert [completion.immediate for completion in b.cq.wait()] == [7]


def test_ctrl_c_ends_the_wait_in_the_server_too(server):
    with End(server, 0) as end:
        interrupt(lambda: end.cq.wait(timeout_us=1e12))
        assert end.context.alloc_pd() is not end.pd
    assert is_idle(server.process)


def test_a_write_that_leaves_before_its_peer_has_connected_is_counted():
    with served("--no-pcap") as server:
        with End(server, 0) as a, End(server, 1) as b:
            a.connect(b.qp.address())
            a.qp.post_send(a.array[:8], b.mr.remote())
            with pytest.raises(WaitTimeout):
                a.cq.wait(timeout_us=5)
            b.connect(a.qp.address())
            a.cq.wait()
        (flow,) = server.stop()["flows"]
        assert flow["packets"] == flow["completed"] == 1
