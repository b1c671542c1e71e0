"""A Linux TAP device, through which the kernel can have the frames that are not MRC."""

from __future__ import annotations

import errno
import fcntl
import os
from struct import Struct
from typing import Self

from mrc_driver.device import DriverError

_CLONE = "/dev/net/tun"
_TUNSETIFF, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x0002, 0x1000
_REQUEST = Struct("16sH22x")
_LONGEST = 1 << 17
_HINTS = {
    errno.EPERM: "; it takes CAP_NET_ADMIN, or a device that `ip tuntap add ... user` made for you",
    errno.EINVAL: "; the name may be that of another kind of interface",
}


class Tap:
    """Attaches to the device of that name, or makes one that lasts until `close`.

    A new device is down and has no address: `ip link` and `ip address` set it up. No call blocks.
    """

    def __init__(self, name: str) -> None:
        if not 0 < len(name.encode()) < 16 or "\0" in name:
            raise DriverError(f"an interface's name has 1 to 15 bytes, not {name!r}")
        self._fd = -1
        try:
            self._fd = os.open(_CLONE, os.O_RDWR | os.O_NONBLOCK)
            made = fcntl.ioctl(
                self._fd, _TUNSETIFF, _REQUEST.pack(name.encode(), _IFF_TAP | _IFF_NO_PI)
            )
        except OSError as error:
            where = f"{_CLONE}: " if self._fd < 0 else ""
            self.close()
            hint = _HINTS.get(error.errno or 0, "")
            raise DriverError(f"cannot open TAP {name}: {where}{error.strerror}{hint}") from None
        self.name: str = _REQUEST.unpack(made)[0].rstrip(b"\0").decode()

    def fileno(self) -> int:
        """It is readable when `read` has a frame."""
        if self._fd < 0:
            raise DriverError(f"TAP {self.name} is closed")
        return self._fd

    def read(self) -> bytes | None:
        """The next frame that the kernel has sent, if there is one."""
        try:
            return os.read(self.fileno(), _LONGEST)
        except BlockingIOError:
            return None
        except OSError as error:
            raise DriverError(f"cannot read TAP {self.name}: {error.strerror}") from None

    def write(self, frame: bytes) -> None:
        """Give the kernel a frame. As on a wire, it is lost if the device is down."""
        try:
            os.write(self.fileno(), frame)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EAGAIN):
                raise DriverError(f"cannot write TAP {self.name}: {error.strerror}") from None

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
