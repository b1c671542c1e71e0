"""Each QP's list of work requests on chip, and how many it may hold."""

from amaranth.hdl import Signal, Value
from amaranth.lib import data, wiring

from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Declared, assign, field
from mrc_rtl.lib.ram import Ram
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.requestor.slot_pool import SlotPool

_PREFETCH = 32  # unsent requests per QP while half the slots are free; 2 otherwise
_FEW = 8
SUMMARY = data.StructLayout(
    {
        "last_psn": 24,
        "last_length": 13,
        "last_size": 13,  # nominal
        "immediate": 1,
        "signalled": 1,
        "status": 4,
        "faulty": 1,  # its status is not SUCCESS, so it stops the QP in its turn
    }
)


class Appetite(Declared):
    """Whether the QP should fetch. Valid from an event's second step."""

    more = field()  # the host has posted some that are not fetched
    within_share = field()
    starving = field()  # under two are unsent or on their way
    low = field()  # that will be so once one has left
    wanted = field()  # fewer than it may fetch ahead
    plenty = field()  # half the slots are free
    ample = field()  # and some more, so that a fetch will still find it so
    roomy = field()  # it may fetch a whole batch
    short = field()  # it has less than a turn's worth


class WorkQueue:
    """A request holds a slot of the bank's pool from its fetch on. No QP takes much over half.

    The fewer are free, the fewer a QP may hold, and a reserve is for QPs that hold none. So QPs
    that are stuck, on a dead peer or a full completion ring, leave some for all others.
    """

    def __init__(self, qp: Qp) -> None:
        self._qp, m, s, wqes = qp, qp.m, qp.s, qp.config.wqes
        m.submodules.slots = self.slots = slots = SlotPool(wqes, qp.batch)
        wiring.connect(m, slots.take, wiring.flipped(qp.io.slot))
        m.d.comb += slots.more.eq(qp.more)
        self.summaries = Ram(m, "summaries", SUMMARY, wqes)
        self.links = Ram(m, "links", range(wqes), wqes)
        self._address = Signal(range(wqes), name="slot_address")
        m.d.comb += self._address.eq(s.current)
        self.summary = self.summaries.read(self._address)
        self.link: Value = self.links.read(self._address)
        self.age = named(m, qp.age(self.summary.last_psn))
        """These three are of the request being sent, unless the step before called `look_at`."""

        self.appetite = x = Appetite("fetch", qp.whole)
        free, reserve = slots.free, min(qp.config.qps, wqes // 4)
        ahead = named(m, s.unsent + s.fetching)
        owned = named(m, s.fetched - s.completed, len(free))
        unpressed = named(m, (owned < free) & (free > reserve + wqes // 8))
        qp.follow(x.more, s.fetched != s.posted)
        # With none held no completion would wake the QP, so it waits its turn for a slot.
        qp.follow(x.within_share, (owned == 0) | (owned < _FEW) & (free > reserve) | unpressed)
        qp.follow(x.starving, ahead < 2)
        qp.follow(x.low, ahead <= 2)
        qp.follow(x.wanted, ahead < _PREFETCH)
        qp.follow(x.plenty, free > wqes // 2)
        qp.follow(x.ample, free > wqes // 2 + wqes // 16)
        # In a small pool, a batch is more than `unpressed` leaves above the reserve.
        for_batch = qp.batch + (reserve if wqes // 8 < qp.batch else 0)
        qp.follow(x.roomy, unpressed & (free >= for_batch) if qp.batch > 1 else 0)
        qp.follow(x.short, ahead < 2 * qp.batch)

    def look_at(self, slot: Value) -> None:
        self._qp.m.d.comb += self._address.eq(slot)

    def wake_fetch(self) -> None:
        """A request is leaving. A fetch that would be refused is not worth an event."""
        x = self.appetite
        worth = x.low | x.wanted & x.ample | x.short & x.roomy
        self._qp.m.d.comb += self._qp.wake.fetch.eq(x.more & worth)

    def give_back(self, slot: Value) -> None:
        """Free `slot`, and the `more` that were put behind it."""
        self._qp.m.d.comb += [self.slots.restore.eq(1)]
        self._qp.m.d.comb += assign(self.slots.put, valid=1, payload=slot)
