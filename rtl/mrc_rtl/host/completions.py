"""Completion rings and the interrupt."""

from typing import Any

from amaranth.hdl import Cat, Module, Signal, Value
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out

from mrc_driver import trace
from mrc_driver.commands import Op
from mrc_driver.config import NicConfig
from mrc_driver.rings import CQE_BYTES, EVENT_CQ, CqeKind
from mrc_rtl.host.contract import (
    COMMAND_BUS,
    COUNTS,
    CQE,
    DOORBELL,
    POST,
    Table,
    argument,
    pulse,
    struct,
)
from mrc_rtl.host.ring_port import RING_WRITE, batch_size
from mrc_rtl.lib.bits import named, select
from mrc_rtl.lib.block import Block, assign, view
from mrc_rtl.lib.sequencer import Sequencer, Source

_RING = {"open": 1, "armed": 1, "produced": 16, "consumed": 16}
_OPEN, _DOORBELL, _CLEAR, _LINK, _POST = range(5)


class Completions(Block):
    """Gives each completion its place in a ring, or refuses it if the ring is full.

    A batch is refused too if the ring is nearly full, or if it could run over the ring's end.

    Latency: 4 cycles to `done`. Throughput: 1 per 3 cycles, or 4 while its client commits.
    """

    def __init__(self, config: NicConfig, clients: int) -> None:
        self._config = config
        super().__init__(
            {
                "bus": In(COMMAND_BUS),
                "posts": In(POST).array(clients),
                "doorbell": In(stream.Signature(DOORBELL)),
                "irq_clear": In(stream.Signature(0)),
                "link": In(config.planes),
                "write": Out(stream.Signature(RING_WRITE)),
                "interrupt": In(1),  # a write that asked for it has its response
                "began": Out(range(batch_size(config) + 1)),  # entries given their place
                "irq": Out(1),
                "idle": Out(1),
                "counts": Out(COUNTS),
                "trace": Out(pulse(struct(trace.RING))),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config, bus, write = self._config, self.bus, self.write
        engine = Sequencer(m, _RING, config.cqs)
        s, event = engine.s, engine.event
        rings = Table(m, config, bus, Op.SET_CQ, "base", "log_size")
        place = rings.held(engine.next_context, engine.load)
        reported = Signal(config.planes, init=(1 << config.planes) - 1)
        link: Any = Signal(CQE, name="link_cqe")
        doorbell, sampled = self.doorbell.payload, Signal(config.planes, reset_less=True)
        with m.If(engine.idle):
            m.d.sync += sampled.eq(self.link)
        m.d.comb += [link.eq(0), *assign(link, kind=CqeKind.LINK, value=sampled)]
        sources, serving = self._sources(m, engine.idle & (self.link != reported))
        cqe = select(Cat(serving[2:], ~serving.any()), [*(post.cqe for post in self.posts), link])

        accepted = Signal()
        irq = Signal()
        clearing = Signal()
        deferred = Signal()
        writing = Signal()
        done = Signal.like(serving)
        slot_mask = named(m, ~(0xFFFF << place.log_size), 16)
        used = Signal(16)
        slot = Signal(16, reset_less=True)
        out = view(RING_WRITE, "out")
        unsettled = named(m, Cat(post.unsettled for post in self.posts).any())
        m.d.comb += [write.payload.eq(out), write.valid.eq(writing & ~unsettled)]
        with m.If(write.valid & write.ready):
            m.d.sync += writing.eq(0)
        m.d.sync += [self.trace.valid.eq(0), self.irq.eq(irq), done.eq(0)]
        m.d.comb += used.eq(s.produced - s.consumed)

        batch = batch_size(config)
        more = Signal(range(batch))
        asked = named(m, select(serving[2:], [post.more for post in self.posts]), len(more))

        def near_end(index: Value) -> Value:
            return (index | ~slot_mask | batch - 1).all()

        with engine.steps(sources):
            with m.State("OPEN"):
                index = argument(bus, Op.SET_CQ).index
                m.d.sync += assign(s, open=1, armed=0, produced=index, consumed=index)
                engine.finish()
            with m.State("TEST"):
                fits = (asked == 0) | ~(near_end(used) | near_end(s.produced))
                m.d.sync += [
                    accepted.eq(s.open & ~(used & ~slot_mask).any() & fits),
                    more.eq(asked),
                ]
                m.d.sync += slot.eq(s.produced & slot_mask)
                with m.If(~unsettled & (~writing | write.ready)):
                    m.d.sync += done.eq(serving)
                    m.next = "DONE"
            with m.State("DONE"):
                address = (place.base >> 6 << 6) + slot * CQE_BYTES
                m.d.sync += assign(out, address=address, cqe=cqe, more=more, interrupt=s.armed)
                m.d.sync += out.cqe.owner.eq(~s.produced.bit_select(place.log_size, 1))
                with m.If(event == _DOORBELL):
                    armed = s.open & (s.armed | doorbell.arm)
                    fires = named(m, armed & (s.produced != doorbell.index))
                    m.d.sync += assign(s, consumed=doorbell.index, armed=armed & ~fires)
                    m.d.sync += irq.eq(irq | fires)
                with m.Elif(event == _CLEAR):
                    m.d.sync += irq.eq(0)
                    m.d.comb += clearing.eq(1)
                with m.Elif(accepted):
                    m.d.sync += [*assign(s, produced=s.produced + more + 1, armed=0), writing.eq(1)]
                    m.d.comb += self.began.eq(more + 1)
                m.d.comb += self.counts.drop_event.eq((event == _LINK) & ~accepted)
                m.d.sync += [self.trace.valid.eq(event < _POST), serving.eq(0)]
                traced = Cat(event == _CLEAR, event == _LINK)
                m.d.sync += self.trace.payload.event.eq(traced)
                with m.If(event == _LINK):
                    m.d.sync += reported.eq(link.value)
                engine.finish()
        # One that comes with a clear waits a cycle, so that `irq` falls and rises again.
        m.d.sync += deferred.eq(clearing & (self.interrupt | deferred))
        with m.If((self.interrupt | deferred) & ~clearing):
            m.d.sync += irq.eq(1)
        m.d.comb += [self.idle.eq(engine.idle), self.trace.payload.link.eq(reported)]
        m.d.comb += [
            self.doorbell.ready.eq(done[0]),
            self.irq_clear.ready.eq(done[1]),
        ]
        for post, ours in zip(self.posts, done[2:], strict=True):
            m.d.comb += assign(post, done=ours, accepted=accepted)
        return m

    def _sources(self, m: Module, link_changed: Any) -> tuple[dict[int, Source], Signal]:
        """And one bit each for the doorbell, `irq_clear` and the posts: its event is running."""
        bus = self.bus
        opening = Signal()
        opened = Signal()
        link_taken = Signal()
        m.d.sync += opening.eq(bus.write[Op.SET_CQ] | opening & ~opened)
        go = named(m, ~bus.hold & ~opening)
        serving = Signal(2 + len(self.posts))
        taken = Signal.like(serving)
        m.d.sync += serving.eq(serving | taken)
        offered = Cat(port.valid for port in (self.doorbell, self.irq_clear, *self.posts))
        waiting = named(m, offered & ~serving)
        sources = {
            _OPEN: Source(opening, bus.index, opened, "OPEN"),
            _DOORBELL: Source(waiting[0] & go, self.doorbell.payload.queue, taken[0], "TEST"),
            _CLEAR: Source(waiting[1] & go, EVENT_CQ, taken[1], "TEST"),
            _LINK: Source(link_changed & go, EVENT_CQ, link_taken, "TEST"),
        }
        for n, post in enumerate(self.posts):
            sources[_POST + n] = Source(waiting[2 + n], post.cq, taken[2 + n], "TEST")
        return sources, serving
