"""Completion rings and the interrupt."""

from typing import Any

from amaranth.hdl import Cat, Module, Signal
from amaranth.lib import data, stream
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
from mrc_rtl.host.ring_port import RING_WRITE
from mrc_rtl.lib.bits import named, round_robin
from mrc_rtl.lib.block import Block, assign, view
from mrc_rtl.lib.ram import Ram

_RING = data.StructLayout({"open": 1, "armed": 1, "produced": 16, "consumed": 16})


class Completions(Block):
    """Gives each completion its place in a ring, or refuses it if the ring is full.

    Throughput: 1 per 5 cycles.
    """

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(
            {
                "bus": In(COMMAND_BUS),
                "posts": In(POST).array(2),
                "doorbell": In(stream.Signature(DOORBELL)),
                "irq_clear": In(stream.Signature(0)),
                "link": In(config.planes),
                "write": Out(stream.Signature(RING_WRITE)),
                "interrupt": In(1),  # a write that asked for it has its response
                "irq": Out(1),
                "idle": Out(1),
                "counts": Out(COUNTS),
                "trace": Out(pulse(struct(trace.RING))),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config, bus, write = self._config, self.bus, self.write
        cq, cqe = Signal(range(config.cqs)), write.payload.cqe
        states = Ram(m, "rings", _RING, config.cqs, wipe=True)
        stored, place = (
            states.read(cq),
            Table(m, config, bus, Op.SET_CQ, "base", "log_size").read(cq),
        )
        with m.If(bus.write & (bus.op == Op.SET_CQ)):
            opened, index = view(_RING, "opened"), argument(bus, Op.SET_CQ).index
            m.d.comb += assign(opened, open=1, produced=index, consumed=index)
            states.write(bus.index, opened)

        reported = Signal(config.planes, init=(1 << config.planes) - 1)
        own = Cat(self.doorbell.valid, self.irq_clear.valid, self.link != reported)
        offers = named(m, Cat(*(post.valid for post in self.posts), own & (~bus.hold).replicate(3)))
        chosen = Signal.like(offers)
        grant = round_robin(m, offers, chosen)
        _, _, is_doorbell, is_clear, is_link = (chosen[n] for n in range(5))
        ring, after = view(_RING, "ring"), view(_RING, "after")
        slot_mask, accepted, irq = Signal(16), Signal(), Signal()
        with m.If(write.ready):
            m.d.sync += write.valid.eq(0)
        m.d.sync += [self.trace.valid.eq(0), self.irq.eq(irq)]

        with m.FSM():
            with m.State("IDLE"):
                m.d.comb += self.idle.eq(1)
                with m.If(offers.any() & (write.ready | ~write.valid)):
                    m.d.sync += [chosen.eq(grant), cq.eq(self.doorbell.payload.queue)]
                    for n, post in enumerate(self.posts):
                        with m.If(grant[n]):
                            m.d.sync += [cq.eq(post.cq), cqe.eq(post.cqe)]
                    with m.If(grant[4]):
                        m.d.sync += [reported.eq(self.link), cq.eq(EVENT_CQ)]
                        m.d.sync += cqe.eq(CQE.const({"kind": CqeKind.LINK}))
                        m.d.sync += cqe.value.eq(self.link)
                    m.next = "READ"
            with m.State("READ"):
                m.next = "LOAD"
            with m.State("LOAD"):
                m.d.sync += [ring.eq(stored), slot_mask.eq(~(0xFFFF << place.log_size))]
                m.next = "TEST"
            with m.State("TEST"):
                used = (ring.produced - ring.consumed)[:16]
                slot = (ring.produced & slot_mask) * CQE_BYTES
                m.d.sync += [
                    accepted.eq(ring.open & ~(used & ~slot_mask).any()),
                    write.payload.address.eq((place.base >> 6 << 6) + slot),
                    write.payload.interrupt.eq(ring.armed),
                    cqe.owner.eq(~ring.produced.bit_select(place.log_size, 1)),
                ]
                m.next = "DONE"
            with m.State("DONE"):
                m.d.comb += after.eq(ring)
                states.write(cq, after)
                with m.If(is_doorbell):
                    doorbell = self.doorbell.payload
                    armed = ring.open & (ring.armed | doorbell.arm)
                    fires = named(m, armed & (ring.produced != doorbell.index))
                    m.d.comb += assign(after, consumed=doorbell.index, armed=armed & ~fires)
                    m.d.comb += self.doorbell.ready.eq(1)
                    m.d.sync += irq.eq(irq | fires)
                with m.Elif(is_clear):
                    m.d.comb += self.irq_clear.ready.eq(1)
                    m.d.sync += irq.eq(0)
                with m.Elif(accepted):
                    m.d.comb += assign(after, produced=ring.produced + 1, armed=0)
                    m.d.sync += write.valid.eq(1)
                for n, post in enumerate(self.posts):
                    m.d.comb += post.done.eq(chosen[n])
                m.d.comb += self.counts.drop_event.eq(is_link & ~accepted)
                m.d.sync += self.trace.valid.eq(chosen[2:].any())
                m.next = "IDLE"
        with m.If(self.interrupt):
            m.d.sync += irq.eq(1)
        m.d.comb += [post.accepted.eq(accepted) for post in self.posts]
        m.d.comb += assign(self.trace.payload, event=Cat(is_clear, is_link), link=reported)
        return m
