"""The socket between a client and the server: where it is, and the messages on it."""

from __future__ import annotations

import json
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mrc_driver.device import DriverError
from mrc_driver.scalars import plain

VERSION = 1
VARIABLE = "MRC_SERVER"
MAX_MESSAGE = 1 << 16

Message = dict[str, Any]

_CREDENTIALS = struct.Struct("iII")


def default_path() -> Path:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    folder = Path(runtime, "mrc") if runtime else Path(f"/tmp/mrc-{os.getuid()}")
    return folder / "server.sock"


def server_path() -> Path:
    return Path(os.environ.get(VARIABLE) or default_path())


def is_own(connection: socket.socket) -> bool:
    """Whether the other end runs as our user."""
    found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(found)[1] == os.geteuid())


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":"), default=_number).encode()


def _number(value: object) -> object:
    if (number := plain(value)) is value:
        raise DriverError(f"a served NIC takes numbers here, not {type(value).__name__}")
    return number


class Line:
    """One connection. Threads take turns, so one that waits holds up the others."""

    def __init__(self, path: Path) -> None:
        self._path, self._turn = path, threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._unanswered = ""
        self.on_late: Callable[[str, Message], object] = lambda op, reply: None
        """Gets the reply of a call that Ctrl-C cut short."""
        try:
            self._socket.connect(str(path))
        except OSError as error:
            self.close()
            raise DriverError(
                f"no server answers at {path}: {error.strerror or error}."
                f" Start `mrc serve`, or set {VARIABLE} to its socket"
            ) from None
        if not is_own(self._socket):
            self.close()
            raise DriverError(f"the server at {path} is another user's")

    def close(self) -> None:
        self._socket.close()

    def call(self, op: str, files: Sequence[int] = (), /, **arguments: object) -> Message:
        """The reply. A file that came with it is under `file`, and is the caller's to close."""
        request = encode({"op": op, **arguments})
        if len(request) > MAX_MESSAGE:
            raise DriverError(f"a request has at most {MAX_MESSAGE} bytes, not {len(request)}")
        with self._talking():
            self._settle()
            socket.send_fds(self._socket, [request], files, socket.MSG_NOSIGNAL)
            self._unanswered = op
            reply = self._receive()
        if "error" in reply:
            raise DriverError(reply["error"])
        return reply

    def settle(self) -> bool:
        """End a call that was cut short. Returns whether there was one."""
        with self._talking():
            return self._settle()

    def _settle(self) -> bool:
        if op := self._unanswered:
            self._socket.send(encode({"op": "cancel"}), socket.MSG_NOSIGNAL)
            if "error" not in (reply := self._receive()):
                self.on_late(op, reply)
        return bool(op)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        with self._turn:
            try:
                yield
            except (ConnectionError, EOFError):
                raise DriverError(f"the server at {self._path} has gone") from None

    def _receive(self) -> Message:
        data, files, _, _ = socket.recv_fds(self._socket, MAX_MESSAGE, 1, socket.MSG_CMSG_CLOEXEC)
        self._unanswered = ""
        if not data:
            raise EOFError
        reply: Message = json.loads(data)
        return reply | {"file": files[0]} if files else reply
