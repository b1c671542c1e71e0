"""Feeds the model what crossed the pins, in the order of the trace port, and compares."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence, Sized

from mrc_driver import NicConfig, registers
from mrc_driver.commands import Op
from mrc_driver.config import FIRST_QP, REVISION
from mrc_driver.trace import BATCHED_EVENTS, FRAME_SENT, RequestorEvent, ResponderEvent, RingEvent
from mrc_driver.verdict import Verdict
from mrc_golden.congestion.slot import Algorithm
from mrc_golden.requestor import sending, timers
from mrc_golden.responder.commit import Kind
from mrc_golden.serial import due
from mrc_golden.shared import IllegalStep
from mrc_sim.limits import Limits
from mrc_sim.lockstep.banks import bring_forward
from mrc_sim.lockstep.bounds import Overdue
from mrc_sim.lockstep.fence import Fence
from mrc_sim.lockstep.inputs import SLACK, Clock, History
from mrc_sim.lockstep.offers import Offers
from mrc_sim.lockstep.pins import Difference, Pins, expect
from mrc_sim.lockstep.progress import Progress
from mrc_sim.lockstep.revisions import LOOSELY_DRAINED, WITHOUT_FENCE
from mrc_sim.lockstep.room import Room
from mrc_sim.lockstep.states import requestor_state, responder_state
from mrc_sim.lockstep.trace_file import Record, is_batch
from mrc_sim.lockstep.wording import EVENT_NAMES, RECENT_RECORDS, summary

_VERDICT_NAMES = {int(verdict): verdict.name for verdict in Verdict}
_COUNTERS = {register.offset for register in registers.COUNTERS.values()}
_LACKS = (Verdict.OVERFLOW, Verdict.NO_BUFFER, Verdict.NO_SLOT)
_SETTLED = 64
"""Cycles without an event after which a counter must read exactly as the model's."""


class Mismatch(Exception):
    """The RTL did not do what the model does. The message is the whole report."""

    sides: Sequence[tuple[str, object, object]] = ()
    """What was compared: its name, the model's value and the RTL's."""


def _need(queue: Sized, what: str) -> None:
    if not queue:
        raise IllegalStep(f"it took {what}, but there is none")


def _show(value: object) -> str:
    return f"{value} ({value:#x})" if isinstance(value, int) and value > 9 else str(value)


