"""Completion rings and the interrupt."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from mrc_driver.commands import Op
from mrc_driver.config import FIRST_QP
from mrc_driver.rings import CQE, CQE_BYTES, EVENT_CQ, INDEX_MODULUS, CqeKind
from mrc_golden.shared import IllegalStep, Shared


@dataclass
class _Ring:
    """The indices of one ring, modulo 2^16, and whether an entry in it raises `irq`."""

    produced: int = 0
    consumed: int = 0
    armed: bool = False


class Completions:
    """Writes completions and events to the host's rings, and raises `irq` for an armed ring.

    The specification gives no format for rings: these are the ones in `mrc_driver.rings`.
    """

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._rings: dict[int, _Ring] = {}
        self.doorbells: deque[dict[str, int] | None] = deque()
        """CQ doorbells not yet taken, in order with the writes that clear `irq` (None)."""
        self.irq = False
        self.interrupts = 0

    def open(self, cq: int, index: int) -> None:
        self._rings[cq] = _Ring(index, index)

    def has_room(self, cq: int) -> bool:
        ring = self._rings.get(cq % self._shared.config.cqs)
        size = 1 << self._shared.tables[Op.SET_CQ][cq % self._shared.config.cqs].log_size
        return ring is not None and (ring.produced - ring.consumed) % INDEX_MODULUS < size

    def post(self, cq: int, kind: CqeKind, context: int | None = None, **fields: int) -> bool:
        """Write one entry, about a QP if `context` is given. A full ring is never overwritten."""
        if not self.has_room(cq):
            return False
        cq %= self._shared.config.cqs
        ring, entry = self._rings[cq], self._shared.tables[Op.SET_CQ][cq]
        if context is not None:
            fields |= {
                "qp": context + FIRST_QP,
                "generation": self._shared.paths[context].generation,
            }
        lap, slot = divmod(ring.produced, 1 << entry.log_size)
        cqe = CQE.pack(kind=kind, owner=~lap & 1, **fields).to_bytes(CQE_BYTES, "little")
        self._shared.out.write_ring((entry.base & ~63) + slot * CQE_BYTES, cqe)
        ring.produced = (ring.produced + 1) % INDEX_MODULUS
        self._interrupt_if_armed(ring)
        return True

    def event(self, kind: CqeKind, context: int | None = None, **fields: int) -> None:
        """Write an entry to the event ring.

        Policy: an event that finds the ring full is counted and dropped, so that a host which does
        not poll stalls no QP.
        """
        if not self.post(EVENT_CQ, kind, context, **fields):
            self._shared.counters["drop_event"] += 1

    def take_doorbell(self) -> None:
        if not self.doorbells:
            raise IllegalStep("no CQ doorbell was rung")
        doorbell = self.doorbells.popleft()
        if doorbell is None:
            self.irq = False
        elif ring := self._rings.get(doorbell["queue"]):
            ring.consumed = doorbell["index"]
            ring.armed |= bool(doorbell["arm"])
            self._interrupt_if_armed(ring)

    def _interrupt_if_armed(self, ring: _Ring) -> None:
        if ring.armed and ring.produced != ring.consumed:
            ring.armed, self.irq = False, True
            self.interrupts += 1
