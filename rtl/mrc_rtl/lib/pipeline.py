"""Brings each event, and the state of its QP, to the steps that run it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import auto
from typing import Any, Generic, NamedTuple, TypeVar

from amaranth.hdl import Cat, Module, Mux, ShapeLike, Signal, Value, ValueLike

from mrc_driver.config import NicConfig
from mrc_rtl.lib.bits import named, round_robin, select
from mrc_rtl.lib.block import Declared, Fields, Group
from mrc_rtl.lib.contracts import expect
from mrc_rtl.lib.ram import Ram
from mrc_rtl.lib.sequencer import Source
from mrc_rtl.lib.steps import Steps

_Group = TypeVar("_Group", bound=Group)
_Declared = TypeVar("_Declared", bound=Declared)
_Carried = TypeVar("_Carried", bound=Value)


def overlaps(config: NicConfig) -> bool:
    """Whether packets can come so fast that an event must follow the last without a gap."""
    return config.planes * config.data_width > 128


class Step(Steps):
    LOAD = auto()


class Kept(NamedTuple, Generic[_Group]):
    """A part of each QP's state."""

    s: _Group
    """The registers of the running event."""
    loading: _Group
    """What they take at `load`."""
    final: _Group
    """What is written back. It is `s`, unless its owner drives a field with a last change."""


