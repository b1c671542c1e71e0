"""Which planes a QP uses: none that is silent, and a slow one only for its share.

Policy, all of it: 9.3.2 asks only that a QP spray over the planes that have room. But a QP has one
window for all planes, so a dead or slow one would set its pace.
"""

from __future__ import annotations

SILENT = 7
"""Losses on a plane, with no SACK from it between them, that show the whole plane to be dead."""
MOST_BRAKE = 63
_TIGHTEN_LAPS = 4
"""Laps of the planes in which a brake tightens by one at most: a queue marks while it drains."""
_EASE_LAPS = 32
"""Laps after which every brake eases by one."""
_DOUBTED_STEPS = 4
"""Down to two thirds of an even share. Below that the plane is surely slow."""
_CREDIT = 8
"""Packets by which a plane may be late for its turn and still keep it."""


def _gap(brake: int, psn: int) -> int:
    """The packets from one turn of a braked plane to its next.

    Eight steps of the brake double it, and the PSN rounds it up or down in turn.
    """
    return (8 + brake % 8 << brake // 8) + psn // 2 % 8 >> 3


class PlaneBalance:
    """The health of one QP's planes. The masks have one bit per plane.

    A strike is a loss since the plane's last SACK. A brake lowers the plane's share of new packets,
    by making it rest between them.
    """

    def __init__(self, planes: int) -> None:
        self._planes = planes
        self.strikes = [0] * planes
        self.struck = self.silent = 0
        self.congested = 0
        """Planes whose latest news was an ECN mark or a trimmed packet."""
        self.brakes = [0] * planes
        self._rests = [0] * planes
        self.resting = 0
        self.braked = 0
        """Planes held to no more than an even share."""
        self._even = 8 * (planes.bit_length() - 1)
        self._used = 0
        """Planes used since the brakes last eased."""
        self._tightened = 0
        self._settled = True
        """No brake is on, and no plane rests."""

    def awake(self, usable: int) -> int:
        """The planes for a resend or a probe."""
        return usable & ~self.silent or usable

    def open(self, usable: int) -> int:
        """The planes for a new packet."""
        return usable & ~(self.silent | self.resting) or usable & ~self.silent or usable

    def strike(self, plane: int) -> None:
        """Count a loss against the plane."""
        if self._planes > 1:
            self.strikes[plane] = min(self.strikes[plane] + 1, SILENT)
            self.struck |= 1 << plane
            self.silent |= (self.strikes[plane] == SILENT) << plane

    def heard_from(self, plane: int) -> None:
        if self.strikes[plane]:
            self.strikes[plane] = 0
            self.struck &= ~(1 << plane)
            self.silent &= ~(1 << plane)

    @property
    def _any_free(self) -> bool:
        return bool(self._used & ~(self.silent | self.braked))

    def is_laggard(self, plane: int) -> bool:
        """Whether the plane is braked while another is not: its delay is then its own."""
        return bool(self.braked >> plane & 1) and self._any_free

    def queue_short(self, plane: int) -> None:
        """Note that a packet on the plane arrived unmarked."""
        self.congested &= ~(1 << plane)

    def queue_long(self, plane: int) -> None:
        """Note a mark or a trim, and brake the plane.

        If every plane is braked already, the congestion is left to the window. A lone mark may
        be one slow path's, so the first steps below an even share take two in a row.
        """
        lone = (self.braked & ~self.congested) >> plane & 1
        self.congested |= 1 << plane
        if not self._even or not self._any_free:
            return
        if self.braked >> plane & 1:
            # A lap off, so that the queue drains at once.
            self._rests[plane] = rest = min(self._rests[plane] + self._planes - 1, 255)
            self.resting |= (rest >= _CREDIT) << plane
        doubted = lone and self.brakes[plane] < self._even + _DOUBTED_STEPS
        if not doubted and not self._tightened >> plane & 1:
            self.brakes[plane] = min(max(self.brakes[plane] + 1, self._even), MOST_BRAKE)
            self._tightened |= 1 << plane
            self.braked |= 1 << plane
            self._settled = False

    def sent(self, plane: int, psn: int) -> None:
        """Note that a new packet took the plane: start its rest, and shorten the others'."""
        eases = psn % (_EASE_LAPS * self._planes) == 0
        self._used = 1 << plane if eases else self._used | 1 << plane
        if self._settled:
            return
        if psn % (_TIGHTEN_LAPS * self._planes) == 0:
            self._tightened = 0
        rests, brakes = self._rests, self.brakes
        rests[plane] = min(rests[plane], _CREDIT - 1) + _gap(brakes[plane], psn)
        self._rests = rests = [rest and rest - 1 for rest in rests]
        self.resting = sum(1 << n for n, rest in enumerate(rests) if rest >= _CREDIT)
        if eases:
            self.brakes = brakes = [brake and brake - 1 for brake in brakes]
            self.braked = sum(1 << n for n, brake in enumerate(brakes) if brake >= self._even)
            self._settled = not any(brakes) and not any(rests)
