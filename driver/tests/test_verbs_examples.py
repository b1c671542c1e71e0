"""The example scripts, unchanged: on golden NICs, on the RTL, and through serial ports."""

import os
import re
import runpy
import select
import sys
import threading
from functools import partial
from pathlib import Path

import pytest

from mrc_driver.serial_device import HEADER_BYTES, Request
from mrc_fpga.boards.ecpix5 import CONFIG
from mrc_sim.engines.golden import GoldenNic
from mrc_sim.fabric.unencoded import Unencoded
from mrc_sim.kernel import US, Kernel
from mrc_sim.lockstep import check_file

EXAMPLES = Path(__file__).parents[2] / "examples"
ENGINES = pytest.mark.parametrize("on", ["golden", "rtl"])


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, on, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("MRC_DEVICES", on)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        if on == "rtl":
            assert check_file(tmp_path / "out/devices/host1.trace.jsonl") > 10
        return capsys.readouterr().out

    return run


@ENGINES
def test_first_write(run, on):
    assert run("first_write.py", on) == "SUCCESS 8000 bytes; equal: True\n"
    assert len((EXAMPLES / "first_write.py").read_text().splitlines()) < 25


@ENGINES
def test_perftest_stays_within_what_the_fabric_allows(run, on):
    lines = run("perftest.py", on, "-s", "16384", "-n", "4").splitlines()
    assert "BW average[Gb/sec]" in lines[0] and "t_typical[usec]" in lines[2]
    (_, _, peak, average, _), (_, _, least, most, *_) = (map(float, n.split()) for n in lines[1::2])
    assert 5 < average <= peak < 20
    assert 4 + 16384 * 8 / 20_000 < least <= most < 50  # four links, and two ports of 10 Gb/s


@ENGINES
def test_all_reduce_survives_the_dead_switch(run, on):
    assert re.search(r" [1-9]\d* packets resent; sums right: True", run("all_reduce.py", on))


@ENGINES
def test_the_controller_denies_the_gray_path_alone(run, on):
    lines = run("probe_paths.py", on).splitlines()
    assert [line.split(":")[0] for line in lines if "denied" in line] == ["port 1, T1 2"]
    assert lines[-1] == "8 writes done, 0 packets resent"


class FakeBoard:
    """A golden NIC and 128 KiB of memory, answering a board's requests on a pseudo-terminal."""

    def __init__(self, kernel, transmit):
        self.far, self.near = os.openpty()
        self.bytes = bytearray(1 << 17)
        self.nic = GoldenNic(CONFIG, kernel, self, transmit, US // 10)

    def read(self, address, length):
        return bytes(self.bytes[address : address + length])

    def write(self, address, data):
        self.bytes[address : address + len(data)] = data

    def _take(self, count):
        taken = b""
        while len(taken) < count:
            taken += os.read(self.far, count - len(taken))
        return taken

    def answer(self):
        head = self._take(HEADER_BYTES)
        address, count = (int.from_bytes(part, "little") for part in (head[1:4], head[4:]))
        data = self._take(count * (head[0] in (Request.WRITE, Request.WRITE_REGISTER)))
        reply = {
            Request.MEMORY_SIZE: lambda: len(self.bytes).to_bytes(4, "little"),
            Request.READ_REGISTER: lambda: self.nic.read32(address).to_bytes(4, "little"),
            Request.WRITE_REGISTER: lambda: self.nic.write32(
                address, int.from_bytes(data, "little")
            ),
            Request.READ: lambda: self.read(address, count),
            Request.WRITE: lambda: self.write(address, data),
            Request.CLEAR: lambda: self.write(address, bytes(8 * count)),
        }[head[0]]() or b""
        os.write(self.far, reply + bytes([sum(head + data + reply) % 256]))


@pytest.fixture
def serial_ports():
    kernel, stop = Kernel(), threading.Event()

    def cable(to, plane, frame):
        frame = frame.frame if isinstance(frame, Unencoded) else frame
        kernel.at(kernel.now + US, boards[to].nic.receive, plane, frame)

    def serve():
        by_port = {board.far: board for board in boards}
        while not stop.is_set():
            for port in select.select(list(by_port), [], [], 0.05)[0]:
                by_port[port].answer()
                kernel.run_to(kernel.now + 10 * US)

    boards = [FakeBoard(kernel, partial(cable, 1 - n)) for n in range(2)]
    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    yield ",".join(os.ttyname(board.near) for board in boards)
    stop.set()
    thread.join(5)
    for board in boards:
        os.close(board.far)
        os.close(board.near)


def test_first_write_through_serial_ports_to_stand_ins_for_boards(run, serial_ports):
    assert run("first_write.py", serial_ports) == "SUCCESS 8000 bytes; equal: True\n"
