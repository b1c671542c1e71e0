"""What the responder admits, and where it has it written."""

from __future__ import annotations

from typing import Any

from amaranth.hdl import Array, Cat, Signal

from mrc_driver.commands import MR, QpState
from mrc_driver.trace import ResponderEvent
from mrc_rtl.descriptors import RX_PACKET
from mrc_rtl.host.contract import struct
from mrc_rtl.responder.engine import Responder
from mrc_rtl.responder.sack_bitmap import WORD
from mrc_rtl.responder.screening import SCREENED
from verification.formal.harness import SMALL, Claim, Harness, Rows
from verification.formal.library import sequencer_lemmas


def _responder(rams: dict[str, Rows]) -> tuple[Harness, Any]:
    h = Harness(responder := Responder(SMALL), rams)
    request = responder.request
    h.assume(h.offer_holds(request.valid, request.ready, request.payload))
    sequencer_lemmas(h, h.signal("finished"))
    h.always("lemma offer", request.valid, when=h.signal("any_chosen") & h.signal("chosen")[-1])
    return h, responder


class _Ring:
    """The bitmap of one QP. `forwarding` shows that other QPs leave its state alone."""

    def __init__(self) -> None:
        self.h, self.responder = h, _ = _responder({"bitmap": Rows.REAL})
        h.assume(h.signal("next_context") == 0)
        kept = h.signal("same") | ~h.signal("fetched")
        h.always("lemma context", (h.signal("context") == 0) & kept)
        self.cack, self.held = h.signal("s_cack_psn"), h.signal("s_ooo_count")
        self.words = [row[:WORD] for row in h.rows("bitmap")[: SMALL.mpr // WORD]]
        self.live = live = (h.signal("s_state") != QpState.RESET) & ~h.step("CLEAR")
        self.index = index = h.signal("word_index")
        h.always("lemma at rest", self.held == 0, when=~live)
        for n, word in enumerate(self.words):
            h.always(f"lemma word {n}", word == 0, when=h.step("CLEAR") & (index > n))
        advancing = h.step("ADVANCE_NEXT", "ADVANCE_RUN")
        h.always("lemma advance", live & ((self.cack + 1)[:7] == index * WORD), when=advancing)


def count() -> tuple[Harness, Claim]:
    """That ooo_count is the number of bits set. Counting bits is hard on a solver, so this shows
    that the two only ever change together: by one bit that was clear, or a run that was set."""
    h, held, live = (ring := _Ring()).h, ring.held, ring.live
    bits = Cat(ring.words)
    rose, fell = bits & ~h.past(bits), h.past(bits) & ~bits
    start, length = h.past(ring.cack + 1)[:7], (ring.cack - h.past(ring.cack))[:6]
    run = (Cat(length > n for n in range(WORD)) << start)[: SMALL.mpr]
    same = (rose == 0) & (fell == 0) & (held == h.past(held))
    one_more = (
        rose.any() & ~(rose & rose - 1).any() & (fell == 0) & (held == (h.past(held) + 1)[:13])
    )
    fewer = (rose == 0) & (fell == run) & (start[:5] + length <= WORD)
    fewer &= held == (h.past(held) - length)[:13]
    h.always("both start at 0", (bits == 0) & (held == 0), when=live & ~h.past(live))
    h.always("both change together", same | one_more | fewer, when=live & h.past(live))
    h.cover("a run is cleared", live & fell.any() & (length == 2))
    return h, Claim("ooo_count is the number of PSNs held in the bitmap", 9, True, 24)


def bitmap() -> tuple[Harness, Claim]:
    """For any one PSN."""
    h, cack, live = (ring := _Ring()).h, ring.cack, ring.live
    h.assume(Cat(ring.words) == 0, when=live & (ring.held == 0))  # see `count`
    psn, admitted = h.constant(24), Signal()
    distance = (psn - cack - 1)[:24]
    packet: Any = RX_PACKET(h.signal("request"))
    admits = ring.responder.counts.rx_admitted & (packet.transport.psn == psn)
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
    return h, Claim("No PSN is admitted twice, and cack_psn never passes a gap", 9, True, 24)


def region() -> tuple[Harness, Claim]:
    table = "screening.regions.mr_table"
    h, responder = _responder({table: Rows.CONSTANT, "screening.path_table": Rows.CONSTANT})
    packet, placement = RX_PACKET(h.signal("request")), responder.placement
    write, length = packet.transport.ext.write, packet.payload_length
    entry = struct(MR, "start", "last", "offset", "key", "pd", "remote_write")
    mr: Any = entry(Array(h.rows(table))[write.r_key[0]])
    pd = Array(h.rows("screening.path_table"))[h.signal("context")][-16:]
    last = write.va + (length - 1)[:13]
    allowed = (mr.key == write.r_key) & (mr.pd == pd) & mr.remote_write
    allowed &= (length != 0) & (write.va >= mr.start) & (last <= mr.last)
    allowed &= placement.payload.address == (write.va + mr.offset)[:64]
    writes = placement.valid & placement.payload.write
    h.always("key rights bounds and address", allowed, when=writes)

    screened: Any = SCREENED(h.signal("screened"))
    passed = screened.allowed & screened.has_payload
    request = h.signal("event") == ResponderEvent.REQUEST
    request &= ~h.signal("between") | h.signal("finished")
    h.always("lemma screening", allowed, when=request & passed)
    to_write = h.signal("placement_pending") & placement.payload.write
    h.always("lemma placement", request & passed, when=to_write)
    h.always("lemma admission", screened.allowed, when=h.step("ADMIT") & h.signal("is_good"))
    h.always("lemma event", request, when=h.step("LOCATE", "ADMIT", "JUDGE"))
    h.cover("a write to the last byte", writes & (last == mr.last))
    return h, Claim("A write is placed only inside its region", 4, True, 12)
