"""The read-modify-write loop that every engine is built on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from amaranth.hdl import Cat, Module, Signal, Value
from amaranth.lib import data

from mrc_rtl.lib.bits import named, round_robin, select
from mrc_rtl.lib.block import Fields, Group
from mrc_rtl.lib.ram import LUT_RAM_ROWS, Ram


class Source(NamedTuple):
    """One kind of event. Once `valid` has been seen, `context` must hold until `taken`."""

    valid: Any
    context: Any
    taken: Any
    first_step: str


class Sequencer:
    """Runs one event at a time on the state of its context, which is `s` meanwhile.

        choose a source > read RAM > load > the event's steps > write back

    The first two overlap the event before, and the write-back shares a cycle with the next
    load. So an event costs one cycle more than it has steps, and at least three. Between two
    events of one context `s` is simply kept, which is all the forwarding that is needed.

    A finished event waits for `may_commit`. That should come from a register, as it reaches
    every bit of `s`.
    """

    def __init__(
        self, m: Module, state: Mapping[str, Any] | Group, contexts: int, may_commit: Any = 1
    ) -> None:
        self._m, self._may_commit = m, may_commit
        self.s: Any = state if isinstance(state, Group) else Fields("s", state, reset_less=False)
        self.context = Signal(range(contexts))
        self.next_context = Signal(range(contexts))
        """Address tables with this, and take their output on `load`."""
        self.event = Signal(4)
        self.load = Signal()
        self.between = Signal(init=1)
        """No step is running."""
        self.finished = Signal()
        """An event has yet to be written back."""
        self.write_back = Signal()
        self.idle = Signal()
        self._runs_on = Signal(name="runs_on")
        shapes = {name: signal.shape() for name, signal in self.s.signals.items()}
        self._ram = Ram(m, "state", data.StructLayout(shapes), contexts)
        self._ram.wipe(self.s.flat)  # zero from reset, and no event is offered meanwhile
        if contexts > LUT_RAM_ROWS:
            self._stored = self._ram.read(self.next_context)
        else:  # LUT RAM needs no clock, so the register holds the address and not every bit
            asked = Signal.like(self.context, name="context_asked", reset_less=True)
            m.d.sync += asked.eq(self.next_context)
            self._stored = self._ram.read_now(asked)
        m.d.comb += self.write_back.eq(self.finished & may_commit)
        with m.If(self.write_back):
            self._ram.write(self.context, self.s.flat)
            m.d.sync += self.finished.eq(0)

    def outbox(self, name: str, valid: Signal) -> Signal:
        """Set the returned flag, and `valid` pulses when the event commits.

        So no effect of an event is seen before its commit. Nothing waits for the receiver: it
        must have had room when the event was chosen, or withhold `may_commit`.
        """
        m, pending = self._m, Signal(name=f"{name}_pending")
        m.d.comb += valid.eq(pending & self.write_back)
        with m.If(self.write_back):
            m.d.sync += pending.eq(0)
        return pending

    def is_next(self, event: int) -> Value:
        """Whether that kind of event has been chosen to follow the running one."""
        return self._any_chosen & self._chosen[self._events.index(event)]

    def run_on(self) -> None:
        """End the event, and begin the next with no load: it must be of the same context.

        The step that follows must wait for `write_back` before it changes `s`.
        """
        self._m.d.sync += self.finished.eq(1)
        self._m.d.comb += self._runs_on.eq(1)

    def finish(self) -> None:
        self._m.d.sync += [self.finished.eq(1), self.between.eq(1)]
        self._m.next = "LOAD"

    @contextmanager
    def steps(self, sources: Mapping[int, Source]) -> Iterator[None]:
        """The state machine: define each step inside with `m.State`."""
        m = self._m
        chosen = Signal(len(sources))
        last = Signal(len(sources))
        any_chosen = Signal()
        self._chosen, self._any_chosen, self._events = chosen, any_chosen, [*sources]
        fetched = Signal()
        same = Signal()
        offers = named(m, Cat(source.valid for source in sources.values()))
        grant = round_robin(m, offers, last)
        with m.If(~any_chosen):
            m.d.sync += [chosen.eq(grant), any_chosen.eq(offers.any())]
        with m.If(any_chosen):
            m.d.sync += last.eq(chosen)
        m.d.sync += [fetched.eq(any_chosen), same.eq(self.next_context == self.context)]
        m.d.comb += [
            self.next_context.eq(select(chosen, [source.context for source in sources.values()])),
            self.load.eq(self.between & fetched & (~self.finished | self._may_commit)),
            self.idle.eq(self.between & ~any_chosen & ~self.finished),
        ]
        for n, source in enumerate(sources.values()):
            m.d.comb += Value.cast(source.taken).eq((self.load | self._runs_on) & chosen[n])
        with m.If(self.load | self._runs_on):
            m.d.sync += [any_chosen.eq(0), fetched.eq(0)]
        with m.If(self.load):
            m.d.sync += self.context.eq(self.next_context)
            m.d.sync += [self.between.eq(0), self.event.eq(select(chosen, [*sources]))]
        with m.FSM(init="LOAD", name="step"):
            with m.State("LOAD"), m.If(self.load):
                with m.If(~same):
                    m.d.sync += self.s.flat.eq(self._stored)
                for n, source in enumerate(sources.values()):
                    with m.If(chosen[n]):
                        m.next = source.first_step
            yield
