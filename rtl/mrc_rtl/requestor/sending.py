"""What a QP sends next: a new packet, a resend or a tail probe."""

from typing import Any

from amaranth.hdl import Mux, Signal, signed, unsigned
from amaranth.lib import enum

from mrc_rtl.lib.bits import first_set, named, round_robin
from mrc_rtl.lib.block import Fields, assign
from mrc_rtl.requestor.ev_selection import EvSelection
from mrc_rtl.requestor.mpr_window import MprWindow
from mrc_rtl.requestor.packetiser import Packetiser
from mrc_rtl.requestor.path_health import News, PathHealth
from mrc_rtl.requestor.qp import Qp, nominal_size
from mrc_rtl.requestor.record_pool import PAGE_BITS, Loss
from mrc_rtl.requestor.retransmission_queue import RetransmissionQueue, Walk
from mrc_rtl.requestor.scheduler import Scheduler
from mrc_rtl.requestor.work_queue import WorkQueue
from mrc_rtl.serial import before, earlier, near_before

TAIL_PROBE = 0x8000
"""In a probe_id, beside a 7-bit serial number in bits 14:8. A path probe has its EV below."""


class Want(enum.IntEnum, shape=unsigned(3)):
    NOTHING = 0
    TAIL_PROBE = 1
    SOLICIT = 2  # the newest packet again: all has arrived, but the transport ACK has not come
    RESEND = 3
    NEW = 4


