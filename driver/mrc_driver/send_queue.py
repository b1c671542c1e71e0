"""A QP's send ring, and the work requests in it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from mrc_driver.config import MAX_MESSAGE, MAX_SGES
from mrc_driver.device import DriverError
from mrc_driver.memory import MemoryRegion, Sge
from mrc_driver.resources import Resources
from mrc_driver.rings import INDEX_MODULUS, WQE, WQE_BYTES, WqeOp
from mrc_driver.scalars import plain


class Posted(NamedTuple):
    index: int  # type: ignore[assignment]
    wr_id: int
    length: int
    packets: int
    regions: list[MemoryRegion]
    signalled: bool


class SendQueue:
    """The ring in device memory, and what the driver remembers of each unfinished request."""

    def __init__(self, resources: Resources, log_size: int) -> None:
        self._device, self._pool = resources.control.device, resources.pool
        self._regions = resources.regions
        self.log_size, self.depth = log_size, 1 << log_size
        self.address = self._pool.take(WQE_BYTES << log_size)
        self.unfinished: deque[Posted] = deque()
        self._may_be_read = False
        self.reset()

    def reset(self) -> None:
        """Forget the unfinished requests, whose entries the NIC may still be fetching."""
        self._may_be_read |= bool(self.unfinished)
        while self.unfinished:
            self._retire()
        self.producer = INDEX_MODULUS - self.depth  # one lap before the wrap, to test it

    def release(self) -> None:
        self._pool.give_back(self.address, in_use=self._may_be_read)

    def post(
        self, entry: bytes, sges: Sequence[Sge], wr_id: int, length: int, mtu: int, signalled: bool
    ) -> int:
        """Write an entry, and hold the regions that it reads. Returns how many packets it takes."""
        self._device.write(self._next_entry, entry)
        regions = [mr for sge in sges if (mr := self._regions.get(sge.l_key))]
        for region in regions:
            region.users += 1
            region.was_source = True
        return self._add(wr_id, length, mtu, regions, signalled)

    def adopt(self, mtu: int) -> int:
        """`post`, for an entry that another process has written. It holds no region."""
        wqe = WQE.unpack(int.from_bytes(self._device.read(self._next_entry, WQE_BYTES), "little"))
        length = sum(wqe[f"length{n}"] for n in range(MAX_SGES))
        return self._add(0, length, mtu, [], bool(wqe["signalled"]))

    @property
    def _next_entry(self) -> int:
        return self.address + self.producer % self.depth * WQE_BYTES

    def _add(
        self, wr_id: int, length: int, mtu: int, regions: list[MemoryRegion], signalled: bool
    ) -> int:
        index, packets = self.producer % INDEX_MODULUS, -(-length // mtu) or 1
        self.unfinished.append(Posted(index, wr_id, length, packets, regions, signalled))
        self.producer += 1
        return packets

    def retire_through(self, index: int) -> tuple[Posted, int]:
        """Retire a request and those before it. Returns it, and the packets of them all."""
        packets = (posted := self._retire()).packets
        while posted.index != index:
            packets += (posted := self._retire()).packets
        return posted, packets

    def _retire(self) -> Posted:
        posted = self.unfinished.popleft()
        for region in posted.regions:
            region.users -= 1
        return posted


def pack_write(
    sges: Sequence[Sge], remote_address: int, r_key: int, immediate: int | None, signalled: bool
) -> tuple[bytes, int]:
    """The ring's entry for a Write, and the length of its message."""
    length = sum(plain(sge.length) for sge in sges)
    if len(sges) > MAX_SGES:
        raise DriverError(f"a gather list has at most {MAX_SGES} entries, not {len(sges)}")
    if length > MAX_MESSAGE:
        raise DriverError(f"a message has at most {MAX_MESSAGE} bytes, not {length}")
    gather: dict[str, int] = {}
    for n, sge in enumerate(sges):
        gather |= {f"address{n}": sge.address, f"length{n}": sge.length, f"l_key{n}": sge.l_key}
    try:
        entry = WQE.pack(
            op=WqeOp.WRITE if immediate is None else WqeOp.WRITE_IMM,
            remote_address=remote_address,
            r_key=r_key,
            immediate=immediate or 0,
            signalled=signalled,
            **gather,
        )
    except ValueError as error:
        raise DriverError(str(error)) from None
    return entry.to_bytes(WQE_BYTES, "little"), int(length)
