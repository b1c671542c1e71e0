"""Bounds how long a QP that may send waits, and how long a plane idles meanwhile."""

from __future__ import annotations

from dataclasses import dataclass

from mrc_driver.config import FIRST_QP, PAGE
from mrc_golden.requestor.qp import RequestorQp
from mrc_golden.requestor.sending import Want, wanted
from mrc_golden.serial import PSN_MASK
from mrc_sim.lockstep.bounds import SPIN, Bounds, Overdue
from mrc_sim.lockstep.pins import Pins
from mrc_sim.lockstep.waits import Kind, Waits

_PASSED_OVER = Kind("turn", "a QP that may send has had no turn")
_NOT_SENT = Kind("send", "a QP that may send has not, although a lane is empty")
_PLANE_IDLE = "plane {} is up and its lane is empty, but it gets no packet"


@dataclass(slots=True)
class _Ready:
    """A QP that has something to send, and since when."""

    want: Want
    planes: int
    began: int
    packets: int
    """Its bank's count of packets when the wait began."""
    arrivals: int


@dataclass(slots=True)
class _Bank:
    packets: int = 0
    """Sent, other than by QPs in the line of the unanswered."""
    sends: int = 0
    latest: int = 0
    """The QP that sent last."""
    arrivals: int = 0
    """Work requests taken on chip. Each may wake a QP, which then goes first."""
    older_turn: int = 0
    """Packets left to a turn that began under a larger `burst`. They are not counted."""
    older_turn_of: int | None = None
    pages: int = 0
    scarce_at: int = 0
    """Its count of packets when a QP could last have been refused a page."""
    lap: int = 0
    """New packets in a row that had the same choice of planes."""
    choice: int = 0
    lap_began: int = 0
    unused: int = 0
    """Planes of that choice which were empty when the lap began."""


def _pages(qp: RequestorQp) -> int:
    """Of the record pool, that the QP holds."""
    window = qp.window
    if not qp.queue.records:
        return 0
    return ((window.cack_psn + 1 & PSN_MASK) % PAGE + window.outstanding - 1) // PAGE + 1


def _sure_planes(qp: RequestorQp, want: Want, ports: int) -> int:
    """The planes of which any one, if its lane is empty, lets the QP send."""
    usable, planes = qp.usable_planes(ports), qp.planes
    preferred = usable & ~(planes.silent | planes.resting)
    if preferred and not qp.unanswered and want is not Want.TAIL_PROBE:
        return preferred
    allowed = usable if qp.unanswered else planes.awake(usable)
    return allowed & ~planes.struck or allowed


