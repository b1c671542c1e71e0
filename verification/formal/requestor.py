"""What a requestor engine sends, whatever its inputs and whatever its RAMs give it."""

from __future__ import annotations

from typing import Any

from amaranth.hdl import Array, Cat

from mrc_driver.commands import QpState
from mrc_driver.config import MPR_UNIT, NicConfig
from mrc_driver.trace import RequestorEvent
from mrc_rtl.requestor.engine import Engine
from mrc_rtl.requestor.retransmission_queue import Walk
from verification.formal.harness import SMALL, Claim, Harness, Rows
from verification.formal.library import sequencer_lemmas

_PICKING = ("PICK*", "TRANSMIT")
_WALKING = ("WALK_*", "FOUND_*")
_FOUND = ("RESEND", "RESEND_FOUND", "RESEND_OFFER", "RESEND_PLANE", "RESEND_END")
_RESENDING = ("RESEND_PICK", "RESEND_TIME")
_JUDGING_AN_EV = ("EV_*",)
_PROBING = ("PROBE*",)
_TABLES = ("path_table", "requestor_table", "timeouts_table", "ev_row_table")


def _requestor(config: NicConfig, rams: dict[str, Rows] | None = None) -> tuple[Harness, Any]:
    h = Harness(engine := Engine(config), rams, but=["*"])  # `bank` has the assertions
    sequencer_lemmas(h, engine.finished)
    h.always("lemma outbox", engine.finished | h.step("NOTIFY"), when=h.signal("packet_pending"))
    probing = h.signal("event") == RequestorEvent.PROBE
    h.always("lemma probe", probing, when=h.step(*_PROBING))
    h.always(
        "lemma no probe", h.step(*_PROBING, *_JUDGING_AN_EV, "ROUND_*", "NOTIFY", "LOAD"), probing
    )
    return h, engine.order


