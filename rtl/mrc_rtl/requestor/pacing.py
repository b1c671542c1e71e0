"""A new congestion window. Below one packet, the QP sends one in several round trips."""

from typing import Any

from amaranth.hdl import Cat, Mux, Signal

from mrc_driver.trace import RequestorEvent as Event
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import assign
from mrc_rtl.lib.divider import Divider
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.serial import saturate


class Pacing:
    """A window below one packet takes 39 cycles, for its division; any other takes 2."""

    def __init__(self, qp: Qp) -> None:
        self._qp, m, s = qp, qp.m, qp.s
        m.submodules.pace_divider = self._divider = Divider()
        self._until = Signal(32, name="paced_until", reset_less=True)
        self._paced = Signal()
        wait = Signal(25, name="pace_wait", reset_less=True)
        origin = named(m, Mux(qp.event == Event.WINDOW, s.sent_at, qp.now))
        dice = named(m, s.random[3:] + origin[:5], 5)
        # Half the interval to one and a half, so that a crowd falls out of step.
        m.d.sync += wait.eq(s.pace[1:] + (s.pace & dice.replicate(5)))
        m.d.sync += [self._until.eq(origin + wait), self._paced.eq(s.pace != 0)]

    def wrote(self) -> None:
        m, s = self._qp.m, self._qp.s
        self._hold()
        # The clock alone could fall into a short cycle with the waits that it draws. The MAC
        # address picks the sequence, or senders that start together would stay together.
        mac = self._qp.io.settings.mac
        step = Cat(1, mac[:7] ^ mac[7:14] ^ mac[14:21])
        with m.If(self._paced):
            m.d.sync += s.random.eq((s.random << 2) + s.random + step)

    def _hold(self) -> None:
        """From the third step of an event, or after the pace changed: count from the last write."""
        self._qp.m.d.sync += assign(self._qp.s, pace_armed=self._paced, pace_at=self._until)

    def steps(self, cwnd: Any) -> None:
        qp, m, s, divider = self._qp, self._qp.m, self._qp.s, self._divider
        rtt = Signal(16, name="pace_rtt", reset_less=True)
        m.d.comb += assign(
            divider, dividend=rtt << qp.log_mtu << 8, divisor=cwnd[:12] | (cwnd[:12] == 0)
        )
        with m.State("WINDOW"):
            m.d.sync += rtt.eq(Mux(s.rtt_latest != 0, s.rtt_latest, qp.options.tail_probe))
            with m.If(qp.running):
                m.d.sync += s.cwnd.eq(cwnd)
                m.d.comb += qp.wake.send.eq((s.unsent != 0) | s.resend_pending)
            with m.If(qp.running & (cwnd[12:] == 0) & (cwnd[8:12] >> qp.log_mtu == 0)):
                m.next = "PACE_START"
            with m.Else():
                m.d.sync += assign(s, pace=0, pace_armed=0)
                qp.finish()
        with m.State("PACE_START"):
            m.d.comb += divider.start.eq(1)
            m.next = "PACE_DIVIDE"
        with m.State("PACE_DIVIDE"), m.If(~divider.busy):
            m.d.sync += s.pace.eq(saturate(divider.quotient, len(s.pace)))
            m.next = "PACE_WAIT"
        with m.State("PACE_WAIT"):
            m.next = "PACE_UNTIL"
        with m.State("PACE_UNTIL"):
            m.next = "PACE_HOLD"
        with m.State("PACE_HOLD"):
            # With nothing unacknowledged the last write may be too long ago for the clock to tell.
            with m.If(qp.any_unacked | ~self._paced):
                self._hold()
            qp.finish()
