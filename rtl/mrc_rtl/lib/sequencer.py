"""The read-modify-write loop that every engine is built on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from amaranth.hdl import Cat, Module, Signal, Value

from mrc_rtl.lib.bits import named, round_robin, select
from mrc_rtl.lib.block import Fields
from mrc_rtl.lib.ram import Ram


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
    """

    def __init__(self, m: Module, state: Mapping[str, Any], contexts: int) -> None:
        self._m = m
        self.s = Fields("s", state, reset_less=False)
        self.context = Signal(range(contexts))
        self.next_context = Signal(range(contexts))
        """Address tables with this, and take their output on `load`."""
        self.event = Signal(4)
        self.load = Signal()
        self.between = Signal()
        """No event is running."""
        self.write_back = Signal()
        self.idle = Signal()
        self._outboxes: list[tuple[Signal, Any]] = []
        self._ram = Ram(m, "state", len(self.s.flat), contexts, wipe=True)
        self._stored = self._ram.read(self.next_context)
        with m.If(self.write_back):
            self._ram.write(self.context, self.s.flat)
        m.d.sync += self.write_back.eq(0)

    def outbox(self, name: str, port: Any) -> Signal:
        """Set the returned flag, and `port` is offered its payload once the event has ended.

        So no effect of an event is seen before its commit. The next event waits for `ready`.
        """
        m, pending = self._m, Signal(name=f"{name}_pending")
        m.d.comb += port.valid.eq(pending & self.between)
        with m.If(port.valid & port.ready):
            m.d.sync += pending.eq(0)
        self._outboxes.append((pending, port.ready))
        return pending

    def finish(self) -> None:
        self._m.d.sync += self.write_back.eq(1)
        self._m.next = "LOAD"

    @contextmanager
    def steps(self, sources: Mapping[int, Source]) -> Iterator[None]:
        """The state machine: define each step inside with `m.State`."""
        m = self._m
        chosen, last = Signal(len(sources)), Signal(len(sources))
        fetched, same = Signal(), Signal()
        offers = named(m, Cat(source.valid for source in sources.values()))
        grant = round_robin(m, offers, last)
        with m.If(~chosen.any() & offers.any()):
            context = select(grant, [source.context for source in sources.values()])
            m.d.sync += [chosen.eq(grant), last.eq(grant), self.next_context.eq(context)]
        m.d.sync += [fetched.eq(chosen.any()), same.eq(self.next_context == self.context)]

        blocked = Cat(pending & ~ready for pending, ready in self._outboxes).any()
        waiting = Cat(pending for pending, _ in self._outboxes).any()
        m.d.comb += [
            self.load.eq(self.between & fetched & ~blocked),
            self.idle.eq(self.between & ~chosen.any() & ~waiting & ~self.write_back),
        ]
        for n, source in enumerate(sources.values()):
            m.d.comb += Value.cast(source.taken).eq(self.load & chosen[n])
        with m.FSM(init="LOAD", name="step") as fsm:
            with m.State("LOAD"), m.If(self.load):
                m.d.sync += [chosen.eq(0), fetched.eq(0), self.context.eq(self.next_context)]
                with m.If(~same):
                    m.d.sync += self.s.flat.eq(self._stored)
                for n, (event, source) in enumerate(sources.items()):
                    with m.If(chosen[n]):
                        m.d.sync += self.event.eq(event)
                        m.next = source.first_step
            yield
        m.d.comb += self.between.eq(fsm.ongoing("LOAD"))