def window() -> tuple[Harness, Claim]:
    h, order = _requestor(SMALL)
    picking = h.step(*_PICKING)
    cack, following, mpr = map(h.signal, ("s_cack_psn", "s_next_psn", "s_mpr"))
    running = h.signal("s_state") == QpState.RUNNING
    wants = [h.signal(f"want_{name}") for name in ("new", "resend", "solicit", "tail_probe")]
    want_new, want_resend = wants[:2]
    packet, pending = order.payload, h.signal("packet_pending")

    def above(psn: Any) -> Any:
        return (psn - cack)[:24]

    # The state RAM gives any state that keeps this, and takes no other: see `forwarding`.
    sound = ~running | (above(following - 1) <= SMALL.mpr) & (mpr <= SMALL.mpr // MPR_UNIT)
    loaded = h.past(h.signal("load") & ~h.signal("same"))
    h.assume(sound, when=loaded)
    h.always("the span of PSNs sent", sound)
    first = (above(packet.psn) >= 1) & (above(packet.psn) <= mpr * MPR_UNIT)
    again = (above(packet.psn)[:14] <= mpr * MPR_UNIT) | (packet.psn == (following - 1)[:24])
    h.always("a new packet", running & first, when=pending & ~packet.probe & ~packet.rtx)
    h.always("a resend", again, when=pending & packet.rtx)

    new = running & (above(following) <= mpr * MPR_UNIT)
    judging = h.step(*_JUDGING_AN_EV) & (h.signal("event") == RequestorEvent.SEND)
    resending = picking & want_resend | h.step(*_RESENDING) | judging
    sending, walking = h.signal("event") == RequestorEvent.SEND, h.step(*_WALKING)
    h.always("lemma walk", (h.signal("walk") == Walk.RESEND) == sending, when=walking)
    h.always(
        "lemma want", want_resend, when=sending & (walking | h.step(*_FOUND, *_RESENDING)) | judging
    )
    steps = (*_PICKING, *_RESENDING, *_JUDGING_AN_EV, *_WALKING, *_FOUND)
    h.always("lemma send", h.step(*steps, "SEND*", "NO_EV", "NOTIFY", "LOAD"), sending)
    h.always("lemma one want", sum(wants) <= 1)
    h.always("lemma new", new, when=picking & want_new)
    deciding = h.step("SEND_START", "SEND_CHOOSE", "SEND_ROW")
    h.always("lemma allowed", new, when=deciding & want_new & h.signal("send_allowed"))
    h.always("lemma resend", above(h.signal("walk_psn"))[:14] <= mpr * MPR_UNIT, when=resending)
    h.cover("the last PSN allowed", order.valid & ~packet.probe & (above(packet.psn) == SMALL.mpr))
    return h, Claim("No PSN is sent outside the window", 8, True, 18)


def denied() -> tuple[Harness, Claim]:
    h, order = _requestor(SMALL, dict.fromkeys(("ev_row_table", "path_table"), Rows.CONSTANT))
    rows, packet, size = Array(h.rows("ev_row_table")), order.payload, SMALL.row_size
    rank_bits, row_bits = (size - 1).bit_length(), (SMALL.rows - 1).bit_length()

    def present(row: Any) -> Any:
        return rows[Cat(row[:row_bits], packet.profile[0])][:size]

    allowed = present(packet.ev[rank_bits:]).bit_select(packet.ev[:rank_bits], 1)
    h.always("its EV is not denied", allowed, when=h.signal("packet_pending"))

    usable, salt = present(h.signal("row_number")), h.signal("row")[-rank_bits:]
    shuffled = Cat(usable.bit_select(salt ^ n, 1) for n in range(size))
    candidates = h.signal("candidates")
    h.always("lemma candidates", candidates & ~shuffled == 0, when=h.step("PICK", "TRANSMIT"))
    h.always("lemma profile", h.signal("path_row") == h.signal("context", "sequencer.py"))
    h.cover("a packet among denied EVs", order.valid & (present(packet.ev[rank_bits:]) == 4))
    return h, Claim("No denied EV is chosen", 14, True, 18)


def bank() -> tuple[Harness, Claim]:
    rams = dict.fromkeys(_TABLES, Rows.CONSTANT)
    rams |= dict.fromkeys(("records.page_marks", "records.page_table"), Rows.STEADY)
    but = ["a slot is taken*"]  # it rests on the intake
    h = Harness(engine := Engine(SMALL), rams, but=but, by_writes=True)
    sequencer_lemmas(h, engine.finished)
    h.assume(engine.settings.as_value() == h.constant(len(engine.settings.as_value())))
    picking, want_new = h.step(*_PICKING), h.signal("want_new")
    needs_page = want_new & h.signal("send_new_page")
    has_page = h.signal("records.free.take__valid")
    h.always("lemma page", has_page, when=picking & needs_page)
    h.always("lemma work", h.signal("s_unsent") != 0, when=picking & want_new)
    h.always("lemma one want", ~(want_new & h.signal("want_resend")))
    sending = h.signal("event") == RequestorEvent.SEND
    resending = h.step(*_FOUND, *_RESENDING) | sending & h.step(*_WALKING, *_JUDGING_AN_EV)
    h.always("lemma walk", (h.signal("walk") == Walk.RESEND) == sending, when=h.step(*_WALKING))
    h.always("lemma want", sending & ~want_new, when=resending)
    h.always("lemma send", sending, when=picking | h.step("SEND*"))
    others = ("SEND*", "NO_EV", "NOTIFY", "LOAD", *_PICKING, *_FOUND, *_RESENDING)
    h.always("lemma steps of send", h.step(*others, *_WALKING, *_JUDGING_AN_EV), when=sending)
    deciding = h.step("SEND_START", "SEND_CHOOSE", "SEND_ROW")
    h.always("lemma deciding", h.signal("s_unsent") != 0, when=deciding & want_new)
    h.cover("a packet", engine.order.valid)
    return h, Claim("No step of a bank uses a register before it has caught up", 10, True, 14, True)
