"""Checks that the NIC does in time what it may do: the model alone would let it idle."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence

from mrc_driver import registers
from mrc_driver.commands import QpState
from mrc_driver.config import FIRST_QP
from mrc_driver.rings import INDEX_MODULUS
from mrc_driver.trace import RequestorEvent
from mrc_golden.requestor.qp import RequestorQp
from mrc_golden.requestor.timers import next_deadline
from mrc_sim.limits import Limits
from mrc_sim.lockstep.bounds import ROUND, WALK, Bounds, Overdue
from mrc_sim.lockstep.inputs import Clock
from mrc_sim.lockstep.pins import Pins
from mrc_sim.lockstep.queues import Queues
from mrc_sim.lockstep.trace_file import Record
from mrc_sim.lockstep.turns import Turns
from mrc_sim.lockstep.waits import Kind, Waits

_AUDITS_PER_BOUND = 4
_WALKS = (RequestorEvent.RESPONSE, RequestorEvent.TIMER)
_SCHEDULING = {r.offset for r in (registers.TX_BACKLOG, registers.BURST)}

_TIMER = Kind("timer", "a timer that is due has not expired")
_COMPLETION = Kind("completion", "a work request that has ended has not been completed")
_FETCH = Kind("fetch", "a work request that was posted has not been fetched")
_PROBE = Kind("probe", "a round of path probes has not gone on")


class Progress:
    """Audits all that waits, a few times within the shortest bound."""

    def __init__(self, pins: Pins, frames: Sequence[deque[Record]], clock: Clock) -> None:
        self._model, self._clock, self._ring_writes = pins.model, clock, pins.ring_writes
        config = pins.model.config
        self._bounds = bounds = Bounds(config)
        self._waits = waits = Waits()
        self._queues = Queues(pins, frames, waits, bounds.base)
        self._banks, self._wqes = config.bank_count, config.per_bank.wqes
        self._period, self._next_audit = bounds.base // _AUDITS_PER_BOUND, 0
        self._wiped = max(config.qps, config.mrs, config.cqs)
        self._ports = self._model.ports
        self._active: dict[int, int] = {}
        """The QPs that may have work, each with the cycle of its latest event."""
        self._counts = [0] * self._banks
        self._crowds = [1] * self._banks
        """The most QPs that each bank has had at work."""
        self.turns = Turns(pins, waits, bounds, self._crowds)
        self._committed = [0] * self._banks
        self._events = [[0] * len(RequestorEvent) for _ in range(self._banks)]
        self._ring_events = 0
        self.limits: Limits | None = None
        self._unblocked: Counter[int] = Counter()
        """How often each completion ring has ceased to be full."""
        self._unfetched: dict[int, tuple[int, int, int]] = {}

    def advance(self, cycle: int, last: bool) -> None:
        """Call before the first record of each cycle, and before the `last` of the trace."""
        waits = self._waits
        before, excused = waits.cycle, waits.excused
        waits.cycle = cycle
        # An engine that writes a completion waits for the host, and the others then wait for it.
        if self._ring_writes:
            waits.excused += cycle - before
        elif before < self._wiped:
            waits.excused += min(cycle, self._wiped) - before
        if cycle >= self._next_audit or last:
            self._next_audit = cycle + self._period
            waits.begin_audit(before, excused)
            self._audit()

    def inputs_changed(self, register: int | None = None) -> None:
        """Call after a register write, or a change of `link_up`."""
        self._queues.register_written()
        if register in _SCHEDULING or self._ports != self._model.ports:
            self._ports = self._model.ports
            self.turns.restart()
        elif register == registers.TIME.offset:
            for context in self._active:
                self._waits.restart((_TIMER, context))

    def command_taken(self, context: int) -> None:
        self._waits.excused += ROUND // 8  # all engines pause
        if qp := self._model.requestor.qps.get(context):
            self.turns.changed(qp)

    def ring_event(self) -> None:
        """Call before the model takes it."""
        self._ring_events += 1
        completions = self._model.completions
        doorbell = completions.doorbells[0] if completions.doorbells else None
        if doorbell and not completions.has_room(doorbell["queue"]):
            self._unblocked[doorbell["queue"]] += 1

    def doorbell_taken(self) -> None:
        self._queues.doorbell_taken()

    def requestor_event(self, event: int, context: int, outstanding: int, requests: int) -> None:
        """Call after the model has taken it. `outstanding` is the QP's count of packets before,
        and `requests` the size of its batch."""
        bank, waits = context % self._banks, self._waits
        if event in _WALKS:
            waits.excused += min(waits.cycle - self._committed[bank], WALK * outstanding)
        elif event == RequestorEvent.COMMAND:
            waits.excused += min(waits.cycle - self._committed[bank], self._bounds.longest)
        elif event == RequestorEvent.DOORBELL:
            self._queues.doorbell_taken()
        self._committed[bank] = waits.cycle
        self._events[bank][event] += 1
        if qp := self._model.requestor.qps.get(context):
            if context not in self._active:
                self._counts[bank] += 1
                self._crowds[bank] = max(self._crowds[bank], self._counts[bank])
            self._active[context] = waits.cycle
            if event == RequestorEvent.TIMER:
                self.turns.timer_expired(qp)
            elif event == RequestorEvent.WQE:
                self.turns.work_arrived(qp, requests)
            self.turns.changed(qp)
            if self.limits:
                self.limits.note(qp)

    def undone(self, for_cycles: int = 0) -> dict[str, int]:
        """What the NIC could do now by itself, for QPs that have had no event for so long."""
        qps, latest = self._at_work(), self._waits.cycle - for_cycles
        free = self._free_slots(qps)
        found = {
            "posted work requests to fetch": [qp for qp in qps if self._may_fetch(qp, free)],
            "packets to send": self.turns.runnable(),
        }
        return {
            f"QPs with {what}": sum(self._active.get(qp.context, 0) <= latest for qp in waiting)
            for what, waiting in found.items()
        }

    def unfinished(self) -> list[RequestorQp]:
        """QPs with work that is posted and not completed, whoever holds it up."""
        return [qp for qp in self._at_work() if qp.work.posted != qp.work.completed]

    def _at_work(self) -> list[RequestorQp]:
        qps = self._model.requestor.qps
        return [qps[context] for context in self._active if context in qps]

    def _free_slots(self, qps: list[RequestorQp]) -> list[int]:
        free = [self._wqes] * self._banks
        for qp in qps:
            free[qp.context % self._banks] -= (qp.work.fetched - qp.work.completed) % INDEX_MODULUS
        return free

    def _may_fetch(self, qp: RequestorQp, free: list[int]) -> bool:
        """How far a QP fetches ahead depends on the others. One that holds nothing must fetch."""
        work = qp.work
        return work.posted != work.fetched == work.completed and free[qp.context % self._banks] > 0

    def _all_banks(self, event: RequestorEvent) -> int:
        return sum(counts[event] for counts in self._events)

    def _audit(self) -> None:
        self._queues.audit(self._ring_events, self._all_banks(RequestorEvent.WQE))
        if not self._active:
            return
        qps = self._at_work()
        self.turns.audit()
        self._audit_fetches(qps)
        for qp in qps:
            if not self._audit_qp(qp):
                del self._active[qp.context]
                self._counts[qp.context % self._banks] -= 1

    def _audit_qp(self, qp: RequestorQp) -> bool:
        """Returns whether the QP can come to wait with no further event of its own."""
        context, waits, work = qp.context, self._waits, qp.work
        most = self._bounds.in_line(self._crowds[context % self._banks])
        deadline = next_deadline(qp)
        if deadline is not None and (late := self._clock.cycles_since(deadline, waits.cycle)) > 0:
            began = max(waits.cycle - late, 0)
            waits.check(_TIMER, (_TIMER, context), deadline, most, context, began)
        if self._model.requestor.can_complete(qp):
            # Others may take the room that the host makes in a full ring.
            token = work.completed, self._unblocked[qp.options.cq % self._model.config.cqs]
            waits.check(_COMPLETION, (_COMPLETION, context), token, most, context)
        if probing := qp.rounds.next_ev is not None and qp.state is QpState.RUNNING:
            probes = self._all_banks(RequestorEvent.PROBE)
            waits.check(_PROBE, (_PROBE, context), probes, most, context)
        return deadline is not None or probing or work.posted != work.completed

    def _audit_fetches(self, qps: list[RequestorQp]) -> None:
        starved = [qp for qp in qps if qp.work.posted != qp.work.fetched == qp.work.completed]
        free = self._free_slots(qps) if starved else []
        earlier, self._unfetched = self._unfetched, {}
        for qp in starved:
            context, bank = qp.context, qp.context % self._banks
            fetches, crowd = self._events[bank][RequestorEvent.FETCH], self._crowds[bank]
            wait = earlier.get(context)
            if not wait or wait[0] != qp.work.fetched:
                wait = qp.work.fetched, fetches, self._active[context]
            self._unfetched[context] = wait
            _, first, began = wait
            if (passed := fetches - first) > 2 * crowd:
                raise Overdue(*_FETCH, context + FIRST_QP, began, 2 * crowd, passed, "fetches")
            # While the host has yet to answer a read, the NIC may have no room for another.
            if self._may_fetch(qp, free) and not self._model.requestor.fetches:
                token, most = self._all_banks(RequestorEvent.FETCH), self._bounds.in_line(crowd)
                self._waits.check(_FETCH, (_FETCH, context), token, most, context, began)
