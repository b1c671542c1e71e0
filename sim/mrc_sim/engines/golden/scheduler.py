"""When a golden NIC's QPs fetch, send, probe, time out and complete."""

from __future__ import annotations

from collections.abc import Callable

from mrc_driver.commands import QpState
from mrc_driver.config import TICK_NS, NicConfig
from mrc_golden.nic import Model
from mrc_golden.requestor import sending, timers
from mrc_golden.requestor.qp import TAIL_PROBE, RequestorQp
from mrc_golden.requestor.sending import Want
from mrc_golden.serial import TIME_MASK, time_diff
from mrc_golden.wire.packets import Packet, Probe
from mrc_sim.engines.golden.lanes import Lanes
from mrc_sim.engines.golden.turns import ReplyBudget, Turns
from mrc_sim.kernel import NEVER, NS, Kernel
from mrc_sim.limits import Limits

_TICK = TICK_NS * NS
_PREFETCH = 32
_LARGEST_BACKLOG = 1 << 17  # that the driver sets; a golden lane has no buffer to limit it further
_PROBE_CYCLES = 64  # between path probes


class Scheduler:
    """`settle` is called after a timer, which may leave the model steps to take."""

    def __init__(
        self,
        config: NicConfig,
        kernel: Kernel,
        model: Model,
        turns: Turns,
        lanes: Lanes,
        settle: Callable[[], None],
    ) -> None:
        self._kernel, self._model, self._settle = kernel, model, settle
        self._turns, self._lanes = turns, lanes
        self.limits = Limits(lambda: kernel.now, _LARGEST_BACKLOG)
        self._cycle, self._banks = int(1e6 // config.clock_mhz), config.bank_count
        self._most_held = config.wqes // config.bank_count // 2
        self._replies = ReplyBudget(self._cycle)
        self._time_offset = self._resume_at = self._last_plane = 0
        self._blocked: dict[RequestorQp, None] = {}  # on a full completion ring
        self._alarms: dict[RequestorQp, int] = {}
        self._probing: dict[RequestorQp, None] = {}  # in the order of their turns

    def now(self) -> int:
        """The NIC's `time` register."""
        return self._kernel.now // _TICK + self._time_offset & TIME_MASK

    def set_time(self, ticks: int) -> None:
        self._time_offset += ticks - self.now()

    def asked_for_reply(self, packet: Packet) -> None:
        """Count it against the budget. With several banks, path probes have their own."""
        header = packet.header
        if self._banks == 1 or not isinstance(header, Probe) or header.probe_id & TAIL_PROBE:
            self._replies.ask(self._kernel.now)

    def ring_has_room(self) -> None:
        for qp in list(self._blocked):
            self.tend(qp.context)

    def tend(self, context: int | None, woken: bool = False) -> None:
        """After a step of a QP: complete, fetch, and plan what it does next."""
        if context is None:
            return
        requestor = self._model.requestor
        qp = requestor.qp(context)
        while requestor.can_complete(qp):
            requestor.complete(qp)
        if requestor.outcome(qp) is None:
            self._blocked.pop(qp, None)
        else:
            self._blocked[qp] = None
        self._prefetch(qp)
        self.limits.note(qp)
        if qp not in self._turns.waiting and sending.wanted(qp):
            self._turns.join(qp, woken)
        if qp.rounds.next_ev is not None and qp not in self._probing:
            if not self._probing:
                self._kernel.at(self._kernel.now + _PROBE_CYCLES * self._cycle, self._probe)
            self._probing[qp] = None
        self._set_alarm(qp)

    def _prefetch(self, qp: RequestorQp) -> None:
        work = qp.work
        while work.fetched != work.posted:
            held = work.fetched - work.completed & 0xFFFF
            if held >= self._most_held or held - len(work.sent) >= _PREFETCH:
                return
            self._model.requestor.fetch(qp)

    def _set_alarm(self, qp: RequestorQp) -> None:
        deadline = timers.next_deadline(qp)
        if deadline is not None:
            now = self._kernel.now
            at = (now // _TICK + time_diff(deadline, self.now())) * _TICK
            if at < now:
                at = now
            if at < self._alarms.get(qp, NEVER):
                self._alarms[qp] = at
                self._kernel.at(at, self._alarm, qp)

    def _alarm(self, qp: RequestorQp) -> None:
        if self._alarms.get(qp) == self._kernel.now:
            del self._alarms[qp]
            if qp.state is QpState.RUNNING:
                timers.expire(qp, self.now())
                self.tend(qp.context)
                self._settle()

    def _probe(self) -> None:
        qp = next(iter(self._probing))
        del self._probing[qp]
        if qp.state is QpState.RUNNING and qp.rounds.next_ev is not None:
            sending.probe_path(qp, self.now(), self._model.ports, room=True)
        if self._probing:
            self._kernel.at(self._kernel.now + _PROBE_CYCLES * self._cycle, self._probe)
        self.tend(qp.context)

    def send(self) -> None:
        """Send while a lane is idle. QPs take turns of `burst` packets."""
        turns, kernel, passed = self._turns, self._kernel, 0
        while self._lanes.idle and passed < len(turns.waiting):
            ports = self._model.ports
            if not (idle := self._lanes.idle & ports):
                return
            if self._replies.open_at > kernel.now:
                if self._resume_at != self._replies.open_at:
                    self._resume_at = self._replies.open_at
                    kernel.at(self._resume_at, self.send)
                return
            qp = turns.holder(kernel.now)
            want = sending.wanted(qp)
            if want is Want.RESEND:
                if (psn := qp.queue.next_resend()) is None:
                    self.limits.note(qp)
                    continue
                want = want if qp.window.allows(psn) else None
            if want is None:
                turns.leave()
            elif planes := self._planes(qp, want, ports, idle):
                self._send_one(qp, want, ports, planes)
                passed = 0
            else:
                # Behind it may be a QP that can use the idle lanes.
                passed += 1
                turns.pass_on()

    def _planes(self, qp: RequestorQp, want: Want, ports: int, idle: int) -> int:
        allowed = sending.planes_for(qp, want, ports)
        if want is Want.NEW:
            return allowed & idle
        sound = allowed & ~qp.planes.struck
        if want is not Want.RESEND:
            return idle & (sound or allowed)
        psn = qp.queue.next_resend()
        assert psn is not None
        others = ~(1 << qp.evs.plane_of(qp.queue.records[psn].ev))
        others = sound & others or allowed & others
        # A resend keeps off the plane that lost it, even if it must queue for that.
        return (
            idle & others or self._lanes.below(2 * self._lanes.backlog) & others or idle & allowed
        )

    def _send_one(self, qp: RequestorQp, want: Want, ports: int, planes: int) -> None:
        turns = self._turns
        later = planes >> self._last_plane + 1 << self._last_plane + 1 or planes
        self._last_plane = (later & -later).bit_length() - 1
        yielded = turns.is_last(self._model.shared.settings["burst"], self._kernel.now)
        sent, timer_at, tail_at = len(qp.work.sent), qp.timer_at, qp.tail_at or NEVER
        sending.send(qp, self.now(), ports, self._last_plane, yielded)
        self.limits.note(qp)
        if yielded and sending.wanted(qp):
            turns.pass_on()
        elif yielded:
            turns.leave()
        if len(qp.work.sent) != sent:
            self._prefetch(qp)
        # Most packets only put the tail timer off, and an alarm may ring early.
        routine = want is Want.NEW and qp.timer_at == timer_at and not qp.pacer.interval
        if not routine or (qp.tail_at or 0) < tail_at:
            self._set_alarm(qp)
