"""Mappings of a VFIO container's type 1 IOMMU. The numbers are those of <linux/vfio.h>."""

from __future__ import annotations

import errno
import fcntl
import struct

from mrc_driver.device import DriverError

_MAP_DMA = ord(";") << 8 | 113
_MAP = struct.Struct("=IIQQQ")
_READ, _WRITE = 1, 2


def pin(container: int, address: int, length: int, bus: int, *, writable: bool) -> None:
    """Let the device reach whole pages of this process at the bus address `bus`."""
    flags = _READ | _WRITE * writable
    try:
        fcntl.ioctl(container, _MAP_DMA, _MAP.pack(_MAP.size, flags, address, bus, length))
    except OSError as error:
        hint = "; raise `ulimit -l`" if error.errno == errno.ENOMEM else ""
        raise DriverError(f"cannot pin {length} bytes: {error.strerror}{hint}") from None
