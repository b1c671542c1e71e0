"""One connection: reading its requests, and answering them."""

from __future__ import annotations

import errno
import json
import os
import socket
import stat
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from mrc_driver import DriverError
from mrc_driver.config import MAX_WIMM
from mrc_driver.served import values
from mrc_driver.served.line import MAX_MESSAGE, VERSION, Message, encode
from mrc_sim.live.calls import Call, Later, Refusal, Reply, call, calls_of
from mrc_sim.live.driver_calls import DriverCalls, result
from mrc_sim.live.holdings import Holdings
from mrc_sim.live.qp_attributes import gid_of
from mrc_sim.live.ring_calls import RingCalls
from mrc_sim.live.station import World

_MOST_FILES = 2
_AT_ONCE = 64  # messages, before the other clients and the NICs get their turn
_LONGEST_REASON = 1000
# What the driver raises when a value of the wrong type or shape gets as far as its checks.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Gone(Exception):
    """The connection has ended, or must. A reason means that the client broke the protocol."""


class Opened:
    """A client's three sets of calls, once it has a device."""

    def __init__(self, held: Holdings) -> None:
        self.held, self.rings, self.driver = held, RingCalls(held), DriverCalls(held)


class Client:
    def __init__(self, connection: socket.socket, world: World) -> None:
        self.connection, self._world = connection, world
        connection.setblocking(False)
        self.opened: Opened | None = None
        self._files: list[int] = []
        self._pending: tuple[Later, int] | None = None
        self._calls: dict[str, tuple[Call, object]] = {}
        self._offer(self)

    def _offer(self, target: object, prefix: str = "") -> None:
        self._calls |= {prefix + name: (c, target) for name, c in calls_of(type(target)).items()}

    def close(self) -> None:
        self.connection.close()
        self._calls.clear()
        self._pending = None
        if self.opened:
            self.opened.rings.tend()
            self.opened.rings.close()
            self.opened.held.close()

    @property
    def waiting(self) -> bool:
        return self._pending is not None

    def read(self) -> None:
        for _ in range(_AT_ONCE):
            try:
                data, self._files[:], flags, _ = socket.recv_fds(
                    self.connection, MAX_MESSAGE, _MOST_FILES, socket.MSG_CMSG_CLOEXEC
                )
            except BlockingIOError:
                return
            except OSError:
                raise Gone from None
            try:
                if not data:
                    raise Gone
                self._handle(data, whole=not flags & socket.MSG_TRUNC)
            finally:
                while self._files:
                    os.close(self._files.pop())

    def _handle(self, data: bytes, whole: bool) -> None:
        try:
            request: Any = json.loads(data) if whole else None
        except (ValueError, RecursionError):
            request = None
        op = request.pop("op", None) if isinstance(request, dict) else None
        if not isinstance(op, str) or op not in self._calls:
            known = ", ".join(self._calls)
            reason = f"a request is a JSON object of up to {MAX_MESSAGE} bytes, with an op: {known}"
            return self._send(_refusal(errno.EPROTO, reason))
        found, target = self._calls[op]
        if found.answered and self._pending:
            raise Gone(f"it sent {op} before its last call was answered")
        if self.opened:
            self.opened.rings.tend()  # a C client may have seen completions that the driver has not

        def run() -> Reply:
            if not isinstance(target, DriverCalls):
                return found.run(target, **request) or {}
            value = found.run(target, **{name: values.unpack(v) for name, v in request.items()})
            return value if callable(value) else result(value)

        reply = _attempt(run, found.errno)
        if callable(reply):
            self._pending = reply, found.errno
            return self.ask_again()
        assert reply is not None
        if found.answered:
            return self._send(reply)
        if "error" in reply:
            raise Gone(f"{op}: {reply['error']}")
        return None

    def ask_again(self) -> None:
        if self._pending and isinstance(reply := _attempt(*self._pending), dict):
            self._pending = None
            self._send(reply)

    def _send(self, reply: Message) -> None:
        files = [reply.pop("file")] if "file" in reply else []
        try:
            socket.send_fds(self.connection, [encode(reply)], files, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            raise Gone("it does not read its replies") from None
        except OSError:
            raise Gone from None

    @call(answered=False)
    def cancel(self) -> None:
        """A call that still waits is answered now."""
        if self._pending and self.opened:
            self._pending = None
            self.opened.driver.stop_waiting()
            self._send(_refusal(errno.ECANCELED, "the call was cancelled"))

    @call()
    def devices(self) -> Message:
        return {"count": len(self._world.stations)}

    @call()
    def open(self, version: int, device: int) -> Message:
        stations, files = self._world.stations, self._files
        if version != VERSION:
            raise Refusal(errno.EPROTO, "the client and the server are of different releases")
        if device not in range(len(stations)):
            last = len(stations) - 1
            raise Refusal(errno.ENODEV, f"there is no mrc{device}; the last device is mrc{last}")
        if not files or not _is_memory(files[0]):
            raise DriverError("open needs the client's /proc/self/mem")
        station = stations[device]
        held = Holdings(self._world, station, files.pop(0), files)
        try:
            self.opened = opened = Opened(held)
        except DriverError:
            held.close()
            raise
        del self._calls["open"]
        self._offer(held)
        self._offer(opened.rings)
        self._offer(opened.driver, "driver.")
        config = station.nic.config
        sizes = ("planes", "link_gbps", "qps", "mrs", "cqs", "mpr")
        return {name: getattr(config, name) for name in sizes} | {
            "gid": gid_of(station.nic.ip(station.ip_version)),
            "max_wimm": MAX_WIMM,
            "no_gather": not config.gather,
            "mtu": station.options.mtu,
        }


def _is_memory(file: int) -> bool:
    """A pipe or a device in its place could block the server."""
    found = os.fstat(file)
    return stat.S_ISREG(found.st_mode) and not found.st_size and not found.st_blocks


def _attempt(action: Callable[[], Reply], code: int) -> Reply:
    try:
        return action()
    except DriverError as error:
        return _refusal(getattr(error, "errno", code), str(error))
    except ValidationError as error:
        first = error.errors()[0]
        return _refusal(errno.EINVAL, f"{'.'.join(map(str, first['loc'][:1]))}: {first['msg']}")
    except _MALFORMED as error:
        return _refusal(errno.EINVAL, f"a malformed request: {error}")


def _refusal(code: int, reason: str) -> Message:
    return {"errno": code, "error": reason[:_LONGEST_REASON]}
