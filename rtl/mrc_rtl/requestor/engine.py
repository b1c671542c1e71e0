"""One bank of the requestor: where its events come from, and the steps that each begins with."""

from typing import Any

from amaranth.hdl import Module, Mux, Signal

from mrc_driver import trace
from mrc_driver.commands import Op, QpState
from mrc_driver.config import NicConfig
from mrc_driver.rings import Status
from mrc_driver.trace import RequestorEvent as Event
from mrc_rtl.congestion.slot import Cause
from mrc_rtl.host.contract import argument, context_of
from mrc_rtl.lib.block import Block, Fields, assign, copy
from mrc_rtl.lib.sequencer import Source
from mrc_rtl.lib.streams import Fifo
from mrc_rtl.requestor.mpr_window import MprWindow
from mrc_rtl.requestor.parts import Parts
from mrc_rtl.requestor.ports import engine_signature
from mrc_rtl.requestor.qp import QUEUES, Qp
from mrc_rtl.requestor.responses import Responses
from mrc_rtl.requestor.round_trip import FIRST_MARGIN
from mrc_rtl.requestor.scheduler import Line, Scheduler
from mrc_rtl.requestor.sending import Sending
from mrc_rtl.requestor.timers import Timers
from mrc_rtl.requestor.work_queue import WorkQueue

_BATCH = 16  # responses that may go ahead of the packet after one with AckReq
PAUSE = 64  # cycles between path probes, and after a full ring refused a completion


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

        given = Fields("given", {"cwnd": 24, "failed": 1, "psn": 24, "plane": 3})
        with m.If(qp.engine.load):
            m.d.sync += assign(
                given, cwnd=self.window.payload.cwnd, failed=self.note.payload.failed
            )
            m.d.sync += copy(given, self.read_fault.payload, ("psn", "plane"))
        queues = self._work_queues(m, qp, scheduler)
        with qp.engine.steps(self._sources(qp, queues, parts.work, scheduler, timers)):
            self._small_steps(qp, parts.window, given)
            parts.pacing.steps(given.cwnd)
            for part in (parts.work, sending, responses, parts.queue, timers, parts.health):
                part.steps()
            parts.evs.reset_steps()
            qp.fail_step()
            qp.notify_step(responses.packet)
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
        m.d.comb += copy(self.trace.payload, qp.s, trace.REQUESTOR_STATE.fields)
        m.d.comb += self.trace.payload.timer_at.eq(Mux(qp.s.timer_armed, qp.s.timer_at, 0))
        return m

    def _work_queues(self, m: Module, qp: Qp, scheduler: Scheduler) -> dict[str, Any]:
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
    def _rested(m: Module, name: str, start: Any) -> Any:
        left = Signal(range(PAUSE), name=f"{name}_pause")
        rested = Signal(name=f"{name}_rested")
        m.d.sync += left.eq(Mux(start, PAUSE - 2, left - (left != 0)))
        m.d.sync += rested.eq(~start & (left == 0))
        return rested

    def _sources(
        self, qp: Qp, queues: dict[str, Any], work: WorkQueue, scheduler: Scheduler, timers: Timers
    ) -> dict[int, Source]:
        m = qp.m

        def source(port: Any, context: Any, step: str, allowed: Any = 1) -> Source:
            context = port.payload if context is None else qp.local(context)
            return Source(port.valid & allowed & ~self.bus.hold, context, port.ready, step)

        # A packet's replies take longer than the packet. If each asked for them, as with small
        # messages or a full window, they would swamp the engine; so waiting ones go first.
        passed = Signal(range(_BATCH), name="responses_ahead")
        replies_first = Signal()
        with m.If(self.order.valid & ~self.order.payload.probe):
            m.d.sync += [passed.eq(0), replies_first.eq(self.order.payload.ack_req)]
        with m.Elif(self.response.ready):
            m.d.sync += [passed.eq(passed + 1), replies_first.eq(replies_first & ~passed.all())]
        any_lane = Signal()
        m.d.sync += any_lane.eq((self.lanes.idle & self.ports).any() & self.may_send)
        may_send = any_lane & ~(self.response.valid & replies_first)
        may_feed = self.feedback_room
        may_probe = self._rested(m, "probe", queues["probe"].ready)
        if self._config.bank_count > 1:
            may_probe &= self.may_probe
        may_complete = self._rested(m, "complete", work.refused)
        window, fault, response = self.window, self.read_fault, self.response
        checked, faulty = self.checked, Signal(range(self._config.qps), name="fault_context")
        m.d.sync += faulty.eq(context_of(fault.payload.source_qp, self._config))
        return {
            Event.COMMAND: source(self.command, self.bus.index, "COMMAND", may_feed),
            # These two are taken even on hold, or what sends them could never become idle.
            Event.WINDOW: Source(
                window.valid, qp.local(window.payload.context), window.ready, "WINDOW"
            ),
            Event.WQE: Source(
                checked.valid, qp.local(checked.payload.context), checked.ready, "WQE"
            ),
            Event.NOTE: source(self.note, self.note.payload.context, "NOTE"),
            Event.READ_FAULT: source(fault, faulty, "READ_FAULT"),
            Event.RESPONSE: source(response, response.payload.context, "RESPONSE", may_feed),
            Event.DOORBELL: source(self.doorbell, self.doorbell.payload.queue, "DOORBELL"),
            Event.FETCH: source(queues["fetch"], None, "FETCH", work.any_slot & self.ring_room),
            Event.TIMER: source(timers.clock.alarm, None, "TIMER", may_feed),
            Event.COMPLETE: source(queues["complete"], None, "COMPLETE", may_complete),
            Event.PROBE: source(queues["probe"], None, "PROBE", may_probe),
            Event.SEND: source(scheduler.o, None, "SEND", may_send),
        }

    def _small_steps(self, qp: Qp, window: MprWindow, given: Fields) -> None:
        m, s, op = qp.m, qp.s, self.bus.op
        age = Signal(24, name="fault_age", reset_less=True)
        current = Signal(name="fault_current")
        with m.State("COMMAND"):
            with m.If(op[Op.RESET_QP]):
                m.d.sync += s.state.eq(QpState.RESET)
                m.next = "RELEASE"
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
                window.start(first.psn)
                qp.begin_feedback(Cause.START)
                m.next = "ROWS_BEGIN"
            with m.Else():
                qp.finish()
        with m.State("NOTE"):
            m.next = "NOTE_TAKE"
        with m.State("NOTE_TAKE"):
            with m.If(qp.running & given.failed):
                qp.fail(Status.WR_FLUSH_ERR, tell_responder=False)
            with m.Else():
                with m.If(qp.running):
                    m.d.sync += s.receiving.eq(1)
                    qp.plan_round()
                qp.finish()
        with m.State("READ_FAULT"):
            m.d.comb += qp.counts.read_faults.eq(1)
            m.d.sync += [qp.plane.eq(given.plane), age.eq(qp.age(given.psn))]
            m.next = "READ_FAULT_TEST"
        with m.State("READ_FAULT_TEST"):
            m.d.sync += current.eq(age < qp.unacked)
            m.next = "READ_FAULT_TAKE"
        with m.State("READ_FAULT_TAKE"):
            with m.If(qp.running & current):
                qp.fail(Status.LOC_PROT_ERR, given.psn)
            with m.Else():
                qp.finish()
