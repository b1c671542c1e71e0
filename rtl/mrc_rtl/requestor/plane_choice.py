"""Which plane each packet takes."""

from typing import Any

from amaranth.hdl import Mux, Signal

from mrc_rtl.lib.bits import first_set, named
from mrc_rtl.lib.block import Fields, assign
from mrc_rtl.requestor.plane_balance import PlaneBalance
from mrc_rtl.requestor.qp import Qp


def _or_else(wanted: Any, otherwise: Any) -> Any:
    return Mux(wanted.any(), wanted, otherwise)


class PlaneChoice:
    """A new packet is placed in one step, by `first`. Anything else takes more: one of the
    `offer` methods, and in the next step `choose`."""

    def __init__(self, qp: Qp, balance: PlaneBalance) -> None:
        self._qp, self._balance, m, s, planes = qp, balance, qp.m, qp.s, qp.config.planes
        self._later = Signal(planes, name="later_planes")
        self.any_lane = Signal(reset_less=True)
        self.offered = Signal(planes, name="offered_planes", reset_less=True)
        self.settled = Signal(name="plane_settled", init=1)
        """Otherwise the plane that `first` chose does not count."""
        self._usable = usable = named(m, qp.ports & qp.path.peer_ports & ~s.empty_planes, planes)
        self._ready = named(m, qp.io.lanes.idle & Mux(s.tail_due, qp.io.lanes.control_room, 0xFF))
        self._x = x = Fields("planes", dict.fromkeys(("allowed", "others"), planes))
        # A QP that hears nothing tries them all.
        awake = named(m, usable & ~Mux(s.unanswered, 0, s.silent), planes)
        m.d.sync += x.allowed.eq(_or_else(awake, usable))

    def _take(self, planes: Any) -> Signal:
        """The first of `planes` after the one last used, so that busy planes are passed over."""
        qp, m = self._qp, self._qp.m
        offers = named(m, planes, qp.config.planes)
        later = named(m, offers & self._later)
        plane = named(m, Mux(later.any(), first_set(m, later), first_set(m, offers)))
        m.d.sync += [self.any_lane.eq(offers.any()), qp.plane.eq(plane)]
        return plane

    def first(self) -> Signal:
        m, s, planes = self._qp.m, self._qp.s, self._qp.config.planes
        preferred = named(m, self._usable & ~(s.silent | s.resting), planes)
        if planes > 1:
            m.d.sync += self.settled.eq(preferred.any() & ~s.unanswered & ~s.tail_due)
        return self._take(self._ready & preferred)

    def _sound(self, planes: Any) -> Any:
        """Those of `planes` that have lost nothing of late, if there are any."""
        m = self._qp.m
        planes = named(m, planes, self._qp.config.planes)
        return _or_else(named(m, planes & ~self._balance.struck), planes)

    def offer_any(self) -> None:
        self._qp.m.d.sync += self.offered.eq(self._sound(self._x.allowed) & self._ready)

    def leave_out(self, plane: Any) -> None:
        """A step before `offer_others`."""
        m = self._qp.m
        m.d.sync += assign(self._x, others=self._sound(self._x.allowed & ~named(m, 1 << plane, 8)))

    def offer_others(self) -> None:
        """A resend keeps off the plane that lost it, even if it must queue for that."""
        m, x, lanes = self._qp.m, self._x, self._qp.io.lanes
        queued = _or_else(x.others & lanes.room, x.allowed & lanes.idle)
        m.d.sync += self.offered.eq(_or_else(x.others & lanes.idle, queued))

    def choose(self) -> None:
        self._take(self.offered)
        self._qp.m.d.sync += self.settled.eq(1)

    def used(self) -> None:
        self._qp.m.d.sync += self._later.eq(-2 << self._qp.plane)
