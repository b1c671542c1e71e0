"""How work requests leave their QP's list: with a completion, or at a reset with none."""

from amaranth.hdl import Mux, Signal, Value

from mrc_driver.rings import CqeKind, Status
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Declared, assign, field
from mrc_rtl.requestor.qp import OUTLIVES_RESET, Qp
from mrc_rtl.requestor.state import slots
from mrc_rtl.requestor.steps import Step
from mrc_rtl.requestor.work_queue import WorkQueue


class Head(Declared):
    """The oldest work request, and the batch that it leads."""

    any_sent = field()  # it has been sent whole
    acked = field()  # 7.2.1: its last packet has a transport ACK; then the same of the next
    signalled = field()
    immediate = field()
    faulty = field()
    status = field(4)
    error_age = field(24)  # of the QP's faulty PSN
    holds_error = field()
    succeeded = field()
    silent = field()  # it needs no entry in the ring
    outcome = field(4)
    link = field(slots)  # the request after the batch
    next_link = field(slots)  # and the one after that
    joins = field()  # the request after the batch ends just as its first
    closes = field()  # and no other could join after it
    more = field()  # another event may find something to complete


class Completing:
    """An event takes 5 cycles, 4 more if it writes to the ring, and 2 per further request.

    6.2.1: requests complete in the order of posting. A batch is of plain Writes that succeeded,
    so its entries differ only in their index.
    """

    def __init__(self, qp: Qp, work: WorkQueue) -> None:
        self._qp, self._work = qp, work
        self._x = Head("head", qp.whole)
        self.refused = Signal(name="completion_refused")
        """The ring is full."""

    def steps(self) -> None:
        self._judge_steps()
        if self._qp.batch > 1:
            self._batch_steps()
        self._post_step()
        self._discard_steps()

    def _free_head(self, link: Value) -> None:
        m, s = self._qp.m, self._qp.s
        self._work.give_back(s.head)
        m.d.sync += s.head.eq(link)
        with m.If(s.sent != 0):
            m.d.sync += s.sent.eq(s.sent - self._qp.more - 1)
        with m.Else():
            m.d.sync += s.unsent.eq(s.unsent - 1)

    def _judge_steps(self) -> None:
        qp, m, s, x, work = self._qp, self._qp.m, self._qp.s, self._x, self._work
        summary, age = work.summary, work.age
        self._acked = named(m, age >= qp.unacked)
        with m.State(Step.COMPLETE):
            work.look_at(s.head)
            m.d.sync += s.queued_complete.eq(0)
            m.d.sync += assign(
                x, error_age=qp.age(s.error_psn), any_sent=s.sent != 0, more=s.head != s.tail
            )
            m.next = Step.COMPLETE_LOAD
            with m.If((s.sent == 0) & (s.unsent == 0)):
                qp.nothing_to_do()
        with m.State(Step.COMPLETE_LOAD):
            qp.rely_on(qp.unacked)
            m.d.sync += assign(x, signalled=summary.signalled, immediate=summary.immediate)
            m.d.sync += assign(x, faulty=summary.faulty, status=summary.status, link=work.link)
            m.d.sync += assign(x, acked=self._acked, holds_error=x.error_age >= age)
            m.next = Step.COMPLETE_JUDGE
        with m.State(Step.COMPLETE_JUDGE):
            succeeded = named(m, x.any_sent & x.acked)
            silent = succeeded & ~x.signalled
            # Earlier requests without an ACK are flushed, since packets arrive in any order.
            failure = Mux(~x.any_sent | x.holds_error, s.error, Status.WR_FLUSH_ERR)
            outcome = Mux(succeeded, Status.SUCCESS, failure)
            m.d.sync += assign(x, succeeded=succeeded, silent=silent, outcome=outcome)
            with m.If(succeeded | ~qp.running):
                m.d.sync += qp.io.post.valid.eq(~silent)
                m.next = Step.COMPLETE_POST
            with m.Elif(~x.any_sent & x.faulty):
                qp.fail(x.status)  # 6.2.4
            with m.Else():
                qp.nothing_to_do()
            if qp.batch > 1:
                work.look_at(x.link)
                with m.If(succeeded & qp.running & ~x.immediate & ~s.ring_tight & (s.sent != 1)):
                    m.d.sync += qp.io.post.valid.eq(0)
                    m.next = Step.COMPLETE_NEXT

    def _batch_steps(self) -> None:
        qp, m, s, x, work = self._qp, self._qp.m, self._qp.s, self._x, self._work
        with m.State(Step.COMPLETE_NEXT):
            alike = (work.summary.signalled == x.signalled) & ~work.summary.immediate
            closes = (s.sent == qp.more + 2) | (qp.more == qp.batch - 2)
            m.d.sync += assign(x, acked=self._acked, joins=alike, closes=closes)
            m.d.sync += x.next_link.eq(work.link)
            m.next = Step.COMPLETE_JOIN
        with m.State(Step.COMPLETE_JOIN):
            work.look_at(x.next_link)
            joins = named(m, x.joins & x.acked)
            with m.If(joins):
                m.d.comb += assign(work.slots.put, valid=1, payload=x.link)
                m.d.comb += work.slots.place.eq(qp.more + 1)
                m.d.sync += [qp.more.eq(qp.more + 1), x.link.eq(x.next_link)]
                m.d.sync += x.more.eq(x.link != s.tail)
            with m.Else():
                m.d.sync += x.more.eq(x.acked)  # or else its ACK will wake the QP
            with m.If(joins & ~x.closes):
                m.next = Step.COMPLETE_NEXT
            with m.Else():
                m.d.sync += qp.io.post.valid.eq(~x.silent)
                m.next = Step.COMPLETE_POST

    def _post_step(self) -> None:
        qp, m, s, x, post = self._qp, self._qp.m, self._qp.s, self._x, self._qp.io.post
        with m.State(Step.COMPLETE_POST):
            m.d.comb += assign(post, cq=qp.options.cq, more=qp.more)
            m.d.comb += assign(post.cqe, kind=CqeKind.SEND, status=x.outcome, index=s.completed)
            qp.name_qp(post.cqe)
            with m.If(x.silent | post.done & post.accepted):
                self._free_head(x.link)
                m.d.sync += assign(s, completed=s.completed + qp.more + 1, ring_tight=0)
                m.d.sync += s.wimm.eq(s.wimm - (x.succeeded & x.immediate))
                with m.If(~x.succeeded & (x.outcome == s.error)):
                    m.d.sync += s.error.eq(Status.WR_FLUSH_ERR)
                m.d.comb += assign(qp.wake, complete=x.more, send=x.immediate & (s.unsent != 0))
                self._work.wake_fetch()
                qp.finish()
            with m.Elif(post.done):
                # A ring that refuses a batch may still have room for one.
                m.d.comb += [qp.wake.complete.eq(1), self.refused.eq(qp.more == 0)]
                m.d.sync += s.ring_tight.eq(1)
                qp.nothing_to_do()

    def _discard_steps(self) -> None:
        m, s = self._qp.m, self._qp.s
        with m.State(Step.DISCARD):
            self._work.look_at(s.head)
            m.next = Step.DISCARD_FREE
            with m.If((s.sent == 0) & (s.unsent == 0)):
                m.next = Step.DISCARD_END
        with m.State(Step.DISCARD_END):
            s.clear(m, keep=OUTLIVES_RESET)
            m.d.sync += s.stale_fetches.eq(s.stale_fetches + s.fetching)
            m.next = Step.ROWS_BEGIN
        with m.State(Step.DISCARD_FREE):
            self._free_head(self._work.link)
            m.next = Step.DISCARD