class Pipeline:
    """Runs one event at a time, while the next two are prepared. An event passes three stages:

    | Stage | Cycles | Meanwhile |
    |---|---|---|
    | offered | 2 | Its source is chosen, and RAMs take their addresses |
    | waiting | 2 | The RAMs' outputs are registered. In the last cycle, `load` is high |
    | running | its steps, and 1 | The last cycle writes back, and may be the next one's `load` |

    So an event costs a cycle more than it has steps, or two if its QP was that of the last event
    but one. Without `overlap` an event's state is read only after the last has been written back.
    That saves the gates of forwarding, and costs 3 cycles more.
    """

    def __init__(self, m: Module, config: NicConfig, *, overlap: bool) -> None:
        self._m, self._config, self.overlap = m, config, overlap
        self._kept: list[Kept[Any]] = []
        self.advance = Signal()
        """The waiting stage takes what is offered, if anything is."""
        self.load = Signal()
        self.between = Signal(init=1)
        """No step is running."""
        self.write_back = Signal()
        self.idle = Signal()
        self._offered_context = Signal(range(config.qps), name="offered_context")
        self.waiting_context = self.waiting(self._offered_context, "context")
        self.fetch_context = self.fetching(self._offered_context, self.waiting_context)
        """Address a RAM with this, and its registered output is right at `load`."""
        self.context = Signal(range(config.qps))
        self.event = Signal(3)

    def keep(self, group: type[_Declared]) -> Kept[_Declared]:
        """Add to each QP's state, which is zero after reset. Call it before `steps`."""
        return self._keep(lambda prefix: group(prefix, self._config, reset_less=False))

    def keep_fields(self, shapes: Mapping[str, ShapeLike]) -> Kept[Fields]:
        return self._keep(lambda prefix: Fields(prefix, shapes, reset_less=False))

    def _keep(self, make: Callable[[str], _Group]) -> Kept[_Group]:
        kept = Kept(make("s"), make("loading"), make("final"))
        self._m.d.comb += kept.final.flat.eq(kept.s.flat)
        self._kept.append(kept)
        return kept

    def _carried(self, value: _Carried, name: str, enable: Value) -> _Carried:
        held: _Carried = Signal.like(value, name=name, reset_less=True)  # type: ignore[assignment]
        with self._m.If(enable):
            self._m.d.sync += held.eq(value)
        return held

    def waiting(self, offered: _Carried, name: str) -> _Carried:
        """A value of the offered event, as that of the waiting one."""
        return self._carried(offered, f"waiting_{name}", self.advance)

    def running(self, waiting: _Carried, name: str) -> _Carried:
        """A value of the waiting event, as that of the running one."""
        return self._carried(waiting, name, self.load)

    def fetching(self, offered: Value, waiting: Value) -> Value:
        """The value of the event that will be waiting in the next cycle."""
        return named(self._m, Mux(self.advance, offered, waiting))

    def outbox(self, name: str, valid: Signal) -> Signal:
        """Set the returned flag, and `valid` pulses when the event is written back."""
        m, pending = self._m, Signal(name=f"{name}_pending")
        m.d.comb += valid.eq(pending & self.write_back)
        with m.If(self.write_back):
            m.d.sync += pending.eq(0)
        return pending

    def finish(self) -> None:
        self._m.d.sync += [self.write_back.eq(1), self.between.eq(1)]
        self._m.next = Step.LOAD

    @contextmanager
    def steps(self, sources: Mapping[int, Source], afresh: ValueLike = 0) -> Iterator[None]:
        """The state machine: define each step inside with `m.State`.

        With `afresh` the waiting event starts from a state of zeros.
        """
        m, waits = self._m, Signal(name="waits")
        chosen, accept = self._choose(list(sources.values()))
        source = self.waiting(chosen, "source")
        loaded = Signal()
        m.d.sync += [waits.eq(accept | waits & ~self.load), self.write_back.eq(0)]
        m.d.sync += loaded.eq(waits & ~self.load & self._state())
        m.d.comb += [
            self.advance.eq(~waits | self.load),
            self.load.eq(self.between & loaded),
            self.idle.eq(self.between & ~self.write_back & ~waits & ~chosen.any()),
        ]
        with m.FSM(init=Step.LOAD, name="step"):
            with m.State(Step.LOAD), m.If(self.load):
                m.d.sync += [kept.s.flat.eq(kept.loading.flat) for kept in self._kept]
                with m.If(afresh):
                    m.d.sync += [kept.s.flat.eq(0) for kept in self._kept]
                m.d.sync += [self.context.eq(self.waiting_context), self.between.eq(0)]
                m.d.sync += self.event.eq(select(source, [*sources]))
                for n, each in enumerate(sources.values()):
                    with m.If(source[n]):
                        m.next = each.first_step
            yield

    def _choose(self, sources: list[Source]) -> tuple[Value, Value]:
        """The offered event's source, one-hot; and whether it moves on to wait."""
        m = self._m
        chosen = Signal(len(sources))
        last = Signal(len(sources))
        any_chosen = Signal()
        offers = named(m, Cat(source.valid for source in sources))
        taken = named(m, any_chosen & self.advance)
        with m.If(~any_chosen):
            m.d.sync += [chosen.eq(round_robin(m, offers, last)), any_chosen.eq(offers.any())]
        with m.Elif(taken):
            m.d.sync += [chosen.eq(0), any_chosen.eq(0), last.eq(chosen)]
        m.d.comb += self._offered_context.eq(select(chosen, [each.context for each in sources]))
        m.d.comb += [each.taken.eq(taken & chosen[n]) for n, each in enumerate(sources)]
        return chosen, taken

    def _state(self) -> Value:
        """The state's RAM. Returns whether `loading` will be the waiting event's next cycle."""
        m = self._m
        final = named(m, Cat(kept.final.flat for kept in self._kept))
        ram = Ram(m, "state", len(final), self._config.qps)
        ram.wipe(final)  # zero from reset, and no event is offered meanwhile
        with m.If(self.write_back):
            ram.write(self.context, final)
        loading = Cat(kept.loading.flat for kept in self._kept)
        stored = ram.read_registered(self.fetch_context)
        if not self.overlap:
            m.d.comb += loading.eq(stored)
            at_rest, rested = named(m, self.between & ~self.write_back), Signal()
            m.d.sync += rested.eq(at_rest)
            return at_rest & rested
        # The last event's state is still in `s`. That of the one before may have been read early.
        follows = named(m, self.waiting_context == self.context)
        same = Signal()
        early = Signal()
        m.d.sync += same.eq(follows)
        m.d.sync += early.eq(self.write_back & (self.fetch_context == self.context))
        m.d.comb += loading.eq(Mux(same, final, stored))
        with m.If(self.load):
            expect(m, same == follows, "an event is loaded before its QP has been compared")
        return follows | ~early
