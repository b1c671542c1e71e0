"""The parts that every engine is built from. Lemmas only make an induction go through."""

from __future__ import annotations

from typing import Any

from amaranth.hdl import Array, Cat, Module, Mux, Signal
from amaranth.lib.wiring import In, Out

from mrc_rtl.lib.block import Block
from mrc_rtl.lib.ram import FreeList
from mrc_rtl.lib.sequencer import Sequencer, Source
from mrc_rtl.requestor.slot_pool import SlotPool
from verification.formal.harness import Claim, Harness, Rows


def sequencer_lemmas(h: Harness, finished: Any) -> None:
    between, chosen, last = (h.signal(n, "sequencer.py") for n in ("between", "chosen", "last"))
    h.always("lemma steps", (h.step("LOAD") == between) & (between | ~finished))
    one = chosen.any() & ~(chosen & chosen - 1).any()
    h.always("lemma choice", one, when=h.signal("any_chosen"))
    h.always("lemma fetch", h.signal("any_chosen"), when=h.signal("fetched"))
    h.always("lemma turn", ~(last & last - 1).any())


def pool() -> tuple[Harness, Claim]:
    count = 4
    h = Harness(pool := FreeList(count), {"used.storage": Rows.REAL})
    take, give, held = pool.take, pool.give, Signal(count)
    taken = Mux(take.valid & take.ready, 1 << take.payload, 0)
    h.m.d.sync += held.eq(held & ~Mux(give.valid, 1 << give.payload, 0) | taken)
    h.assume(held.bit_select(give.payload, 1), when=give.valid)
    h.always("never twice", ~held.bit_select(take.payload, 1), when=take.valid)
    h.always("no leak", take.valid | held.all(), when=~h.past(give.valid))

    fresh, head, tail, has_read = map(
        h.signal, ("fresh", "used.head", "used.tail", "used.has_read")
    )
    rows, level = Array(h.rows("used.storage")), (tail - head)[:3]
    places = [(has_read, h.read_data("used.storage"))]
    places += [(level > n, rows[(head + n)[:2]]) for n in range(count)]
    h.always("lemma level", (level <= count) & (fresh <= count) & (has_read | (level <= 1)))
    for n in range(count):
        copies = sum(there & (number == n) for there, number in places)
        h.always(f"lemma {n} is in one place", copies + held[n] + (fresh <= n) == 1)
    h.cover("all are held again", held.all() & h.past(h.past(h.past(give.valid))))
    return h, Claim("The pool neither leaks an entry nor hands one out twice", 3, True, 12)


def slots() -> tuple[Harness, Claim]:
    count, batch = 4, 2
    h = Harness(pool := SlotPool(count, batch), {"ring": Rows.REAL})
    take, put, m = pool.take, pool.put, h.m
    held, behind = Signal(count), Signal(range(count))
    reserved, has_behind, since = Signal(range(count + 1)), Signal(), Signal(3)
    # A bank puts the second slot of a batch, and later gives back both with the first.
    h.assume(held.bit_select(put.payload, 1) & (pool.place != pool.restore), when=put.valid)
    h.assume(put.valid & ~pool.reserve, when=pool.restore)
    h.assume(has_behind & (behind != put.payload), when=pool.restore & pool.more)
    h.assume((held & held - 1).any(), when=put.valid & pool.place)
    h.assume(pool.more < pool.free, when=pool.reserve)
    # A work request takes some cycles to come, and the intake two for each.
    h.assume(~h.past(take.ready) & (reserved != 0) & (since == 0), when=take.ready)
    m.d.sync += since.eq(Cat(pool.reserve, since))
    m.d.sync += reserved.eq(reserved + Mux(pool.reserve, pool.more + 1, 0) - take.ready)
    with m.If(put.valid):
        m.d.sync += [behind.eq(put.payload), has_behind.eq(pool.place)]
    given = Mux(pool.restore, 1 << put.payload | pool.more << behind, 0)
    m.d.sync += held.eq(held & ~given | take.ready << take.payload)
    h.always("never twice", ~held.bit_select(take.payload, 1), when=take.ready)
    h.always("no leak", pool.free + reserved + sum(held[n] for n in range(count)) == count)
    h.cover("a batch comes back", pool.restore & pool.more & held.all())
    return h, Claim("Batches of slots are neither lost nor handed out twice", 24, False, 24)


class _Adder(Block):
    """The engines' sequencer, under events that add to their QP's state in one step or more."""

    def __init__(self) -> None:
        ports = {"valid": In(2), "contexts": In(4), "taken": Out(2), "may_commit": In(1)}
        super().__init__(ports | {"amount": In(4), "done": In(1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        self.engine = engine = Sequencer(m, {"sum": 4}, 4, self.may_commit)
        sources = {
            n: Source(self.valid[n], self.contexts.word_select(n, 2), self.taken[n], "ADD")
            for n in range(2)
        }
        with engine.steps(sources), m.State("ADD"):
            m.d.sync += engine.s.sum.eq(engine.s.sum + self.amount)
            with m.If(self.done):
                engine.finish()
        return m


def forwarding() -> tuple[Harness, Claim]:
    h = Harness(adder := _Adder(), {"state": Rows.REAL})
    engine, wiped, rows = adder.engine, h.signal("state_wipe"), h.rows("state")
    context, chosen, any_chosen = engine.context, h.signal("chosen"), h.signal("any_chosen")
    h.assume(adder.valid == 0, when=wiped != 4)  # the command unit holds the engines that long
    for n in range(2):
        h.assume(h.offer_holds(adder.valid[n], adder.taken[n], adder.contexts.word_select(n, 2)))
    sums = Array(Signal(4, name=f"sum{n}") for n in range(4))
    with h.m.If(h.step("ADD")):
        h.m.d.sync += sums[context].eq(sums[context] + adder.amount)
    h.always("an event sees all before it", engine.s.sum == sums[context])
    asked = Mux(adder.taken[1], adder.contexts[2:], adder.contexts[:2])
    h.always("of its own QP", context == h.past(asked), when=h.past(engine.load))

    for n, row in enumerate(rows):
        cached = (context == n) & (engine.finished | ~engine.between)
        h.always(f"lemma row {n}", (row == sums[n]) | cached, when=wiped > n)
        h.always(f"lemma sum {n}", sums[n] == 0, when=wiped != 4)
    h.always("lemma wipe", (wiped <= 4) & ((wiped == 4) | engine.idle & ~h.signal("fetched")))
    h.always("lemma offer", chosen & adder.valid, when=any_chosen)
    sequencer_lemmas(h, engine.finished)
    back_to_back = engine.load & engine.write_back & (engine.next_context == context)
    h.cover("one QP back to back", back_to_back & (engine.s.sum != 0))
    return h, Claim("Same-QP forwarding in the engines is right", 4, True, 16)
