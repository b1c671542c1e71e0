"""Completion queues."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar

from mrc_driver import registers
from mrc_driver.commands import Op
from mrc_driver.device import Control, DriverError
from mrc_driver.rings import CQE, CQE_BYTES, INDEX_MODULUS, MAX_RING, Status

T = TypeVar("T")


class CompletionOp(Enum):
    WRITE = "write"
    RECEIVE = "receive"


@dataclass(frozen=True)
class Completion:
    wr_id: int
    status: Status
    qp: int
    op: CompletionOp = CompletionOp.WRITE
    length: int = 0
    immediate: int | None = None


def ring_log_size(what: str, entries: int) -> int:
    """Rings are rounded up to a power of two."""
    if not 1 <= entries <= MAX_RING:
        raise DriverError(f"{what} must be from 1 to {MAX_RING} entries, not {entries}")
    return (operator.index(entries) - 1).bit_length()


class Ring(Generic[T]):
    """A ring that the NIC fills. `decode` turns each entry into what `poll` returns."""

    def __init__(
        self,
        control: Control,
        number: int,
        log_size: int,
        decode: Callable[[dict[str, int]], Iterable[T]],
    ) -> None:
        self._control = control
        self._decode = decode
        # Indices start two laps before their wrap, so that every use of a ring tests it.
        self._consumed = self._reported = INDEX_MODULUS - (2 << log_size)
        self._unreported_at_most = self._slack(1 << log_size)
        self.ready: deque[T] = deque()
        self.number = number
        self.size = 1 << log_size
        self.ring_bytes = self.size * CQE_BYTES
        self.address = control.device.alloc(self.ring_bytes)
        control.command(
            Op.SET_CQ, number, base=self.address, log_size=log_size, index=self._consumed
        )

    def poll(self, limit: int | None = None) -> list[T]:
        """What has arrived, oldest first. Never waits."""
        self.collect(limit)
        count = len(self.ready) if limit is None else min(limit, len(self.ready))
        return [self.ready.popleft() for _ in range(count)]

    def collect(self, limit: int | None = None) -> None:
        """Move entries from the ring to `ready`."""
        while limit is None or len(self.ready) < limit:
            lap, slot = divmod(self._consumed, self.size)
            address = self.address + slot * CQE_BYTES
            # The owner bit is written last, so it is read first.
            if self._control.device.read(address + CQE_BYTES - 1, 1)[0] >> 7 == lap & 1:
                break
            entry = self._control.device.read(address, CQE_BYTES)
            self._consumed += 1
            self.ready.extend(self._decode(CQE.unpack(int.from_bytes(entry, "little"))))
        if self._consumed - self._reported > self._unreported_at_most:
            self._report()

    def arm(self) -> None:
        """Raise `irq` once, as soon as the ring is not empty."""
        self._report(arm=True)

    def report_always(self) -> None:
        """Give room back at every poll, for entries that cannot wait for it."""
        self._unreported_at_most = 0
        if self._consumed != self._reported:
            self._report()

    def _report(self, arm: bool = False) -> None:
        self._reported = self._consumed
        self._control.ring(registers.CQ_DOORBELL, self.number, self._consumed, arm=arm)

    @staticmethod
    def _slack(size: int) -> int:
        return 0


class CompletionQueue(Ring[Completion]):
    """Made by `Nic.create_cq`. While it is full, send completions wait in the NIC."""

    @staticmethod
    def _slack(size: int) -> int:
        """A doorbell for every entry would cost the NIC as much as the entry."""
        return size // 32
