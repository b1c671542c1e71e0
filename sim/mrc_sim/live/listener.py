"""The server's socket file: its owner's alone, and there only while it can be used."""

from __future__ import annotations

import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mrc_driver.served.line import default_path
from mrc_sim.errors import InputError

_LONGEST_PATH = 107


def claim(path: Path) -> None:
    """Find out now, and not after a long build, that the socket cannot go there."""
    if max(len(os.fsencode(name)) for name in (path, _draft(path))) > _LONGEST_PATH:
        raise InputError(f"{path}: a socket's path has at most {_LONGEST_PATH} bytes")
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if path == default_path() and path.parent.lstat().st_uid != os.geteuid():
        raise InputError(f"{path.parent} is another user's; give --socket")
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise InputError(f"{path} exists, and is not a socket")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            return path.unlink()  # left by a server that was killed
        except OSError:
            pass
    raise InputError(f"{path} is in use; stop that server, or give another --socket")


def _draft(path: Path) -> Path:
    return path.with_name(f".{os.getpid()}")


@contextmanager
def listening(path: Path) -> Iterator[socket.socket]:
    draft = _draft(path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        # Linux gives the file the mode of the socket.
        os.fchmod(listener.fileno(), 0o600)
        listener.bind(str(draft))
        try:
            listener.listen(socket.SOMAXCONN)
            listener.setblocking(False)
            claim(path)
            os.link(draft, path)
        finally:
            draft.unlink()
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)
