"""lib_mrc.so and its benchmarks under the sanitizers, against `mrc serve`. The cases are in c/."""

import json
import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from c_programs import benchmark, client_of, listening, run, socket_path
from served import MRC, served

from mrc_cli import libmrc
from mrc_driver.rings import CQE, CQE_BYTES, INDEX_MODULUS, CqeKind

SOURCES = sorted(Path(__file__).with_name("c").glob("*.c"))
CASES = [
    name
    for path in SOURCES
    if path.stem != "special_servers"
    for name in re.findall(r"^CASE\((\w+)\)", path.read_text(), re.M)
]
SANITIZERS = ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    out = tmp_path_factory.mktemp("libmrc")
    compiler = libmrc.Compiler.find(SANITIZERS)
    libmrc.build(out, compiler)
    library = (out / libmrc.LIBRARY, f"-Wl,-rpath,{out}")
    compiler.run(f"-I{out}/include", "-o", out / "cases", *SOURCES, *library)
    return out


@pytest.fixture(scope="module")
def client():
    """The environment of one, with a server that all tests share."""
    with served("--no-pcap") as server:
        yield client_of(server) | {"MRC_DEBUG": "1"}


@pytest.mark.parametrize("case", CASES)
def test_in_c(built, client, case):
    run(built / "cases", case, environment=client)


def test_refusals_are_explained_only_on_request(built, client):
    command = (built / "cases", "a_refused_move_changes_nothing")
    said = run(*command, environment=client).stderr
    assert "no way leads from RESET to RTR" in said
    assert re.search(r"^lib_mrc: modify_qp: .*mpr", said, re.M), "the server's own sentence"
    assert run(*command, environment=client | {"MRC_DEBUG": ""}).stderr == ""


def test_with_no_server_there_is_no_device_and_one_line_says_why(built):
    with socket_path() as path:
        for names, place in (
            ({"MRC_SERVER": str(path)}, path),
            ({"XDG_RUNTIME_DIR": str(path.parent)}, path.parent / "mrc/server.sock"),
        ):
            [line] = run(built / "cases", "no_server", environment=names).stderr.splitlines()
            assert f"no server at {place} " in line and "mrc serve" in line


def test_a_server_that_dies_gives_errors_at_once(built):
    with served() as server:
        environment = client_of(server) | {"SERVER_PID": str(server.process.pid)}
        said = run(built / "cases", "server_dies", environment=environment).stderr
        assert server.process.wait(10) == -signal.SIGKILL
    assert said == "lib_mrc: the connection to the server has ended\n" * 4


def test_a_port_gives_events_and_loss_harms_no_data(built, tmp_path):
    (tmp_path / "flap.toml").write_text(
        '[nic]\npreset = "tiny"\n[fabric]\nloss = 0.02\n'
        '[[fault]]\nkind = "down"\ntarget = "port:0:1"\nat_us = 500\nfor_us = 300\n'
    )
    with served(tmp_path / "flap.toml") as server:
        environment = client_of(server)
        run(built / "cases", "port_goes_down_and_up", environment=environment)
        run(built / "cases", "threads_share_a_qp_and_a_cq", environment=environment)


def test_a_nic_without_gather_lists_says_so(built, tmp_path):
    (tmp_path / "small.toml").write_text(
        '[nic]\npreset = "tiny"\nparameters = { gather = false }\n'
    )
    with served(tmp_path / "small.toml") as server:
        case = "without_gather_lists_a_write_takes_one_entry"
        run(built / "cases", case, environment=client_of(server))


def against(stand_in, built, case):
    """Runs a case against `stand_in(request)`, which gives a reply and its files, or None."""

    def serve(listener):
        calls = []
        for _ in ("the list", "the device"):
            with listener.accept()[0] as client:
                while text := client.recv(65536):
                    calls.append((request := json.loads(text))["op"])
                    if answer := stand_in(request):
                        reply = {"count": 1, "pd": 1} | answer[0]
                        socket.send_fds(client, [json.dumps(reply).encode()], answer[1])
        return calls

    with (
        socket_path() as path,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
        ThreadPoolExecutor() as pool,
    ):
        listener.bind(str(path))
        listener.listen()
        listener.settimeout(30)
        calls = pool.submit(serve, listener)
        try:
            run(built / "cases", case, environment={"MRC_SERVER": str(path)})
        finally:
            ops = calls.result()
    return ops


def test_on_a_card_the_client_pins_its_memory_or_gives_the_region_up(built):
    def card(request):
        if request["op"] != "reg_mr":
            return {}, []
        pin = {"pin_address": request["address"] & ~4095, "pin_length": 8192, "pin_bus": 1 << 63}
        return {"l_key": 5, "r_key": 6, **pin}, [container.fileno()]

    with open(os.devnull) as container:
        calls = against(card, built, "card")
    assert calls[3:] == ["reg_mr", "dereg_mr", "reg_mr", "dereg_mr", "dealloc_pd"]


