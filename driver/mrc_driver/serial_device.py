"""A board's registers and on-chip memory, over a serial port."""

from __future__ import annotations

from contextlib import suppress
from enum import IntEnum
from os import PathLike, fspath
from typing import Any, Self

from mrc_driver.device import PAGE_BYTES, DriverError
from mrc_driver.registers import ADDRESS_BITS
from mrc_driver.scalars import plain_arguments

BAUD = 1_000_000
HEADER_BYTES = 6


class Request(IntEnum):
    """On the line: this byte, an address of 3 bytes, a count of 2, and the data of a write.

    The board answers with the data of a read, and then the sum of all bytes both ways, modulo
    256. Numbers are little-endian. One request is under way at a time.
    """

    MEMORY_SIZE = 1
    READ_REGISTER = 2
    WRITE_REGISTER = 3
    READ = 4
    WRITE = 5
    CLEAR = 6
    """Its count is in words of 8 bytes."""


class SerialDevice:
    """A `Device`. Opening it resets the NIC, by a break on the line.

    `port` is a name or URL for pyserial, or an open port, whose settings are then left alone.
    After an error on the line, every call fails until the device is opened again.
    """

    @plain_arguments
    def __init__(self, port: Any, *, baud: int = BAUD, timeout_s: float = 2.0) -> None:
        named = isinstance(port, str | PathLike)
        self._port = _open(fspath(port), baud, timeout_s) if named else port
        self._name = getattr(self._port, "name", "the serial port")
        self._failure = ""
        self._allocations: dict[int, int] = {}  # where each ends, by its address
        try:
            try:
                self._port.send_break()
                self._port.reset_input_buffer()
            except Exception as error:  # pyserial lets the errors of termios through
                raise DriverError(f"cannot send a break on {self._name}: {error}") from None
            size = self._exchange(Request.MEMORY_SIZE, 0, 4, reply=4)
        except DriverError:
            self.close()
            raise
        self.memory_bytes = int.from_bytes(size, "little")

    def close(self) -> None:
        self._failure = self._failure or f"{self._name} is closed"
        self._port.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @plain_arguments
    def read32(self, offset: int) -> int:
        word = self._exchange(Request.READ_REGISTER, _register(offset), 4, reply=4)
        return int.from_bytes(word, "little")

    @plain_arguments
    def write32(self, offset: int, value: int) -> None:
        if not 0 <= value < 1 << 32:
            raise DriverError(f"a register takes 32 bits, not {value:#x}")
        self._exchange(Request.WRITE_REGISTER, _register(offset), 4, value.to_bytes(4, "little"))

    @plain_arguments
    def alloc(self, size: int) -> int:
        length = max(-(-size // PAGE_BYTES), 1) * PAGE_BYTES
        taken = sorted(self._allocations.items())
        starts, ends = (
            [0, *(end for _, end in taken)],
            [*(at for at, _ in taken), self.memory_bytes],
        )
        gaps = [(end - start, start) for start, end in zip(starts, ends, strict=True)]
        fitting = [gap for gap in gaps if gap[0] >= length]
        if size < 0 or not fitting:
            raise DriverError(
                f"cannot allocate {size} bytes: {sum(room for room, _ in gaps)} of the board's"
                f" {self.memory_bytes} are free, and {max(gaps)[0]} in one piece"
            )
        address = min(fitting)[1]
        end = address + length
        for page in range(address, end, PAGE_BYTES):
            self._exchange(Request.CLEAR, page, PAGE_BYTES // 8)
        self._allocations[address] = end
        return address

    def free(self, address: int) -> None:
        if self._allocations.pop(address, None) is None:
            raise DriverError(f"{address:#x} is not the address of an allocation")

    @plain_arguments
    def read(self, address: int, length: int) -> bytes:
        self._check_range(address, length)
        counts = (
            (start, min(PAGE_BYTES, length - start)) for start in range(0, length, PAGE_BYTES)
        )
        return b"".join(self._exchange(Request.READ, address + at, n, reply=n) for at, n in counts)

    @plain_arguments
    def write(self, address: int, data: bytes) -> None:
        self._check_range(address, len(data))
        for start in range(0, len(data), PAGE_BYTES):
            part = bytes(data[start : start + PAGE_BYTES])
            self._exchange(Request.WRITE, address + start, len(part), part)

    def _check_range(self, address: int, length: int) -> None:
        if min(address, length) < 0 or address + length > self.memory_bytes:
            raise DriverError(
                f"{length} bytes at {address:#x} are outside the board's {self.memory_bytes}"
            )

    def _exchange(
        self, request: Request, address: int, count: int, data: bytes = b"", reply: int = 0
    ) -> bytes:
        if self._failure:
            raise DriverError(self._failure)
        sent = bytes([request]) + address.to_bytes(3, "little") + count.to_bytes(2, "little") + data
        # Until the answer is whole, so that an interrupted request cannot be taken for the next.
        self._failure = f"a request on {self._name} did not end well; open the device again"
        try:
            self._port.write(sent)
            answer: bytes = self._port.read(reply + 1)
        except OSError as error:
            raise DriverError(f"{self._name} failed: {error}") from None
        if len(answer) <= reply:
            raise DriverError(
                f"no whole answer on {self._name} in time ({len(answer)} of {reply + 1} bytes);"
                " check that it is the board's port and that the bitstream is loaded"
            )
        if sum(sent + answer[:-1]) % 256 != answer[-1]:
            raise DriverError(
                f"wrong checksum on {self._name}; check the baud rate, the cable and the bitstream"
            )
        self._failure = ""
        return answer[:-1]


def _register(offset: int) -> int:
    if offset not in range(0, 1 << ADDRESS_BITS, 4):
        raise DriverError(f"{offset:#x} is not the offset of a register")
    return offset


def _open(name: str, baud: int, timeout_s: float) -> Any:
    try:
        import serial
    except ImportError:
        raise DriverError("SerialDevice needs pyserial: `pip install pyserial`") from None
    try:
        port = serial.serial_for_url(
            name, baudrate=baud, timeout=timeout_s, write_timeout=timeout_s, exclusive=True
        )
    except (OSError, ValueError) as error:
        raise DriverError(f"cannot open {name}: {error}") from None
    # An FTDI chip holds a short answer back for 16 ms by default. Only Linux has this call.
    with suppress(AttributeError, NotImplementedError, OSError, ValueError):
        port.set_low_latency_mode(True)
    return port
