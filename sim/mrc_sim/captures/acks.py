"""Whether a responder sends the transport ACKs that it must (6.3.1, rule 4).

An ACK is owed once the responder's own cack_psn has passed a write with AckReq. Any later ACK pays
for all below it, so only what is still owed when the capture ends can be missed.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from mrc_sim.captures.frames import NAMES, Frame
from mrc_sim.captures.replies import OFTEN, Pace
from mrc_sim.captures.rules import Finding, Needs

_REMEMBERED = 64


class _Debt(NamedTuple):
    psn: int
    number: int
    opcode: int
    time_ns: int
    """Of the SACK whose cack_psn passed the write."""


@dataclass(slots=True)
class Acks:
    """The writes of one connection that wait for an ACK."""

    pace: Pace
    _asked: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By PSN, the frame number and opcode of writes that no cack_psn has passed."""
    _owed: list[_Debt] = field(default_factory=list)
    _acked: int | None = None
    _advances: int = 0
    _advanced_ns: int = 0
    _sacked_ns: int = 0

    def asked(self, frame: Frame, psn: int) -> None:
        if (self._acked is None or psn > self._acked) and len(self._asked) < _REMEMBERED:
            self._asked.setdefault(psn, (frame.number, frame.opcode))

    def refused(self, psn: int) -> None:
        """The copy that is accepted later may lack AckReq."""
        self._asked.pop(psn, None)

    def sacked(self, time_ns: int, cack: int) -> None:
        self._sacked_ns = time_ns
        if passed := [psn for psn in self._asked if psn <= cack]:
            # One ACK would do for all of them, so they are one debt.
            if len(self._owed) < _REMEMBERED:
                psn = max(passed)
                self._owed.append(_Debt(psn, *self._asked[psn], time_ns))
            for psn in passed:
                del self._asked[psn]

    def acked(self, time_ns: int, psn: int) -> None:
        if self._acked is not None and psn <= self._acked:
            return
        self._acked, self._advanced_ns = psn, time_ns
        self._advances += 1
        if self._asked:
            self._asked = {asked: frame for asked, frame in self._asked.items() if asked > psn}
        for debt in self._owed:
            if debt.psn <= psn:
                self.pace.slowest_ack_ns = max(self.pace.slowest_ack_ns, time_ns - debt.time_ns)
        self._owed = [debt for debt in self._owed if debt.psn > psn]

    def _overdue(self, now_ns: int) -> list[_Debt]:
        # ACKs that still advance are behind, not missing.
        before_ns = now_ns - self.pace.ack_patience_ns
        return [debt for debt in self._owed if max(debt.time_ns, self._advanced_ns) < before_ns]

    def in_doubt(self, end_ns: int) -> bool:
        """Whether an ACK is owed, and is long overdue or would be the first."""
        return bool(self._owed if self._acked is None else self._overdue(end_ns))

    def missed(self, qp: int, complete: bool) -> list[Finding]:
        """Only a later SACK shows that the QP has not been destroyed."""
        late = self._overdue(self._sacked_ns)
        if not complete and (len(late) < OFTEN or len(late) <= self._advances):
            return []
        return [
            Finding(
                debt.number,
                "ack-due",
                f"{NAMES[debt.opcode]} to QP {qp}: it has AckReq, and has no ACK"
                f" {(self._sacked_ns - debt.time_ns) / 1000:,.1f} us after cack_psn passed it",
                Needs.EVERY_PACKET,
            )
            for debt in late
        ]
