"""pyserial on a pseudo-terminal whose far end misbehaves. The board itself is tested in cocotb."""

import os
import sys
import threading

import pytest

from mrc_driver import DriverError, SerialDevice

SIZE = (1 << 17).to_bytes(4, "little")


@pytest.fixture
def board():
    """Opens a device whose far end answers each request with the next of `replies`."""
    far, near = os.openpty()
    requests = []

    def serve(replies, damage):
        for reply in replies:
            requests.append(os.read(far, 8192))
            os.write(far, reply + bytes([(sum(requests[-1] + reply) + damage) % 256]))

    def open_device(*replies, damage=0, timeout_s=5):
        threading.Thread(target=serve, args=(replies, damage), daemon=True).start()
        return SerialDevice(os.ttyname(near), timeout_s=timeout_s)

    open_device.requests = requests
    yield open_device
    os.close(far)
    os.close(near)


def test_requests_have_the_documented_bytes(board):
    with board(SIZE, b"1CRM", b"") as device:
        assert device.memory_bytes == 1 << 17
        assert device.read32(0x104) == 0x4D524331
        device.write(0x012345, b"ab")
    assert [r.hex() for r in board.requests] == ["010000000400", "020401000400", "0545230102006162"]
    with pytest.raises(DriverError, match="is closed"):
        device.read32(0)


def test_a_silent_port_times_out(board):
    with pytest.raises(DriverError, match=r"no whole answer on /dev/.*bitstream is loaded"):
        board(timeout_s=0.05)


def test_a_garbled_answer_is_refused(board):
    with pytest.raises(DriverError, match="wrong checksum"):
        board(SIZE, damage=1)


def test_after_a_failure_no_late_answer_is_believed(board):
    with board(SIZE, b"12345678") as device:
        with pytest.raises(DriverError, match="wrong checksum"):
            device.read32(0)
        with pytest.raises(DriverError, match="open the device again"):
            device.read32(0)


def test_bad_arguments_never_reach_the_line(board):
    with board(SIZE) as device:
        for call, reason in (
            (lambda: device.read32(2), "not the offset"),
            (lambda: device.write32(0, 1 << 32), "32 bits"),
            (lambda: device.read((1 << 17) - 1, 2), "outside"),
            (lambda: device.write(-1, b"x"), "outside"),
            (lambda: device.alloc(1 << 20), "131072 of the board's 131072 are free"),
        ):
            with pytest.raises(DriverError, match=reason):
                call()
        assert device.read(0, 0) == b""


def test_a_missing_port_or_library_is_named(tmp_path, monkeypatch):
    with pytest.raises(DriverError, match=r"cannot open .*no port"):
        SerialDevice(tmp_path / "no port")
    monkeypatch.setitem(sys.modules, "serial", None)
    with pytest.raises(DriverError, match="pip install pyserial"):
        SerialDevice(tmp_path / "no port")


def test_freed_memory_joins_its_neighbours_and_is_cleared_again(board):
    with board((3 * 4096).to_bytes(4, "little"), *[b""] * 5) as device:
        first, second, _ = (device.alloc(1) for _ in range(3))
        device.free(second), device.free(first)
        with pytest.raises(DriverError, match="not the address of an allocation"):
            device.free(second)
        assert device.alloc(8192) == first
    assert [request[0] for request in board.requests[1:]] == [6] * 5
