"""Which EV each packet takes, and the health of each.

9.3.1: a QP rotates through its profile's EVs, each of which is GOOD, SKIP, ASSUMED_BAD or DENIED.
9.3.2: each EV belongs to one plane.

Policy: a plane's EVs lie in rows of up to 32, so that the RTL can search a row in one step. An EV's
rank is its place in its row, and a lap is one visit to each rank.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from mrc_golden.shared import Entry, Shared

REVERSE_CLASSES = 4
"""Replies on a plane rotate over this many EVs. A class is the ranks that are equal modulo 4."""
FIRST_DEBT = 3
"""Answered probes that revive an EV which lost one packet."""
FULL_DEBT = 7
"""Answered probes in a row that revive an EV which has also lost a probe.

Policy: 9.3.1 suggests one answer, but a path that loses only some packets would pass that test.
"""


def _lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


def _of_class(bits: int, turn: int) -> int:
    return bits & 0x11111111 << turn


def reverse_rank(present: int, bad: int, turn: int, start: int | None) -> int:
    """The rank of a reply's EV: the first good one from `start` on, or else of class `turn`.

    7.5.2.1: a reply should take a path that works, and how is left open. Policy: replies keep to a
    few EVs, so that a few probes can check them all.
    """
    good = present & ~bad
    further = 0 if start is None else good >> start << start
    return _lowest(further or _of_class(good, turn) or good or present)


@dataclass(slots=True)
class Row:
    """Up to 32 EVs of one plane. The masks have one bit per rank."""

    active: int
    """How many ranks, from 0, are in use while none is bad. The rest are backups."""
    salt: int
    position: int = 0
    bad: int = 0
    skip: int = 0
    awaiting: int = 0
    """Probed, and not yet answered."""
    debt: dict[int, int] = field(default_factory=dict)
    """By rank, the answered probes that a bad EV still needs."""


class EvSelection:
    """The EV states of one QP."""

    def __init__(self, shared: Shared, context: int) -> None:
        self._shared, self._context, self._config = shared, context, shared.config
        self._size = shared.config.row_size
        self._rows_per_plane = shared.config.rows_per_plane
        self._evs_per_plane = shared.config.evs_per_plane
        self.rows = [
            Row(self._profile(row).active, (context + row) % self._size)
            for row in range(shared.config.rows)
        ]
        self._current = [0] * shared.config.planes
        self._proven: list[int | None] = [None] * shared.config.planes
        """Per plane, the EV that last came through unmarked, until it has been taken again."""
        self.bad_count = 0
        self.empty_planes = 0
        """Planes on which the last search found no EV."""

    def _profile(self, row: int) -> Entry:
        return self._shared.ev_row(self._shared.paths[self._context].profile, row)

    def plane_of(self, ev: int) -> int:
        return ev // self._evs_per_plane

    def pick(self, plane: int, avoid: int | None = None) -> int | None:
        """The next EV of a plane, or None if it has none. `avoid` is passed over once.

        9.3.1: the order should be pseudo-random, so that QPs do not fall into step. Each lap has a
        new salt, and rank = position ^ salt.
        """
        size, rows = self._size, self._rows_per_plane
        # Policy: ECMP loads links unevenly, so an EV that came through unmarked is used again.
        if (ev := self._proven[plane]) is not None and avoid is None:
            self._proven[plane] = None
            number, rank = divmod(ev, size)
            profile = self._profile(number)
            if profile.reuse and (profile.present & ~self.rows[number].bad) >> rank & 1:
                return ev
        may_skip = True
        for visit in range(3 * rows + 1):
            number = plane * rows + self._current[plane]
            row = self.rows[number]
            # Policy: each bad EV lets the next backup in, to keep the number of paths. A whole lap
            # that finds nothing lets all in.
            in_use = -1 if visit > rows else (1 << row.active + row.bad.bit_count()) - 1
            # 9.3.1, 9.3.2.1: no bad or denied EV is taken. A denied one is not `present`.
            eligible = self._profile(number).present & in_use & ~row.bad
            while row.position < size:
                rank = row.position ^ row.salt
                row.position += 1
                if eligible >> rank & 1:
                    ev = number * size + rank
                    if not row.skip and avoid is None:
                        return ev
                    # 11.2.2: an EV in SKIP is passed over and made GOOD, once per packet.
                    skipped, avoided = may_skip and bool(row.skip >> rank & 1), ev == avoid
                    if skipped:
                        row.skip, may_skip = row.skip ^ 1 << rank, False
                    if avoided:
                        avoid = None
                    if not skipped and not avoided:
                        return ev
            row.position, row.salt = 0, (5 * row.salt + 3) % size
            self._current[plane] = (self._current[plane] + 1) % rows
        self.empty_planes |= 1 << plane
        return None

    def skip_once(self, ev: int) -> None:
        """Put an EV in SKIP."""
        self.rows[ev // self._size].skip |= 1 << ev % self._size

    def came_through(self, ev: int) -> None:
        """Note that a packet on this EV arrived unmarked."""
        self._proven[ev // self._evs_per_plane] = ev

    def is_bad(self, ev: int) -> bool:
        return bool(self.rows[ev // self._size].bad >> ev % self._size & 1)

    def _row_may_shrink(self, number: int) -> bool:
        """Whether the row may lose another EV. Its plane needs some as soon as it works again."""
        return bool(self.rows[number].bad.bit_count() < self._profile(number).max_bad_row)

    def retire(self, ev: int) -> bool:
        """Make an EV ASSUMED_BAD. Returns False if it is already, or if a floor forbids it.

        Policy, against 9.3.1: the row and the profile each keep some EVs active whatever is known
        of them, so that random loss cannot leave a QP without paths.
        """
        number, rank = divmod(ev, self._size)
        row, most = self.rows[number], self._profile(number).max_bad
        if self.is_bad(ev) or self.bad_count >= most or not self._row_may_shrink(number):
            return False
        row.bad |= 1 << rank
        row.awaiting &= ~(1 << rank)  # only a later probe may revive it
        row.debt[rank] = FIRST_DEBT
        self.bad_count += 1
        return True

    def next_probe(self, start: int, planes: int, checked: int, turn: int) -> int | None:
        """The next EV to probe, from `start` on.

        9.3.1: bad EVs should be probed from time to time. On `planes`, those are taken, and any
        whose last probe is unanswered. On each `checked` plane, so is the good EV that a reply of
        class `turn` would take.
        """
        for number in range(start // self._size, self._config.rows):
            plane, within = divmod(number, self._rows_per_plane)
            row, present = self.rows[number], self._profile(number).present
            wanted = row.bad | row.awaiting if planes >> plane & 1 else 0
            if checked >> plane & 1 and within == 0:
                good = _of_class(present & ~row.bad, turn)
                wanted |= good & -good
            if wanted := (wanted & present) << number * self._size >> start:
                return start + _lowest(wanted)
        return None

    def probing(self, ev: int) -> bool:
        """Note that a probe is sent. Returns whether the loss of the last one retired the EV."""
        row, rank = self.rows[ev // self._size], ev % self._size
        retired = False
        if row.awaiting >> rank & 1:
            retired = self.retire(ev)
            row.debt[rank] = FULL_DEBT
        row.awaiting |= 1 << rank
        return retired

    def answered(self, ev: int) -> bool:
        """Note the answer to a probe of this round. Returns whether that revived the EV."""
        row, rank = self.rows[ev // self._size], ev % self._size
        counts = (row.awaiting & row.bad) >> rank & 1
        row.awaiting &= ~(1 << rank)
        if not counts:
            return False
        row.debt[rank] -= 1
        if row.debt[rank]:
            return False
        row.bad ^= 1 << rank
        self.bad_count -= 1
        self.empty_planes &= ~(1 << self.plane_of(ev))
        return True
