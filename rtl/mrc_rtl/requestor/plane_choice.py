"""Which plane each packet takes."""

from amaranth.hdl import Mux, Signal, Value

from mrc_rtl.lib.bits import first_set, named
from mrc_rtl.lib.block import Declared, assign, field
from mrc_rtl.requestor.plane_balance import PlaneBalance
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.requestor.state import plane_mask


def _or_else(wanted: Value, otherwise: Value) -> Value:
    return Mux(wanted.any(), wanted, otherwise)


class Planes(Declared):
    allowed = field(plane_mask)  # 9.3.2: up, with EVs, and not silent unless all are
    others = field(plane_mask)  # the best of those for a resend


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
        self._x = x = Planes("planes", qp.whole)
        # A QP that hears nothing tries them all.
        awake = named(m, usable & ~Mux(s.unanswered, 0, s.silent), planes)
        m.d.sync += x.allowed.eq(_or_else(awake, usable))
        self._aside = Signal(planes, name="plane_set_aside")
        self._ahead = Signal.like(qp.plane, name="plane_ahead")
        with m.If(qp.starts):
            m.d.sync += self._aside.eq(0)
        self._preferred = named(m, usable & ~(s.silent | s.resting), planes)
        self._any_first, self._first = self._next_of(self._ready & self._preferred & ~self._aside)

    def _next_of(self, planes: Value) -> tuple[Value, Signal]:
        """Whether there is any, and the first after the one last used."""
        m = self._qp.m
        offers = named(m, planes, self._qp.config.planes)
        later = named(m, offers & self._later)
        plane = named(m, Mux(later.any(), first_set(m, later), first_set(m, offers)))
        return offers.any(), plane

    def first(self) -> Signal:
        qp, m, s = self._qp, self._qp.m, self._qp.s
        if qp.config.planes > 1:
            m.d.sync += self.settled.eq(self._preferred.any() & ~s.unanswered & ~s.tail_due)
        m.d.sync += [self.any_lane.eq(self._any_first), qp.plane.eq(self._first)]
        return self._first

    def set_aside(self) -> None:
        """Before `look_ahead`. The plane in use may be about to rest, and its row to change."""
        self._qp.m.d.sync += self._aside.eq(1 << self._qp.plane)
        self.used()

    def look_ahead(self) -> Signal:
        """The plane for the packet after this one. `move_on` makes it the plane in use."""
        self._qp.m.d.sync += [self.any_lane.eq(self._any_first), self._ahead.eq(self._first)]
        return self._first

    def move_on(self) -> None:
        self._qp.m.d.sync += self._qp.plane.eq(self._ahead)

    def _sound(self, planes: Value) -> Value:
        """Those of `planes` that have lost nothing of late, if there are any."""
        m = self._qp.m
        planes = named(m, planes, self._qp.config.planes)
        return _or_else(named(m, planes & ~self._balance.struck), planes)

    def offer_any(self) -> None:
        self._qp.m.d.sync += self.offered.eq(self._sound(self._x.allowed) & self._ready)

    def leave_out(self, plane: Value) -> None:
        """A step before `offer_others`."""
        m = self._qp.m
        m.d.sync += assign(self._x, others=self._sound(self._x.allowed & ~named(m, 1 << plane, 8)))

    def offer_others(self) -> None:
        """A resend keeps off the plane that lost it, even if it must queue for that."""
        m, x, lanes = self._qp.m, self._x, self._qp.io.lanes
        queued = _or_else(x.others & lanes.room, x.allowed & lanes.idle)
        m.d.sync += self.offered.eq(_or_else(x.others & lanes.idle, queued))

    def choose(self) -> None:
        any_lane, plane = self._next_of(self.offered)
        self._qp.m.d.sync += [self.any_lane.eq(any_lane), self._qp.plane.eq(plane)]
        self._qp.m.d.sync += self.settled.eq(1)

    def used(self) -> None:
        self._qp.m.d.sync += self._later.eq(-2 << self._qp.plane)
