"""What a QP sends next: a new packet, a resend or a tail probe."""

from amaranth.hdl import Mux, signed

from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Fields, assign, copy
from mrc_rtl.requestor.parts import Parts
from mrc_rtl.requestor.path_health import News
from mrc_rtl.requestor.plane_choice import PlaneChoice
from mrc_rtl.requestor.qp import Qp, nominal_size
from mrc_rtl.requestor.record_pool import PAGE_BITS, SENT_BITS, Loss
from mrc_rtl.requestor.retransmission_queue import Walk
from mrc_rtl.requestor.scheduler import Scheduler
from mrc_rtl.serial import before, near_before

TAIL_PROBE = 0x8000
"""In a probe_id, beside a 7-bit serial number in bits 14:8. A path probe has its EV below."""


class Sending:
    """A new packet takes 5 cycles: load, SEND, SEND_START, PICK and TRANSMIT."""

    def __init__(self, qp: Qp, parts: Parts, scheduler: Scheduler) -> None:
        self._qp, self._parts, self._scheduler = qp, parts, scheduler
        self._window, self._work, self._queue = parts.window, parts.work, parts.queue
        self._evs, self._packetiser = parts.evs, parts.packetiser
        self._planes = PlaneChoice(qp, parts.balance)
        m, s = qp.m, qp.s
        flags = "overdue new_page last immediate at_edge cramped sooner followed wimm_full passed"
        flags += " resend_allowed open allowed held_back expires_first"
        self._x = x = Fields(
            "send",
            {
                **dict.fromkeys(("last_length", "last_size", "length", "size"), 13),
                "link": len(s.current),
                "headroom": signed(33),
                "spare": signed(33),
                "answered_by": 32,
                "expires": 32,
                **dict.fromkeys(flags.split(), 1),
            },
        )
        # `solicit` sends the newest packet again: all has arrived, but the transport ACK has not.
        self._want = Fields("want", dict.fromkeys(("tail_probe", "solicit", "resend", "new"), 1))
        size = named(m, Mux(x.last, x.last_size, nominal_size(qp.mtu, 0)))
        m.d.sync += assign(
            x,
            length=Mux(x.last, x.last_length, qp.mtu),
            size=size,
            headroom=s.cwnd - s.inflight,
            spare=x.headroom - qp.mtu,
            cramped=(x.spare < size) | (s.cwnd < qp.options.sack_threshold),
            at_edge=parts.window.is_last(s.next_psn),
            resend_allowed=parts.window.allows(parts.queue.psn),
            sooner=~s.timer_armed | before(qp.first_expiry, s.timer_at, 32),
            wimm_full=s.wimm >= qp.options.max_wimm,
            passed=~near_before(s.cack_psn, s.resend_from),
            expires_first=before(x.expires, Mux(x.sooner, qp.first_expiry, s.timer_at), 32),
            answered_by=qp.now + parts.rtt.tail_wait,
            overdue=~before(qp.now, s.answer_by, SENT_BITS),
            # A short message needs no SACK of its own if the next goes right after it.
            followed=qp.io.settings.coalesce & ~s.mid_message & (s.unsent > 1) & ~x.immediate,
        )

    def steps(self) -> None:
        self._decide_steps()
        self._resend_steps()
        self._transmit_steps()

    def _decide_steps(self) -> None:
        qp, m, s, x, planes = self._qp, self._qp.m, self._qp.s, self._x, self._planes
        scheduler, queue, summary, want = (
            self._scheduler,
            self._queue,
            self._work.summary,
            self._want,
        )
        with m.State("SEND"):
            data = qp.running & ~s.tail_due & ~s.solicit_ack
            m.d.sync += assign(
                want,
                tail_probe=qp.running & s.tail_due,
                solicit=qp.running & ~s.tail_due & s.solicit_ack,
                resend=data & s.resend_pending,
                new=data & ~s.resend_pending & (s.unsent != 0) & ~s.held_back,
            )
            m.d.sync += assign(
                x,
                # With no page, nothing is outstanding.
                open=~s.pace_armed
                & ((s.cwnd > s.inflight) & ~s.unanswered | (s.pages == 0) | s.unblocked),
                allowed=self._window.allows(s.next_psn),
                new_page=(s.pages == 0) | (s.next_psn[:PAGE_BITS] == 0),
            )
            self._evs.begin(planes.first(), may_reuse=True)
            m.d.sync += [queue.psn.eq(s.next_psn), self._evs.avoiding.eq(0)]
            m.next = "SEND_START"
        with m.State("SEND_START"):
            starts_wimm = summary.immediate & ~s.mid_message
            self._evs.gather()
            m.d.sync += copy(x, summary, ("last_length", "last_size"))
            m.d.sync += assign(
                x,
                last=s.next_psn == summary.last_psn,
                immediate=starts_wimm,
                held_back=want.new & (summary.faulty | starts_wimm & x.wimm_full),
                link=self._work.link,
            )
            may_send = (
                want.tail_probe | want.solicit | x.open & (want.resend | want.new & x.allowed)
            )
            with m.If(~may_send):
                m.d.comb += scheduler.sleep.eq(1)
                m.d.sync += assign(s, queued_send=0, held_back=0)
                qp.nothing_to_do()
            with m.Elif(scheduler.over | want.new & x.new_page & ~queue.pool.may_grow):
                m.d.comb += scheduler.give_way.eq(1)
                qp.nothing_to_do()
            with m.Elif(~planes.settled):
                planes.offer_any()
                m.next = "SEND_CHOOSE"
            with m.Elif(~planes.any_lane):
                m.d.comb += scheduler.no_lane.eq(1)
                qp.nothing_to_do()
            with m.Else():
                m.d.comb += scheduler.sent.eq(1)
                may_run_dry = queue.pool.scarce & s.next_psn[:PAGE_BITS].all()
                m.d.sync += qp.yielded.eq(scheduler.last | may_run_dry)
                m.next = "PICK"
                with m.If(want.resend):
                    m.next = "RESEND"
        with m.State("SEND_CHOOSE"):
            planes.choose()
            m.next = "SEND_ROW"
        with m.State("SEND_ROW"):
            self._evs.begin(qp.plane, may_reuse=True)
            m.next = "SEND_START"

    def _resend_steps(self) -> None:
        qp, m, s, x, parts = self._qp, self._qp.m, self._qp.s, self._x, self._parts
        queue, record, evs = self._queue, self._queue.record, self._evs
        planes, balance = self._planes, parts.balance
        fast = named(m, record.loss.matches(Loss.INFERRED, Loss.EXCUSED))
        with m.State("RESEND"):
            queue.walk(Walk.RESEND, Mux(x.passed, qp.oldest, s.resend_from))
        with m.State("RESEND_END"):
            queue.emptied()
            qp.finish()
        with m.State("RESEND_FOUND"):
            planes.leave_out(evs.plane_of(record.ev))
            m.d.sync += qp.plane.eq(evs.plane_of(record.ev))
            resends = record.resends + (record.resends != 31)
            m.d.sync += [record.resends.eq(resends), evs.avoid.eq(record.ev), evs.avoiding.eq(1)]
            m.d.sync += queue.resends.eq(Mux((record.loss == Loss.NACKED) | fast, 0, resends))
            m.next = "RESEND_OFFER"
        with m.State("RESEND_OFFER"):
            planes.offer_others()
            m.next = "RESEND_PLANE"
        with m.State("RESEND_PLANE"):
            planes.choose()
            m.next = "RESEND_PICK"
            with m.If((planes.offered == 0) | ~x.resend_allowed):
                qp.nothing_to_do()
            # Judged only now, so that a packet which was merely late costs no path.
            with m.Elif(record.loss != Loss.NACKED):
                m.d.comb += assign(balance.news, strike=1, queue_long=balance.congested)
                # Only if other packets got through meanwhile, and met no full queue.
                with m.If(
                    (record.loss == Loss.INFERRED) & ~parts.rtt.strained & ~balance.congested
                ):
                    parts.health.tell(record.ev, News.LOST)
        with m.State("RESEND_PICK"):
            with m.If((record.loss != Loss.NACKED) & s.silent.any()):
                qp.plan_round()
            m.next = "RESEND_TIME"
        with m.State("RESEND_TIME"):
            # By default a fast resend does not restart the timer, but gets time to be answered.
            extended = Mux(before(record.expires, x.answered_by, 32), x.answered_by, record.expires)
            keeps_timer = fast & ~qp.io.settings.restart_timer
            m.d.sync += x.expires.eq(Mux(keeps_timer, extended, qp.now + queue.wait))
            evs.begin(qp.plane, may_reuse=False)
            m.next = "PICK_GATHER"

    def _arm_timer(self) -> None:
        qp, m, s = self._qp, self._qp.m, self._qp.s
        self._planes.used()
        m.d.sync += [qp.chose.eq(1), s.timer_armed.eq(1)]
        with m.If(self._x.sooner):
            m.d.sync += s.timer_at.eq(qp.first_expiry)

    def _transmit_steps(self) -> None:
        qp, m, s, x, ev = self._qp, self._qp.m, self._qp.s, self._x, self._evs.ev
        want = self._want
        self._evs.pick_steps()
        with m.State("PICK"):
            # Known too late for the scheduler, which hears of it at the QP's next offer.
            with m.If(x.held_back):
                m.d.sync += s.held_back.eq(1)
                qp.nothing_to_do()
            with m.Else():
                self._evs.pick()
        with m.State("NO_EV"):
            self._arm_timer()
            qp.finish()
        with m.State("TRANSMIT"), m.If(self._evs.accept()):
            self._arm_timer()
            qp.finish()
            with m.If(want.tail_probe):
                serial = (s.tail_serial + 1)[:7]
                m.d.sync += assign(s, tail_due=0, tail_serial=serial, tail_sent=qp.now)
                self._packetiser.probe(ev, qp.plane, TAIL_PROBE | serial << 8)
            with m.Else():
                self._wrote()
            with m.If(want.new):
                self._first_transmission()
            with m.If(want.resend):
                self._resend()
            with m.If(want.solicit):
                m.d.sync += s.solicit_ack.eq(0)
                self._packetiser.write(
                    ev, s.newest, s.next_psn - 1, s.newest_length, ack_req=1, rtx=True
                )

    def _wrote(self) -> None:
        """The first write since the last response starts the wait for the next."""
        qp, m, s, x = self._qp, self._qp.m, self._qp.s, self._x
        m.d.sync += assign(s, sent_at=qp.now, unblocked=0, unheard=1)
        m.d.sync += assign(s, tail_armed=1, tail_at=x.answered_by)
        with m.If(~s.unheard):
            m.d.sync += s.answer_by.eq(x.answered_by)
        with m.Elif(x.overdue):
            m.d.sync += s.unanswered.eq(1)
        self._parts.pacing.wrote()

    def _first_transmission(self) -> None:
        qp, m, s, x, pool = self._qp, self._qp.m, self._qp.s, self._x, self._queue.pool
        m.d.comb += assign(pool, write_record=1, allocate=x.new_page, first_time=1)
        m.d.comb += self._parts.balance.news.sent.eq(1)
        with m.If(x.new_page):
            m.d.sync += s.open_page.eq(pool.free_page)
        m.d.comb += assign(
            pool.new_record, slot=s.current, length=x.length, size=x.size, ev=self._evs.ev
        )
        m.d.comb += assign(pool.new_record, sent=qp.now, expires=qp.first_expiry, resends=0)
        with m.If(s.pages == 0):
            m.d.sync += s.first_page.eq(s.next_psn[PAGE_BITS:])
        m.d.sync += assign(
            s,
            pages=s.pages + x.new_page,
            next_psn=s.next_psn + 1,
            inflight=s.inflight + x.size,
            newest=s.current,
            newest_length=x.length,
            wimm=s.wimm + x.immediate,
            mid_message=~x.last,
        )
        with m.If(x.last):
            m.d.sync += assign(s, current=x.link, sent=s.sent + 1, unsent=s.unsent - 1)
            self._work.wake_fetch()
        # Whenever the QP may now go idle, a SACK is asked for.
        ack_req = x.last & ~x.followed | qp.yielded | x.at_edge | x.cramped
        self._packetiser.write(
            self._evs.ev, s.current, s.next_psn, x.length, ack_req=ack_req, rtx=False
        )

    def _resend(self) -> None:
        qp, m, s, x, queue = self._qp, self._qp.m, self._qp.s, self._x, self._queue
        record, ev = queue.record, self._evs.ev
        queue.resent()
        m.d.comb += queue.pool.write_record.eq(1)
        m.d.comb += assign(queue.pool.new_record, ev=ev, sent=qp.now, expires=x.expires)
        with m.If(x.expires_first):
            m.d.sync += s.timer_at.eq(x.expires)
        self._packetiser.write(ev, record.slot, queue.psn, record.length, ack_req=1, rtx=True)
