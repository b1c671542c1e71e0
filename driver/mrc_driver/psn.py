"""Keeps each connection's PSNs away from those of the others.

A packet names only its destination QP, and numbers are reused. So the PSN is all that tells a
packet of an old connection from one of a new connection between the same two NICs.
"""

from __future__ import annotations

import random
from collections import Counter, deque
from collections.abc import Callable
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address

from mrc_driver.qp_options import QpAddress
from mrc_driver.timer import Timer

_PSNS = 1 << 24
_SLOT = 1 << 12  # the largest window
_SLOTS = _PSNS // _SLOT
_ALL = (1 << _SLOTS) - 1
_CLEARANCE = 8  # slots: 2^15 PSNs
_ENDED_KEPT = 512
_RIVAL_MARGIN = 1 << 14


def _mask(slots: range) -> int:
    bits = (1 << len(slots)) - 1 << slots.start % _SLOTS
    return (bits | bits >> _SLOTS) & _ALL


def _clear_of(taken: int, clearance: int) -> int:
    """The slots that have that many free ones on either side."""
    for _ in range(clearance):
        taken |= (taken << 1 | taken >> _SLOTS - 1 | taken >> 1 | (taken & 1) << _SLOTS - 1) & _ALL
    return _ALL & ~taken


class _Cover:
    """Ranges of slots, which may overlap, and one bit for each slot that any of them covers."""

    def __init__(self) -> None:
        self.mask = 0
        self._counts: Counter[int] = Counter()

    def move(self, old: range, new: range) -> None:
        """Replace a range. It costs a step for each slot that differs."""
        if old.start <= new.start <= old.stop <= new.stop:
            old, new = range(old.start, new.start), range(old.stop, new.stop)
        for slots, change in ((new, 1), (old, -1)):
            for slot in slots:
                slot %= _SLOTS
                before = self._counts[slot]
                self._counts[slot] = before + change
                if not before or not before + change:
                    self.mask ^= 1 << slot


_NONE = range(0)


class PsnSpace:
    """Where a NIC's lives stand, in slots, so that a choice costs the same for any number."""

    def __init__(self, seed: int, timer: Timer) -> None:
        self._seed, self._timer = seed, timer
        self.living, self.busy, self._ended = _Cover(), _Cover(), _Cover()
        self._endings: deque[range] = deque()
        self._last: dict[int, range] = {}
        self._cursor: int | None = None
        self.by_peer: dict[tuple[IPv4Address | IPv6Address, int], dict[Life, None]] = {}

    @cached_property
    def _rng(self) -> random.Random:
        # Nothing survives a restart, so the time keeps the same seed from giving the same PSNs.
        return random.Random(self._seed << 64 | self._timer.now_ns())

    def choose(self, context: int) -> int:
        """A first PSN. Where room is short, the lives that matter least lose their clearance."""
        free = _ALL
        own = _mask(self._last.get(context, _NONE))
        for taken in (own, self.busy.mask, self._ended.mask, self.living.mask):
            for clearance in (_CLEARANCE, 4, 2, 1, 0):
                if left := free & _clear_of(taken, clearance):
                    free = left
                    break
        cursor = self._rng.randrange(_SLOTS) if self._cursor is None else self._cursor
        onward = free >> cursor << cursor or free
        slot = (onward & -onward).bit_length() - 1
        self._cursor = (slot + 1 + _CLEARANCE) % _SLOTS
        return slot * _SLOT + self._rng.randrange(_SLOT)

    def remember(self, context: int, slots: range, *, sent: bool) -> None:
        """A life has ended. If it sent anything, its packets may still be in the network."""
        self._last[context] = slots
        if not sent:
            return
        # The next life starts ahead of it, and so moves away from it.
        self._cursor = slots.stop % _SLOTS
        self._endings.append(slots)
        self._ended.move(_NONE, slots)
        while len(self._endings) > _ENDED_KEPT or (
            _clear_of(self._ended.mask, _CLEARANCE).bit_count() < _SLOTS // 4
        ):
            self._ended.move(self._endings.popleft(), _NONE)


class Life:
    """The PSNs of one QP from one reset to the next. Here they count on without a wrap.

    Its rivals are older QPs that are connected to the same QP number of the same peer. That number
    has since been reused, so they resend into this connection, from a PSN that no longer moves.
    Each is stopped through its `fail` before this life comes near that PSN.
    """

    def __init__(self, space: PsnSpace, context: int, first: int, fail: Callable[[], None]) -> None:
        self._space, self._context, self._fail = space, context, fail
        self._first = self._oldest = self._next = first
        self._peer: QpAddress | None = None
        self._rivals: list[tuple[int, Life]] = []  # with the PSN at which to stop it; nearest last
        self._slots = self._busy_slots = _NONE
        self._mark()

    @property
    def sent(self) -> bool:
        return self._next != self._first

    def connect(self, first: int, peer: QpAddress) -> None:
        self._first = self._oldest = self._next = first
        self._peer = peer
        self._mark()
        others = self._space.by_peer.setdefault((peer.ip, peer.qp), {})
        rivals = [(first + old._room_from(first), old) for old in others if old._peer != peer]
        self._rivals = sorted(rivals, key=lambda rival: -rival[0])
        others[self] = None
        self._stop_rivals()

    def post(self, packets: int) -> None:
        """Call before the doorbell."""
        self._next += packets
        self._mark()
        self._stop_rivals()

    def retire(self, packets: int) -> None:
        self._oldest += packets
        self._mark()

    def end(self) -> None:
        self._space.living.move(self._slots, _NONE)
        self._space.busy.move(self._busy_slots, _NONE)
        self._space.remember(self._context, self._slots, sent=self.sent)
        self._leave_peer()

    def _leave_peer(self) -> None:
        if self._peer:
            key = self._peer.ip, self._peer.qp
            del self._space.by_peer[key][self]
            if not self._space.by_peer[key]:
                del self._space.by_peer[key]
        self._peer, self._rivals = None, []

    def _room_from(self, psn: int) -> int:
        """The packets that may be sent from `psn` on, before they come near this life's."""
        ahead = (self._oldest - psn) % _PSNS
        within = ahead + self._next - self._oldest + _SLOT > _PSNS
        return 0 if within else ahead - _RIVAL_MARGIN

    def _stop_rivals(self) -> None:
        while self._rivals and self._rivals[-1][0] <= self._next:
            _, rival = self._rivals.pop()
            if rival._peer:
                rival._fail()
                rival._leave_peer()

    def _mark(self) -> None:
        # Of a backlog that would cover every slot, the oldest part is the likeliest on the wire.
        last = min(self._next, self._oldest + _PSNS // 2)
        slots = range(self._oldest // _SLOT, last // _SLOT + 1)
        busy_slots = slots if self._next != self._oldest else _NONE
        if slots != self._slots:
            self._space.living.move(self._slots, slots)
        if busy_slots != self._busy_slots:
            self._space.busy.move(self._busy_slots, busy_slots)
        self._slots, self._busy_slots = slots, busy_slots
