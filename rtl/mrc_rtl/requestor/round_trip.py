"""A QP's measured RTT, and the waits that follow it."""

from amaranth.hdl import Mux, Signal, Value, ValueLike, signed

from mrc_driver.config import MPR_UNIT
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Declared, assign, field
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.requestor.record_pool import SENT_BITS
from mrc_rtl.serial import at_least_zero, larger, smaller

FIRST_MARGIN = 2048  # ticks added to the timeout of a QP that follows its RTT, until it has one
_MOST_MARGIN = 1 << 20  # for an RTT that is too long to measure
_LONGEST = 0xFFFF


class Sample(Declared):
    """8.4: the RTT that a response shows."""

    valid = field()
    rtt = field(16)
    sound = field()  # it may stand for the base RTT
    saturated = field()


class Working(Declared):
    """On the way from a response to a sample, and from that to the waits."""

    echoed = field(16)  # ticks since the echoed timestamp
    reflected = field()  # the responder echoes one at all
    probe = field()  # the response is to a probe
    known = field()  # when its cause was sent
    sent = field(SENT_BITS)
    elapsed = field(SENT_BITS)  # since then
    service = field(signed(SENT_BITS + 1))  # 7.5.5.8: what the responder has added to the echo
    gap = field(signed(21))  # from the sample up to the peak
    noted = field()  # the step before took a sample
    may_widen = field()  # the peak is under twice the latest RTT
    widened = field(21)  # by an eighth
    basis = field(16)  # the sample, or the peak if there is none
    spread = field(16)
    cap = field(17)  # on the spread
    capped = field()
    slack = field(16)  # the reordering that is allowed for the spread
    least = field(16)  # and that which is allowed anyway
    with_eighth = field(17)  # the peak, and so much more
    with_half = field(17)
    probe_wait = field(17)


class RoundTrip:
    """Its registers run beside the steps, so that a SACK takes no longer for being measured."""

    def __init__(self, qp: Qp) -> None:
        self._qp, m, s, options = qp, qp.m, qp.s, qp.options
        self._x = x = Working("rtt", qp.whole)
        self.sample = Sample("sample", qp.whole)
        """From the third step after `measure`."""
        self.horizon = Signal(SENT_BITS, reset_less=True)
        """7.4.5: packets sent before this are lost. From the fifth step after `note`."""
        self.tail_wait = Signal(17, reset_less=True)
        """From an event's third step."""
        self.strained = Signal()
        """Queues are or were long, or no data has got through yet: loss may be on all paths."""

        peak, sample, follows = s.rtt_peak[4:], self.sample, options.follow_rtt
        saturated = named(m, x.service[16:].any())
        m.d.sync += x.noted.eq(0)
        qp.follow(x.service, x.elapsed - x.echoed)
        qp.follow(sample.valid, x.known & x.reflected & ~x.service[-1])
        qp.follow(sample.rtt, Mux(saturated, _LONGEST, x.echoed))
        qp.follow(sample.sound, x.service[:16] << 1 < x.elapsed)
        qp.follow(sample.saturated, saturated)
        qp.follow(x.gap, s.rtt_peak - (x.echoed << 4))
        qp.follow(x.may_widen, peak[1:] < s.rtt_latest)
        qp.follow(x.widened, s.rtt_peak + s.rtt_peak[3:])
        qp.follow(x.basis, Mux(sample.valid, sample.rtt, peak))
        # The faster a packet was than the slowest of late, the more it may have overtaken.
        qp.follow(x.spread, at_least_zero(peak - x.basis))
        qp.follow(x.cap, x.basis + options.reorder)
        # To wait for a far slower path costs more than a resend, if the QP stalls meanwhile.
        qp.follow(x.capped, follows & (x.probe | (qp.outstanding << 1 >= s.mpr * MPR_UNIT)))
        qp.follow(x.slack, Mux(x.capped, smaller(x.spread, x.cap), x.spread))
        least = Mux(follows & ~x.probe, larger(options.reorder, x.basis[1:]), options.reorder)
        qp.follow(x.least, least)
        qp.follow(self.horizon, x.sent - x.slack - x.least)
        qp.follow(x.with_eighth, Mux(follows, peak + peak[3:], 0))
        qp.follow(self.tail_wait, larger(x.with_eighth, options.tail_probe))
        qp.follow(x.with_half, peak + peak[1:])
        qp.follow(x.probe_wait, larger(x.with_half, options.probe_interval))
        qp.follow(self.strained, (s.pace != 0) | (s.rtt_peak == 0) | (peak[1:] > s.rtt_latest))
        self.echoed = x.echoed
        """Ticks since the echoed timestamp, from the step after `take_echo`."""
        self.probe_wait = x.probe_wait
        """The least time between rounds of probes, from an event's third step."""

    def rely_on_sample(self) -> None:
        self._qp.rely_on(self._x.service, *self.sample.signals.values())

    def rely_on_horizon(self) -> None:
        x = self._x
        self._qp.rely_on(x.basis, x.spread, x.cap, x.capped, x.slack, x.least, self.horizon)

    def take_echo(self, echo: Value, probe: Value) -> None:
        """A responder that does not reflect timestamps sends 0."""
        qp = self._qp
        qp.m.d.sync += assign(self._x, echoed=qp.now - echo, reflected=echo != 0, probe=probe)

    def measure(self, sent: Value, known: ValueLike) -> None:
        """The echo must lie between `sent` and now, as a responder may add its service time."""
        qp = self._qp
        qp.m.d.sync += assign(self._x, sent=sent, elapsed=qp.now - sent, known=known)

    def note(self) -> None:
        """Take a valid `sample`. At least one step must follow."""
        m, s, x, sample = self._qp.m, self._qp.s, self._x, self.sample
        rises = x.gap[-1] | sample.saturated
        m.d.sync += s.rtt_peak.eq(Mux(rises, sample.rtt << 4, s.rtt_peak - x.gap[5:]))
        m.d.sync += [s.rtt_latest.eq(sample.rtt), x.noted.eq(1)]

    def overtaken(self) -> None:
        """A SACK brought no news: it was overtaken, or a late packet was resent for nothing.

        Such packets give no sample, so the peak would never learn of their path.
        """
        m, s, x = self._qp.m, self._qp.s, self._x
        with m.If(x.may_widen):
            m.d.sync += s.rtt_peak.eq(Mux(x.widened[4:] >= _LONGEST, _LONGEST << 4, x.widened))

    def timed_out(self) -> None:
        """The oldest packet did. Once resent it gives no sample, so the next must wait longer."""
        m, s = self._qp.m, self._qp.s
        with m.If((s.rtt_peak == 0) & (s.margin < _MOST_MARGIN)):
            m.d.sync += s.margin.eq(s.margin << 1)

    def after_steps(self) -> None:
        m, s = self._qp.m, self._qp.s
        with m.If(self._x.noted):
            m.d.sync += s.margin.eq(Mux(s.rtt_latest.all(), _MOST_MARGIN, s.rtt_peak[4:] << 1))
