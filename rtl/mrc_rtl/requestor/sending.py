"""What a QP sends next: a new packet, a resend or a tail probe."""

from amaranth.hdl import Mux, signed

from mrc_driver.trace import RequestorEvent as Event
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Declared, assign, copy, field
from mrc_rtl.lib.contracts import expect
from mrc_rtl.requestor.parts import Parts
from mrc_rtl.requestor.plane_choice import PlaneChoice
from mrc_rtl.requestor.qp import Qp, nominal_size
from mrc_rtl.requestor.record_pool import PAGE_BITS, SENT_BITS
from mrc_rtl.requestor.resending import Resending
from mrc_rtl.requestor.scheduler import Scheduler
from mrc_rtl.requestor.state import slots
from mrc_rtl.requestor.steps import Step
from mrc_rtl.serial import before

TAIL_PROBE = 0x8000
"""In a probe_id, beside a 7-bit serial number in bits 14:8. A path probe has its EV below."""


class Want(Declared):
    """What the event is to send. At most one is set."""

    tail_probe = field()
    solicit = field()  # the newest packet again: all has arrived, but the transport ACK has not
    resend = field()
    new = field()


class Next(Declared):
    """The QP's next new packet."""

    open = field()  # 8.3.1: cwnd > inflight, or an exception to that holds
    allowed = field()  # 7.4.4: it is inside the MPR window
    new_page = field()  # its record needs a page
    held_back = field()  # its request is faulty, or (6.3.3) the peer has no room for an immediate
    wimm_full = field()
    immediate = field()  # it starts a Write with Immediate
    last = field()  # of its message
    last_length = field(13)
    last_size = field(13)
    link = field(slots)  # the request after its own
    length = field(13)
    size = field(13)  # nominal
    limit = field(signed(25))  # cwnd, less one MTU
    spare = field(signed(33))  # and less what is in flight
    cramped = field()  # after it, cwnd has no room for a full packet or for a SACK's worth
    at_edge = field()  # it is the last that the MPR window allows
    followed = field()  # a short message, with the next right behind it
    sooner = field()  # it would time out before the timer is due
    answered_by = field(32)
    overdue = field()  # the answer to an earlier write is
    clear_ahead = field()  # the packet before it left no reason to hold it


