"""Whose turn it is to send."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, unsigned
from amaranth.lib import enum, stream
from amaranth.lib.wiring import In, Out

from mrc_driver.config import MAX_MTU, NicConfig
from mrc_rtl.lib.bits import named, select
from mrc_rtl.lib.block import Block
from mrc_rtl.lib.streams import Fifo

_PATIENCE = 64  # tries, of 3 cycles or more
_MOST_AHEAD = 7  # first turns in a row while a busy QP waits
_UNANSWERED_SHARE = 64  # packet times of the NIC between two turns of such QPs


class Line(enum.IntEnum, shape=unsigned(2)):
    """Where a QP waits."""

    BUSY = 0
    WOKEN = 1
    UNANSWERED = 2


class Scheduler(Block):
    """Round robin over one bank's QPs that may have something to send.

    A turn lasts `burst` packets, so that one SACK can answer it. QPs that have just woken go
    first, even cutting a turn short, for a quarter of that. Those whose peer has stopped
    answering get a turn only now and then while the NIC is `contended`. Each offer that is taken
    gets exactly one of the four answers before the next is made.
    """

    def __init__(self, config: NicConfig) -> None:
        self._qps = qps = config.per_bank.qps
        packet_cycles = MAX_MTU * 8 * config.clock_mhz / (1000 * config.planes * config.link_gbps)
        self._unanswered_every = round(_UNANSWERED_SHARE * config.bank_count * packet_cycles)
        super().__init__(
            {
                "burst": In(8),
                "wake": In(stream.Signature(range(qps), always_ready=True)),
                "line": In(2),  # of `wake`
                "contends": Out(1),  # a QP that is being answered waits, or has the turn
                "contended": In(1),  # in any bank
                "o": Out(stream.Signature(range(qps))),
                "last": Out(1),  # `sent` would end the turn
                "over": Out(1),  # the turn has ended: the answer must be `give_way` or `sleep`
                "sent": In(1),
                "no_lane": In(1),
                "give_way": In(1),
                "sleep": In(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        has_turn = Signal()
        rejoins = Signal()  # in the step after an answer, in which no QP is woken
        line = Signal(len(Line))  # of the turn, one-hot
        lines = [Fifo(range(self._qps), self._qps, quick=n != Line.UNANSWERED) for n in Line]
        for name, fifo in zip(Line, lines, strict=True):
            m.submodules[name.name.lower()] = fifo
            m.d.comb += fifo.i.valid.eq(self.wake.valid & (self.line == name))
            m.d.comb += fifo.i.payload.eq(self.wake.payload)
        busy, woken, unanswered = lines
        with m.If(rejoins):
            m.d.comb += [busy.i.valid.eq(1), busy.i.payload.eq(self.o.payload)]
            m.d.sync += rejoins.eq(0)

        rest = Signal(range(self._unanswered_every + 1))
        due = Signal()
        ahead = Signal(range(_MOST_AHEAD + 1))
        others = named(m, busy.o.valid | woken.o.valid)
        m.d.sync += rest.eq(rest - (rest != 0))
        m.d.sync += due.eq(unanswered.o.valid & ((rest == 0) | ~self.contended))
        m.d.sync += self.contends.eq(others | rejoins | has_turn & ~line[Line.UNANSWERED])
        woken_first = named(m, woken.o.valid & ~((ahead == _MOST_AHEAD) & busy.o.valid))
        next_line = named(m, Cat(~due & ~woken_first, ~due & woken_first, due))

        packets = Signal(8)
        tries = Signal(range(_PATIENCE))
        spent = Signal()
        most = Signal(8, reset_less=True)
        yields_early = Signal()  # a busy QP has the turn only because no other had just woken
        m.d.sync += spent.eq(packets + 1 >= most)
        m.d.comb += self.last.eq(spent & (others | due) | yields_early & woken.o.valid)
        with m.If(~has_turn & (others | due)):
            m.d.comb += [fifo.o.ready.eq(next_line[n]) for n, fifo in enumerate(lines)]
            m.d.sync += [has_turn.eq(1), self.o.valid.eq(1), line.eq(next_line)]
            m.d.sync += self.o.payload.eq(select(next_line, [fifo.o.payload for fifo in lines]))
            m.d.sync += [packets.eq(0), tries.eq(0), self.over.eq(0)]
            m.d.sync += most.eq(Mux(next_line[Line.WOKEN], self.burst[2:], self.burst))
            m.d.sync += yields_early.eq(~due & ~woken.o.valid)
            with m.If(due):
                m.d.sync += [rest.eq(self._unanswered_every), due.eq(0)]
            with m.Else():
                m.d.sync += ahead.eq(Mux(woken_first, ahead + (ahead != _MOST_AHEAD), 0))
        with m.If(self.o.valid & self.o.ready):
            m.d.sync += self.o.valid.eq(0)
        # A QP whose own planes are all stalled must not keep the others from theirs.
        with m.If(self.give_way | self.no_lane & tries.all()):
            m.d.sync += [has_turn.eq(0), rejoins.eq(1)]
        with m.Elif(self.sent):
            m.d.sync += [self.o.valid.eq(1), packets.eq(packets + ~spent), tries.eq(0)]
            # One more offer, so that a QP with nothing left does not wait in line for nothing.
            m.d.sync += self.over.eq(self.last)
        with m.Elif(self.no_lane):
            m.d.sync += [self.o.valid.eq(1), tries.eq(tries + 1)]
        with m.Elif(self.sleep):
            m.d.sync += has_turn.eq(0)
        return m
