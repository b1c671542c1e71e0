"""One bank of the requestor: where its events come from, and the steps that each begins with."""

from typing import Any

from amaranth.hdl import Module, Mux, Signal, Value, ValueLike

from mrc_driver import trace
from mrc_driver.commands import Op, QpState
from mrc_driver.config import NicConfig
from mrc_driver.rings import Status
from mrc_driver.trace import RequestorEvent as Event
from mrc_rtl.congestion.slot import Cause
from mrc_rtl.host.contract import argument, context_of
from mrc_rtl.lib.block import Block, Declared, Struct, assign, copy, field
from mrc_rtl.lib.sequencer import Source
from mrc_rtl.lib.streams import Fifo
from mrc_rtl.requestor.completing import Completing
from mrc_rtl.requestor.fetching import Fetching
from mrc_rtl.requestor.mpr_window import MprWindow
from mrc_rtl.requestor.parts import Parts
from mrc_rtl.requestor.ports import engine_signature
from mrc_rtl.requestor.precedence import others_wait, sending_waits
from mrc_rtl.requestor.qp import QUEUES, Qp
from mrc_rtl.requestor.responses import Responses
from mrc_rtl.requestor.round_trip import FIRST_MARGIN
from mrc_rtl.requestor.scheduler import Line, Scheduler
from mrc_rtl.requestor.sending import Sending
from mrc_rtl.requestor.steps import Step
from mrc_rtl.requestor.timers import Timers
from mrc_rtl.requestor.work_queue import WorkQueue

PAUSE = 64  # cycles between path probes, and after a full ring refused a completion


class Given(Declared):
    """What came with the event."""

    cwnd = field(24)  # from congestion control
    failed = field()  # the responder's half of the QP has
    psn = field(24)  # of the packet whose payload could not be read
    plane = field(3)


