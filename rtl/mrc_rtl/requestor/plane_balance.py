"""Which planes a QP uses: none that is silent, and a slow one only for its share."""

from typing import Any

from amaranth.hdl import Cat, Mux, Signal

from mrc_rtl.host.contract import low
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Fields, assign
from mrc_rtl.requestor.qp import BRAKE_BITS, REST_BITS, STRIKE_BITS, Qp
from mrc_rtl.serial import larger, saturate

_TIGHTEN_LAPS = 4  # of the planes, in which a brake tightens by one at most
_DOUBTED_STEPS = 4
_EASE_LAPS = 32  # after which all ease by one
_CREDIT = 8  # packets by which a plane may be late for its turn and still keep it


def _words(flat: Any, bits: int) -> list[Any]:
    return [flat[n : n + bits] for n in range(0, len(flat), bits)]


class PlaneBalance:
    """A step sets a bit of `news` about `qp.plane`, from the second step after that was set; for
    `sent`, from the third. A NIC of one plane keeps only whether it is congested."""

    def __init__(self, qp: Qp) -> None:
        self._qp, m, s, planes = qp, qp.m, qp.s, qp.config.planes
        names = ("heard", "strike", "queue_long", "queue_short", "sent")
        self.news = Fields("plane", dict.fromkeys(names, 1))
        self.congested = Signal(name="plane_congested")
        self.laggard = Signal(name="plane_lags")
        """The plane is braked while another is not, so its delay is its own."""
        self.laggards = Signal(planes, name="planes_lagging")
        """All such planes, a step later."""
        self.struck = Signal(planes, name="planes_struck")
        """Those that have lost a packet since their last SACK."""
        self._bit = Signal(planes, name="plane_bit", reset_less=True)
        m.d.sync += self._bit.eq(1 << qp.plane)
        m.d.comb += self.congested.eq((s.congested & self._bit).any())

    def after_steps(self) -> None:
        m, s, news = self._qp.m, self._qp.s, self.news
        with m.If(news.queue_long | news.queue_short):
            m.d.sync += s.congested.eq(
                s.congested & ~self._bit | Mux(news.queue_long, self._bit, 0)
            )
        if self._qp.config.planes > 1:
            self._strikes()
            self._brakes()

    def _strikes(self) -> None:
        """Seven losses on a plane, with no SACK from it between them, show it to be dead."""
        m, s, news = self._qp.m, self._qp.s, self.news
        for n, strikes in enumerate(_words(s.strikes, STRIKE_BITS)):
            m.d.comb += self.struck[n].eq(strikes.any())
            with m.If(self._bit[n] & news.heard):
                m.d.sync += [strikes.eq(0), s.silent[n].eq(0)]
            with m.If(self._bit[n] & news.strike & ~s.silent[n]):
                m.d.sync += [strikes.eq(strikes + 1), s.silent[n].eq(strikes[1:].all())]

    def _brakes(self) -> None:
        qp, m, s, news, planes = self._qp, self._qp.m, self._qp.s, self.news, self._qp.config.planes
        brakes, rests = _words(s.brakes, BRAKE_BITS), _words(s.rests, REST_BITS)
        even = 8 * (planes.bit_length() - 1)
        flags = ("any_free", "tightened", "eases", "new_span")
        x = Fields(
            "balance",
            {"brake": BRAKE_BITS, "rest": REST_BITS, "next_rest": REST_BITS}
            | dict.fromkeys(flags, 1),
        )
        # A plane takes one in this many packets. Eight steps of the brake double it, and the PSN
        # rounds it up or down in turn.
        eighths = named(m, Cat(x.brake[:3], 1) << x.brake[3:])
        left = named(m, Cat(s.next_psn[1:4], saturate(x.rest, (_CREDIT - 1).bit_length())))
        m.d.sync += assign(
            x,
            brake=s.brakes.word_select(qp.plane, BRAKE_BITS),
            rest=s.rests.word_select(qp.plane, REST_BITS),
            next_rest=(left + eighths)[3:] - 1,
            tightened=s.tightened.bit_select(qp.plane, 1),
            any_free=(s.used & ~s.silent & Cat(brake < even for brake in brakes)).any(),
            eases=low(s.next_psn, _EASE_LAPS * planes) == 0,
            new_span=low(s.next_psn, _TIGHTEN_LAPS * planes) == 0,
        )
        m.d.comb += self.laggard.eq((x.brake >= even) & x.any_free)
        m.d.sync += self.laggards.eq(Mux(x.any_free, Cat(brake >= even for brake in brakes), 0))
        # If all planes mark, that is for congestion control.
        # A lone mark may be one slow path's, so the first steps below an even share take two.
        doubted = ~self.congested & (x.brake >= even) & (x.brake < even + _DOUBTED_STEPS)
        counts = named(m, news.queue_long & ~doubted)
        tightens = named(m, counts & x.any_free & ~x.tightened)
        tighter = named(m, larger(saturate(x.brake + 1, BRAKE_BITS), even), BRAKE_BITS)
        # A lap off at each mark, so that the queue drains at once.
        new_rest = named(
            m,
            Mux(news.sent, x.next_rest, saturate(x.rest + (planes - 1), REST_BITS)),
            REST_BITS,
        )
        for n, (brake, rest) in enumerate(zip(brakes, rests, strict=True)):
            ours = self._bit[n]
            with m.If(ours & tightens):
                m.d.sync += [brake.eq(tighter), s.tightened[n].eq(1)]
            with m.Elif(news.sent & x.eases & (brake != 0)):
                m.d.sync += brake.eq(brake - 1)
            with m.If(ours & (news.sent | news.queue_long & self.laggard)):
                m.d.sync += [rest.eq(new_rest), s.resting[n].eq(new_rest >= _CREDIT)]
            with m.Elif(news.sent & (rest != 0)):
                m.d.sync += [rest.eq(rest - 1), s.resting[n].eq(rest > _CREDIT)]
        with m.If(news.sent):
            m.d.sync += s.used.eq(Mux(x.eases, 0, s.used) | self._bit)
            with m.If(x.new_span):
                m.d.sync += s.tightened.eq(0)