@pytest.mark.parametrize(("case", "most_doorbells"), [("tight_ring", 140), ("roomy_ring", 30)])
def test_room_comes_back_in_batches_but_before_a_receive_needs_it(
    built, tmp_path, case, most_doorbells
):
    """The server's own rings are too large to fill. This one also passes the wrap of its index."""
    size = 64
    first = written = released = INDEX_MODULUS - 2 * size

    def nic(request):
        nonlocal written, released
        if request["op"] == "ring_cq":
            released += (request["index"] - released) % INDEX_MODULUS
        elif request["op"] == "ring_rq":
            assert written - released < size, "the ring is full"
            lap, slot = divmod(written, size)
            entry = CQE.pack(kind=CqeKind.RECEIVE, qp=3, value=written - first, owner=~lap & 1)
            data = entry.to_bytes(CQE_BYTES, "little")
            os.pwrite(ring.fileno(), data[:-1], slot * CQE_BYTES)
            os.pwrite(ring.fileno(), data[-1:], (slot + 1) * CQE_BYTES - 1)
            written += 1
            return {}, []
        else:
            reply = {"cq": 1, "qp": 3, "size": size, "send_depth": 1, "index": first}
            return reply, [ring.fileno()] * request["op"].startswith("create_")
        return None

    with (tmp_path / "ring").open("w+b") as ring:
        ring.truncate(size * CQE_BYTES)
        assert against(nic, built, case).count("ring_cq") <= most_doorbells


@pytest.mark.parametrize(
    "flags",
    [
        "-q 3 -t 8 -l 3 -Q 5 -m 256 -x 3",
        "-q 2 -r 7 -t 4 -Q 2 --write_with_imm --report_gbits",
    ],
)
def test_the_bandwidth_benchmark(built, client, flags):
    flags = ("-s", "1500", "-n", "23", "--check", *flags.split())
    [row] = benchmark(built / "mrc_write_bw", *flags, environment=client)
    unit, per_byte = ("Gb", 8e-9) if "--report_gbits" in flags else ("MiB", 2**-20)
    assert (row["#bytes"], row["#iterations"]) == (1500, 23)
    average = row[f"BW average[{unit}/sec]"]
    assert row[f"BW peak[{unit}/sec]"] >= average > 0
    assert average / (1500 * per_byte) == pytest.approx(row["MsgRate[Mpps]"] * 1e6, abs=1)


def test_the_result_counts_a_completion_that_came_just_before_the_program_ended(built):
    with served("--no-pcap") as server:
        for _ in range(5):
            benchmark(built / "mrc_write_bw", "-s", "9", "-n", "5", environment=client_of(server))
        assert [flow["completed"] for flow in server.stop()["flows"]] == [25]


@pytest.mark.parametrize("flags", [(), ("--write_with_imm",)])
def test_the_latency_benchmark(built, client, flags):
    flags = ("-a", "-s", "5", "-n", "6", "--check", *flags)
    rows = benchmark(built / "mrc_write_lat", *flags, environment=client)
    assert [row["#bytes"] for row in rows] == [1, 2, 4, 5]
    for row in rows:
        assert 0 < row["t_min[usec]"] <= row["t_typical[usec]"] <= row["t_max[usec]"]


def test_ends_that_disagree_both_stop(built, client):
    program = built / "mrc_write_bw"
    with listening(program, "-n", "5", environment=client) as (process, to_it):
        assert "the same -s" in run(program, *to_it, environment=client, status=1).stderr
        assert process.wait(30) == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-n 0", "-n takes a number from 1"),
        ("-s 4k", "not '4k'"),
        ("-m 1500", "-m takes 256"),
        ("-t 4 -Q 5", "more than -t"),
        ("-d mrc7", "no device called mrc7"),
    ],
)
def test_the_benchmark_refuses_bad_flags(built, client, flags, words):
    command = (built / "mrc_write_bw", "--bind_source_ip", "127.0.0.1", "-p", "0", *flags.split())
    assert words in run(*command, environment=client, status=1).stderr


def test_the_library_has_each_function_of_its_header_and_no_private_name(built):
    listed = subprocess.check_output(
        [libmrc.Compiler.find().run("-print-prog-name=nm").strip(), "-D", built / libmrc.LIBRARY],
        text=True,
    )
    defined = set(re.findall(r" T (\S+)", listed))
    declared = set(re.findall(r"\b(mrc_\w+)\(", (built / "include/mrc.h").read_text()))
    assert {name for name in defined if not re.match("_?ibv_", name)} == declared
    assert not re.search(r" U _?ibv_", listed)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({"CC": "no-such-cc"}, "CC names no-such-cc"),
        ({"CC": "sh -c 'echo infiniband/verbs.h: No such file >&2; exit 1'"}, "libibverbs-dev"),
        ({"CFLAGS": "-Dmain=not_main"}, "failed: "),  # once the library is built
    ],
)
def test_a_build_that_fails_leaves_the_folder_as_it_was(tmp_path, names, words):
    (tmp_path / libmrc.LIBRARY).write_text("earlier")
    done = run(*MRC, "libmrc", "--out", tmp_path, environment=os.environ | names, status=2)
    assert words in done.stderr and "Traceback" not in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        libmrc.LIBRARY: "earlier"
    }
