"""What the responder admits, and where it has it written.

Each is proved for both forms of its pipeline: with forwarding between events, and without.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from amaranth.hdl import Array, Cat, Module, Signal, Value
from amaranth.lib.wiring import In, Out

from mrc_driver.commands import MR, QpState
from mrc_driver.trace import ResponderEvent
from mrc_rtl.descriptors import RX_PACKET
from mrc_rtl.host.contract import struct
from mrc_rtl.lib.block import Block, Declared, field
from mrc_rtl.lib.pipeline import Pipeline
from mrc_rtl.lib.sequencer import Source
from mrc_rtl.responder.engine import Responder
from mrc_rtl.responder.sack_bitmap import WORD
from verification.formal.harness import SMALL, Claim, Harness, Rows

WIDE = replace(SMALL, data_width=256)


def _at_most_one(bits: Value) -> Value:
    return ~(bits & bits - 1).any()


def pipeline_lemmas(h: Harness) -> None:
    names = ("between", "write_back", "waits", "loaded", "chosen", "last")
    between, write_back, waits, loaded, chosen, last = (h.signal(n, "pipeline.py") for n in names)
    h.always("lemma steps", (h.step("LOAD") == between) & (between | ~write_back))
    h.always("lemma choice", _at_most_one(chosen) & (chosen.any() == h.signal("any_chosen")))
    h.always("lemma turn", _at_most_one(last) & (waits | ~loaded))
    source = h.signal("waiting_source")
    h.always("lemma source", source.any() & _at_most_one(source), when=waits)


def _responder(rams: dict[str, Rows], overlap: bool) -> tuple[Harness, Any]:
    h = Harness(responder := Responder(WIDE if overlap else SMALL), rams)
    request = responder.request
    h.assume(h.offer_holds(request.valid, request.ready, request.payload))
    pipeline_lemmas(h)
    h.always("lemma offer", request.valid, when=h.signal("chosen")[-1])
    steps = h.step("LOAD", "DOORBELL", "COMMAND", "FENCE", "FAIL", "START", "CLEAR*")
    h.always("lemma request", steps | (h.signal("event") == ResponderEvent.REQUEST))
    return h, responder


class _Ring:
    """The bitmap of one QP. `stages` shows that other QPs leave its state alone."""

    def __init__(self, overlap: bool) -> None:
        rams = {"bitmap": Rows.REAL} | ({} if overlap else {"state": Rows.REAL})
        self.h, self.responder = h, _ = _responder(rams, overlap)
        h.assume(h.signal("offered_context") == 0)
        h.always("lemma context", h.signal("context", "pipeline.py") == 0)
        self.cack, self.held = h.signal("s_cack_psn"), h.signal("s_ooo_count")
        rows, count = h.rows("bitmap"), SMALL.mpr // WORD
        self.words = [row[:WORD] for row in rows[:count]]
        starting = h.step("START", "CLEAR")
        self.live = live = (h.signal("s_state") != QpState.RESET) & ~starting
        index, first = h.signal("run_word")[:2], self.cack[5:7] + 1
        h.always("lemma at rest", self.held == 0, when=~live)
        for n, word in enumerate(self.words):
            cleared = h.step("CLEAR") & ((n - first)[:2] < (index - first)[:2])
            h.always(f"lemma word {n}", word == 0, when=cleared)
        h.always("lemma advance", live, when=h.step("NEXT_*"))
        self.psn = RX_PACKET(h.signal("packet")).transport.psn
        h.always("lemma waiting", h.signal("waiting_context") == 0, when=h.signal("waits"))
        if overlap:
            h.always("lemma word", h.signal("held_word") == Array(rows[:count])[index], when=live)
        else:
            _wiped_first(h, h.signal("any_chosen"))
            stored = h.signal("between") & ~h.signal("write_back") & (h.signal("state_wipe") != 0)
            h.always("lemma state", h.rows("state")[0] == h.signal("final"), when=stored)
            h.always(
                "lemma reset", h.signal("final") == 0, when=h.signal("state_wipe") != SMALL.qps
            )


def _wiped_first(h: Harness, any_chosen: Value) -> None:
    """The command unit holds the engines until their state has been wiped."""
    wiped = h.signal("state_wipe")
    h.assume(~any_chosen, when=wiped != SMALL.qps)
    h.always(
        "lemma wipe",
        (wiped <= SMALL.qps) & ((wiped == SMALL.qps) | h.signal("idle", "pipeline.py")),
    )


def count(overlap: bool = False) -> tuple[Harness, Claim]:
    """That ooo_count is the number of bits set. Counting bits is hard on a solver, so this shows
    that the two only ever change together: by one bit that was clear, or a run that was set."""
    h, held, live = (ring := _Ring(overlap)).h, ring.held, ring.live
    bits = Cat(ring.words)
    rose, fell = bits & ~h.past(bits), h.past(bits) & ~bits
    # A packet that moves cack_psn is passed without its bit having been set.
    own = h.past(h.signal("recording"))
    start = (h.past(ring.cack + 1) + own)[:7]
    length = (ring.cack - h.past(ring.cack) - own)[:6]
    run = (Cat(length > n for n in range(WORD)) << start)[: SMALL.mpr]
    same = (rose == 0) & (fell == 0) & (held == h.past(held))
    one_more = rose.any() & _at_most_one(rose) & (fell == 0) & (held == (h.past(held) + 1)[:13])
    fewer = (rose == 0) & (fell == run) & (start[:5] + length <= WORD)
    fewer &= held == (h.past(held) - length)[:13]
    h.always("both start at 0", (bits == 0) & (held == 0), when=live & ~h.past(live))
    h.always("both change together", same | one_more | fewer, when=live & h.past(live))
    h.cover("a run is cleared", live & h.past(live) & fell.any())
    return h, Claim("ooo_count is the number of PSNs held in the bitmap", 10, True, 34)


def bitmap(overlap: bool = False) -> tuple[Harness, Claim]:
    """For any one PSN."""
    h, cack, live = (ring := _Ring(overlap)).h, ring.cack, ring.live
    psn, admitted = h.constant(24), Signal()
    distance = (psn - cack - 1)[:24]
    admits = ring.responder.counts.rx_admitted & (ring.psn == psn)
    # Half a turn of the PSNs later, the number stands for another packet.
    known = admitted & live & ((distance < SMALL.mpr) | (distance > 1 << 23))
    h.m.d.sync += admitted.eq(known | admits)
    passed = live & h.past(live) & h.past(distance < SMALL.mpr) & (distance >= SMALL.mpr)
    h.always("no PSN twice", ~known, when=admits)
    h.always("no gap is passed", admitted, when=passed)
    step = (cack - h.past(cack))[:24]
    h.always("cack_psn only creeps forward", step <= WORD, when=live & h.past(live))
    bit = Cat(ring.words).bit_select(psn[: (SMALL.mpr - 1).bit_length()], 1)
    h.always("lemma bit", bit == admitted, when=live & (distance < SMALL.mpr))
    h.cover("a gap closes", passed & (step == 2))
    return h, Claim("No PSN is admitted twice, and cack_psn never passes a gap", 10, True, 34)


def region(overlap: bool = False) -> tuple[Harness, Claim]:
    h, responder = _responder({"mr_table": Rows.CONSTANT, "path_table": Rows.CONSTANT}, overlap)
    entry = struct(MR, "start", "last", "offset", "key", "pd", "remote_write")

    def look_up(packet: Any) -> tuple[Any, Value, Value]:
        write, context = packet.transport.ext.write, (packet.transport.dest_qp - 3)[:2]
        last = write.va + (packet.payload_length - 1)[:13]
        mr = entry(Array(h.rows("mr_table"))[write.r_key[0]])
        return mr, Array(h.rows("path_table"))[context], last

    packet: Any = RX_PACKET(h.signal("packet"))
    write, placement = packet.transport.ext.write, responder.placement
    mr, path, last = look_up(packet)
    allowed = (mr.key == write.r_key) & (mr.pd == path[-16:]) & mr.remote_write
    allowed &= (packet.payload_length != 0) & (write.va >= mr.start) & (last <= mr.last)
    allowed &= placement.payload.address == (write.va + mr.offset)[:64]
    writes = placement.valid & placement.payload.write
    h.always("key rights bounds and address", allowed, when=writes)

    request = h.signal("event") == ResponderEvent.REQUEST
    request &= ~h.signal("between") | h.signal("write_back")
    passed = h.signal("is_allowed")
    h.always("lemma screening", allowed, when=request & passed & h.signal("packet_has_payload"))
    h.always(
        "lemma admission", passed, request & (h.signal("answer_admitted") | h.signal("is_good"))
    )
    found = Cat(look_up(RX_PACKET(h.signal("waiting_request"))))
    names = ("mr_table_shown", "path_table_shown", "last_address")
    mr_row, path_row, kept = map(h.signal, names)
    held = Cat(Array(h.rows("mr_table"))[mr_row], Array(h.rows("path_table"))[path_row], kept)
    waiting = h.signal("waits") & h.signal("waiting_source")[-1]
    h.always("lemma waiting", held == found, when=waiting)
    h.cover("a write to the last byte", writes & (last == mr.last))
    return h, Claim("A write is placed only inside its region", 7, True, 12)


class _Sum(Declared):
    sum = field(4)


class _Adder(Block):
    """The responder's pipeline, under events that add to their QP's state in one step or more."""

    def __init__(self, overlap: bool) -> None:
        self._overlap = overlap
        ports = {"valid": In(2), "contexts": In(4), "taken": Out(2), "amount": In(4), "done": In(1)}
        super().__init__(ports)

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        self.pipeline = pipeline = Pipeline(m, SMALL, overlap=self._overlap)
        self.s = s = pipeline.keep(_Sum).s
        sources = {
            n: Source(self.valid[n], self.contexts.word_select(n, 2), self.taken[n], "ADD")
            for n in range(2)
        }
        with pipeline.steps(sources), m.State("ADD"):
            m.d.sync += s.sum.eq(s.sum + self.amount)
            with m.If(self.done):
                pipeline.finish()
        return m


def stages(overlap: bool = False) -> tuple[Harness, Claim]:
    h = Harness(adder := _Adder(overlap), {"state": Rows.REAL})
    pipeline, wiped, chosen = adder.pipeline, h.signal("state_wipe"), h.signal("chosen")
    context = pipeline.context
    _wiped_first(h, chosen.any())
    for n in range(2):
        h.assume(h.offer_holds(adder.valid[n], adder.taken[n], adder.contexts.word_select(n, 2)))
    sums = Array(Signal(4, name=f"sum{n}") for n in range(4))
    with h.m.If(h.step("ADD")):
        h.m.d.sync += sums[context].eq(sums[context] + adder.amount)
    h.always("an event sees all before it", adder.s.sum == sums[context])

    for n, row in enumerate(h.rows("state")):
        cached = (context == n) & (pipeline.write_back | ~pipeline.between)
        h.always(f"lemma row {n}", (row == sums[n]) | cached, when=wiped > n)
        h.always(f"lemma sum {n}", sums[n] == 0, when=wiped != 4)
    h.always("lemma offer", chosen & ~adder.valid == 0)
    pipeline_lemmas(h)
    back = pipeline.load & (pipeline.waiting_context != context)
    h.cover("a QP comes back", back & (sums[pipeline.waiting_context] != 0))
    return h, Claim("Each of the responder's events sees its QP's latest state", 5, True, 28)