class Turns:
    def __init__(self, pins: Pins, waits: Waits, bounds: Bounds, crowds: list[int]) -> None:
        """`crowds` is kept at the most QPs that each bank has had at work."""
        self._crowds = crowds
        self._pins, self._model, self._waits, self._bounds = pins, pins.model, waits, bounds
        config = pins.model.config
        self._count, self._pages = config.bank_count, config.per_bank.pages
        self._reserve = min(config.per_bank.qps, self._pages // 4)
        self._scarce = self._pages - self._reserve - (config.mpr // PAGE + 1)
        self._held: dict[int, int] = {}
        self._banks = [_Bank() for _ in range(self._count)]
        self._ready: dict[int, _Ready] = {}
        self._unanswered: set[int] = set()
        """QPs that may be in the line of the unanswered: they stay there until their turn."""
        self._given = [0] * config.planes
        """The cycle of each lane's latest packet."""
        self._ports, self._settings = self._model.ports, self._model.shared.settings
        self._burst = self._settings["burst"]

    def restart(self) -> None:
        """Begin all waits anew, as the ports or the scheduler's settings have changed."""
        self._ports = self._model.ports
        earlier, self._burst = self._burst, self._settings["burst"]
        at_work = {context % self._count for context in self._ready}
        for number, bank in enumerate(self._banks):
            bank.lap = 0
            # With no QP ready, only the latest sender can still hold a turn.
            if earlier > self._burst and (number in at_work or bank.sends):
                bank.older_turn = max(bank.older_turn, earlier)
                bank.older_turn_of = None if number in at_work else bank.latest
        for context in list(self._ready):
            del self._ready[context]
            self.changed(self._model.requestor.qp(context))

    def changed(self, qp: RequestorQp) -> None:
        """Call after each event of the QP."""
        want, context, pages = wanted(qp), qp.context, _pages(qp)
        bank, window = self._banks[context % self._count], qp.window
        if bank.pages >= self._scarce:
            bank.scarce_at = bank.packets
        bank.pages += pages - self._held.get(context, 0)
        self._held[context] = pages
        if want is None:
            self._ready.pop(context, None)
            return
        planes, ready = _sure_planes(qp, want, self._ports), self._ready.get(context)
        # 7.5.4: a resend may have to wait while the window has shrunk.
        if want is Want.RESEND and not window.allows(window.next_psn - 1 & PSN_MASK):
            planes = 0
        if not ready or ready.planes != planes:
            self._ready[context] = _Ready(
                want, planes, self._waits.cycle, bank.packets, bank.arrivals
            )
        elif want is not ready.want:
            # What it had to send before may have cost it a turn.
            ready.want, ready.packets = want, bank.packets

    def work_arrived(self, qp: RequestorQp, requests: int) -> None:
        self._banks[qp.context % self._count].arrivals += requests

    def timer_expired(self, qp: RequestorQp) -> None:
        if qp.unanswered:
            self._unanswered.add(qp.context)

    def sending(self, qp: RequestorQp, ports: int, plane: int | None) -> None:
        """Call before the model takes a step that sends."""
        context, cycle = qp.context, self._waits.cycle
        bank, ready = self._banks[context % self._count], self._ready.pop(context, None)
        if ready and ready.packets != bank.packets:
            self._check_turn(qp, ready)
        bank.sends, bank.latest = bank.sends + 1, context
        if context in self._unanswered:
            self._unanswered.remove(context)
        elif bank.older_turn and bank.older_turn_of in (None, context):
            bank.older_turn, bank.older_turn_of = bank.older_turn - 1, context
        else:
            bank.older_turn = 0
            bank.packets += 1
        if plane is None:
            return
        # The planes take turns only among packets that have the same choice.
        if not ready or ready.want is not Want.NEW or ports != self._ports:
            bank.lap = 0
        elif bank.lap and ready.planes == bank.choice:
            bank.lap += 1
        else:
            bank.lap, bank.choice, bank.lap_began = 1, ready.planes, cycle
            bank.unused = ready.planes & self._pins.empty_lanes()
        self._given[plane] = cycle
        if bank.lap > self._bounds.lap:
            bank.lap = 0
            if idle := bank.unused & self._given_nothing_since(bank.lap_began):
                what, most = _PLANE_IDLE.format(idle.bit_length() - 1), self._bounds.lap
                number = context + FIRST_QP
                raise Overdue("plane", what, number, bank.lap_began, most, most + 1, "packets")

    def _given_nothing_since(self, cycle: int) -> int:
        return sum(1 << plane for plane, given in enumerate(self._given) if given < cycle)

    def _check_turn(self, qp: RequestorQp, ready: _Ready) -> None:
        """A QP that finds its own planes busy, no page, or no room for a probe, loses its turn."""
        context, number = qp.context, qp.context % self._count
        bank = self._banks[number]
        if ready.planes != self._ports or not ready.planes or ready.want is Want.TAIL_PROBE:
            return
        since = ready.packets
        if self._needs_page(qp, ready):
            since = bank.packets if bank.pages >= self._scarce else max(since, bank.scarce_at)
        unanswered = len(self._unanswered) if context in self._unanswered else 0
        crowd, burst = self._crowds[number], self._settings["burst"]
        most = self._bounds.turns(crowd, burst, unanswered)
        if ready.want is Want.NEW and self._count == 1 and not unanswered:
            most = min(most, self._bounds.round(crowd, burst, bank.arrivals - ready.arrivals))
        if (passed := bank.packets - since) > most:
            raise Overdue(*_PASSED_OVER, context + FIRST_QP, ready.began, most, passed, "packets")

    @staticmethod
    def _needs_page(qp: RequestorQp, ready: _Ready) -> bool:
        return ready.want is Want.NEW and not (qp.queue.records and qp.window.next_psn % PAGE)

    def _can_send(self, qp: RequestorQp, ready: _Ready) -> bool:
        """Whether the QP also has what the model's `wanted` does not know of."""
        if not ready.planes or not self._settings["tx_backlog"]:
            return False
        own, free = _pages(qp), self._pages - self._banks[qp.context % self._count].pages
        return not self._needs_page(qp, ready) or (own < free - self._reserve if own else free > 0)

    def runnable(self) -> list[RequestorQp]:
        qps = self._model.requestor.qps
        return [qps[n] for n, ready in self._ready.items() if self._can_send(qps[n], ready)]

    def audit(self) -> None:
        if not self._ready:
            return
        qps, empty = self._model.requestor.qps, self._pins.empty_lanes()
        choosy = sum(ready.planes != self._ports for ready in self._ready.values())
        for context, ready in self._ready.items():
            qp, number = qps[context], context % self._count
            self._check_turn(qp, ready)
            if not ready.planes & empty or not self._can_send(qp, ready):
                continue
            if context in self._unanswered and len(self._ready) > 1:
                continue
            others = choosy - (ready.planes != self._ports)
            most = self._bounds.in_line(2 * self._crowds[number]) + SPIN * others
            # Each packet of its bank starts the wait anew: the turn bound counts those.
            token = ready.began, self._banks[number].sends, self._latest_given(ready.planes & empty)
            self._waits.check(_NOT_SENT, (_NOT_SENT, context), token, most, context)

    def _latest_given(self, planes: int) -> int:
        """When the one of `planes` that has rested longest was last given a packet."""
        return min(given for plane, given in enumerate(self._given) if planes >> plane & 1)
