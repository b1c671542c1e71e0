"""What a QP makes of a SACK."""

from amaranth.hdl import Cat, Const, Mux, Signal

from mrc_driver.config import PAGE
from mrc_rtl.congestion.slot import Cause
from mrc_rtl.descriptors import ALWAYS_SKIP, SKIP_ONCE
from mrc_rtl.lib.bits import named, select
from mrc_rtl.lib.block import Declared, assign, field
from mrc_rtl.requestor.parts import Parts
from mrc_rtl.requestor.path_health import News
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.requestor.record_pool import PAGE_BITS
from mrc_rtl.requestor.reply import Reply
from mrc_rtl.requestor.sending import TAIL_PROBE
from mrc_rtl.requestor.steps import Step
from mrc_rtl.serial import at_least_zero, saturate


class Sack(Declared):
    shift = field(PAGE_BITS)  # where its bitmap starts in a page
    bits = field(PAGE)  # the PSNs that it reports in the next page to be marked
    laggard = field()  # it came on a plane whose delay is its own
    full_size = field()  # its cause had a whole MTU
    certain = field()  # 8.4: which transmission caused it
    scans = field()  # it tells when a packet was sent that arrived, so losses can be inferred
    tells = field()  # it changes an EV's state


class Sacks:
    """A SACK takes 16 cycles, and more if it shows losses, marks an EV or frees several pages.

    The record pool answers three steps late. So it is given six PSNs in a row: the cause's, three
    for the bitmap, one of the oldest page, and the one at which the scan starts.
    """

    def __init__(self, qp: Qp, parts: Parts, reply: Reply) -> None:
        self._qp, self._parts, self._reply = qp, parts, reply
        self._queue, self._rtt, self._sack = parts.queue, parts.rtt, reply.bth.ext.sack
        self._x, self._marked = Sack("sack", qp.whole), self._sack.m == SKIP_ONCE
        self._page = Signal(3, name="sack_page")
        padded = Cat(Const(0, PAGE), self._sack.sack_bitmap, Const(0, PAGE))
        pair = named(qp.m, select(self._page, [padded[n * PAGE :][: 2 * PAGE] for n in range(3)]))
        # The long shifts come first, so that each stage is narrower than the one before.
        down = ~self._x.shift
        coarse = named(
            qp.m, select(1 << down[3:], [pair[1 + 8 * n :][: PAGE + 7] for n in range(4)])
        )
        middle = named(
            qp.m, select(1 << down[1:3], [coarse[2 * n :][: PAGE + 1] for n in range(4)])
        )
        self._shifted = Mux(down[0], middle[1:], middle[:PAGE])

    def locate(self) -> None:
        """In the event's first step. 7.5.5.5: the bitmap starts at cack_psn + sack_offset."""
        self._qp.m.d.sync += self._queue.psn.eq(self._sack.cack_psn + self._sack.sack_offset)

    def begin(self) -> None:
        """In its second."""
        m, x, psn = self._qp.m, self._x, self._queue.psn
        m.d.sync += [x.shift.eq(psn[:PAGE_BITS]), psn.eq(psn + PAGE)]
        m.next = Step.SACK

    def steps(self) -> None:
        self._cause_steps()
        self._bitmap_steps()
        self._end_step()

    def _cause_steps(self) -> None:
        qp, m, s, x, queue = self._qp, self._qp.m, self._qp.s, self._x, self._queue
        reply, standing, sack = self._reply, self._reply.standing, self._sack
        with m.State(Step.SACK):
            m.d.sync += queue.psn.eq(queue.psn + PAGE)
            m.d.sync += x.bits.eq(1 << reply.taken.cause[:PAGE_BITS])
            with m.If(standing.stale):
                reply.ignore()
            with m.Else():
                m.d.comb += qp.counts.rx_sacks.eq(1)
                m.d.comb += qp.wake.send.eq((s.unsent != 0) | s.resend_pending)
                qp.answered()
                m.d.comb += self._parts.balance.news.heard.eq(1)
                # 7.5.4: software should hear of an mpr of 0.
                m.d.comb += qp.counts.rx_mpr_zero.eq(qp.options.dynamic_mpr & (sack.mpr == 0))
                with m.If(standing.newly > 0):  # 8.4
                    inflight = s.inflight - (standing.newly << 8)
                    m.d.sync += assign(s, rcvd_bytes=sack.rcvd_bytes, inflight=inflight)
                m.next = Step.SACK_CAUSE
        with m.State(Step.SACK_CAUSE):
            queue.load(reply.taken.cause)  # 7.5.2.2
            queue.look_at_first_page()
            with m.If(standing.cause_known & ~sack.pr):
                queue.mark_arrived(x.bits)
            self._cut_page(0)
            m.d.sync += assign(
                qp.begin_feedback(Cause.SACK),
                inflight=reply.inflight(),
                acked=saturate(at_least_zero(standing.newly) << 8, 24),
                ecn=self._marked,
                penalty=sack.rcv_cwnd_pen,
                restore=sack.restore_cwnd,
            )
            with m.If(standing.outstanding):
                self._parts.window.advance(reply.taken.psn)
                # 7.5.4: a new mpr counts only if it was negotiated and cack_psn advances.
                with m.If(qp.options.dynamic_mpr & (sack.mpr != 0)):
                    self._parts.window.set_mpr(sack.mpr)
            m.next = Step.SACK_0

    def _cut_page(self, n: int) -> None:
        """The bitmap's share of its page `n`."""
        m = self._qp.m
        m.d.comb += self._page[n].eq(1)
        m.d.sync += self._x.bits.eq(self._shifted)

    def _mark_page(self, n: int, then: Step) -> None:
        self._queue.mark_arrived(self._x.bits)
        if n < 2:
            self._cut_page(n + 1)
        self._qp.m.next = then

    def _bitmap_steps(self) -> None:
        qp, m, s, x, cause = self._qp, self._qp.m, self._qp.s, self._x, self._queue.record
        standing, sack, rtx = self._reply.standing, self._sack, self._reply.bth.rtx
        balance, probe_id = self._parts.balance, sack.ack_psn_offset.as_unsigned()
        with m.State(Step.SACK_0):
            self._mark_page(0, then=Step.SACK_1)
            m.d.sync += self._queue.psn.eq(s.scan_psn)
            m.d.sync += assign(
                x,
                laggard=balance.laggard,
                full_size=standing.cause_known & (cause.size > qp.mtu),
                # Certain only if there was one transmission, or two and this is of the second.
                certain=standing.cause_known & ~sack.pr & (cause.resends == rtx),
            )
            same_kind = standing.cause_known & (rtx == (cause.resends != 0))
            self._rtt.measure(
                Mux(sack.pr, s.tail_sent, cause.sent),
                Mux(sack.pr, standing.our_tail_probe, same_kind),
            )
            long, short = self._marked & ~sack.pr, ~self._marked & ~sack.pr
            m.d.comb += assign(balance.news, queue_long=long, queue_short=short)
        with m.State(Step.SACK_1):
            self._mark_page(1, then=Step.SACK_2)
            # 9.3.1: "always skip" leaves a probe unanswered, so the next round counts it as lost.
            of_round = ~(probe_id & TAIL_PROBE).any() & (probe_id[8:15] == s.round_serial)
            answers = sack.pr & of_round & (sack.m != ALWAYS_SKIP)
            m.d.sync += assign(
                x,
                scans=x.certain | sack.pr & standing.our_tail_probe,
                tells=answers | x.certain & (self._marked | (sack.m == ALWAYS_SKIP)),
            )
            with m.If(x.certain & (sack.m == 0)):
                self._parts.evs.came_through(cause.ev)
        with m.State(Step.SACK_2):
            self._mark_page(2, then=Step.SACK_END)

    def _end_step(self) -> None:
        qp, m, x, queue, sack = self._qp, self._qp.m, self._x, self._queue, self._sack
        with m.State(Step.SACK_END):
            # A probe is small and may be on a bad path, so its RTT says nothing of the data's.
            sample = self._rtt.sample
            self._rtt.rely_on_sample()
            with m.If(sample.valid & ~sack.pr):
                self._rtt.note()
            with m.If(~self._reply.standing.cause_known & (qp.feedback.acked == 0) & ~sack.pr):
                self._rtt.overtaken()
            m.d.sync += assign(
                qp.feedback,
                rtt=sample.rtt,
                rtt_valid=sample.valid & ~sack.pr & ~x.laggard,
                short=~(x.full_size & sample.valid & sample.sound),
            )
            queue.release_and_scan(x.scans)
            # 9.3.1: m = 1 puts the EV in SKIP, and m = 2 makes it ASSUMED_BAD.
            with m.If(x.tells):
                of_probe = Mux(self._marked, News.ANSWERED_MARKED, News.ANSWERED)
                of_write = Mux(self._marked, News.MARKED, News.LOST)
                ev = Mux(sack.pr, sack.ack_psn_offset.as_unsigned(), queue.record.ev)
                self._parts.health.tell(ev, Mux(sack.pr, of_probe, of_write))
