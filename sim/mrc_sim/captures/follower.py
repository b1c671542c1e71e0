"""One QP's packets as one point of the network saw them, and the rules that tie them together.

PSNs are unwrapped to plain integers. Bit n of a mask is PSN `base` + n.
"""

from __future__ import annotations

from mrc_driver.config import MPR_UNIT
from mrc_golden.serial import PSN_MASK, psn_diff, stamp_diff
from mrc_golden.wire.packets import ONLY, Opcode, Reason, Syndrome
from mrc_sim.captures.acks import Acks
from mrc_sim.captures.frames import NAMES, Frame
from mrc_sim.captures.messages import Messages
from mrc_sim.captures.replies import Pace, Replies, Why
from mrc_sim.captures.rules import Finding, Needs
from mrc_sim.captures.state import Copy, Shared, Tally

LARGEST_MPR = 32 * MPR_UNIT
MAX_EVS = 4096
_KEPT = 2 * LARGEST_MPR
_OVERTAKEN = 64
"""How far a packet sent before the capture began may be above those of its first round trip."""
_STRAYS = 8
_RECONNECT_NS, _ABANDONED_NS = 1_000_000, 1_000_000_000
_STARTS = frozenset({Opcode.WRITE_FIRST, *ONLY})


class Follower:
    def __init__(self, shared: Shared, pace: Pace, *, at_sender: bool) -> None:
        self._shared, self._at_sender = shared, at_sender
        self.tally = Tally()
        self.holes = 0
        """PSNs that both ends have gone past, and that the capture lacks."""
        self.has_requests = False
        self.replies = Replies(pace)
        self.claims_checked = False
        self._time_ns = 0
        self._reset(0)

    def _reset(self, psn: int) -> None:
        self._key = next(self._shared.keys)
        self._high, self._base = psn, psn - _KEPT
        self._seen = self._trimmed = self._claimed = 0
        self._horizon: int | None = None  # nothing above it passed before the capture began
        self._ack_horizon: int | None = None  # the same, as far as ACKs alone show it
        self._first: int | None = None  # the first message's first PSN
        self._cack: int | None = None
        self._unjudged: tuple[Frame, int] | None = None  # the highest write before any cack_psn
        self._mpr = self._shared.readings.mpr or 0
        self._answered = self._failed = False
        self._strays = 0
        self._guessed = self._base  # the highest PSN of an ACK that is taken to be this QP's
        self._gap_asked = False  # an AckReq came above a gap
        self.repeats = 0
        """Resends of the QP's very first packet after it had passed, since the last new one."""
        self.replies.ended()
        self.acks = Acks(self.replies.pace)
        self._messages = Messages(self._find)

    def _find(self, frame: Frame, rule: str, text: str, needs: Needs) -> None:
        text = f"{NAMES[frame.opcode]} to QP {frame.qp}: {text}"
        self._shared.report(Finding(frame.number, rule, text, needs))

    def _needs(self, psn: int) -> Needs:
        """For the absence of a packet with this PSN to mean that there was none."""
        early = self._first is not None and psn <= self._first + _OVERTAKEN
        return Needs.THE_START if early else Needs.EVERY_PACKET

    def _unwrap(self, psn: int) -> int:
        return self._high + psn_diff(psn, self._high)

    def finish(self) -> None:
        self._count_holes(self._high - self._base)

    def _count_holes(self, below: int) -> None:
        if (horizon := self._ack_horizon if self._horizon is None else self._horizon) is not None:
            claimed = self._claimed | (1 << max(self._guessed - self._base, 0)) - 1
            lacking = claimed & ~(self._seen | self._trimmed) & (1 << below) - 1
            self.holes += (lacking >> max(horizon + 1 - self._base, 0)).bit_count()

    # Requests.

    def write(self, frame: Frame) -> None:
        tally, header = self.tally, frame.header
        if not self.has_requests or (header and header[0] <= 1 and self._is_new_life(frame)):
            self.finish()
            self._reset(frame.psn)
            self._shared.mid_flow |= bool(header) and header[0] > 1
            self.has_requests = True
        self._time_ns = frame.time_ns
        psn = self._high + (frame.psn - self._high + 0x800000 & PSN_MASK) - 0x800000
        if frame.trimmed:
            # Nothing protects its headers, so it serves only to explain a NACK.
            tally.trimmed += 1
            if self._base <= psn <= self._high + _KEPT:
                self._remember(psn, (frame.rtx, frame.ev, -1))
                self._trimmed |= 1 << psn - self._base
            return
        window = self._mpr or LARGEST_MPR
        if self._cack is None:
            if not self._unjudged or psn > self._unjudged[1]:
                self._unjudged = frame, psn
        elif psn > self._cack + window:
            self._beyond_window(frame, psn - self._cack)
        if not self._base <= psn <= self._high + max(window, LARGEST_MPR):
            self._strays += 1
            if self._strays < _STRAYS:
                return
            # The QP goes on elsewhere, so the capture has missed how it got there.
            self.holes += _STRAYS
            self._reset(psn)
        self._strays = 0

        offset = psn - self._base
        again = self._seen >> offset & 1
        if again or frame.rtx or self._trimmed >> offset:
            self._transmission(frame, psn, again)
        else:
            self._shared.copies.put(self._key + psn, ((False, frame.ev, frame.stamp),))
        if frame.rtx:
            tally.resends += 1
        elif again:
            tally.duplicates += 1
        elif psn < self._high:
            tally.reordered += 1
            tally.reorder_depth = max(tally.reorder_depth, self._high - psn)
        tally.marked += frame.marked
        if (uses := tally.evs.get(frame.ev, 0)) or len(tally.evs) < MAX_EVS:
            tally.evs[frame.ev] = uses + 1
        if again:
            self.repeats += frame.rtx and psn == self._first
        else:
            tally.packets += 1
            tally.payload_bytes += frame.payload
            self._seen |= 1 << offset
            if header:
                self._message(frame, psn)
            if psn > self._high:
                self._high, self.repeats = psn, 0
                if offset > 2 * _KEPT:
                    self._slide(offset - _KEPT)
        if frame.ack_req or frame.rtx or frame.marked or self._gap_asked:
            self._ask(frame, psn)

    def _ask(self, frame: Frame, psn: int) -> None:
        """Note that the write makes a SACK (7.5.2) or an ACK (6.3.1) due, if it does."""
        closes = False
        if frame.ack_req or self._gap_asked:
            gap = self._has_gap()
            closes, self._gap_asked = self._gap_asked and not gap, gap
        if self._failed or frame.findings:
            return
        if frame.ack_req:
            self.acks.asked(frame, psn)
        if frame.rtx or frame.ack_req:
            why = Why.RESEND if frame.rtx else Why.ACK_REQ
        elif frame.marked or closes:
            why = Why.MARK if frame.marked else Why.GAP
        else:
            return
        self.replies.due(frame, psn, why, self._cack is None or psn > self._cack)

    def _has_gap(self) -> bool:
        lowest = self._first if self._cack is None else self._cack + 1
        if lowest is None or lowest < self._base:
            return False
        held = self._seen >> lowest - self._base
        return bool(held & held + 1)

    def has_seen(self, psn: int) -> bool:
        offset = self._unwrap(psn) - self._base
        return offset >= 0 and bool(self._seen >> offset & 1)

    def _beyond_window(self, frame: Frame, above: int) -> None:
        cack, window = frame.psn - above & PSN_MASK, self._mpr or LARGEST_MPR
        text = f"PSN {frame.psn:#x} is {above} above cack_psn {cack:#x}; the window is {window}"
        self._find(frame, "window", text, Needs.EVERY_PACKET)

    def _is_new_life(self, frame: Frame) -> bool:
        """Whether the QP was reset and connected again, which is done out of band."""
        psn = self._unwrap(frame.psn)
        if frame.rtx or self._high < psn <= self._high + _OVERTAKEN:
            return False
        ended = self._failed or (self._cack is not None and self._cack >= self._high)
        if frame.time_ns - self._time_ns <= (_RECONNECT_NS if ended else _ABANDONED_NS):
            return False
        return (False, frame.ev, frame.stamp) not in self._copies(psn)

    def _slide(self, by: int) -> None:
        self._count_holes(by)
        self._base += by
        self._seen >>= by
        self._trimmed >>= by
        self._claimed >>= by

    def _copies(self, psn: int) -> tuple[Copy, ...]:
        return self._shared.copies.get(self._key + psn) or ()

    def _remember(self, psn: int, copy: Copy) -> tuple[Copy, ...]:
        """Returns the copies that came before."""
        earlier = self._copies(psn)
        if copy not in earlier:
            self._shared.copies.put(self._key + psn, (*earlier[-63:], copy))
        return earlier

    def _transmission(self, frame: Frame, psn: int, again: int) -> None:
        copy = (frame.rtx, frame.ev, frame.stamp)
        if again and not self._copies(psn):
            return  # its earlier copies are forgotten, and a partial list would mislead
        earlier = self._remember(psn, copy)
        if frame.rtx:
            if self._at_sender and not again and self._horizon is not None and psn > self._horizon:
                text = f"PSN {frame.psn:#x} has rtx set, but was not sent before"
                self._find(frame, "rtx", text, self._needs(psn))
        elif again and copy not in earlier and any(not c[0] and c[2] >= 0 for c in earlier):
            # The network repeats a packet as it is: one with another EV or time was sent again.
            self._find(frame, "rtx", f"PSN {frame.psn:#x} is sent again without rtx", Needs.NOTHING)

    def _message(self, frame: Frame, psn: int) -> None:
        if self._horizon is None and frame.header[0] <= 1 and frame.opcode in _STARTS:
            lowest = not self._seen & (1 << psn - self._base) - 1
            if lowest and not frame.rtx and not self._answered:
                self._first, self._horizon = psn, psn - 1
        if not frame.findings:
            self._messages.check(frame, psn)

    def probe(self, frame: Frame) -> None:
        self.tally.probes += 1
        if frame.header and self.has_requests:
            self._remember(_probe_slot(frame.header[0]), (False, frame.ev, frame.stamp))
            if not (frame.trimmed or frame.findings or self._failed):
                self.replies.due(frame, _probe_slot(frame.header[0]), Why.PROBE)

    # Responses.

    def ack(self, frame: Frame) -> None:
        self.tally.acks += 1
        if frame.header[0] >> 24 > Syndrome.ACK:
            self.may_have_failed()
        elif self.has_requests:
            self._answered, psn = True, self._unwrap(frame.psn)
            self.replies.acked(frame.time_ns, psn)
            self.acks.acked(frame.time_ns, psn)
            self._claim(frame, psn, 0, 0)

    def earlier_ack(self, frame: Frame) -> None:
        """An ACK that came before it was known to be this QP's."""
        if self.has_requests:
            self.acks.acked(frame.time_ns, self._unwrap(frame.psn))

    def may_have_failed(self) -> None:
        self._failed = True
        self.replies.ended()
        self.acks = Acks(self.replies.pace)

    def lacks(self, ack: Frame) -> tuple[int, Finding] | None:
        """The lowest PSN that the ACK would claim falsely if it were this QP's, and the finding."""
        horizon = self._ack_horizon if self._horizon is None else self._horizon
        if horizon is None:
            return None
        psn, base = self._unwrap(ack.psn), max(self._base, horizon + 1)
        seen = self._seen >> base - self._base
        lowest = base + (~seen & seen + 1).bit_length() - 1
        if psn < lowest:
            return None
        text = f"ACK to QP {ack.qp}: it claims PSN {lowest & PSN_MASK:#x}, which had not arrived"
        needs = Needs.EVERY_PACKET if self._first is None else Needs.THE_START
        return lowest, Finding(ack.number, "claim", text, needs)

    def guessed_ack(self, frame: Frame) -> None:
        """An ACK that fits no other QP of the two hosts."""
        self.tally.acks += 1
        psn = self._unwrap(frame.psn)
        self._guessed = max(self._guessed, min(psn, self._high))
        self.replies.acked(frame.time_ns, psn)
        if self._ack_horizon is None and self.has_seen(psn):
            self._ack_horizon = self._high + (self._mpr or LARGEST_MPR)

    def nack(self, frame: Frame) -> None:
        self.tally.nacks += 1
        if frame.header[0] == Reason.UNEXP_EVENT:
            self.may_have_failed()
        elif self.has_requests:
            psn = self._unwrap(frame.psn)
            self.replies.answered(frame, psn, sack=False)
            self.acks.refused(psn)
            self._reflection(frame, psn, frame.header[1])

    def sack(self, frame: Frame) -> None:
        self.tally.sacks += 1
        if not self.has_requests:
            self._shared.mid_flow |= not frame.header[0] & 2
            return
        self._answered = True
        bits, offset, entropy, _, _, cack, mpr, first, bitmap, _, ooo, _ = frame.header
        if not self._shared.readings.mpr:
            # The largest, since packets sent under an earlier window may still be on their way.
            self._mpr = max(self._mpr, mpr * MPR_UNIT)
        if self._shared.readings.bitmap_reversed:
            bitmap = int(f"{bitmap:064b}"[::-1], 2)
        cack = self._unwrap(cack & PSN_MASK)
        first += cack
        cause = _probe_slot(offset) if bits & 2 else cack + offset
        self.replies.answered(frame, cause, sack=True)
        self.acks.sacked(frame.time_ns, cack)
        self._gap_asked &= cack < self._high
        if bits & 2:
            self._claim(frame, cack, first, bitmap)
            known = [ev for _, ev, _ in self._copies(cause)]
            if known and entropy not in known and self._horizon is not None:
                self._wrong_ev(
                    frame, f"probe {offset & 0xFFFF}", entropy, known, Needs.EVERY_PACKET
                )
            return
        if self._horizon is None and not frame.rtx and cack >= self._base <= cause:
            # From a SACK that the capture explains in full, the capture has all that matters.
            held = (self._seen >> cack + 1 - self._base).bit_count()
            if self._seen >> cause - self._base & 1 and ooo & 0x7FFF <= held:
                top = first + bitmap.bit_length()
                self._horizon = max(self._high, cack, top) + _OVERTAKEN
        self._claim(frame, cack, first, bitmap, cause)
        self._reflection(frame, cause, entropy)

    def _claim(
        self, frame: Frame, cack: int, first: int, bitmap: int, cause: int | None = None
    ) -> None:
        """All through `cack` arrived, and `bitmap` from `first` on, and `cause`."""
        if self._horizon is None:
            return
        self.claims_checked = True
        # All below is settled, which keeps the masks short.
        base = max(self._base, self._horizon + 1, self._base if self._cack is None else self._cack)
        if cack > self._high + 4 * _KEPT:
            text = f"cack_psn {cack & PSN_MASK:#x} is far above any PSN sent"
            self._find(frame, "claim", text, Needs.EVERY_PACKET)
            return
        if self._cack is None and self._unjudged:
            write, psn = self._unjudged
            if psn > cack + (self._mpr or LARGEST_MPR):
                self._beyond_window(write, psn - cack)
        self._cack = cack if self._cack is None else max(self._cack, cack)
        mask = (1 << max(cack + 1 - base, 0)) - 1
        if bitmap:
            mask |= bitmap << first - base if first >= base else bitmap >> base - first
        if cause is not None and cause >= base:
            mask |= 1 << cause - base
        skip = base - self._base
        if mask := mask & ~(self._claimed >> skip):
            self._claimed |= mask << skip
        false = mask & ~(self._seen >> skip)
        if false:
            lowest = base + (false & -false).bit_length() - 1
            more = f" and {others} more" if (others := false.bit_count() - 1) else ""
            text = f"it claims PSN {lowest & PSN_MASK:#x}{more}, which had not arrived"
            self._find(frame, "claim", text, self._needs(lowest))

    def _reflection(self, frame: Frame, psn: int, entropy: int) -> None:
        copies = self._copies(psn)
        for rtx, ev, _ in copies:
            if ev == entropy and rtx == frame.rtx:
                return
        if not copies:
            return
        # There is one first transmission, but a resend may have passed unseen.
        certain = not frame.rtx and any(not rtx and stamp >= 0 for rtx, _, stamp in copies)
        if not certain and (self._horizon is None or psn <= self._horizon):
            return
        what, needs = f"PSN {psn & PSN_MASK:#x}", Needs.NOTHING if certain else self._needs(psn)
        if any(ev == entropy for _, ev, _ in copies):
            text = f"rtx is {frame.rtx:d}, and {not frame.rtx:d} in {what} on that EV"
            self._find(frame, "rtx-echo", text, needs)
        elif certain or self._shared.readings.complete:
            self._wrong_ev(frame, what, entropy, [ev for _, ev, _ in copies], needs)

    def _wrong_ev(self, frame: Frame, what: str, ev: int, known: list[int], needs: Needs) -> None:
        hint = " (the halves are swapped: see --ev-swap)" * (
            (ev & 0xFFFF) << 16 | ev >> 16 in known
        )
        text = f"it reflects EV {ev:#010x}, and {what} came on {known[-1]:#010x}{hint}"
        self._find(frame, "entropy", text, needs)


def _probe_slot(probe_id: int) -> int:
    """Probes are remembered among the PSNs, far below any of them."""
    return stamp_diff(probe_id, 0) - (1 << 46)
