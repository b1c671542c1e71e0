"""Which PSNs have arrived, and which 64 of them the next SACK reports."""

from __future__ import annotations

from mrc_golden.serial import PSN_MASK, psn_diff, psn_max

SLICE = 64


class SackBitmap:
    """The responder's record of arrivals for one QP.

    7.5: `cack_psn` is the last PSN before the first gap, `max_rcv` the highest that has arrived,
    and `low` the lowest_unsacked_psn.
    """

    def __init__(self, cack_psn: int = 0, msn: int = 0) -> None:
        self.cack_psn = self.max_rcv = self.low = cack_psn
        self.msn = msn
        """Messages wholly at or below cack_psn."""
        self._arrived = 0  # bit n is PSN cack_psn + 1 + n
        self._ends = 0  # the same, for the last packets of messages

    @property
    def ooo_count(self) -> int:
        """7.5.2.2: the packets that have arrived above cack_psn."""
        return self._arrived.bit_count()

    def distance(self, psn: int) -> int:
        """How far a PSN is ahead of the next one expected, the ePSN of 6.3.1."""
        return psn - self.cack_psn - 1 & PSN_MASK

    def is_duplicate(self, psn: int, window: int) -> bool:
        """6.3.1: whether a PSN is under 2^23 behind ePSN, or is in the window and has arrived."""
        d = self.distance(psn)
        return d > 1 << 23 or (d < window and bool(self._arrived >> d & 1))

    def record(self, psn: int, ends_message: bool) -> bool:
        """Note a new PSN inside the window. Returns whether cack_psn moved."""
        d = self.distance(psn)
        self._arrived |= 1 << d
        self._ends |= ends_message << d
        self.max_rcv = psn_max(self.max_rcv, psn)
        if d:
            return False
        run = (self._arrived ^ self._arrived + 1).bit_length() - 1
        self.msn = self.msn + (self._ends & (1 << run) - 1).bit_count() & PSN_MASK
        self.cack_psn = self.cack_psn + run & PSN_MASK
        self._arrived >>= run
        self._ends >>= run
        return True

    def note_silent(self, psn: int, cack_moved: bool) -> None:
        """Note a packet that caused no SACK. 7.5.2.2: `low` moves so that a later one covers it."""
        if cack_moved:
            self.low = psn_max(self.low, self.cack_psn)
        elif psn_diff(psn, self.low) < 0:
            self.low = psn

    def take_slice(self) -> tuple[int, int]:
        """The sack_offset and sack_bitmap for a SACK sent now.

        7.5.2.2: the slice starts at `low`, or lower if it then still reaches max_rcv. The next one
        starts where it ends.
        """
        offset = max(psn_diff(self.low, self.cack_psn), 0)
        top = psn_diff(self.max_rcv, self.cack_psn)
        if offset + SLICE >= top:
            offset = max(top - SLICE, 0)
        self.low = self.cack_psn + offset + SLICE & PSN_MASK
        return offset, (self._arrived << 1 | 1) >> offset & (1 << SLICE) - 1
