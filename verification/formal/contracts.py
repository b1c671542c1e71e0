"""Blocks that are proved against their own `Assert`s, and little else."""

from __future__ import annotations

from amaranth.hdl import Value

from mrc_rtl.congestion.nscc import Nscc
from mrc_rtl.responder.commit import Commit
from mrc_rtl.responder.pending import Kind
from verification.formal.harness import SMALL, Claim, Harness, Rows
from verification.formal.responder import WIDE, pipeline_lemmas


def commit(overlap: bool = False) -> tuple[Harness, Claim]:
    # The responder heeds `room`, which is not in this proof.
    h = Harness(block := Commit(WIDE if overlap else SMALL), but=["*queue overflows"])
    outgoing, held = block.outgoing, h.signal("held")
    h.assume(block.bus.argument == h.past(block.bus.argument), when=outgoing.valid)
    holds = h.offer_holds(outgoing.valid, outgoing.ready, Value.cast(outgoing.payload))
    needs_entry = outgoing.valid & (h.signal("offer_kind") != Kind.ACK)
    h.always("a packet stays until it is taken", holds, when=needs_entry)
    h.always("lemma entry", held, when=needs_entry | ~h.step("DISPATCH"))
    acking = h.signal("turn_kind") == Kind.ACK
    replying = h.step("DISPATCH", "ROW_*", "CHOOSE", "REPLY", "DROP")
    h.always("lemma offer", h.step("NEXT") | acking & replying, when=needs_entry)
    if not overlap:
        h.always("lemma head", h.signal("entries.has_read"), when=held)
    h.cover("an ACK waits for its SACK", needs_entry & acking & h.step("REPLY"))
    return h, Claim(
        "The commit stage keeps its contracts, and an entry while it is offered", 6, True, 16
    )


def nscc() -> tuple[Harness, Claim]:
    h = Harness(block := Nscc(WIDE), {"cc_table": Rows.CONSTANT}, but=["*finds no room"])
    pipeline_lemmas(h)
    h.cover("a window", block.window.valid)
    return h, Claim("No step of NSCC uses a value that has not caught up", 4, True, 14)
