"""Arrays as memory regions.

On a `Device` with `map`, a region is the array itself. Any other reaches only memory of its own, so
there a region is a copy: sends refresh the copy, and `sync` refreshes the array.
"""

from __future__ import annotations

from enum import Flag
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from mrc_driver.device import DriverError
from mrc_driver.memory import Bytes, Sge
from mrc_driver.scalars import plain
from mrc_driver.verbs.resource import Resource
from mrc_driver.verbs.session import Session


class Maps(Protocol):
    """What a `Device` has if it can reach the caller's memory."""

    def map(self, data: Bytes, writable: bool) -> int:
        """The bus address of these bytes."""

    def unmap(self, address: int) -> None: ...


class Access(Flag):
    """With the values of verbs. Local reads are always allowed."""

    LOCAL_READ = 0
    LOCAL_WRITE = 1
    REMOTE_WRITE = 2


class RemoteBuffer(NamedTuple):
    """What a peer needs to write to a region, or to a part of one."""

    addr: int
    length: int
    rkey: int


def bytes_of(buffer: Any) -> Bytes:
    """The same memory, not a copy."""
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError):
        raise DriverError(
            f"a buffer is an array of numbers or a bytes-like object, not {type(buffer).__name__}"
        ) from None
    if isinstance(buffer, np.ndarray) and buffer.dtype.hasobject:
        raise DriverError("an array of Python objects cannot be sent; give it a numeric dtype")
    if not view.c_contiguous:
        raise DriverError("the array is not contiguous; use np.ascontiguousarray, or another slice")
    return np.frombuffer(view, np.uint8) if view.nbytes else np.empty(0, np.uint8)


class Domain(Resource):
    """The base of `Pd`: its number and its MRs, which is all that an MR or a QP needs of it."""

    def __init__(self, context: Session) -> None:
        self.context, self.number = context, context.pd_numbers.take()
        self.mrs: dict[Mr, None] = {}
        super().__init__(f"PD {self.number}", context)

    def reg_mr(self, buffer: Any, access: Access = Access.LOCAL_READ) -> Mr:
        """Register a contiguous NumPy array, or any other bytes-like object.

        On a board that needs a copy, the buffer shows what a peer wrote only after `Mr.sync`.
        """
        self.check_open()
        mr = Mr(self, buffer, access)
        self.mrs[mr] = None
        return mr

    def _release(self) -> None:
        self.context.pd_numbers.give_back(self.number)


class Mr(Resource):
    """Made by `Pd.reg_mr`. A `part` is a contiguous view of its buffer, such as `array[8:16]`."""

    def __init__(self, pd: Domain, buffer: Any, access: Access) -> None:
        self._context, self.buffer = pd.context, buffer
        self._bytes = data = bytes_of(buffer)
        try:
            access = Access(plain(access))
        except ValueError:
            raise DriverError(f"access must be made of the flags of Access, not {access}") from None
        if not data.size:
            raise DriverError("an empty buffer cannot be registered")
        if access and not data.flags.writeable:
            raise DriverError("the buffer is read-only; register a copy, or give no write access")
        nic, self._remote_write = self._context.nic, Access.REMOTE_WRITE in access
        self._copied = not hasattr(nic.device, "map")
        address = self._place()
        try:
            self._region = nic.register_memory(
                address, data.size, remote_write=self._remote_write, pd=pd.number
            )
        except DriverError:
            self._vacate(address, in_use=False)
            raise
        self.addr, self.length = address, data.size
        self.lkey, self.rkey = self._region.l_key, self._region.r_key
        super().__init__(f"the MR with rkey {self.rkey:#x}", self._context, pd)
        self._pd = pd

    def _place(self) -> int:
        nic, data = self._context.nic, self._bytes
        if not self._copied:
            return cast(Maps, nic.device).map(data, self._remote_write)
        if self._remote_write:
            for mr in self._context._users:
                if (
                    isinstance(mr, Mr)
                    and mr._remote_write
                    and np.may_share_memory(mr._bytes, data)  # exact, since both are contiguous
                ):
                    raise DriverError(
                        f"the buffer overlaps {mr._name}. This device works on copies, so a sync"
                        " of one would undo a peer's write to the other; register it once"
                    )
        address = nic.pool.take(data.size)
        try:
            nic.device.write(address, data.tobytes())
        except DriverError:
            self._vacate(address, in_use=False)
            raise
        return address

    def _vacate(self, address: int, *, in_use: bool) -> None:
        if self._copied:
            self._context.nic.pool.give_back(address, in_use=in_use)
        else:
            cast(Maps, self._context.nic.device).unmap(address)

    def remote(self, part: Any = None) -> RemoteBuffer:
        """What to give the peer's `post_send`."""
        offset, data = self._locate(part)
        return RemoteBuffer(self.addr + offset, data.size, self.rkey)

    def sync(self, part: Any = None) -> None:
        """If the region is a copy, bring what peers have written into the buffer."""
        offset, data = self._locate(part)
        if not self._remote_write:
            raise DriverError(f"no peer can write to {self._name}; it needs Access.REMOTE_WRITE")
        if self._copied:
            found = self._context.nic.device.read(self.addr + offset, data.size)
            self._bytes[offset : offset + data.size] = np.frombuffer(found, np.uint8)

    def flush(self, part: Any = None) -> Sge:
        """If the region is a copy, give it your changes, as `post_send` does for its source."""
        offset, data = self._locate(part)
        if self._copied:
            self._context.nic.device.write(self.addr + offset, data.tobytes())
        return self._region.sge(offset, data.size)

    def holds(self, data: Bytes) -> bool:
        return 0 <= data.ctypes.data - self._bytes.ctypes.data <= self.length - data.size

    def _locate(self, part: Any) -> tuple[int, Bytes]:
        self.check_open()
        data = self._bytes if part is None else bytes_of(part)
        if not data.size:
            return 0, data
        if not self.holds(data):
            raise DriverError(f"this is no part of {self._name}; pass a slice of it, not a copy")
        return data.ctypes.data - self._bytes.ctypes.data, data

    def _release(self) -> None:
        self._context.nic.deregister_memory(self._region)
        # A resend that is already in a lane reads its source even after the work has ended.
        self._vacate(self.addr, in_use=self._region.was_source)
        del self._pd.mrs[self]