class Checker:
    def __init__(
        self, config: NicConfig, congestion: Algorithm, replay: str, revision: int = REVISION
    ) -> None:
        self._pins = Pins(config, congestion, revision)
        self._model = self.model = self._pins.model
        self._config, self._replay = config, replay
        self._clock = Clock(config)
        self._ports = History("ports sampled", self._model.ports)
        self._link = History("link_up reported", self._model.link)
        self._frames: list[deque[Record]] = [deque() for _ in range(config.planes)]
        self._progress = Progress(self._pins, self._frames, self._clock)
        self._room, self._offers = Room(self._pins), Offers(self._pins)
        self._fence = None if revision in WITHOUT_FENCE else Fence(self._pins)
        self._grace_cycles = LOOSELY_DRAINED.get(revision, 0)
        self._recent: deque[Record] = deque(maxlen=RECENT_RECORDS)
        self._cycle = 0
        self._last: dict[str, int] = {}
        self._banks = config.bank_count
        self._committed: dict[tuple[str, int], int] = {}
        self._irq = self._irq_rises = 0
        self.events = 0

    def account(self) -> Limits:
        """From now on, keep track of what holds each QP back."""
        self._progress.limits = limits = Limits(lambda: self._cycle, self._config.tx_buffer)
        return limits

    def feed(self, record: Record, where: str) -> None:
        try:
            cycle, kind = record["cycle"], record["kind"]
            if cycle < self._cycle:
                raise Difference("cycle", f"at least {self._cycle}", cycle)
            if cycle > self._cycle or kind == "end":
                self._cycle = self._pins.cycle = cycle
                self._progress.advance(cycle, kind == "end")
            handler: Callable[[Record], None]
            handler = self._on_lane if kind.startswith("lane") else getattr(self, f"_on_{kind}")
            handler(record)
        except (Difference, IllegalStep) as fault:
            mismatch = Mismatch(self._report(fault, record, where))
            illegal = [("step", "does not allow it", fault)]
            mismatch.sides = fault.sides if isinstance(fault, Difference) else illegal
            raise mismatch from None
        if kind not in ("reg_read", "reg_write"):
            self._last[kind] = self._cycle
        self._recent.append(record)
        self.events += 1

    def _report(self, fault: Difference | IllegalStep, record: Record, where: str) -> str:
        qp = record["context"] + FIRST_QP if "context" in record else None
        if isinstance(fault, Difference):
            qp = fault.qp if isinstance(fault, Overdue) else fault.qp or qp
            body = [fault.what, f"  model: {_show(fault.model)}", f"  RTL:   {_show(fault.rtl)}"]
        else:
            body = [f"the RTL took a step that the model does not allow: {fault}"]
        if record.get("unknown"):
            body.append(f"Bytes of its data were X or Z, and count as 0: {record['unknown']}")
        title = f"Mismatch at cycle {record['cycle']}" + (f", QP {qp}" if qp else "")
        return "\n".join(
            [
                f"{title} ({where}): {body[0]}",
                *body[1:],
                "The events before it, and then the event itself:",
                *map(summary, [*self._recent, record]),
                f"Replay: {self._replay}",
            ]
        )

    def unfinished(self) -> bool:
        """Whether work is posted and not completed, be it for lack of an answer or of a link."""
        return bool(self._progress.unfinished())

    def outstanding(self) -> list[str]:
        """What the NIC has yet to do by itself."""
        model = self._model
        requestor, responder, shared = model.requestor, model.responder, model.shared
        counts = {
            "frames without a verdict": sum(map(len, self._frames)),
            "requests": sum(map(len, responder.requests)),
            "responses": sum(map(len, requestor.responses)),
            "entries to commit": len(model.commit.queue),
            "commands": len(model.commands) + len(requestor.commands) + len(responder.commands),
            "doorbells": len(requestor.doorbells)
            + len(responder.doorbells)
            + len(model.completions.doorbells),
            "fetched work requests": len(requestor.ring_data),
            "new windows": len(requestor.windows),
            "read faults": sum(map(len, requestor.read_faults)),
            "messages between the engines": len(shared.notes)
            + len(shared.requestor_errors)
            + len(model.commit.errors),
            "work requests to complete": sum(map(requestor.can_complete, requestor.qps.values())),
            "change of link_up to report": int(model.link != model.link_reported),
            "frames to tell the host of": len(model.slow_path.reportable()),
            "interrupt to raise": int(model.completions.irq and not self._irq),
            **self._progress.undone(self._grace_cycles),
        }
        return [f"{n} {what}" for what, n in counts.items() if n] + self._pins.outstanding()

    # Pins.

    def _on_reg_write(self, r: Record) -> None:
        if r["addr"] == registers.TIME.offset:
            self._clock.set(r["cycle"], r["value"])
        elif r["addr"] == registers.FRAME_DOORBELL.offset:
            self._room.slots_given(r["cycle"])
        self._model.write32(r["addr"], r["value"])
        self._ports.set(r["cycle"], self._model.ports)
        self._progress.inputs_changed(r["addr"])

    def _on_reg_read(self, r: Record) -> None:
        addr, cycle, expected = r["addr"], r["cycle"], self._model.read32(r["addr"])
        if addr == registers.TIME.offset:
            self._clock.check(r["value"], cycle - 1024, cycle)
        elif addr == registers.LINK.offset:
            self._link.check(r["value"], cycle - _SETTLED)
        elif addr == registers.DRAINED.offset and self._fence:
            self._fence.check(r["value"])
        elif addr == registers.COUNTERS["ring_write_faults"].offset:
            pass  # responses to ring writes are not in the trace
        elif addr not in _COUNTERS or cycle - max(self._last.values(), default=0) > _SETTLED:
            names = [x.name for x in registers.REGISTERS.values() if x.offset == addr]
            expect(f"register {names[0] if names else hex(addr)}", expected, r["value"])

    def _on_link(self, r: Record) -> None:
        self._model.link = r["up"]
        self._link.set(r["cycle"], r["up"])
        self._ports.set(r["cycle"], self._model.ports)
        self._progress.inputs_changed()

    def _on_irq(self, r: Record) -> None:
        if r["level"] and not self._irq:
            self._irq_rises += 1
            if self._irq_rises > self._model.completions.interrupts:
                raise Difference("irq", 0, 1)
        self._irq = r["level"]

    def _on_rx(self, r: Record) -> None:
        self._frames[r["plane"]].append(r)

    def _on_tx(self, r: Record) -> None:
        self._room.frame_leaving(r["plane"], r["cycle"])
        self._offers.check(r, self._pins.saw_tx(r["plane"], r["data"]))

    def _on_dma_read(self, r: Record) -> None:
        self._offers.check(r)
        self._pins.saw_dma_read(r["plane"], r["addr"], r["data"], r["error"])

    def _on_dma_write(self, r: Record) -> None:
        if self._pins.saw_dma_write(r["plane"], r["addr"], r["data"]):
            self._offers.restart_writes(r)
        else:
            self._offers.check(r)
        self._room.burst_written(r["plane"], r["cycle"])

    def _on_dma_done(self, r: Record) -> None:
        self._offers.restart_writes(r)
        self._pins.saw_dma_done(r["plane"], r["error"])

    def _on_ring_read(self, r: Record) -> None:
        self._offers.check(r)
        self._pins.saw_ring_read(r["addr"], r["data"], r["error"])

    def _on_ring_write(self, r: Record) -> None:
        self._offers.check(r, self._pins.saw_ring_write(r["addr"], r["data"]))

    def _on_end(self, r: Record) -> None:
        if not r["drained"]:
            return
        left, unfinished = self.outstanding(), self._progress.unfinished()
        if unfinished and not self._grace_cycles:
            left.append(f"{len(unfinished)} QPs with work requests that have not completed")
        if left:
            qp = unfinished[0].context + FIRST_QP if unfinished else None
            raise Difference("work left at the end", ", ".join(left), "never done", qp)

    # Trace ports.

    def _on_lane(self, r: Record) -> None:
        plane = int(r["kind"].removeprefix("lane"))
        _need(self._frames[plane], f"a frame on plane {plane}")
        frame, said = self._frames[plane].popleft(), r["verdict"]
        full = Verdict(said) if said in _LACKS else None
        verdict = self._model.receive(plane, frame["data"], bool(frame["bad"]), full)
        what = f"verdict on the frame of cycle {frame['cycle']}"
        expect(what, verdict.name, _VERDICT_NAMES.get(said, said))
        self._room.frame_judged(plane, frame, verdict, r["cycle"])

    def _on_command(self, r: Record) -> None:
        _need(self._model.commands, "a command")
        command = self._model.command()
        expect("command and index", (int(command.op), command.context), (r["op"], r["index"]))
        self._progress.command_taken(command.context)
        if command.op is Op.OPEN_FRAME_RING:
            self._room.slots_given(r["cycle"])
        if self._fence:
            self._fence.command_taken(command.op)

    def _on_ring(self, r: Record) -> None:
        self._progress.ring_event()
        if r["event"] == RingEvent.LINK:
            self._link.check(r["link"], self._last.get("ring", 0))
            self._model.report_link(r["link"])
        elif r["event"] == RingEvent.FRAME:
            sent, plane = divmod(r["link"], FRAME_SENT)
            self._model.slow_path.report(plane, sent=bool(sent))
        else:
            doorbells = self._model.completions.doorbells
            _need(doorbells, "a CQ doorbell")
            event = RingEvent.IRQ_CLEAR if doorbells[0] is None else RingEvent.DOORBELL
            expect("event", int(event), r["event"])
            self._model.completions.take_doorbell()

    def _sampled(self, r: Record) -> None:
        """An engine samples its inputs after its last event, and before it commits this one."""
        if not is_batch(r) and r.get("plane", 0) >= self._config.planes:
            raise IllegalStep(f"plane {r['plane']} does not exist")
        engine = r["kind"], r["context"] % self._banks if r["kind"] == "requestor" else 0
        since, self._committed[engine] = self._committed.get(engine, 0), r["cycle"]
        self._clock.check(r["now"], since, r["cycle"])
        if "ports" in r:
            self._ports.check(r["ports"], since - SLACK)

    def _on_commit(self, r: Record) -> None:
        self._sampled(r)
        if r["row"] >= self._config.rows:
            raise IllegalStep(f"row {r['row']} does not exist")
        commit, counters = self._model.commit, self._model.shared.counters
        if r["routed"]:
            return commit.step(r["now"], r["ports"], r["row"])
        roomy = self._room.roomy_plane(r["ports"], self._last.get("commit", 0))
        entry, dropped = commit.queue[0] if commit.queue else None, counters["drop_reply"]
        commit.step(r["now"], r["ports"], None)
        if entry and roomy is not None and counters["drop_reply"] > dropped:
            raise self._room.needless_drop(
                roomy, entry.context if entry.kind is Kind.REPLY else None
            )

    def _on_responder(self, r: Record) -> None:
        self._sampled(r)
        model, event, plane = self._model, r["event"], r["plane"]
        responder = model.responder
        steps: dict[int, tuple[Sized, Callable[[], int | None]]] = {
            ResponderEvent.COMMAND: (responder.commands, responder.command),
            ResponderEvent.REQUESTOR_ERROR: (
                model.shared.requestor_errors,
                responder.requestor_error,
            ),
            ResponderEvent.COMMIT_ERROR: (model.commit.errors, responder.commit_error),
            ResponderEvent.DOORBELL: (responder.doorbells, responder.doorbell),
            ResponderEvent.REQUEST: (
                responder.requests[plane],
                lambda: responder.request(plane, r["now"]),
            ),
        }
        context = self._take(steps, event, "responder")
        if event == ResponderEvent.REQUEST:
            self._room.request_taken(plane, r["cycle"])
        elif event == ResponderEvent.DOORBELL:
            self._progress.doorbell_taken()
        if context is not None:
            self._compare(r, context, responder_state(responder.qps[context]))

    def _on_requestor(self, r: Record) -> None:
        self._sampled(r)
        requestor, event = self._model.requestor, r["event"]
        outstanding = len(requestor.qp(r["context"]).queue.records)
        plane, requests = (0, r["plane"] + 1) if event in BATCHED_EVENTS else (r["plane"], 1)
        for _ in range(requests):
            if (context := self._requestor_step(r, plane)) not in (None, r["context"]):
                break
        if context is not None:
            self._compare(r, context, requestor_state(requestor.qp(context)))
        self._progress.requestor_event(event, r["context"], outstanding, requests)

    def _requestor_step(self, r: Record, plane: int) -> int | None:
        """Returns the context that it concerned, if any."""
        requestor, event, now = self._model.requestor, r["event"], r["now"]
        qp = requestor.qp(r["context"])
        if event == RequestorEvent.SEND:
            chosen = plane if r["chose"] else None
            self._progress.turns.sending(qp, r["ports"], chosen)
            sending.send(qp, now, r["ports"], chosen, bool(r["yielded"]))
        elif event == RequestorEvent.PROBE:
            sending.probe_path(qp, now, r["ports"], bool(r["chose"]))
        elif event == RequestorEvent.FETCH:
            requestor.fetch(qp)
        elif event == RequestorEvent.COMPLETE:
            requestor.complete(qp)
        elif event == RequestorEvent.TIMER:
            if not due(timers.next_deadline(qp), now):
                raise IllegalStep("a timer expired, but none is due")
            timers.expire(qp, now)
        else:
            steps: dict[int, tuple[Sized, Callable[[], int | None]]] = {
                RequestorEvent.COMMAND: (requestor.commands, lambda: requestor.command(now)),
                RequestorEvent.WINDOW: (requestor.windows, requestor.window),
                RequestorEvent.NOTE: (self._model.shared.notes, lambda: requestor.note(now)),
                RequestorEvent.READ_FAULT: (
                    requestor.read_faults[plane],
                    lambda: requestor.read_fault(plane),
                ),
                RequestorEvent.RESPONSE: (
                    requestor.responses[plane],
                    lambda: requestor.response(plane, now),
                ),
                RequestorEvent.DOORBELL: (requestor.doorbells, requestor.doorbell),
                RequestorEvent.WQE: (requestor.ring_data, lambda: requestor.wqe(now)),
            }
            if self._banks > 1:
                bring_forward(self._model, event, plane, r["context"])
            return self._take(steps, event, "requestor")
        return qp.context

    @staticmethod
    def _take(
        steps: dict[int, tuple[Sized, Callable[[], int | None]]], event: int, engine: str
    ) -> int | None:
        if event not in steps:
            raise IllegalStep(f"the {engine} has no event {event}")
        queue, step = steps[event]
        _need(queue, f"an input for {EVENT_NAMES[engine][event]}")
        return step()

    @staticmethod
    def _compare(r: Record, context: int, state: dict[str, int]) -> None:
        expect("QP of the event", context + FIRST_QP, r["context"] + FIRST_QP)
        for name, value in state.items():
            if value != r[name]:
                fault = Difference(f"{r['kind']} state {name}", value, r[name])
                fault.sides = [(field, ours, r[field]) for field, ours in state.items()]
                raise fault
