"""A QP's measured RTT, and the waits that follow it."""

from typing import Any

from amaranth.hdl import Mux, Signal, signed

from mrc_driver.config import MPR_UNIT
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Fields, assign
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.requestor.record_pool import SENT_BITS
from mrc_rtl.serial import at_least_zero, larger, smaller

FIRST_MARGIN = 2048  # ticks added to the timeout of a QP that follows its RTT, until it has one
_MOST_MARGIN = 1 << 20  # for an RTT that is too long to measure
_LONGEST = 0xFFFF


class RoundTrip:
    """Its registers run beside the steps, so that a SACK takes no longer for being measured."""

    def __init__(self, qp: Qp) -> None:
        self._qp, m, s, options = qp, qp.m, qp.s, qp.options
        self._x = x = Fields(
            "rtt",
            {
                **dict.fromkeys(("sent", "elapsed"), SENT_BITS),
                **dict.fromkeys(("echoed", "basis", "spread", "least"), 16),
                **dict.fromkeys(("cap", "with_eighth", "with_half", "probe_wait"), 17),
                **dict.fromkeys(("known", "reflected", "probe", "noted", "may_widen", "capped"), 1),
                "widened": 21,
                "service": signed(SENT_BITS + 1),
                "gap": signed(21),
                "slack": 16,
            },
        )
        self.sample = Fields("sample", {"valid": 1, "rtt": 16, "sound": 1, "saturated": 1})
        """From the third step after `measure`. A sound one may stand for the base RTT."""
        self.horizon = Signal(SENT_BITS, reset_less=True)
        """Packets sent before this are lost. From the fifth step after `note` or its place."""
        self.tail_wait = Signal(17, reset_less=True)
        """From an event's third step."""
        self.strained = Signal()
        """Queues are or were long, or no data has got through yet: loss may be on all paths."""

        peak, sample, follows = s.rtt_peak[4:], self.sample, options.follow_rtt
        saturated = named(m, x.service[16:].any())
        m.d.sync += assign(
            sample,
            valid=x.known & x.reflected & ~x.service[-1],
            rtt=Mux(saturated, _LONGEST, x.echoed),
            sound=x.service[:16] << 1 < x.elapsed,
            saturated=saturated,
        )
        m.d.sync += assign(
            x,
            service=x.elapsed - x.echoed,
            gap=s.rtt_peak - (x.echoed << 4),
            noted=0,
            may_widen=peak[1:] < s.rtt_latest,
            widened=s.rtt_peak + s.rtt_peak[3:],
            basis=Mux(sample.valid, sample.rtt, peak),
            # The faster a packet was than the slowest of late, the more it may have overtaken.
            spread=at_least_zero(peak - x.basis),
            cap=x.basis + options.reorder,
            # To wait for a far slower path costs more than a resend, if the QP stalls meanwhile.
            capped=follows & (x.probe | (qp.outstanding << 1 >= s.mpr * MPR_UNIT)),
            slack=Mux(x.capped, smaller(x.spread, x.cap), x.spread),
            least=Mux(follows & ~x.probe, larger(options.reorder, x.basis[1:]), options.reorder),
            with_eighth=Mux(follows, peak + peak[3:], 0),
            with_half=peak + peak[1:],
            probe_wait=larger(x.with_half, options.probe_interval),
        )
        m.d.sync += [
            self.horizon.eq(x.sent - x.slack - x.least),
            self.tail_wait.eq(larger(x.with_eighth, options.tail_probe)),
            self.strained.eq((s.pace != 0) | (s.rtt_peak == 0) | (peak[1:] > s.rtt_latest)),
        ]
        self.echoed = x.echoed
        """Ticks since the echoed timestamp, from the step after `take_echo`."""
        self.probe_wait = x.probe_wait
        """The least time between rounds of probes, from an event's third step."""

    def take_echo(self, echo: Any, probe: Any) -> None:
        """A responder that does not reflect timestamps sends 0."""
        qp = self._qp
        qp.m.d.sync += assign(self._x, echoed=qp.now - echo, reflected=echo != 0, probe=probe)

    def measure(self, sent: Any, known: Any) -> None:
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
