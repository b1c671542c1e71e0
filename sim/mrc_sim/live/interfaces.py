"""Linux network interfaces as the ports of a NIC."""

from __future__ import annotations

import array
import errno
import fcntl
import socket
import struct
from contextlib import suppress

from mrc_driver import DriverError
from mrc_driver.config import MAX_FRAME, MIN_FRAME
from mrc_driver.tap import Tap
from mrc_sim.errors import InputError

# From Linux's headers.
_GET_FLAGS, _GET_MTU, _SET_MAC, _ETHTOOL = 0x8913, 0x8921, 0x8924, 0x8946
_RUNNING, _DRIVER_INFO, _DRIVER_INFO_BYTES = 0x40, 3, 196
_SOL_PACKET, _ADD_MEMBERSHIP, _AUXDATA, _IGNORE_OUTGOING = 263, 1, 8, 23
_PROMISCUOUS, _ALL_PROTOCOLS, _ETHERNET, _LINK_GROUP = 1, 3, 1, 1
_AUX = struct.Struct("=IIIHHHH")
_VLAN_VALID = 0x10
_BUFFER_BYTES = 4 << 20


def _ask(name: str, request: int, argument: bytes = b"") -> bytes:
    with socket.socket(socket.AF_UNIX) as any_socket:
        return fcntl.ioctl(any_socket, request, struct.pack("16s24s", name.encode(), argument))[16:]


def set_mac(name: str, mac: int) -> None:
    _ask(name, _SET_MAC, struct.pack("=H6s", _ETHERNET, mac.to_bytes(6)))


def link_changes() -> socket.socket:
    """It can be read after any interface has changed."""
    watcher = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
    watcher.bind((0, _LINK_GROUP))
    watcher.setblocking(False)
    return watcher


class _Raw:
    """A packet socket, with the calls of a `Tap`."""

    def __init__(self, name: str) -> None:
        self._socket = raw = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        self.fileno, self.close = raw.fileno, raw.close
        raw.setblocking(False)
        # The NIC has MAC addresses of its own, so that the kernel leaves its frames alone.
        membership = struct.pack("iHH8x", socket.if_nametoindex(name), _PROMISCUOUS, 0)
        raw.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, membership)
        for option in (_AUXDATA, _IGNORE_OUTGOING):
            raw.setsockopt(_SOL_PACKET, option, 1)
        for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
            raw.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
        raw.bind((name, _ALL_PROTOCOLS))
        if raw.getsockname()[3] != _ETHERNET:
            raw.close()
            raise InputError(f"{name} is not an Ethernet interface")

    def read(self) -> bytes | None:
        try:
            frame, notes, _, _ = self._socket.recvmsg(MAX_FRAME + 1, socket.CMSG_SPACE(_AUX.size))
        except OSError:  # nothing has come, or the interface has just gone down
            return None
        status, *_, tag, kind = _AUX.unpack(notes[0][2])
        if status & _VLAN_VALID:  # the kernel has taken the tag out
            return frame[:12] + struct.pack(">HH", kind, tag) + frame[12:]
        return frame

    def write(self, frame: bytes) -> None:
        with suppress(OSError):  # lost, as on a wire that is down or full
            self._socket.send(frame)


class Interface:
    """On a free TAP device the NIC faces the kernel. On any other, it faces the far end."""

    def __init__(self, name: str) -> None:
        self.name = name
        try:
            socket.if_nametoindex(name)
            self._port: Tap | _Raw = self._free_tap() or _Raw(name)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) == errno.EPERM:
                raise InputError(
                    f"{name}: attaching takes CAP_NET_RAW; run as root, or under `unshare -Urn`"
                ) from None
            raise InputError(f"there is no interface {name!r}") from None
        self.fileno, self.write, self.close = self._port.fileno, self._port.write, self._port.close

    def _free_tap(self) -> Tap | None:
        info = array.array("I", [_DRIVER_INFO] + [0] * (_DRIVER_INFO_BYTES // 4))
        with suppress(OSError, DriverError):
            _ask(self.name, _ETHTOOL, struct.pack("P", info.buffer_info()[0]))
            if info.tobytes()[4:8] == b"tun\0":
                return Tap(self.name)
        return None

    @property
    def mtu(self) -> int:
        return int(struct.unpack_from("i", _ask(self.name, _GET_MTU))[0])

    @property
    def has_carrier(self) -> bool:
        with suppress(OSError):  # it may have been deleted
            return bool(struct.unpack_from("H", _ask(self.name, _GET_FLAGS))[0] & _RUNNING)
        return False

    def read(self) -> bytes | None:
        """Padded, as a MAC would have done."""
        frame = self._port.read()
        return frame and frame.ljust(MIN_FRAME, b"\0")
