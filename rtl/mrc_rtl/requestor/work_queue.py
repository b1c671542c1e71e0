"""Work requests, from the doorbell to their completion."""

from typing import Any

from amaranth.hdl import Mux, Signal
from amaranth.lib import data

from mrc_driver.commands import QpState
from mrc_driver.rings import WQE_BYTES, CqeKind, Status
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Fields, assign, copy, held, view
from mrc_rtl.lib.ram import FreeList, Ram
from mrc_rtl.requestor.intake import CHECKED
from mrc_rtl.requestor.qp import OUTLIVES_RESET, Qp, nominal_size

_PREFETCH = 32  # unsent requests per QP while half the slots are free; 2 otherwise
_FEW = 8
_SUMMARY = data.StructLayout(
    {
        "last_psn": 24,
        "last_length": 13,
        "last_size": 13,
        "immediate": 1,
        "signalled": 1,
        "status": 4,
        "faulty": 1,
    }
)


class WorkQueue:
    """A request holds a slot of the bank's pool from its fetch on. No QP takes over half.

    The fewer are free, the fewer a QP may hold, and a reserve is for QPs that hold none. So QPs
    that are stuck, on a dead peer or a full completion ring, leave some for all others.
    """

    def __init__(self, qp: Qp) -> None:
        self._qp, m, s, wqes = qp, qp.m, qp.s, qp.config.wqes
        m.submodules.slots = self._slots = FreeList(wqes)
        self._summaries = Ram(m, "summaries", _SUMMARY, wqes)
        self._links = Ram(m, "links", range(wqes), wqes)
        self._address = Signal(range(wqes), name="slot_address")
        m.d.comb += self._address.eq(s.current)
        self.summary, self.link = (
            self._summaries.read(self._address),
            self._links.read(self._address),
        )
        """Of the request being sent, from the second step on."""
        self.refused = Signal(name="completion_refused")
        self._read = qp.engine.outbox("ring_read", qp.io.ring_read.valid)
        self._numbered = qp.engine.outbox("numbers", qp.io.numbers.valid)
        self._checked = view(CHECKED, "checked")
        self._posted = Signal(16, reset_less=True)
        with m.If(qp.engine.load):
            m.d.sync += self._checked.eq(qp.io.checked.payload)
            m.d.sync += self._posted.eq(qp.io.doorbell.payload.index)

        free = Signal(range(wqes + 1), init=wqes, name="slots_free")
        with m.If(self._slots.take.ready != self._slots.give.valid):
            m.d.sync += free.eq(Mux(self._slots.give.valid, free + 1, free - 1))
        self.any_slot = self._slots.take.valid
        flags = ("more", "within_share", "starving", "low", "wanted", "ample", "plenty")
        self._x = Fields("fetch", dict.fromkeys(flags, 1))
        """Valid from the second step on."""
        reserve = min(qp.config.qps, wqes // 4)
        ahead = named(m, s.unsent + s.fetching)
        owned = named(m, s.fetched - s.completed, len(free))
        m.d.sync += assign(
            self._x,
            more=s.fetched != s.posted,
            # With none held no completion would wake the QP, so it waits its turn for a slot.
            within_share=(owned == 0)
            | (owned < _FEW) & (free > reserve)
            | (owned < free) & (free > reserve + wqes // 8),
            starving=ahead < 2,
            low=ahead <= 2,
            wanted=ahead < _PREFETCH,
            plenty=free > wqes // 2,
            ample=free > wqes // 2 + wqes // 16,
        )

    def wake_fetch(self) -> None:
        """A request is leaving. A fetch that would be refused is not worth an event."""
        x = self._x
        self._qp.m.d.comb += self._qp.wake.fetch.eq(x.more & (x.low | x.wanted & x.ample))

    def steps(self) -> None:
        self._fetch_steps()
        self._append_steps()
        self._complete_steps()
        self._discard_steps()

    def _fetch_steps(self) -> None:
        qp, m, s, x, options = self._qp, self._qp.m, self._qp.s, self._x, self._qp.options
        offset = Signal(15, name="ring_offset", reset_less=True)
        take = self._slots.take
        read = held(m, qp.io.ring_read.payload, "entry_read")
        with m.State("DOORBELL"):
            with m.If(s.state != QpState.RESET):
                m.d.sync += s.posted.eq(self._posted)
                m.d.comb += qp.wake_now.fetch.eq(1)
            qp.finish()
        with m.State("FETCH"):
            m.d.sync += offset.eq(s.fetched & ~(0xFFFF << options.sq_log_size))
            m.d.sync += s.queued_fetch.eq(0)
            m.next = "FETCH_READ"
        with m.State("FETCH_READ"):
            allowed = named(m, x.more & x.within_share & (x.starving | x.wanted & x.plenty))
            m.d.comb += qp.wake.fetch.eq(allowed)
            m.d.sync += assign(
                read,
                address=(options.sq_base >> 6 << 6) + offset * WQE_BYTES,
                context=qp.number,
                slot=qp.shared_slot(take.payload),
            )
            with m.If(allowed & take.valid):
                m.d.comb += take.ready.eq(1)
                m.d.sync += assign(s, fetched=s.fetched + 1, fetching=s.fetching + 1)
                m.d.sync += self._read.eq(1)
                qp.finish()
            with m.Else():
                qp.nothing_to_do()

    def _append_steps(self) -> None:
        qp, m, s, checked = self._qp, self._qp.m, self._qp.s, self._checked
        slot, summary = checked.slot[: len(s.tail)], view(_SUMMARY, "summary")
        numbers = held(m, qp.io.numbers.payload, "message_numbers")
        with m.State("WQE"):
            m.d.sync += copy(summary, checked, ("last_length", "immediate", "signalled", "status"))
            m.d.sync += assign(
                summary,
                faulty=checked.status != 0,
                last_psn=s.tail_psn + checked.further_packets,
                last_size=nominal_size(checked.last_length, checked.immediate),
            )
            m.d.sync += assign(
                numbers,
                slot=checked.slot,
                msn=s.msn + 1,
                rqmsn=Mux(checked.immediate, s.rqmsn + 1, 0),
                first_psn=s.tail_psn,
            )
            with m.If(s.stale_fetches != 0):  # asked for before the QP was reset
                m.d.sync += s.stale_fetches.eq(s.stale_fetches - 1)
                m.d.comb += assign(self._slots.give, valid=1, payload=slot)
                qp.finish()
            with m.Else():
                m.d.comb += qp.wake_now.send.eq(qp.running)
                m.next = "WQE_APPEND"
        with m.State("WQE_APPEND"):
            self._summaries.write(slot, summary)
            with m.If((s.sent == 0) & (s.unsent == 0)):
                m.d.sync += s.head.eq(slot)
            with m.Else():
                self._links.write(s.tail, slot)
            with m.If(s.unsent == 0):
                m.d.sync += s.current.eq(slot)
            m.d.sync += assign(s, tail=slot, unsent=s.unsent + 1, fetching=s.fetching - 1)
            m.d.sync += assign(
                s, tail_psn=summary.last_psn + 1, msn=s.msn + 1, rqmsn=s.rqmsn + summary.immediate
            )
            m.d.sync += self._numbered.eq(1)
            m.d.comb += qp.wake.complete.eq(~qp.running | summary.faulty)
            with m.If(qp.running & qp.in_doubt):
                qp.plan_round()
            qp.finish()

    def _free_head(self, link: Any) -> None:
        m, s = self._qp.m, self._qp.s
        m.d.comb += assign(self._slots.give, valid=1, payload=s.head)
        m.d.sync += s.head.eq(link)
        with m.If(s.sent != 0):
            m.d.sync += s.sent.eq(s.sent - 1)
        with m.Else():
            m.d.sync += s.unsent.eq(s.unsent - 1)

    def _complete_steps(self) -> None:
        qp, m, s, post = self._qp, self._qp.m, self._qp.s, self._qp.io.post
        head = view(_SUMMARY, "head")
        flags = ("any_sent", "acked", "holds_error", "succeeded", "silent", "more")
        x = Fields(
            "head", {"link": len(s.head), "error_age": 24, "outcome": 4, **dict.fromkeys(flags, 1)}
        )
        with m.State("COMPLETE"):
            m.d.comb += self._address.eq(s.head)
            m.d.sync += s.queued_complete.eq(0)
            m.d.sync += assign(
                x, error_age=qp.age(s.error_psn), any_sent=s.sent != 0, more=s.head != s.tail
            )
            m.next = "COMPLETE_LOAD"
            with m.If((s.sent == 0) & (s.unsent == 0)):
                qp.nothing_to_do()
        with m.State("COMPLETE_LOAD"):
            age = named(m, qp.age(self.summary.last_psn))
            m.d.sync += head.eq(self.summary)
            m.d.sync += assign(
                x, link=self.link, acked=age >= qp.unacked, holds_error=x.error_age >= age
            )
            m.next = "COMPLETE_JUDGE"
        with m.State("COMPLETE_JUDGE"):
            succeeded = named(m, x.any_sent & x.acked)
            silent = succeeded & ~head.signalled
            failure = Mux(~x.any_sent | x.holds_error, s.error, Status.WR_FLUSH_ERR)
            m.d.sync += assign(
                x,
                succeeded=succeeded,
                silent=silent,
                outcome=Mux(succeeded, Status.SUCCESS, failure),
            )
            with m.If(succeeded | ~qp.running):
                m.d.sync += post.valid.eq(~silent)
                m.next = "COMPLETE_POST"
            with m.Elif(~x.any_sent & head.faulty):
                qp.fail(head.status)
            with m.Else():
                qp.nothing_to_do()
        with m.State("COMPLETE_POST"):
            m.d.comb += post.cq.eq(qp.options.cq)
            m.d.comb += assign(post.cqe, kind=CqeKind.SEND, status=x.outcome, index=s.completed)
            qp.name_qp(post.cqe)
            with m.If(x.silent | post.done & post.accepted):
                self._free_head(x.link)
                m.d.sync += assign(
                    s, completed=s.completed + 1, wimm=s.wimm - (x.succeeded & head.immediate)
                )
                with m.If(~x.succeeded & (x.outcome == s.error)):
                    m.d.sync += s.error.eq(Status.WR_FLUSH_ERR)
                m.d.comb += assign(qp.wake, complete=x.more, send=head.immediate & (s.unsent != 0))
                self.wake_fetch()
                qp.finish()
            with m.Elif(post.done):
                m.d.comb += [qp.wake.complete.eq(1), self.refused.eq(1)]
                qp.nothing_to_do()

    def _discard_steps(self) -> None:
        """At a reset: free every slot, with no completion."""
        m, s = self._qp.m, self._qp.s
        with m.State("DISCARD"):
            m.d.comb += self._address.eq(s.head)
            m.next = "DISCARD_FREE"
            with m.If((s.sent == 0) & (s.unsent == 0)):
                m.next = "DISCARD_END"
        with m.State("DISCARD_END"):
            s.clear(m, keep=OUTLIVES_RESET)
            m.d.sync += s.stale_fetches.eq(s.stale_fetches + s.fetching)
            m.next = "ROWS_BEGIN"
        with m.State("DISCARD_FREE"):
            self._free_head(self.link)
            m.next = "DISCARD"
