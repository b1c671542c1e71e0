"""One test of the suite, and the verdict on one run of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from mrc_cocotb.conform.adapter import Adapter
from mrc_cocotb.conform.declaration import abilities
from mrc_cocotb.conform.receiver import Receiver
from mrc_cocotb.conform.sender import Sender
from mrc_cocotb.conform.tester import Failure, Frame, Harness, Inconclusive, Skipped, Tester
from mrc_golden.wire.packets import Opcode, Reason

_SHORTAGES = (Reason.NO_BITMAP, Reason.NO_PKT_BUFFER, Reason.NO_RESOURCE)


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    SKIPPED = "skipped"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reason: str = ""


@dataclass(frozen=True)
class Case:
    name: str
    clause: str
    role: str
    """The design's: `responder` or `requestor`."""
    needs: tuple[str, ...]
    body: Callable[[Tester], None]

    def excuse(self, design: type[Adapter]) -> Outcome | None:
        """The outcome, if the declaration shows that the test does not apply."""
        lacking = [need for need in (self.role, *self.needs) if need not in abilities(design)]
        return Outcome(Verdict.SKIPPED, f"needs {lacking[0]}") if lacking else None

    def run(
        self, harness: Harness, design: type[Adapter], record: Callable[[Frame], object]
    ) -> Outcome:
        """On a design that is fresh from reset."""
        if outcome := self.excuse(design):
            return outcome
        tester = Tester(harness, design, record)
        try:
            tester.call("start")
            self.body(tester)
        except Skipped as why:
            return Outcome(Verdict.SKIPPED, str(why))
        except Inconclusive as why:
            return Outcome(Verdict.INCONCLUSIVE, str(why))
        except Failure as why:
            return _failure(tester, str(why))
        return Outcome(Verdict.PASS)


def _failure(tester: Tester, reason: str) -> Outcome:
    for packet in tester.heard:
        # 7.5.3: a responder may turn any packet away, if it says so.
        if packet.opcode == Opcode.NACK and packet.reason in _SHORTAGES:
            shortage = Reason(packet.reason).name
            return Outcome(
                Verdict.INCONCLUSIVE, f"the design sent a NACK {shortage}; then {reason}"
            )
    if tester.other_frames and not tester.heard:
        port = tester.dialect.udp_port
        reason += f"; it sent {tester.other_frames} other frames, but none to UDP port {port}"
    return Outcome(Verdict.FAIL, reason)


def responder(
    clause: str, *needs: str, **options: Any
) -> Callable[[Callable[[Sender], None]], Case]:
    """Makes a test of the design's responder. `options` are the `Sender`'s."""
    return lambda body: Case(
        body.__name__, clause, "responder", needs, lambda tester: body(Sender(tester, **options))
    )


def requestor(
    clause: str, *needs: str, **options: Any
) -> Callable[[Callable[[Receiver], None]], Case]:
    """Makes a test of the design's requestor. `options` are the `Receiver`'s."""
    return lambda body: Case(
        body.__name__, clause, "requestor", needs, lambda tester: body(Receiver(tester, **options))
    )
