"""A new congestion window. Below one packet, the QP sends one in several round trips."""

from amaranth.hdl import Cat, Mux, Signal, Value

from mrc_driver.trace import RequestorEvent as Event
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import assign
from mrc_rtl.lib.divider import Divider
from mrc_rtl.lib.steps import wait
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.requestor.steps import Step
from mrc_rtl.serial import saturate


class Pacing:
    """A window below one packet takes 39 cycles, for its division; any other takes 2."""

    def __init__(self, qp: Qp) -> None:
        self._qp, m, s = qp, qp.m, qp.s
        m.submodules.pace_divider = self._divider = Divider()
        self._until = Signal(32, name="paced_until", reset_less=True)
        self.paced = Signal()
        self._wait = Signal(25, name="pace_wait", reset_less=True)
        origin = named(m, Mux(qp.event == Event.WINDOW, s.sent_at, qp.now))
        dice = named(m, s.random[3:] + origin[:5], 5)
        # Half the interval to one and a half, so that a crowd falls out of step.
        qp.follow(self._wait, s.pace[1:] + (s.pace & dice.replicate(5)))
        qp.follow(self._until, origin + self._wait)
        qp.follow(self.paced, s.pace != 0)

    def wrote(self) -> None:
        m, s = self._qp.m, self._qp.s
        self._hold()
        # The clock alone could fall into a short cycle with the waits that it draws. The MAC
        # address picks the sequence, or senders that start together would stay together.
        mac = self._qp.io.settings.mac
        step = Cat(1, mac[:7] ^ mac[7:14] ^ mac[14:21])
        with m.If(self.paced):
            m.d.sync += s.random.eq((s.random << 2) + s.random + step)

    def _hold(self) -> None:
        """Count from the last write."""
        qp = self._qp
        qp.rely_on(self.paced)
        with qp.m.If(self.paced):
            qp.rely_on(self._wait, self._until)
        qp.m.d.sync += assign(qp.s, pace_armed=self.paced, pace_at=self._until)

    def steps(self, cwnd: Value) -> None:
        qp, m, s, divider = self._qp, self._qp.m, self._qp.s, self._divider
        rtt = Signal(16, name="pace_rtt", reset_less=True)
        m.d.comb += assign(
            divider, dividend=rtt << qp.log_mtu << 8, divisor=cwnd[:12] | (cwnd[:12] == 0)
        )
        with m.State(Step.WINDOW):
            m.d.sync += rtt.eq(Mux(s.rtt_latest != 0, s.rtt_latest, qp.options.tail_probe))
            with m.If(qp.running):
                m.d.sync += s.cwnd.eq(cwnd)
                m.d.comb += qp.wake.send.eq((s.unsent != 0) | s.resend_pending)
            with m.If(qp.running & (cwnd[12:] == 0) & (cwnd[8:12] >> qp.log_mtu == 0)):
                m.next = Step.PACE_START
            with m.Else():
                m.d.sync += assign(s, pace=0, pace_armed=0)
                qp.finish()
        with m.State(Step.PACE_START):
            m.d.comb += divider.start.eq(1)
            m.next = Step.PACE_DIVIDE
        with m.State(Step.PACE_DIVIDE), m.If(~divider.busy):
            m.d.sync += s.pace.eq(saturate(divider.quotient, len(s.pace)))
            m.next = Step.PACE_WAIT
        wait(m, Step.PACE_WAIT, Step.PACE_UNTIL, Step.PACE_HOLD)
        with m.State(Step.PACE_HOLD):
            # With nothing unacknowledged the last write may be too long ago for the clock to tell.
            with m.If(qp.any_unacked | ~self.paced):
                self._hold()
            qp.finish()
