"""Which packet a QP sends again, on which plane, and when it will time out."""

from amaranth.hdl import Mux, Signal

from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Declared, assign, field
from mrc_rtl.requestor.parts import Parts
from mrc_rtl.requestor.path_health import News
from mrc_rtl.requestor.plane_choice import PlaneChoice
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.requestor.record_pool import Loss
from mrc_rtl.requestor.retransmission_queue import Walk
from mrc_rtl.requestor.steps import Step
from mrc_rtl.serial import before, near_before


class Resend(Declared):
    passed = field()  # cack_psn has passed resend_from
    allowed = field()  # 7.5.4: it is inside the MPR window, which may have shrunk
    expires = field(32)
    expires_first = field()  # before the QP's timer


class Resending:
    """`sooner` and `answered_by` are as for a new packet sent now."""

    def __init__(
        self, qp: Qp, parts: Parts, planes: PlaneChoice, sooner: Signal, answered_by: Signal
    ) -> None:
        self._qp, self._parts, self._planes, self._answered_by = qp, parts, planes, answered_by
        self._x = x = Resend("resend", qp.whole)
        timer_at = Mux(sooner, qp.first_expiry, qp.s.timer_at)
        qp.follow(x.passed, ~near_before(qp.s.cack_psn, qp.s.resend_from))
        qp.follow(x.allowed, parts.window.allows(parts.queue.psn))
        qp.follow(x.expires_first, before(x.expires, timer_at, 32))

    def steps(self) -> None:
        qp, m, s, x, parts = self._qp, self._qp.m, self._qp.s, self._x, self._parts
        queue, record, evs = parts.queue, parts.queue.record, parts.evs
        planes, balance = self._planes, parts.balance
        fast = named(m, record.loss.matches(Loss.INFERRED, Loss.EXCUSED))
        with m.State(Step.RESEND):
            qp.rely_on(x.passed, qp.oldest)
            queue.walk(Walk.RESEND, Mux(x.passed, qp.oldest, s.resend_from))
        with m.State(Step.RESEND_END):
            queue.emptied()  # 7.4.4: what has arrived meanwhile is not resent
            qp.finish()
        with m.State(Step.RESEND_FOUND):
            planes.leave_out(evs.plane_of(record.ev))
            m.d.sync += qp.plane.eq(evs.plane_of(record.ev))
            resends = record.resends + (record.resends != 31)
            # 7.4.4: a resend should not take the same EV, and after a NACK its timer starts anew.
            m.d.sync += [record.resends.eq(resends), evs.avoid.eq(record.ev), evs.avoiding.eq(1)]
            m.d.sync += queue.resends.eq(Mux((record.loss == Loss.NACKED) | fast, 0, resends))
            m.next = Step.RESEND_OFFER
        with m.State(Step.RESEND_OFFER):
            planes.offer_others()
            m.next = Step.RESEND_PLANE
        with m.State(Step.RESEND_PLANE):
            qp.rely_on(x.allowed)
            planes.choose()
            m.next = Step.RESEND_PICK
            with m.If((planes.offered == 0) | ~x.allowed):
                qp.nothing_to_do()
            # Judged only now, so that a packet which was merely late costs no path.
            with m.Elif(record.loss != Loss.NACKED):
                m.d.comb += assign(balance.news, strike=1, queue_long=balance.congested)
                # Only if other packets got through meanwhile, and met no full queue.
                with m.If(
                    (record.loss == Loss.INFERRED) & ~parts.rtt.strained & ~balance.congested
                ):
                    parts.health.tell(record.ev, News.LOST)
        with m.State(Step.RESEND_PICK):
            with m.If((record.loss != Loss.NACKED) & s.silent.any()):
                qp.plan_round()
            m.next = Step.RESEND_TIME
        with m.State(Step.RESEND_TIME):
            queue.rely_on_wait()
            # By default a fast resend does not restart the timer, but gets time to be answered.
            answered_by = self._answered_by
            extended = Mux(before(record.expires, answered_by, 32), answered_by, record.expires)
            keeps_timer = fast & ~qp.io.settings.restart_timer
            m.d.sync += x.expires.eq(Mux(keeps_timer, extended, qp.now + queue.wait))
            evs.begin(qp.plane, may_reuse=False)
            m.next = Step.PICK_WAIT

    def transmit(self) -> None:
        """In TRANSMIT. 7.4.4: a resend has rtx set."""
        qp, m, x, queue = self._qp, self._qp.m, self._x, self._parts.queue
        record, ev = queue.record, self._parts.evs.picked
        qp.rely_on(x.expires_first)
        queue.resent()
        m.d.comb += queue.pool.write_record.eq(1)
        m.d.comb += assign(queue.pool.new_record, ev=ev, sent=qp.now, expires=x.expires)
        with m.If(x.expires_first):
            m.d.sync += qp.s.timer_at.eq(x.expires)
        self._parts.packetiser.write(ev, record.slot, queue.psn, record.length, ack_req=1, rtx=True)