class Sending:
    """A new packet takes 5 cycles: load, SEND, SEND_START, PICK and TRANSMIT."""

    def __init__(
        self,
        qp: Qp,
        window: MprWindow,
        work: WorkQueue,
        queue: RetransmissionQueue,
        evs: EvSelection,
        health: PathHealth,
        packetiser: Packetiser,
    ) -> None:
        self._qp, self._window, self._work, self._queue = qp, window, work, queue
        self._evs, self._health, self._packetiser = evs, health, packetiser
        m, s = qp.m, qp.s
        m.submodules.scheduler = self.scheduler = Scheduler(qp.config.qps)
        m.d.comb += self.scheduler.burst.eq(qp.io.settings.burst)
        self.asks = Signal()
        """A new packet goes with AckReq."""
        self._last_plane = Signal(qp.config.planes)
        flags = ("any_lane", "new_page", "last", "immediate", "at_edge", "cramped", "sooner")
        self._x = x = Fields(
            "send",
            {
                "want": 3,
                "grant": qp.config.planes,
                "length": 13,
                "size": 13,
                "link": len(s.current),
                "headroom": signed(33),
                "answered_by": 32,
                "expires": 32,
                **dict.fromkeys(flags, 1),
            },
        )
        m.d.sync += assign(
            x,
            headroom=s.cwnd - s.inflight,
            cramped=(x.headroom < x.size + qp.mtu) | (s.cwnd < qp.options.sack_threshold),
            at_edge=~window.allows(s.next_psn + 1),
            sooner=~s.timer_armed | before(qp.first_expiry, s.timer_at, 32),
            answered_by=qp.now + qp.options.tail_probe,
        )

    def steps(self) -> None:
        self._decide_steps()
        self._resend_steps()
        self._transmit_steps()

    def _usable(self) -> Any:
        qp = self._qp
        return qp.ports & qp.path.peer_ports & ~qp.s.empty_planes

    def _choose_plane(self, planes: Any) -> Signal:
        """The first of `planes` after the one last used, so that busy planes are passed over."""
        qp, m, x = self._qp, self._qp.m, self._x
        offers = named(m, planes, qp.config.planes)
        grant = round_robin(m, offers, self._last_plane)
        plane = first_set(m, grant)
        m.d.sync += [x.grant.eq(grant), x.any_lane.eq(offers.any()), qp.plane.eq(plane)]
        return plane

    def _decide_steps(self) -> None:
        qp, m, s, x, lanes = self._qp, self._qp.m, self._qp.s, self._x, self._qp.io.lanes
        scheduler, queue, summary = self.scheduler, self._queue, self._work.summary
        with m.State("SEND"):
            nothing_out = (s.cack_psn + 1)[:24] == s.next_psn
            is_open = (s.cwnd > s.inflight) | nothing_out | s.unblocked
            m.d.sync += x.want.eq(Want.NOTHING)
            with m.If(qp.running):
                with m.If(s.tail_due):
                    m.d.sync += x.want.eq(Want.TAIL_PROBE)
                with m.Elif(s.solicit_ack):
                    m.d.sync += x.want.eq(Want.SOLICIT)
                with m.Elif(is_open & s.resend_pending):
                    m.d.sync += x.want.eq(Want.RESEND)
                with m.Elif(is_open & (s.unsent != 0) & self._window.allows(s.next_psn)):
                    m.d.sync += x.want.eq(Want.NEW)
            ready = lanes.idle & Mux(s.tail_due, lanes.control_room, 0xFF)
            self._evs.begin(self._choose_plane(ready & self._usable()))
            m.d.sync += [queue.psn.eq(s.next_psn), self._evs.avoiding.eq(0)]
            m.d.sync += x.new_page.eq((s.pages == 0) | (s.next_psn[:PAGE_BITS] == 0))
            m.next = "SEND_START"
        with m.State("SEND_START"):
            new, last = x.want == Want.NEW, named(m, s.next_psn == summary.last_psn)
            starts_wimm = summary.immediate & ~s.mid_message
            held_back = (summary.status != 0) | starts_wimm & (s.wimm >= qp.options.max_wimm)
            self._evs.gather()
            m.d.sync += assign(
                x,
                last=last,
                immediate=starts_wimm,
                link=self._work.link,
                length=Mux(last, summary.last_length, qp.mtu),
                size=Mux(last, summary.last_size, nominal_size(qp.mtu, 0)),
            )
            with m.If((x.want == Want.NOTHING) | new & held_back):
                m.d.comb += scheduler.sleep.eq(1)
                m.d.sync += s.queued_send.eq(0)
                qp.nothing_to_do()
            with m.Elif(new & x.new_page & ~queue.pool.any_free):
                m.d.comb += scheduler.give_way.eq(1)
                qp.nothing_to_do()
            with m.Elif(~x.any_lane):
                m.d.comb += scheduler.no_lane.eq(1)
                qp.nothing_to_do()
            with m.Else():
                m.d.comb += scheduler.sent.eq(1)
                may_run_dry = queue.pool.scarce & s.next_psn[:PAGE_BITS].all()
                m.d.sync += qp.yielded.eq(scheduler.last | may_run_dry)
                m.next = "PICK"
                with m.If(x.want == Want.RESEND):
                    passed = ~near_before(s.cack_psn, s.resend_from)
                    queue.walk(Walk.RESEND, Mux(passed, s.cack_psn + 1, s.resend_from))

    def _resend_steps(self) -> None:
        qp, m, x, lanes = self._qp, self._qp.m, self._x, self._qp.io.lanes
        queue, record, evs = self._queue, self._queue.record, self._evs
        planes = Signal(qp.config.planes, name="resend_planes")
        with m.State("RESEND_END"):
            queue.emptied()
            qp.finish()
        with m.State("RESEND_FOUND"):
            # A resend keeps off the plane that lost it, even if it must queue for that.
            others = named(m, self._usable() & ~named(m, 1 << evs.plane_of(record.ev), 8))
            idle, room = others & lanes.idle, others & lanes.room
            m.d.sync += planes.eq(
                Mux(idle.any(), idle, Mux(room.any(), room, self._usable() & lanes.idle))
            )
            resends = record.resends + (record.resends != 31)
            m.d.sync += [record.resends.eq(resends), evs.avoid.eq(record.ev), evs.avoiding.eq(1)]
            m.d.sync += queue.resends.eq(Mux(record.loss == Loss.NACKED, 0, resends))
            m.next = "RESEND_PLANE"
        with m.State("RESEND_PLANE"):
            self._choose_plane(planes)
            m.next = "RESEND_PICK"
            with m.If((planes == 0) | ~self._window.allows(queue.psn)):
                qp.nothing_to_do()
            # Judged only now, so that a packet which was merely late costs no EV.
            with m.Elif(record.loss != Loss.NACKED):
                self._health.strike(record.ev)
                self._health.tell(record.ev, News.LOST)
        with m.State("RESEND_PICK"):
            m.next = "RESEND_TIME"
        with m.State("RESEND_TIME"):
            # A fast resend does not restart the timer; it only gets the time to be answered.
            extended = Mux(before(record.expires, x.answered_by, 32), x.answered_by, record.expires)
            m.d.sync += x.expires.eq(
                Mux(record.loss == Loss.INFERRED, extended, qp.now + queue.wait)
            )
            evs.begin(qp.plane)
            m.next = "PICK_GATHER"

    def _arm_timer(self) -> None:
        qp, m, s = self._qp, self._qp.m, self._qp.s
        m.d.sync += [qp.chose.eq(1), self._last_plane.eq(self._x.grant), s.timer_armed.eq(1)]
        with m.If(self._x.sooner):
            m.d.sync += s.timer_at.eq(qp.first_expiry)

    def _transmit_steps(self) -> None:
        qp, m, s, x, ev = self._qp, self._qp.m, self._qp.s, self._x, self._evs.ev
        self._evs.pick_steps()
        with m.State("NO_EV"):
            self._arm_timer()
            qp.finish()
        with m.State("TRANSMIT"), m.If(self._evs.accept()):
            self._arm_timer()
            qp.finish()
            with m.If(x.want == Want.TAIL_PROBE):
                serial = (s.tail_serial + 1)[:7]
                m.d.sync += assign(s, tail_due=0, tail_serial=serial, tail_sent=qp.now)
                self._packetiser.probe(ev, qp.plane, TAIL_PROBE | serial << 8)
            with m.Else():
                m.d.sync += assign(
                    s, sent_at=qp.now, unblocked=0, tail_armed=1, tail_at=x.answered_by
                )
            with m.If(x.want == Want.NEW):
                self._first_transmission()
            with m.If(x.want == Want.RESEND):
                self._resend()
            with m.If(x.want == Want.SOLICIT):
                m.d.sync += s.solicit_ack.eq(0)
                self._packetiser.write(
                    ev, s.newest, s.next_psn - 1, s.newest_length, ack_req=1, rtx=True
                )

    def _first_transmission(self) -> None:
        qp, m, s, x, pool = self._qp, self._qp.m, self._qp.s, self._x, self._queue.pool
        m.d.comb += [pool.write_record.eq(1), pool.allocate.eq(x.new_page)]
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
        ack_req = self.asks
        m.d.comb += ack_req.eq(x.last | qp.yielded | x.at_edge | x.cramped)
        self._packetiser.write(
            self._evs.ev, s.current, s.next_psn, x.length, ack_req=ack_req, rtx=False
        )

    def _resend(self) -> None:
        qp, m, s, x, queue = self._qp, self._qp.m, self._qp.s, self._x, self._queue
        record, ev = queue.record, self._evs.ev
        queue.resent()
        m.d.comb += queue.pool.write_record.eq(1)
        m.d.comb += assign(queue.pool.new_record, ev=ev, sent=qp.now, expires=x.expires)
        m.d.sync += s.timer_at.eq(earlier(Mux(x.sooner, qp.first_expiry, s.timer_at), x.expires))
        self._packetiser.write(ev, record.slot, queue.psn, record.length, ack_req=1, rtx=True)
