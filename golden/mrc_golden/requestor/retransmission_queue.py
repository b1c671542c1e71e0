"""A record of each outstanding packet, and the rules that declare one lost."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from mrc_golden.requestor.mpr_window import MprWindow
from mrc_golden.requestor.work_queue import Message
from mrc_golden.serial import PSN_MASK, SENT_MASK, psn_max
from mrc_golden.shared import Entry


class Loss(Enum):
    """How a loss came to be known."""

    INFERRED = auto()
    EXCUSED = auto()
    """Inferred too, but the fabric was so full that the path is not to blame."""
    TIMED_OUT = auto()
    NACKED = auto()


@dataclass(slots=True)
class Record:
    """One packet that was sent after cack_psn. `size` is nominal (8.3.1)."""

    message: Message
    size: int
    ev: int
    sent: int
    """The time of the latest transmission."""
    expires: int
    resends: int = 0
    arrived: bool = False
    loss: Loss = Loss.INFERRED


def exhausted(options: Entry, resends: int) -> bool:
    """Whether a packet has used all its retries.

    7.4.2: it has the linear and the exponential ones, and 25 of the latter means forever.
    Policy: 7.4.2 speaks of a counter per QP, but allows a timer per packet. We count per packet, so
    that scattered trims cannot add up to a failure.
    """
    forever = options.retry_exponential >= 25
    return not forever and bool(resends >= options.retry_linear + options.retry_exponential)


class RetransmissionQueue:
    """One QP's packet records, its queue of resends and its count of bytes in flight."""

    def __init__(self, window: MprWindow) -> None:
        self._window = window
        self.records: dict[int, Record] = {}
        self.queued: set[int] = set()
        """PSNs declared lost. One that arrives after all is dropped when its turn comes."""
        self.scan_psn = window.next_psn
        """Where `infer_losses` goes on. It has judged every PSN before this one."""
        self._inflight = 0
        self._written_off = 0

    @property
    def inflight(self) -> int:
        """8.3.1: nominal bytes sent, less those received or lost. It is signed, and has 32 bits."""
        return (self._inflight + (1 << 31) & (1 << 32) - 1) - (1 << 31)

    def add(self, psn: int, record: Record) -> None:
        self.records[psn] = record
        self._inflight += record.size

    def received(self, size: int) -> None:
        self._inflight -= size

    def advance(self, cack_psn: int) -> None:
        """Move cack_psn forward, and drop the records that it passes."""
        window = self._window
        while window.cack_psn != cack_psn:
            window.cack_psn = window.cack_psn + 1 & PSN_MASK
            del self.records[window.cack_psn]
        self.scan_psn = psn_max(self.scan_psn, cack_psn + 1 & PSN_MASK)

    def mark_arrived(self, base: int, bitmap: int) -> None:
        """Take a SACK's bitmap, in which bit n stands for PSN `base` + n."""
        known = self._window.cack_psn + 1 - base & PSN_MASK
        if known < 1 << 23:
            base, bitmap = base + known, bitmap >> min(known, 64)
        while bitmap:
            lowest = bitmap & -bitmap
            if record := self.records.get(base + lowest.bit_length() - 1 & PSN_MASK):
                record.arrived = True
            bitmap ^= lowest

    def missing(self, start: int) -> Iterator[tuple[int, Record]]:
        """Packets from `start` on that are not known to have arrived."""
        for n in range(self._window.next_psn - start & PSN_MASK):
            record = self.records[start + n & PSN_MASK]
            if not record.arrived:
                yield start + n & PSN_MASK, record

    def declare_lost(self, psn: int, loss: Loss) -> int:
        """Queue a resend. Returns the bytes that leave `inflight`."""
        record = self.records[psn]
        record.loss = loss
        self.queued.add(psn)
        self._inflight -= record.size
        self._written_off += record.size
        return record.size

    def infer_losses(self, horizon: int, loss: Loss) -> list[Record]:
        """Declare lost the missing packets that were first sent before the time `horizon`.

        7.4.5: at most one fast resend of a packet.
        Policy: loss is judged by time and not by a count of later packets, since paths differ in
        delay. The horizon is when a packet that arrived was sent, less the reordering window.
        """
        lost: list[Record] = []
        for psn, record in self.missing(self.scan_psn):
            if not record.resends and psn not in self.queued:
                if not self._before(record.sent, horizon):
                    self.scan_psn = psn
                    return lost
                self.declare_lost(psn, loss)
                lost.append(record)
        self.scan_psn = self._window.next_psn
        return lost

    @staticmethod
    def _before(sent: int, horizon: int) -> bool:
        return sent - horizon & SENT_MASK > SENT_MASK // 2

    def next_resend(self) -> int | None:
        """The oldest queued PSN still missing. 7.4.4: one that has arrived since is not resent."""
        while self.queued:
            psn = max(self.queued, key=self._window.age)
            if psn in self.records and not self.records[psn].arrived:
                return psn
            self._dequeue(psn)
        return None

    def resent(self, psn: int) -> None:
        record = self.records[psn]
        record.resends = min(record.resends + 1, 31)
        self._inflight += record.size
        self._written_off -= record.size
        self._dequeue(psn)

    def _dequeue(self, psn: int) -> None:
        self.queued.remove(psn)
        if not self.queued:
            # What is left was written off and then arrived, so it has left `inflight` twice.
            self._inflight += self._written_off
            self._written_off = 0

    def clear(self) -> None:
        self.records.clear()
        self.queued.clear()
        self._inflight = self._written_off = 0
