"""Completion queues."""

from __future__ import annotations

import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar

from mrc_driver import registers
from mrc_driver.commands import Op
from mrc_driver.device import Control, DriverError
from mrc_driver.pool import MemoryPool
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


class Backlog(Generic[T]):
    """A queue of completions or events, from which one QP's can be dropped without a search."""

    def __init__(self) -> None:
        self._items: OrderedDict[int, T] = OrderedDict()
        self._keys_of: dict[int | None, deque[int]] = {}
        self._added = 0

    def __len__(self) -> int:
        return len(self._items)

    def __reversed__(self) -> Iterator[T]:
        return reversed(self._items.values())

    def extend(self, items: Iterable[T]) -> None:
        for item in items:
            self._added += 1
            self._items[self._added] = item
            if (qp := getattr(item, "qp", None)) not in self._keys_of:
                self._keys_of[qp] = deque()
            self._keys_of[qp].append(self._added)

    def take(self, limit: int | None = None) -> list[T]:
        """The oldest, or all."""
        count = len(self._items) if limit is None else min(limit, len(self._items))
        items = [self._items.popitem(last=False)[1] for _ in range(count)]
        for item in items:
            self._keys_of[getattr(item, "qp", None)].popleft()
        return items

    def forget(self, qp: int) -> None:
        for key in self._keys_of.pop(qp, ()):
            del self._items[key]


class Ring(Generic[T]):
    """A ring that the NIC fills. `decode` turns each entry into what `poll` returns."""

    def __init__(
        self,
        control: Control,
        pool: MemoryPool,
        number: int,
        log_size: int,
        decode: Callable[[dict[str, int]], Iterable[T]],
    ) -> None:
        self._control = control
        self._decode = decode
        # Indices start two laps before their wrap, so that every use of a ring tests it.
        self._consumed = self._reported = INDEX_MODULUS - (2 << log_size)
        self._unreported_at_most = self._slack(1 << log_size)
        self.ready: Backlog[T] = Backlog()
        self.closed = self._lent = False
        self.number = number
        self.size = 1 << log_size
        self.ring_bytes = self.size * CQE_BYTES
        self.address = pool.take(self.ring_bytes)
        control.command(
            Op.SET_CQ, number, base=self.address, log_size=log_size, index=self._consumed
        )

    def poll(self, limit: int | None = None) -> list[T]:
        """What has arrived, oldest first. Never waits."""
        self.collect(limit)
        return self.ready.take(limit) if self.ready else []

    def collect(self, limit: int | None = None) -> None:
        """Move entries from the ring to `ready`, and give their room back."""
        self.read_ahead(limit)
        if self.unreleased > self._unreported_at_most and not self._lent:
            self._report()

    def read_ahead(self, limit: int | None = None) -> None:
        """Move entries to `ready`. For the NIC they are still in the ring."""
        self._check_open()
        while limit is None or len(self.ready) < limit:
            lap, slot = divmod(self._consumed, self.size)
            address = self.address + slot * CQE_BYTES
            # The owner bit is written last, so it is read first.
            if self._control.device.read(address + CQE_BYTES - 1, 1)[0] >> 7 == lap & 1:
                break
            entry = self._control.device.read(address, CQE_BYTES)
            self._consumed += 1
            self.ready.extend(self._decode(CQE.unpack(int.from_bytes(entry, "little"))))

    def arm(self) -> None:
        """Raise `irq` once, as soon as the ring is not empty."""
        self._check_open()
        if self.ready:
            # What was read ahead has not been polled, so it must still count.
            self._control.ring(registers.CQ_DOORBELL, self.number, self._reported, arm=True)
        else:
            self._report(arm=True)

    def _check_open(self) -> None:
        if self.closed:
            raise DriverError(f"completion queue {self.number} is destroyed")

    def report_always(self) -> None:
        """Give room back at every poll, for entries that cannot wait for it."""
        self._unreported_at_most = 0
        if self._consumed != self._reported:
            self._report()

    def lend(self) -> int:
        """Let another process poll the ring too, and give its room back. Returns the next index."""
        self._lent = True
        return self._consumed % INDEX_MODULUS

    @property
    def unreleased(self) -> int:
        """Entries that were read here, and that are still in the ring for the NIC."""
        return self._consumed - self._reported

    def release(self, index: int) -> None:
        """The borrower has consumed the entries before `index`."""
        self.read_ahead()
        if (count := (index - self._reported) % INDEX_MODULUS) > self.unreleased:
            raise DriverError(f"completion queue {self.number} has no entries up to {index}")
        if count:
            self._reported += count
            self._control.ring(registers.CQ_DOORBELL, self.number, self._reported)

    def _report(self, arm: bool = False) -> None:
        if not self._lent:
            self._reported = self._consumed
        self._control.ring(registers.CQ_DOORBELL, self.number, self._reported, arm=arm)

    @staticmethod
    def _slack(size: int) -> int:
        return 0


class CompletionQueue(Ring[Completion]):
    """Made by `Nic.create_cq`. While it is full, send completions wait in the NIC."""

    send_entries = receive_entries = 0
    """The most that its QPs' send queues, and their receive queues, can put into it."""
    awaits_writes = False
    """A QP was reset while the NIC may have been writing a completion."""

    def check_room(self, sends: int, receives: int) -> None:
        """A receive completion cannot wait for room, so its ring must never be able to fill."""
        receives += self.receive_entries
        needed = self.send_entries + sends + receives
        if receives and needed > self.size:
            raise DriverError(
                f"a completion queue that takes receives must hold all that its QPs can post:"
                f" {needed} entries, and this one has {self.size}"
            )

    @staticmethod
    def _slack(size: int) -> int:
        """A doorbell for every entry would cost the NIC as much as the entry."""
        return size // 32
