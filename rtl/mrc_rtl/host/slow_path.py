"""The host's end of the slow path: its commands, its doorbell and its events."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from mrc_driver import trace
from mrc_driver.commands import Op
from mrc_driver.config import FRAME_SLOT_BYTES, FRAME_SLOTS, MAX_FRAME, MIN_FRAME, NicConfig
from mrc_driver.rings import EVENT_CQ, CqeKind
from mrc_rtl.datapath.words import registered
from mrc_rtl.descriptors import FRAME_NEWS, RAW, SLOW_LANE
from mrc_rtl.host.contract import (
    COMMAND_BUS,
    COUNTS,
    DOORBELL,
    POST,
    argument,
    low,
    pulse,
    struct,
)
from mrc_rtl.lib.bits import index_of, named, round_robin, select
from mrc_rtl.lib.block import Block, assign, copy, view


class SlowPath(Block):
    """The lanes move the frames. A plane sends one at a time, for which its lane always has room.

    An event that finds the ring full waits for `retry`: the host would otherwise lose a slot.

    Throughput: 1 event per 7 cycles.
    """

    def __init__(self, config: NicConfig) -> None:
        self._planes = config.planes
        super().__init__(
            {
                "bus": In(COMMAND_BUS),
                "doorbell": In(stream.Signature(DOORBELL, always_ready=True)),
                "lanes": Out(SLOW_LANE).array(config.planes),
                "raw": Out(stream.Signature(RAW)),  # its command lasts until it is taken
                "post": Out(POST),
                "retry": In(1),  # the host has made room in some ring
                "idle": Out(1),
                "counts": Out(COUNTS),
                "trace": Out(pulse(struct(trace.RING))),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        sending = Signal(self._planes)
        self._ring(m)
        self._send(m, sending)
        self._events(m, sending)
        return m

    def _ring(self, m: Module) -> None:
        doorbell = self.doorbell.payload
        is_open = Signal()
        base = Signal(64, reset_less=True)
        with m.If(self.bus.write[Op.OPEN_FRAME_RING]):
            m.d.sync += [is_open.eq(1), base.eq(argument(self.bus, Op.OPEN_FRAME_RING).base)]
        share = FRAME_SLOTS * FRAME_SLOT_BYTES
        bits = exact_log2(self._planes * share)
        for plane, lane in enumerate(self.lanes):
            m.d.comb += assign(
                lane, open=is_open, base=Cat(Const(plane * share, bits), base[bits:])
            )
            with m.If(self.doorbell.valid & (low(doorbell.queue, self._planes) == plane)):
                m.d.sync += lane.consumed.eq(doorbell.index)

    def _send(self, m: Module, sending: Signal) -> None:
        bus, raw = self.bus, self.raw
        frame, plane = argument(bus, Op.SEND_FRAME), low(bus.index, self._planes)
        fits = registered(m, (frame.length >= MIN_FRAME) & (frame.length <= MAX_FRAME), "fits")
        m.d.comb += [raw.payload.plane.eq(plane), *copy(raw.payload, frame, ("address", "length"))]
        m.d.comb += self.counts.tx_slow.eq(raw.valid & raw.ready)
        with m.If(raw.ready):
            m.d.sync += raw.valid.eq(0)
        with m.If(bus.write[Op.SEND_FRAME] & fits & ~sending.bit_select(plane, 1)):
            m.d.sync += [raw.valid.eq(1), sending.eq(sending | 1 << plane)]

    def _events(self, m: Module, sending: Signal) -> None:
        planes, post = self._planes, self.post
        sent = Signal(planes)
        failed = Signal(planes, reset_less=True)
        chosen = Signal(2 * planes)
        offers = named(m, Cat(*(lane.received.valid for lane in self.lanes), sent))
        received = [lane.received.payload for lane in self.lanes]
        was_sent = named(m, chosen[planes:].any())
        news, plane = view(FRAME_NEWS, "news"), Signal(3, reset_less=True)
        reported = named(m, Mux(post.done & post.accepted, chosen, 0))
        m.d.comb += [post.cq.eq(EVENT_CQ), *assign(post.cqe, value=plane, status=news.error)]
        m.d.comb += post.cqe.kind.eq(Mux(was_sent, CqeKind.FRAME_SENT, CqeKind.FRAME_RECEIVED))
        m.d.comb += post.cqe.length.eq(news.length)
        m.d.comb += self.trace.payload.event.eq(trace.RingEvent.FRAME)
        m.d.sync += self.trace.payload.link.eq(plane | Mux(was_sent, trace.FRAME_SENT, 0))
        m.d.sync += self.trace.valid.eq(reported.any())
        for n, lane in enumerate(self.lanes):
            m.d.comb += lane.received.ready.eq(reported[n])
            with m.If(lane.sent.valid):
                m.d.sync += [sent[n].eq(1), failed[n].eq(lane.sent.error)]
            with m.If(reported[planes + n]):
                m.d.sync += [sent[n].eq(0), sending[n].eq(0)]

        with m.FSM():
            with m.State("IDLE"):
                m.d.comb += self.idle.eq(1)
                with m.If(offers.any() & ~self.bus.hold):
                    m.d.sync += chosen.eq(round_robin(m, offers, chosen))
                    m.next = "CHOSEN"
            with m.State("CHOSEN"):
                m.d.sync += news.eq(select(chosen[:planes], received))
                with m.If(was_sent):
                    m.d.sync += assign(news, error=(failed & chosen[planes:]).any(), length=0)
                m.d.sync += [
                    plane.eq(index_of(chosen[:planes] | chosen[planes:])),
                    post.valid.eq(1),
                ]
                m.next = "POST"
            with m.State("POST"), m.If(post.done):
                m.d.sync += post.valid.eq(0)
                m.next = "FULL"
                with m.If(post.accepted):
                    m.next = "IDLE"
            with m.State("FULL"):
                m.d.comb += self.idle.eq(1)
                with m.If(self.retry):
                    m.next = "IDLE"
