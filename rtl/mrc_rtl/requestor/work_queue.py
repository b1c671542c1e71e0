"""Work requests, from the doorbell to their completion."""

from typing import Any

from amaranth.hdl import Mux, Signal
from amaranth.lib import data

from mrc_driver.commands import QpState
from mrc_driver.config import MAX_MESSAGE, MAX_SGES
from mrc_driver.rings import WQE_BYTES, CqeKind, Status, WqeOp
from mrc_rtl.host.regions import RegionCheck
from mrc_rtl.host.ring_port import FETCHED
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Fields, assign, view
from mrc_rtl.lib.ram import FreeList, Ram
from mrc_rtl.requestor.packetiser import MESSAGE, Packetiser
from mrc_rtl.requestor.qp import OUTLIVES_RESET, Qp, nominal_size

_PREFETCH = 32  # unsent requests per QP while half the slots are free; 2 otherwise
_SUMMARY = data.StructLayout(
    {
        "last_psn": 24,
        "last_length": 13,
        "last_size": 13,
        "immediate": 1,
        "signalled": 1,
        "status": 4,
    }
)


class WorkQueue:
    """A fetched request holds one slot of a shared pool. A QP takes no more than it leaves."""

    def __init__(self, qp: Qp, packetiser: Packetiser) -> None:
        self._qp, self._store, m, wqes = qp, packetiser.cutter.store, qp.m, qp.config.wqes
        m.submodules.slots = self._slots = FreeList(wqes)
        m.submodules.regions = self._regions = RegionCheck(qp.config, remote=False)
        m.d.comb += assign(self._regions, bus=qp.io.bus, pd=qp.path.pd)
        self._summaries = Ram(m, "summaries", _SUMMARY, wqes)
        self._links = Ram(m, "links", range(wqes), wqes)
        self._address = Signal(range(wqes), name="slot_address")
        m.d.comb += self._address.eq(qp.s.current)
        self.summary, self.link = (
            self._summaries.read(self._address),
            self._links.read(self._address),
        )
        """Of the request being sent, from the second step on."""
        self._reserved = Signal(range(wqes + 1), name="slots_reserved")
        self.any_slot = ~self._reserved[-1]
        self.refused = Signal(name="completion_refused")
        self._read = qp.engine.outbox("ring_read", qp.io.ring_read)
        self._fetched, self._posted = view(FETCHED, "fetched"), Signal(16)
        with m.If(qp.io.fetched.ready):
            m.d.sync += self._fetched.eq(qp.io.fetched.payload)
        with m.If(qp.io.doorbell.ready):
            m.d.sync += self._posted.eq(qp.io.doorbell.payload.index)

    def wake_fetch(self) -> None:
        self._qp.m.d.comb += self._qp.wake.fetch.eq(self._qp.s.fetched != self._qp.s.posted)

    def steps(self) -> None:
        self._fetch_steps()
        self._check_steps()
        self._complete_steps()
        self._discard_steps()

    def _fetch_steps(self) -> None:
        qp, m, s, options = self._qp, self._qp.m, self._qp.s, self._qp.options
        allowed, offset = Signal(name="fetch_allowed"), Signal(15, name="ring_offset")
        with m.State("DOORBELL"):
            with m.If(s.state != QpState.RESET):
                m.d.sync += s.posted.eq(self._posted)
                m.d.comb += qp.wake.fetch.eq(1)
            qp.finish()
        with m.State("FETCH"):
            half = qp.config.wqes // 2
            ahead = s.unsent + s.fetching
            wanted = ahead < Mux(self._reserved < half, _PREFETCH, 2)
            within_share = s.sent + ahead < qp.config.wqes - self._reserved
            m.d.sync += allowed.eq((s.fetched != s.posted) & wanted & within_share)
            m.d.sync += [
                offset.eq(s.fetched & ~(0xFFFF << options.sq_log_size)),
                s.queued_fetch.eq(0),
            ]
            m.next = "FETCH_READ"
        with m.State("FETCH_READ"):
            m.d.comb += qp.wake.fetch.eq(allowed)
            with m.If(allowed & self.any_slot):
                address = (options.sq_base >> 6 << 6) + offset * WQE_BYTES
                m.d.sync += assign(qp.io.ring_read.payload, address=address, context=qp.context)
                m.d.sync += assign(s, fetched=s.fetched + 1, fetching=s.fetching + 1)
                m.d.sync += [self._read.eq(1), self._reserved.eq(self._reserved + 1)]
                qp.finish()
            with m.Else():
                qp.nothing_to_do()

    def _check_steps(self) -> None:
        """The three entries of the gather list go through the region check one after another."""
        qp, m, s, wqe, regions = self._qp, self._qp.m, self._qp.s, self._fetched.wqe, self._regions
        message, summary = view(MESSAGE, "message"), view(_SUMMARY, "summary")
        total, final_byte = Signal(34, name="message_length"), Signal(31)
        immediate = wqe.op == WqeOp.WRITE_IMM
        names = ["WQE", "WQE_1", "WQE_2", "WQE_3", "WQE_4", "WQE_STORE"]
        for n, name in enumerate(names[:-1]):
            with m.State(name):
                m.next = names[n + 1]
                if n < MAX_SGES:
                    length = wqe[f"length{n}"]
                    m.d.comb += assign(
                        regions, key=wqe[f"l_key{n}"], address=wqe[f"address{n}"], length=length
                    )
                    end = named(m, total + length) if n else length
                    m.d.sync += [total.eq(end), message.ends[n].eq(end)]
                if n >= 2:
                    m.d.sync += message.addresses[n - 2].eq(regions.bus_address)
                    with m.If((wqe[f"length{n - 2}"] != 0) & ~regions.allowed):
                        m.d.sync += summary.status.eq(Status.LOC_PROT_ERR)
                if n == 0:
                    self._begin_message(message, summary, immediate)
                if n == 3:
                    m.d.sync += final_byte.eq(total - (total != 0))
                if n == 4:
                    self._summarise(summary, total, final_byte, immediate)
        with m.State("WQE_STORE"):
            slot = self._slots.take.payload
            m.d.comb += assign(self._store.payload, slot=slot, message=message)
            # A slot that was just given back takes a moment to reappear.
            with m.If(self._slots.take.valid):
                m.d.comb += [self._slots.take.ready.eq(1), self._store.valid.eq(1)]
                sized = view(_SUMMARY, "sized_summary")
                m.d.comb += [
                    sized.eq(summary),
                    sized.last_size.eq(nominal_size(summary.last_length, immediate)),
                ]
                self._summaries.write(slot, sized)
                with m.If((s.sent == 0) & (s.unsent == 0)):
                    m.d.sync += s.head.eq(slot)
                with m.Else():
                    self._links.write(s.tail, slot)
                with m.If(s.unsent == 0):
                    m.d.sync += s.current.eq(slot)
                m.d.sync += assign(s, tail=slot, unsent=s.unsent + 1, fetching=s.fetching - 1)
                m.d.sync += assign(
                    s, tail_psn=summary.last_psn + 1, msn=s.msn + 1, rqmsn=s.rqmsn + immediate
                )
                m.d.comb += assign(
                    qp.wake, send=qp.running, complete=~qp.running | (summary.status != 0)
                )
                with m.If(qp.running & (s.evs_bad != 0)):
                    qp.plan_round()
                qp.finish()

    def _begin_message(self, message: Any, summary: Any, immediate: Any) -> None:
        qp, m, s, wqe = self._qp, self._qp.m, self._qp.s, self._fetched.wqe
        m.d.sync += assign(
            summary, status=Status.SUCCESS, immediate=immediate, signalled=wqe.signalled
        )
        m.d.sync += assign(
            message,
            va=wqe.remote_address,
            r_key=wqe.r_key,
            immdt=wqe.immediate,
            immediate=immediate,
            msn=s.msn + 1,
            rqmsn=Mux(immediate, s.rqmsn + 1, 0),
            first_psn=s.tail_psn,
        )
        with m.If(s.stale_fetches != 0):  # asked for before the QP was reset
            m.d.sync += [
                s.stale_fetches.eq(s.stale_fetches - 1),
                self._reserved.eq(self._reserved - 1),
            ]
            qp.finish()

    def _summarise(self, summary: Any, total: Any, final_byte: Any, immediate: Any) -> None:
        qp, m = self._qp, self._qp.m
        known = Mux(immediate, qp.options.max_wimm != 0, self._fetched.wqe.op == WqeOp.WRITE)
        m.d.sync += summary.last_psn.eq(qp.s.tail_psn + (final_byte[8:] >> qp.log_mtu))
        m.d.sync += summary.last_length.eq((final_byte[:12] & qp.mtu - 1) + (total != 0))
        with m.If(~known | self._fetched.error):
            m.d.sync += summary.status.eq(Status.LOC_QP_OP_ERR)
        with m.Elif(total > MAX_MESSAGE):
            m.d.sync += summary.status.eq(Status.LOC_LEN_ERR)

    def _free_head(self, link: Any) -> None:
        m, s = self._qp.m, self._qp.s
        m.d.comb += assign(self._slots.give, valid=1, payload=s.head)
        m.d.sync += [s.head.eq(link), self._reserved.eq(self._reserved - 1)]
        with m.If(s.sent != 0):
            m.d.sync += s.sent.eq(s.sent - 1)
        with m.Else():
            m.d.sync += s.unsent.eq(s.unsent - 1)

    def _complete_steps(self) -> None:
        qp, m, s, post = self._qp, self._qp.m, self._qp.s, self._qp.io.post
        head = view(_SUMMARY, "head")
        x = Fields("head", {"link": len(s.head), "age": 24, "error_age": 24, "outcome": 4})
        with m.State("COMPLETE"):
            m.d.comb += self._address.eq(s.head)
            m.d.sync += s.queued_complete.eq(0)
            m.next = "COMPLETE_LOAD"
            with m.If((s.sent == 0) & (s.unsent == 0)):
                qp.nothing_to_do()
        with m.State("COMPLETE_LOAD"):
            m.d.sync += head.eq(self.summary)
            m.d.sync += assign(
                x, link=self.link, age=qp.age(self.summary.last_psn), error_age=qp.age(s.error_psn)
            )
            m.next = "COMPLETE_JUDGE"
        with m.State("COMPLETE_JUDGE"):
            m.next = "COMPLETE_POST"
            with m.If((s.sent != 0) & (x.age >= qp.unacked)):
                m.d.sync += x.outcome.eq(Status.SUCCESS)
            with m.Elif(~qp.running):
                holds_error = (s.sent == 0) | (x.error_age >= x.age)
                m.d.sync += x.outcome.eq(Mux(holds_error, s.error, Status.WR_FLUSH_ERR))
            with m.Elif((s.sent == 0) & (head.status != 0)):
                qp.fail(head.status)
            with m.Else():
                qp.nothing_to_do()
        with m.State("COMPLETE_POST"):
            succeeded = x.outcome == Status.SUCCESS
            silent = succeeded & ~head.signalled
            m.d.comb += [post.valid.eq(~silent), post.cq.eq(qp.options.cq)]
            m.d.comb += assign(post.cqe, kind=CqeKind.SEND, status=x.outcome, index=s.completed)
            qp.name_qp(post.cqe)
            with m.If(silent | post.done & post.accepted):
                self._free_head(x.link)
                m.d.sync += assign(
                    s, completed=s.completed + 1, wimm=s.wimm - (succeeded & head.immediate)
                )
                with m.If(~succeeded & (x.outcome == s.error)):
                    m.d.sync += s.error.eq(Status.WR_FLUSH_ERR)
                m.d.comb += assign(qp.wake, complete=s.head != s.tail, send=head.immediate)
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
                s.clear(m, keep=OUTLIVES_RESET)
                m.d.sync += s.stale_fetches.eq(s.stale_fetches + s.fetching)
                m.next = "ROWS_BEGIN"
        with m.State("DISCARD_FREE"):
            self._free_head(self.link)
            m.next = "DISCARD"
