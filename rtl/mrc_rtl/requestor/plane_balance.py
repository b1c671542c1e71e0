"""Which planes a QP uses: none that is silent, and a slow one only for its share."""

from amaranth.hdl import Cat, Mux, Signal, Value

from mrc_rtl.host.contract import low
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Declared, field
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.requestor.state import BRAKE_BITS, REST_BITS, STRIKE_BITS
from mrc_rtl.serial import larger, saturate

_TIGHTEN_LAPS = 4  # of the planes, in which a brake tightens by one at most
_DOUBTED_STEPS = 4
_EASE_LAPS = 32  # after which all ease by one
_CREDIT = 8  # packets by which a plane may be late for its turn and still keep it


def _words(flat: Value, bits: int) -> list[Value]:
    return [flat[n : n + bits] for n in range(0, len(flat), bits)]


class PlaneNews(Declared):
    """Pulses about `qp.plane`."""

    heard = field()  # a SACK came on it
    strike = field()  # it lost a packet
    queue_long = field()  # a mark or a trim
    queue_short = field()  # a packet arrived unmarked
    sent = field()  # a new packet takes it


class Brake(Declared):
    """That of `qp.plane`."""

    brake = field(BRAKE_BITS)
    rest = field(REST_BITS)
    next_rest = field(REST_BITS)  # should it take a packet now
    tightened = field()
    any_free = field()  # some plane in use has more than an even share
    eases = field()  # at this PSN, all brakes do
    new_span = field()  # from this PSN, each may tighten again


class PlaneBalance:
    """Steps tell it their `news`. A NIC of one plane keeps only whether that is congested."""

    def __init__(self, qp: Qp) -> None:
        self._qp, m, s, planes = qp, qp.m, qp.s, qp.config.planes
        self.news = PlaneNews("plane", qp.whole)
        self.congested = Signal(name="plane_congested")
        self.laggard = Signal(name="plane_lags")
        """The plane is braked while another is not, so its delay is its own."""
        self.laggards = Signal(planes, name="planes_lagging")
        """All such planes, a step later."""
        self.struck = Signal(planes, name="planes_struck")
        """Those that have lost a packet since their last SACK."""
        self._bit = Signal(planes, name="plane_bit", reset_less=True)
        qp.follow(self._bit, 1 << qp.plane)
        m.d.comb += self.congested.eq((s.congested & self._bit).any())

    def after_steps(self) -> None:
        m, s, news = self._qp.m, self._qp.s, self.news
        with m.If(news.flat.any()):
            self._qp.rely_on(self._bit)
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
        x = Brake("balance", qp.whole)
        # A plane takes one in this many packets. Eight steps of the brake double it, and the PSN
        # rounds it up or down in turn.
        eighths = named(m, Cat(x.brake[:3], 1) << x.brake[3:])
        left = named(m, Cat(s.next_psn[1:4], saturate(x.rest, (_CREDIT - 1).bit_length())))
        qp.follow(x.brake, s.brakes.word_select(qp.plane, BRAKE_BITS))
        qp.follow(x.rest, s.rests.word_select(qp.plane, REST_BITS))
        qp.follow(x.next_rest, (left + eighths)[3:] - 1)
        qp.follow(x.tightened, s.tightened.bit_select(qp.plane, 1))
        qp.follow(x.any_free, (s.used & ~s.silent & Cat(brake < even for brake in brakes)).any())
        qp.follow(x.eases, low(s.next_psn, _EASE_LAPS * planes) == 0)
        qp.follow(x.new_span, low(s.next_psn, _TIGHTEN_LAPS * planes) == 0)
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
            qp.rely_on(x.brake, x.rest, x.next_rest, x.eases, x.new_span)
            m.d.sync += s.used.eq(Mux(x.eases, 0, s.used) | self._bit)
            with m.If(x.new_span):
                m.d.sync += s.tightened.eq(0)
