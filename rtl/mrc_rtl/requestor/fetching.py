"""From a doorbell to a work request at the end of its QP's list."""

from amaranth.hdl import Const, Mux, Signal, Value

from mrc_driver.commands import QpState
from mrc_driver.rings import WQE_BYTES
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import assign, copy, held, view
from mrc_rtl.requestor.intake import CHECKED
from mrc_rtl.requestor.qp import Qp, nominal_size
from mrc_rtl.requestor.steps import Step
from mrc_rtl.requestor.work_queue import SUMMARY, WorkQueue
from mrc_rtl.serial import saturate, smaller


class Fetching:
    """A FETCH event takes 3 cycles for a whole batch, and a WQE event 1 and 2 per request."""

    def __init__(self, qp: Qp, work: WorkQueue) -> None:
        self._qp, self._work, m = qp, work, qp.m
        self._read = qp.engine.outbox("ring_read", qp.io.ring_read.valid)
        self._checked = view(CHECKED, "checked")
        self._posted = Signal(16, name="posted", reset_less=True)
        self._appends_next = Signal(name="appends_next")
        self.took_next = Signal(name="took_next")
        """In the cycle before, the running event took the next checked request too."""
        m.d.sync += self.took_next.eq(self._appends_next)
        with m.If(qp.engine.load | self._appends_next):
            m.d.sync += self._checked.eq(qp.io.checked.payload)
        with m.If(qp.engine.load):
            m.d.sync += self._posted.eq(qp.io.doorbell.payload.index)

    def steps(self) -> None:
        self._fetch_steps()
        self._append_steps()

    def _batch(self) -> Value:
        """How many more than one a fetch may take. It ends at a multiple of the batch, and so
        never at the wrong side of the ring's end."""
        qp, s, bits = self._qp, self._qp.s, len(self._qp.more)
        if not bits:
            return Const(0, 0)
        waiting = Signal(bits, name="fetch_waiting", reset_less=True)
        in_row = Signal(bits, name="fetch_in_row", reset_less=True)
        qp.follow(waiting, saturate((s.posted + ~s.fetched)[:16], bits))
        qp.follow(in_row, ~s.fetched[:bits] & ~(0xFF << qp.options.sq_log_size))
        return named(qp.m, Mux(self._work.appetite.roomy, smaller(waiting, in_row), 0))

    def _fetch_steps(self) -> None:
        qp, m, s, options = self._qp, self._qp.m, self._qp.s, self._qp.options
        x, slots = self._work.appetite, self._work.slots
        offset = Signal(15, name="ring_offset", reset_less=True)
        read = held(m, qp.io.ring_read.payload, "entry_read")
        with m.State(Step.DOORBELL):
            with m.If(s.state != QpState.RESET):
                m.d.sync += s.posted.eq(self._posted)
                m.d.comb += qp.wake_now.fetch.eq(1)
            qp.finish()
        with m.State(Step.FETCH):
            m.d.sync += offset.eq(s.fetched & ~(0xFFFF << options.sq_log_size))
            m.d.sync += s.queued_fetch.eq(0)
            more = self._batch()
            m.next = Step.FETCH_READ
        with m.State(Step.FETCH_READ):
            qp.rely_on(x.more, x.within_share, x.roomy)
            hungry = x.starving | x.wanted & x.plenty | x.short & x.roomy
            allowed = named(m, x.more & x.within_share & hungry)
            m.d.comb += [qp.wake.fetch.eq(allowed), slots.more.eq(more)]
            address = (options.sq_base >> 6 << 6) + offset * WQE_BYTES
            m.d.sync += assign(read, address=address, context=qp.number, more=more)
            with m.If(allowed & slots.free.any()):
                m.d.comb += slots.reserve.eq(1)
                m.d.sync += assign(s, fetched=s.fetched + more + 1, fetching=s.fetching + more + 1)
                m.d.sync += [self._read.eq(1), qp.more.eq(more)]
                qp.finish()
            with m.Else():
                qp.nothing_to_do()

    def _append_steps(self) -> None:
        qp, m, s, checked, work = self._qp, self._qp.m, self._qp.s, self._checked, self._work
        slot, summary = checked.slot[: len(s.tail)], view(SUMMARY, "summary")
        numbers, following = qp.io.numbers, qp.io.checked
        with m.State(Step.WQE):
            m.d.sync += copy(summary, checked, ("last_length", "immediate", "signalled", "status"))
            m.d.sync += assign(
                summary,
                faulty=checked.status != 0,
                last_psn=s.tail_psn + checked.further_packets,
                last_size=nominal_size(checked.last_length, checked.immediate),
            )
            with m.If(s.stale_fetches != 0):  # asked for before the QP was reset
                m.d.sync += s.stale_fetches.eq(s.stale_fetches - 1)
                work.give_back(slot)
                qp.finish()
            with m.Else():
                m.d.comb += qp.wake_now.send.eq(qp.running)
                m.next = Step.WQE_APPEND
        # 6.2.2.4: MSN numbers all messages, and RQMSN those with Immediate.
        msn, rqmsn = named(m, s.msn + 1, 16), named(m, s.rqmsn + summary.immediate, 16)
        with m.State(Step.WQE_APPEND):
            work.summaries.write(slot, summary)
            m.d.comb += numbers.valid.eq(1)
            numbered = {"slot": slot, "msn": msn, "first_psn": s.tail_psn}
            qp.drive(numbers.payload, **numbered, rqmsn=Mux(summary.immediate, rqmsn, 0))
            with m.If((s.sent == 0) & (s.unsent == 0)):
                m.d.sync += s.head.eq(slot)
            with m.Else():
                work.links.write(s.tail, slot)
            with m.If(s.unsent == 0):
                m.d.sync += s.current.eq(slot)
            m.d.sync += assign(s, tail=slot, unsent=s.unsent + 1, fetching=s.fetching - 1)
            m.d.sync += assign(s, tail_psn=summary.last_psn + 1, msn=msn, rqmsn=rqmsn)
            m.d.comb += qp.wake.complete.eq(~qp.running | summary.faulty)
            with m.If(qp.running & qp.in_doubt):
                qp.plan_round()
            ours = qp.local(following.payload.context) == qp.context
            with m.If(following.valid & ours & ~qp.more.all()):
                m.d.comb += self._appends_next.eq(1)
                m.d.sync += qp.more.eq(qp.more + 1)
                m.next = Step.WQE
            with m.Else():
                qp.finish()