class Sending:
    """A new packet takes 6 cycles: load, SEND, SEND_START, PICK_GATHER, PICK and TRANSMIT.

    Where there are several banks and planes, one that follows another of its QP takes 3: SEND_ON,
    PICK and TRANSMIT. Its plane was chosen, and its row read, beside the packet before.
    """

    def __init__(self, qp: Qp, parts: Parts, scheduler: Scheduler) -> None:
        self._qp, self._parts, self._scheduler = qp, parts, scheduler
        self._window, self._work, self._queue = parts.window, parts.work, parts.queue
        self._evs, self._packetiser = parts.evs, parts.packetiser
        self._planes = PlaneChoice(qp, parts.balance)
        m, s = qp.m, qp.s
        self._want, self._x = Want("want", qp.whole), Next("send", qp.whole)
        x = self._x
        size = named(m, Mux(x.last, x.last_size, nominal_size(qp.mtu, 0)))
        qp.follow(x.length, Mux(x.last, x.last_length, qp.mtu))
        qp.follow(x.size, size)
        qp.follow(x.limit, s.cwnd - qp.mtu)
        qp.follow(x.spare, x.limit - s.inflight)
        qp.follow(x.cramped, (x.spare < size) | (s.cwnd < qp.options.sack_threshold))
        qp.follow(x.at_edge, parts.window.is_last(s.next_psn))
        qp.follow(x.sooner, ~s.timer_armed | before(qp.first_expiry, s.timer_at, 32))
        qp.follow(x.wimm_full, s.wimm >= qp.options.max_wimm)
        qp.follow(x.answered_by, qp.now + parts.rtt.tail_wait)
        qp.follow(x.overdue, ~before(qp.now, s.answer_by, SENT_BITS))
        coalesce = qp.io.settings.coalesce
        qp.follow(x.followed, coalesce & ~s.mid_message & (s.unsent > 1) & ~x.immediate)
        self._resending = Resending(qp, parts, self._planes, x.sooner, x.answered_by)

    def steps(self) -> None:
        self._decide_steps()
        if self._qp.sends_in_runs:
            self._run_step()
        self._resending.steps()
        self._transmit_steps()

    def _take_request(self) -> None:
        """Note what the packet's work request says of it."""
        m, s, x, summary = self._qp.m, self._qp.s, self._x, self._work.summary
        starts_wimm = summary.immediate & ~s.mid_message
        m.d.sync += copy(x, summary, ("last_length", "last_size"))
        m.d.sync += assign(
            x,
            last=s.next_psn == summary.last_psn,
            immediate=starts_wimm,
            held_back=self._want.new & (summary.faulty | starts_wimm & x.wimm_full),
            link=self._work.link,
        )

    def _go_ahead(self) -> None:
        qp, m, scheduler = self._qp, self._qp.m, self._scheduler
        may_run_dry = self._queue.pool.scarce & qp.s.next_psn[:PAGE_BITS].all()
        qp.rely_on(self._x.wimm_full)
        m.d.comb += scheduler.sent.eq(1)
        m.d.sync += qp.yielded.eq(scheduler.last | may_run_dry)
        if qp.sends_in_runs:
            with m.If(self._want.new):
                self._planes.set_aside()

    def _decide_steps(self) -> None:
        qp, m, s, x, planes = self._qp, self._qp.m, self._qp.s, self._x, self._planes
        scheduler, want = self._scheduler, self._want
        with m.State(Step.SEND):
            data = qp.running & ~s.tail_due & ~s.solicit_ack
            # Resends go first, since the oldest gap holds the MPR window shut.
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
            m.d.sync += self._evs.avoiding.eq(0)
            m.next = Step.SEND_START
        with m.State(Step.SEND_START):
            self._take_request()
            may_send = (
                want.tail_probe | want.solicit | x.open & (want.resend | want.new & x.allowed)
            )
            with m.If(~may_send):
                m.d.comb += scheduler.sleep.eq(1)
                m.d.sync += assign(s, queued_send=0, held_back=0)
                qp.nothing_to_do()
            with m.Elif(scheduler.over | want.new & x.new_page & ~self._queue.pool.may_grow):
                m.d.comb += scheduler.give_way.eq(1)
                qp.nothing_to_do()
            with m.Elif(~planes.settled):
                planes.offer_any()
                m.next = Step.SEND_CHOOSE
            with m.Elif(~planes.any_lane):
                m.d.comb += scheduler.no_lane.eq(1)
                qp.nothing_to_do()
            with m.Else():
                self._go_ahead()
                m.next = Step.PICK_GATHER
                with m.If(want.resend):
                    m.next = Step.RESEND
        with m.State(Step.SEND_CHOOSE):
            planes.choose()
            m.next = Step.SEND_ROW
        with m.State(Step.SEND_ROW):
            self._evs.begin(qp.plane, may_reuse=True)
            m.next = Step.SEND_START

    def _run_step(self) -> None:
        """Stands in for all steps up to PICK. If anything is in doubt, SEND starts afresh."""
        qp, m, s, x = self._qp, self._qp.m, self._qp.s, self._x
        with m.State(Step.SEND_ON):
            self._take_request()
            self._evs.gather()
            has_page = ~x.new_page | self._queue.pool.may_grow
            has_plane = self._planes.any_lane & (qp.io.ports == qp.ports)
            shut = (s.cwnd <= s.inflight) | ~self._window.allows(s.next_psn)
            idle = s.pace_armed | s.unanswered | (s.unsent == 0)
            expect(m, ~x.clear_ahead | ~shut & ~idle, "a run goes on that should have ended")
            with m.If(qp.engine.write_back):
                m.next = Step.SEND
                with m.If(x.clear_ahead & has_plane & has_page & ~self._scheduler.over):
                    self._go_ahead()
                    m.next = Step.PICK

    def _arm_timer(self) -> None:
        qp, m, s = self._qp, self._qp.m, self._qp.s
        qp.rely_on(qp.first_expiry, self._x.sooner)
        self._planes.used()
        m.d.sync += [qp.chose.eq(1), s.timer_armed.eq(1)]
        with m.If(self._x.sooner):
            m.d.sync += s.timer_at.eq(qp.first_expiry)

    def _transmit_steps(self) -> None:
        qp, m, s, x, ev = self._qp, self._qp.m, self._qp.s, self._x, self._evs.picked
        want = self._want
        self._evs.pick_steps()
        with m.State(Step.PICK):
            if qp.sends_in_runs:
                self._evs.read_ahead(self._planes.look_ahead())
            # Known too late for the scheduler, which hears of it at the QP's next offer.
            with m.If(x.held_back):
                m.d.sync += s.held_back.eq(1)
                qp.nothing_to_do()
            with m.Else():
                self._evs.pick()
        with m.State(Step.NO_EV):
            self._arm_timer()
            qp.finish()
        with m.State(Step.TRANSMIT):
            if qp.sends_in_runs:
                self._evs.keep_reading()
                self._work.look_at(Mux(x.last, x.link, s.current))
            with m.If(self._evs.accept()):
                self._arm_timer()
                with m.If(want.tail_probe):
                    serial = (s.tail_serial + 1)[:7]
                    m.d.sync += assign(s, tail_due=0, tail_serial=serial, tail_sent=qp.now)
                    self._packetiser.probe(ev, qp.plane, TAIL_PROBE | serial << 8)  # 7.4.6
                with m.Else():
                    self._wrote()
                with m.If(want.new):
                    self._first_transmission()
                with m.If(want.resend):
                    self._resending.transmit()
                with m.If(want.solicit):
                    m.d.sync += s.solicit_ack.eq(0)
                    self._packetiser.write(
                        ev, s.newest, s.next_psn - 1, s.newest_length, ack_req=1, rtx=True
                    )
                self._finish_or_run_on()

    def _finish_or_run_on(self) -> None:
        qp, m, s, x = self._qp, self._qp.m, self._qp.s, self._x
        if not qp.sends_in_runs:
            qp.finish()
            return
        stops = x.cramped | x.at_edge | x.last & (s.unsent == 1) | self._parts.pacing.paced
        doubts_peer = s.unanswered | s.unheard & x.overdue
        # These change what the next packet would have to know a cycle sooner than it can.
        too_fresh = x.immediate | x.new_page & s.next_psn[:PAGE_BITS].all()
        m.d.sync += x.clear_ahead.eq(~stops & ~doubts_peer & ~too_fresh)
        m.d.sync += x.new_page.eq(s.next_psn[:PAGE_BITS].all())
        # The scheduler's next offer after `sent` is always of the same QP.
        with m.If(self._want.new & qp.engine.is_next(Event.SEND)):
            qp.engine.run_on()
            self._planes.move_on()
            self._evs.move_on()
            m.next = Step.SEND_ON
        with m.Else():
            qp.finish()

    def _wrote(self) -> None:
        """The first write since the last response starts the wait for the next."""
        qp, m, s, x = self._qp, self._qp.m, self._qp.s, self._x
        qp.rely_on(x.answered_by, x.overdue)
        m.d.sync += assign(s, sent_at=qp.now, unblocked=0, unheard=1)
        m.d.sync += assign(s, tail_armed=1, tail_at=x.answered_by)
        with m.If(~s.unheard):
            m.d.sync += s.answer_by.eq(x.answered_by)
        with m.Elif(x.overdue):
            m.d.sync += s.unanswered.eq(1)
        self._parts.pacing.wrote()

    def _first_transmission(self) -> None:
        qp, m, s, x, pool = self._qp, self._qp.m, self._qp.s, self._x, self._queue.pool
        qp.rely_on(x.length, x.size, x.limit, x.spare, x.cramped, x.at_edge)
        m.d.comb += assign(pool, write_record=1, allocate=x.new_page, first_time=1)
        m.d.comb += self._parts.balance.news.sent.eq(1)
        with m.If(x.new_page):
            m.d.sync += s.open_page.eq(pool.free_page)
        m.d.comb += assign(
            pool.new_record, slot=s.current, length=x.length, size=x.size, ev=self._evs.picked
        )
        m.d.comb += assign(pool.new_record, sent=qp.now, expires=qp.first_expiry, resends=0)
        with m.If(s.pages == 0):
            m.d.sync += s.first_page.eq(s.next_psn[PAGE_BITS:])
        m.d.sync += assign(
            s,
            pages=s.pages + x.new_page,
            next_psn=s.next_psn + 1,
            inflight=s.inflight + x.size,  # 8.3.1
            newest=s.current,
            newest_length=x.length,
            wimm=s.wimm + x.immediate,
            mid_message=~x.last,
        )
        with m.If(x.last):
            m.d.sync += assign(s, current=x.link, sent=s.sent + 1, unsent=s.unsent - 1)
            self._work.wake_fetch()
        # 7.5.2: AckReq is set whenever the QP may now go idle.
        ack_req = x.last & ~x.followed | qp.yielded | x.at_edge | x.cramped
        self._packetiser.write(
            self._evs.picked, s.current, s.next_psn, x.length, ack_req=ack_req, rtx=False
        )
