"""What one client does wrong, or how it ends, is nothing to the others."""

import json
import mmap
import os
import random
import signal
import socket
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from served import End, join, served

from mrc_driver import DriverError
from mrc_driver.served import values
from mrc_driver.served.line import Line

SOUND_QP = {"send_depth": 4, "recv_depth": 4}


@pytest.fixture(scope="module")
def server():
    with served("--no-pcap") as running:
        yield running


@pytest.fixture
def bystanders(server):
    with End(server, 0) as a, End(server, 1) as b:
        join(a, b)
        yield a, b
        write_exactly(a, b, 255)


def write_exactly(a, b, number):
    a.array[:] = np.random.default_rng(number).integers(0, 256, a.array.size)
    a.qp.post_send(a.array, b.mr.remote())
    a.cq.wait()
    assert np.array_equal(a.array, b.array)


def opened(server, device=0):
    line = Line(server.socket)
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        line.call("open", [memory.fileno()], version=1, device=device)
    return closing(line)


def ring_qp(line):
    """A QP as the C library makes it, with the files of its CQ and its send ring."""
    pd, cq = line.call("alloc_pd")["pd"], line.call("create_cq", size=8, channel=0)
    qp = line.call("create_qp", pd=pd, send_cq=cq["cq"], recv_cq=cq["cq"], **SOUND_QP)
    return pd, cq, qp


def test_no_client_can_name_anothers_objects(server, bystanders):
    a, _ = bystanders
    theirs = {"qp": a.qp.qp_num, "cq": a.cq.ring.number, "pd": a.pd.number}
    with opened(server) as line:
        pd = line.call("alloc_pd")["pd"]
        region = {"address": 4096, "length": 8, "iova": 0, "remote_write": True}
        for op, arguments in (
            ("destroy_qp", {"qp": theirs["qp"]}),
            ("modify_qp", {"qp": theirs["qp"], "state": "ERR"}),
            ("query_qp", {"qp": theirs["qp"]}),
            ("driver.reset", {"qp": theirs["qp"]}),
            ("destroy_cq", {"cq": theirs["cq"]}),
            ("dealloc_pd", {"pd": theirs["pd"]}),
            ("dereg_mr", {"l_key": a.mr.lkey}),
            ("reg_mr", {"pd": theirs["pd"], **region}),
            ("create_qp", {"pd": pd, "send_cq": theirs["cq"], "recv_cq": theirs["cq"], **SOUND_QP}),
        ):
            with pytest.raises(DriverError, match="this client has no"):
                line.call(op, **arguments)
        with pytest.raises(DriverError, match="has gone"):
            line.call("ring_sq", qp=theirs["qp"], index=1)
    assert "Dropped a client: ring_sq: this client has no QP" in server.log


def test_a_ring_cannot_be_shrunk_and_a_completion_ring_cannot_be_written(server, bystanders):
    with opened(server) as line:
        _, cq, qp = ring_qp(line)
        for ring in (cq, qp):
            with pytest.raises(PermissionError):
                os.ftruncate(ring["file"], 0)
        with pytest.raises(PermissionError):
            mmap.mmap(cq["file"], 4096)
        with pytest.raises(DriverError, match="has gone"):
            line.call("ring_cq", cq=cq["cq"], index=cq["index"] + 1, arm=False)


def test_bytes_that_are_no_request_get_an_error(server, bystanders):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as raw:
        raw.connect(str(server.socket))
        raw.settimeout(60)
        for data in (
            b"\xff\xfe\x00",
            b"[" * 60_000,
            b"[]",
            b'{"op": []}',
            b'{"op": "close"}',
            b'{"op": "alloc_pd"}',
            b'{"op": "devices", "self": 1}',
            b'{"op": "open", "version": 1, "device": 0}',
            b'{"op": "open", "version": 2, "device": 0}',
            b'{"op": "devices"}' + b" " * 70_000,
        ):
            raw.send(data)
            assert json.loads(raw.recv(1 << 16)).keys() == {"errno", "error"}
        with pytest.raises(ConnectionError):
            for _ in range(100_000):
                raw.send(b'{"op": "devices"}')
    assert "does not read its replies" in server.log


ODD = [None, True, -1, 0, 1, 3, 1 << 24, 1 << 64, 1e300, 0.5, "", "RTS", [], [[1]], {}, {"is": 1}]


def spoiled(value, rng):
    """With one value somewhere in it replaced."""
    if isinstance(value, dict | list) and value and rng.random() < 0.95:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        value[key] = spoiled(value[key], rng)
        return value
    return rng.choice(ODD)


