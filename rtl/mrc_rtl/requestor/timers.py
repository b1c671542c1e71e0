"""A QP's timers: retransmission, the tail probe, pacing, and rounds of path probes."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from mrc_driver.rings import Status
from mrc_driver.trace import RequestorEvent as Event
from mrc_rtl.congestion.slot import Cause
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Block, Declared, Struct, assign, field, view
from mrc_rtl.lib.ram import Ram
from mrc_rtl.lib.steps import wait
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.requestor.record_pool import Loss
from mrc_rtl.requestor.retransmission_queue import RetransmissionQueue, Walk
from mrc_rtl.requestor.round_trip import RoundTrip
from mrc_rtl.requestor.steps import Step
from mrc_rtl.serial import before, due, saturate

_DEADLINE = data.StructLayout({"armed": 1, "at": 32})
_TIMERS = ("timer", "tail", "round", "pace")


class AlarmClock(Block):
    """Keeps each QP's earliest deadline, and looks at one QP per cycle, up to the highest in use.

    So an alarm is late by at most one cycle per QP. After one has been taken, the search waits
    until that event's new deadline is stored.
    """

    def __init__(self, qps: int) -> None:
        self._qps = qps
        super().__init__(
            {
                "now": In(32),
                "set": In(1),
                "context": In(range(qps)),
                "deadlines": In(data.ArrayLayout(_DEADLINE, len(_TIMERS))),
                "answers_alarm": In(1),
                "alarm": Out(stream.Signature(range(qps))),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        ram = Ram(m, "deadlines", _DEADLINE, self._qps)
        ram.wipe()

        def sooner(a: Struct, b: Struct) -> Value:
            return Mux(a.armed & (~b.armed | before(a.at, b.at, 32)), a, b)

        two, others, first = (view(_DEADLINE, name) for name in ("two", "others", "first"))
        valid = Signal(2)
        answers = Signal(3)
        contexts = Signal(2 * len(self.context))
        context = contexts[len(self.context) :]
        highest = Signal.like(self.context)
        m.d.sync += [
            two.eq(sooner(self.deadlines[0], self.deadlines[1])),
            others.eq(sooner(self.deadlines[2], self.deadlines[3])),
            first.eq(sooner(two, others)),
            valid.eq(Cat(self.set, valid)),
            answers.eq(Cat(self.set & self.answers_alarm, answers)),
            contexts.eq(Cat(self.context, contexts)),
        ]
        with m.If(valid[1]):
            ram.write(context, first)
            with m.If(first.armed & (context > highest)):
                m.d.sync += highest.eq(context)

        at, read, tested = (Signal.like(self.context, name=n) for n in ("at", "read", "tested"))
        stored, deadline = ram.read(at), view(_DEADLINE, "deadline")
        searching = Signal(init=1)
        filled = Signal(2)
        started = Signal()
        m.d.sync += [
            read.eq(at),
            tested.eq(read),
            deadline.eq(stored),
            started.eq(started | self.set),
        ]
        m.d.sync += filled.eq(Mux(searching & started, Cat(1, filled), 0))
        with m.If(searching):
            m.d.sync += at.eq(Mux(at == highest, 0, at + 1))
            with m.If(filled[1] & deadline.armed & due(deadline.at, self.now)):
                m.d.sync += assign(self.alarm, valid=1, payload=tested)
                m.d.sync += [searching.eq(0), at.eq(read)]
        with m.If(self.alarm.ready):
            m.d.sync += self.alarm.valid.eq(0)
        with m.If(answers[2]):
            m.d.sync += searching.eq(1)
        return m


class Due(Declared):
    # Which timers have expired.
    timer = field()
    tail = field()
    round = field()
    pace = field()
    waiting = field()  # all that is missing only waits its turn to be resent
    oldest = field()  # the sweep is at cack_psn + 1
    any_lost = field()  # so far in the sweep
    any_in_flight = field()
    soon = field(32)  # a quarter of a timeout from now
    ack_at = field(32)  # when the transport ACK for the last write is overdue
    ack_due = field()
    given_up = field()  # 7.4.2: no retry is left to ask for it


class Timers:
    def __init__(self, qp: Qp, queue: RetransmissionQueue, rtt: RoundTrip) -> None:
        self._qp, self._queue, self._rtt, m = qp, queue, rtt, qp.m
        self.unanswered = Signal(name="timer_unanswered")
        """The step before woke the QP to resend to a peer that has stopped answering."""
        m.d.sync += self.unanswered.eq(0)
        m.submodules.alarm_clock = self.clock = clock = AlarmClock(qp.config.qps)
        m.d.comb += assign(clock, now=qp.io.now, set=qp.engine.write_back, context=qp.context)
        m.d.comb += clock.answers_alarm.eq(qp.event == Event.TIMER)
        for deadline, name in zip(clock.deadlines, _TIMERS, strict=True):
            m.d.comb += assign(
                deadline, armed=getattr(qp.s, f"{name}_armed"), at=getattr(qp.s, f"{name}_at")
            )
        self._x = x = Due("due", qp.whole)
        qp.follow(x.ack_due, due(x.ack_at, qp.now))
        qp.follow(x.given_up, qp.exhausted(qp.s.ack_retries))
        qp.follow(x.oldest, queue.psn == qp.oldest)
        qp.follow(x.any_lost, qp.lost != 0)
        qp.follow(x.soon, qp.now + qp.first_wait[2:])

    def steps(self) -> None:
        qp, m, s, x, queue = self._qp, self._qp.m, self._qp.s, self._x, self._queue
        with m.State(Step.TIMER):
            for name in _TIMERS:
                expired = getattr(s, f"{name}_armed") & due(getattr(s, f"{name}_at"), qp.now)
                m.d.sync += getattr(x, name).eq(expired)
            m.d.sync += [
                *assign(x, any_in_flight=0),
                # Packets that only wait their turn need no probe.
                x.waiting.eq(s.resend_pending & (s.inflight <= 0) & ~s.unheard),
                queue.resends.eq(s.ack_retries),
            ]
            m.next = Step.TIMER_EXPIRE
        with m.State(Step.TIMER_EXPIRE):
            qp.rely_on(qp.any_unacked, qp.first_expiry, qp.oldest)
            # An idle QP must stay out of line, or its next write would not count as waking it.
            has_work = named(m, qp.any_unacked | (s.unsent != 0) | s.resend_pending)
            m.d.comb += qp.wake.send.eq(has_work & (x.timer | x.tail | x.pace))
            tail_due = named(m, qp.any_unacked & ~x.waiting)
            unanswered = named(m, Mux(x.tail, tail_due & s.unheard, s.unanswered))
            m.d.sync += [s.unanswered.eq(unanswered), self.unanswered.eq(x.timer & unanswered)]
            with m.If(x.tail):
                m.d.sync += assign(s, tail_armed=0, tail_due=tail_due)
            with m.If(x.pace):
                m.d.sync += s.pace_armed.eq(0)
            with m.If(x.round):
                m.d.sync += s.round_armed.eq(0)
                # While nothing at all comes back, a lost probe would say nothing about its path.
                with m.If(((s.sent != 0) | (s.unsent != 0) | s.receiving) & ~unanswered):
                    m.d.sync += assign(s, probing=1, probe_from=0, round_serial=s.round_serial + 1)
                    m.d.sync += assign(s, check_reverse=s.receiving, receiving=0)
                    m.d.comb += qp.wake.probe.eq(1)
            with m.If(x.timer):
                # The controller may have restored the EVs of an empty plane.
                m.d.sync += assign(
                    s, timer_armed=qp.any_unacked, timer_at=qp.first_expiry, empty_planes=0
                )
            with m.If(x.timer & qp.any_unacked):
                queue.walk(Walk.SWEEP, qp.oldest)
            with m.Elif(x.timer | x.tail | x.round | x.pace):
                qp.finish()
            with m.Else():
                qp.nothing_to_do()
        self._sweep_steps()

    def _sweep_steps(self) -> None:
        """7.4.1: queue a resend of each packet whose wait is over, and set the timer anew."""
        qp, m, s, x, queue = self._qp, self._qp.m, self._qp.s, self._x, self._queue
        record, found = queue.record, queue.found
        backlog = named(m, s.resend_pending & ~s.unanswered)
        with m.State(Step.SWEEP_FOUND):
            qp.rely_on(found.expired, found.resent, found.before_timer, x.oldest, x.any_lost)
            # If nothing at all comes back, the first timeout stands for the whole window.
            with m.If(~found.expired & ~(x.any_lost & s.unanswered & ~found.resent)):
                m.d.sync += x.any_in_flight.eq(1)
                with m.If(~x.any_in_flight | found.before_timer):
                    m.d.sync += s.timer_at.eq(record.expires)
                queue.walk_from(queue.psn + 1)
                # Every later packet was first sent later, or can wait for the next sweep.
                with m.If(~found.resent | backlog):
                    m.next = Step.SWEEP_END
            with m.Elif(found.exhausted):
                qp.fail(Status.RETRY_EXC_ERR)  # 7.4.2
            with m.Else():
                queue.declare_lost(Loss.TIMED_OUT)
                with m.If(x.oldest):
                    self._rtt.timed_out()
        with m.State(Step.SWEEP_END):
            queue.rely_on_wait()
            qp.rely_on(x.any_lost, x.soon)
            m.d.sync += s.unblocked.eq(queue.any_missing & ~x.any_in_flight)
            m.d.sync += x.ack_at.eq(s.sent_at + queue.wait)
            # Each resend expires just after it is answered, and a sweep for each would crowd
            # them out.
            with m.If(x.any_in_flight & backlog):
                m.d.sync += s.timer_at.eq(x.soon)
            with m.If(x.any_lost):
                m.d.comb += qp.counts.timeouts.eq(1)
                m.d.sync += qp.begin_feedback(Cause.TIMER).lost.eq(saturate(qp.lost, 24))
            with m.If(queue.any_missing | s.solicit_ack):
                qp.finish()
            with m.Else():
                m.next = Step.ACK_TEST
        wait(m, Step.ACK_TEST, Step.ACK_OVERDUE)
        # 7.2.1: all has arrived, but only a transport ACK completes it. A duplicate draws one.
        with m.State(Step.ACK_OVERDUE):
            qp.rely_on(x.ack_due, x.given_up)
            with m.If(~x.ack_due):
                m.d.sync += s.timer_at.eq(x.ack_at)
                qp.finish()
            with m.Elif(x.given_up):
                qp.fail(Status.RETRY_EXC_ERR)
            with m.Else():
                m.d.comb += qp.counts.timeouts.eq(1)
                m.d.sync += assign(
                    s, solicit_ack=1, ack_retries=s.ack_retries + (s.ack_retries != 31)
                )
                qp.finish()