class Engine(Block):
    """One state machine over one QP's state at a time; the other files here define its steps."""

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(engine_signature(config))

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        qp = Qp(m, self._config, self)
        parts = Parts(qp)
        m.submodules.scheduler = scheduler = Scheduler(self._config)
        m.d.comb += assign(scheduler, burst=self.settings.burst, contended=self.contended)
        m.d.comb += self.contends.eq(scheduler.contends)
        sending, responses = Sending(qp, parts, scheduler), Responses(qp, parts)
        timers = Timers(qp, parts.queue, parts.rtt)
        s = qp.s
        idle = (s.unsent == 0) & ((s.sent == 0) | (s.fetched == s.posted))
        woken = Mux(qp.wake_now.send & idle, Line.WOKEN, Line.BUSY)
        m.d.comb += scheduler.line.eq(Mux(timers.unanswered, Line.UNANSWERED, woken))

        fetching, completing = Fetching(qp, parts.work), Completing(qp, parts.work)
        given = Given("given", self._config)
        with m.If(qp.engine.load):
            m.d.sync += assign(
                given, cwnd=self.window.payload.cwnd, failed=self.note.payload.failed
            )
            m.d.sync += copy(given, self.read_fault.payload, ("psn", "plane"))
        queues = self._work_queues(m, qp, scheduler)
        sources = self._sources(qp, queues, parts.work, completing, scheduler, timers)
        m.d.comb += self.checked.ready.eq(sources[Event.WQE].taken | fetching.took_next)
        with qp.engine.steps(sources):
            self._small_steps(qp, parts.window, given)
            parts.pacing.steps(given.cwnd)
            for part in (
                fetching,
                completing,
                sending,
                responses,
                parts.queue,
                timers,
                parts.health,
            ):
                part.steps()
            parts.evs.reset_steps()
            qp.fail_step()
            qp.notify_step(responses.reply.packet)
        parts.rtt.after_steps()
        parts.balance.after_steps()
        for name in QUEUES:
            with m.If(getattr(qp.wake, name) | getattr(qp.wake_now, name)):
                m.d.sync += getattr(qp.s, f"queued_{name}").eq(1)

        with m.If(qp.wake.send | qp.wake_now.send):
            m.d.sync += qp.s.held_back.eq(0)

        m.d.comb += self.command_done.eq(qp.engine.write_back & (qp.event == Event.COMMAND))
        m.d.comb += self.idle.eq(qp.engine.idle)
        m.d.comb += self.trace.valid.eq(qp.engine.write_back & qp.traced)
        m.d.comb += copy(self.trace.payload, qp, trace.REQUESTOR_INPUTS.fields)
        m.d.comb += self.trace.payload.context.eq(qp.number)
        # In a run, `qp.plane` has moved on by now. An event that has `more` has no plane.
        packetiser = parts.packetiser
        plane = Mux(packetiser.pending, packetiser.order.plane, qp.plane | qp.more)
        m.d.comb += self.trace.payload.plane.eq(plane)
        m.d.comb += copy(self.trace.payload, qp.s, trace.REQUESTOR_STATE.fields)
        m.d.comb += self.trace.payload.timer_at.eq(Mux(qp.s.timer_armed, qp.s.timer_at, 0))
        return m

    def _work_queues(self, m: Module, qp: Qp, scheduler: Scheduler) -> dict[str, Struct]:
        """A QP is in each queue at most once, so none can overflow."""
        outputs = {}
        for name in QUEUES:
            tail = scheduler.wake
            if name != "send":
                fifo = Fifo(range(qp.config.qps), qp.config.qps, quick=name == "fetch")
                m.submodules[f"{name}_queue"] = fifo
                tail, outputs[name] = fifo.i, fifo.o
            absent, joins = ~getattr(qp.s, f"queued_{name}"), Signal(name=f"joins_{name}")
            m.d.sync += joins.eq(getattr(qp.wake, name) & absent)
            m.d.comb += tail.valid.eq(joins | getattr(qp.wake_now, name) & absent)
            m.d.comb += tail.payload.eq(qp.context)
        return outputs

    @staticmethod
    def _rested(m: Module, name: str, start: Value) -> Signal:
        left = Signal(range(PAUSE), name=f"{name}_pause")
        rested = Signal(name=f"{name}_rested")
        m.d.sync += left.eq(Mux(start, PAUSE - 2, left - (left != 0)))
        m.d.sync += rested.eq(~start & (left == 0))
        return rested

    def _sources(
        self,
        qp: Qp,
        queues: dict[str, Struct],
        work: WorkQueue,
        completing: Completing,
        scheduler: Scheduler,
        timers: Timers,
    ) -> dict[int, Source]:
        m = qp.m
        young_run = others_wait(qp, scheduler.o.ready)

        def source(
            port: Struct, context: Value | None, step: Step, allowed: ValueLike = 1
        ) -> Source:
            context = port.payload if context is None else qp.local(context)
            waits = self.bus.hold if step is Step.SEND else self.bus.hold | young_run
            return Source(port.valid & allowed & ~waits, context, port.ready, step)

        any_lane = Signal()
        m.d.sync += any_lane.eq((self.lanes.idle & self.ports).any() & self.may_send)
        may_send = any_lane & ~sending_waits(qp)
        may_feed = self.feedback_room
        may_probe = self._rested(m, "probe", queues["probe"].ready)
        if self._config.bank_count > 1:
            may_probe &= self.may_probe
        may_complete = self._rested(m, "complete", completing.refused)
        window, fault, response = self.window, self.read_fault, self.response
        checked = self.checked

        def late(name: str, context: Value) -> Signal:
            """A context is needed only a cycle after its offer, so a far one can be registered."""
            held = Signal(range(self._config.qps), name=f"{name}_context", reset_less=True)
            m.d.sync += held.eq(context)
            return held

        faulty = late("fault", context_of(fault.payload.source_qp, self._config))
        answered = late("answered", response.payload.context)
        given_work = late("checked", checked.payload.context)
        appends = Signal()
        # A WQE event takes further requests by itself, so no offer would hold meanwhile.
        appending = (qp.event == Event.WQE) & ~qp.engine.between & (qp.batch > 1)
        return {
            Event.COMMAND: source(self.command, self.bus.index, Step.COMMAND, may_feed),
            # These two are taken even on hold, or what sends them could never become idle.
            Event.WINDOW: Source(
                window.valid & ~young_run,
                qp.local(window.payload.context),
                window.ready,
                Step.WINDOW,
            ),
            Event.WQE: Source(
                checked.valid & ~appending & ~young_run,
                qp.local(given_work),
                appends,
                Step.WQE,
            ),
            Event.NOTE: source(self.note, self.note.payload.context, Step.NOTE),
            Event.READ_FAULT: source(fault, faulty, Step.READ_FAULT),
            Event.RESPONSE: source(response, answered, Step.RESPONSE, may_feed),
            Event.DOORBELL: source(self.doorbell, self.doorbell.payload.queue, Step.DOORBELL),
            Event.FETCH: source(
                queues["fetch"], None, Step.FETCH, work.slots.free.any() & self.ring_room
            ),
            Event.TIMER: source(timers.clock.alarm, None, Step.TIMER, may_feed),
            Event.COMPLETE: source(queues["complete"], None, Step.COMPLETE, may_complete),
            Event.PROBE: source(queues["probe"], None, Step.PROBE, may_probe),
            Event.SEND: source(scheduler.o, None, Step.SEND, may_send),
        }

    def _small_steps(self, qp: Qp, window: MprWindow, given: Given) -> None:
        m, s, op = qp.m, qp.s, self.bus.op
        age = Signal(24, name="fault_age", reset_less=True)
        current = Signal(name="fault_current")
        with m.State(Step.COMMAND):
            with m.If(op[Op.RESET_QP]):
                m.d.sync += s.state.eq(QpState.RESET)
                m.next = Step.RELEASE
            with m.Elif(op[Op.FAIL_QP] & qp.running):
                qp.fail(Status.WR_FLUSH_ERR, tell_responder=False)
            with m.Elif(op[Op.START_REQUESTOR] & (s.state == QpState.RESET)):
                first = argument(self.bus, Op.START_REQUESTOR)
                m.d.sync += assign(
                    s, state=QpState.RUNNING, tail_psn=first.psn, margin=FIRST_MARGIN
                )
                m.d.sync += assign(
                    s, posted=first.index, fetched=first.index, completed=first.index
                )
                m.d.sync += assign(s, msn=first.msn - 1, rqmsn=first.msn - 1)
                window.start(first.psn)  # 7.4.4
                qp.begin_feedback(Cause.START)
                m.next = Step.ROWS_BEGIN
            with m.Else():
                qp.finish()
        with m.State(Step.NOTE):
            m.next = Step.NOTE_TAKE
        with m.State(Step.NOTE_TAKE):
            with m.If(qp.running & given.failed):
                qp.fail(Status.WR_FLUSH_ERR, tell_responder=False)
            with m.Else():
                with m.If(qp.running):
                    m.d.sync += s.receiving.eq(1)
                    qp.plan_round()
                qp.finish()
        with m.State(Step.READ_FAULT):
            m.d.comb += qp.counts.read_faults.eq(1)
            m.d.sync += [qp.plane.eq(given.plane), age.eq(qp.age(given.psn))]
            m.next = Step.READ_FAULT_TEST
        with m.State(Step.READ_FAULT_TEST):
            m.d.sync += current.eq(age < qp.unacked)
            m.next = Step.READ_FAULT_TAKE
        with m.State(Step.READ_FAULT_TAKE):
            with m.If(qp.running & current):
                qp.fail(Status.LOC_PROT_ERR, given.psn)  # 6.2.4
            with m.Else():
                qp.finish()