def whole_life(line, peer, array):
    """Sound requests of both kinds of client. Each gets its reply, or an empty one."""
    pd = (yield "alloc_pd", {}).get("pd")
    region = {"address": array.ctypes.data, "length": array.size, "iova": 0, "remote_write": True}
    l_key = (yield "reg_mr", {"pd": pd, **region}).get("l_key")
    cq = (yield "driver.create_cq", {"size": 16}).get("value")
    options = line.call("driver.describe")["value"][1]
    options["of"]["max_wimm"] = 4
    made = {"pd": pd, "send_cq": cq, "recv_cq": cq, **SOUND_QP}
    qp = (yield "driver.create_qp", {"options": options, **made}).get("value")
    evs = [{"is": "Ev", "of": {"value": 0xC001, "port": 1}}]
    mode = {"is": "EvMode", "of": 16}
    wanted = {"evs": evs, "mode": mode, "backups": None, "min_active": None}
    profile = (yield "driver.create_profile", wanted).get("value")
    yield "driver.probe", {"peer": peer, "profile": profile, "ev": 0, "dscp": None}
    yield "driver.connect", {"qp": qp, "peer": peer, "profile": profile}
    yield "driver.set_retries", {"qp": qp, "timeout_ns": 9000, "linear": 1, "exponential": 1}
    write = {"address": 0, "r_key": 1, "wr_id": 1, "immediate": None, "signalled": True}
    yield "driver.post_write", {"qp": qp, "source": [[0, 5000, l_key]], **write}
    yield "driver.post_receive", {"qp": qp, "wr_id": 1}

    cq = (yield "create_cq", {"size": 8, "channel": 0}).get("cq")
    qp = (yield "create_qp", {**made, "send_cq": cq, "recv_cq": cq}).get("qp")
    yield "modify_qp", {"qp": qp, "state": "INIT"}
    route = {"dest_gid": "fd" + "0" * 29 + "2", "dest_qp": 15, "rq_psn": 1, "mtu": 1024}
    yield "modify_qp", {"qp": qp, "state": "RTR", "max_wimm_dest": 8, "dscp": 1, **route}
    yield "modify_qp", {"qp": qp, "state": "RTS", "sq_psn": 1, "mpr": 128, "retry_linear": 1}
    line.call("driver.sleep", us=30)


def room(server):
    """How many QPs with receives, CQs, regions and profiles each device still has room for."""
    counts = []
    for device in (0, 1):
        with opened(server, device) as line:
            pd, cq = line.call("alloc_pd")["pd"], line.call("driver.create_cq", size=4096)["value"]
            options = line.call("driver.describe")["value"][1]
            options["of"]["max_wimm"] = 32
            qp = {"pd": pd, "send_cq": cq, "recv_cq": cq, "options": options, **SOUND_QP}
            evs = {"evs": [{"is": "Ev", "of": {"value": 1, "port": 1}}], "backups": 0}
            for op, arguments in (
                ("driver.create_qp", qp),
                ("driver.create_cq", {"size": 1}),
                ("reg_mr", {"pd": pd, "address": 1, "length": 1, "iova": 1, "remote_write": 0}),
                (
                    "driver.create_profile",
                    {"mode": {"is": "EvMode", "of": 16}, "min_active": 1, **evs},
                ),
            ):
                counts.append(0)
                with pytest.raises(DriverError, match="are in use"):
                    while line.call(op, **arguments):
                        counts[-1] += 1
    return counts


def test_requests_with_one_wrong_value_harm_nobody_and_leak_nothing(server, bystanders):
    rng, array, before = random.Random(1), np.zeros(8192, np.uint8), room(server)
    peer = values.pack(bystanders[1].qp.address())
    peer["of"]["qp"] = 16  # nobody's
    refused = 0
    for life in range(600):
        with opened(server) as line:
            requests, reply, wrong = whole_life(line, peer, array), None, rng.randrange(15)
            for step in range(15):
                op, arguments = requests.send(reply)
                if life and step == wrong and arguments:
                    name = rng.choice(list(arguments))
                    arguments = arguments | {name: spoiled(arguments[name], rng)}
                try:
                    reply = line.call(op, **arguments)
                except DriverError as error:
                    assert life and step >= wrong and "has gone" not in str(error)
                    refused += step == wrong
                    reply = {}
                if "file" in reply:
                    os.close(reply["file"])
            next(requests, None)
    assert refused > 300 and room(server) == before


def doomed(server, number):
    """In a child: write, and die with the work at some stage."""
    a, b = End(server, number % 2), End(server, 1 - number % 2)
    join(a, b)
    b.qp.post_recv()
    for _ in range(4):
        a.qp.post_send(a.array, b.mr.remote(), imm_data=None if _ else 1)
    a.cq.wait(number % 5)
    os.kill(os.getpid(), signal.SIGKILL)


def footprint(process):
    folder = Path(f"/proc/{process.pid}")
    kib = int((folder / "status").read_text().partition("RssAnon:")[2].split()[0])
    rings = (folder / "maps").read_text().count("mrc ring")
    return kib, (len(list((folder / "fd").iterdir())), rings)


def kill_one(server, bystanders, number):
    if not (child := os.fork()):
        try:
            doomed(server, number)
        finally:
            os._exit(1)
    write_exactly(*bystanders, number)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_rtl_stays_in_lockstep_while_clients_die_and_the_server_ends_in_their_traffic():
    routed = ["--set", "fabric.routed=true", "--set", "fabric.loss=0.02"]
    with served("--engine", "rtl", "--check", *routed) as server:
        a, b = End(server, 0), End(server, 1)
        join(a, b)
        for number in range(10):
            kill_one(server, (a, b), number)
        for _ in range(60):
            a.qp.post_send(a.array, b.mr.remote())
        result = server.stop()
        assert result["ok"] and result["events_checked"] and result["flows"][0]["completed"] < 70
        for end in (a, b):
            with pytest.raises(DriverError, match="has gone"):
                end.context.close()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_thousand_killed_clients_leave_nothing_behind(server, bystanders):
    def kill_clients(numbers):
        for number in numbers:
            kill_one(server, bystanders, number)
        tables = room(server)
        bystanders[0].context.sleep(1000)
        return tables, *footprint(server.process)

    # The first fill the caches and the report's samples, as any clients would.
    tables, kib, files = kill_clients(range(300))
    tables_after, kib_after, files_after = kill_clients(range(1000))
    assert (tables_after, files_after) == (tables, files) and kib_after - kib < 2048
