"""Whether the packets of one QP's messages agree in size, address and R_Key."""

from __future__ import annotations

from collections.abc import Callable

from mrc_golden.serial import PSN_MASK
from mrc_golden.wire.packets import LAST, ONLY
from mrc_sim.captures.frames import Frame
from mrc_sim.captures.rules import Needs

_NO_WRITE = (0, -1, 0, 0)


class Messages:
    def __init__(self, find: Callable[[Frame, str, str, Needs], None]) -> None:
        self._find, self._pmtu = find, 0
        self._before = _NO_WRITE  # PSN, MSN, VA and R_Key of the last write

    def check(self, frame: Frame, psn: int) -> None:
        """For the first sound copy of each write."""
        msn, address, r_key, _ = frame.header
        opcode, pmtu = frame.opcode, self._pmtu
        full = opcode not in LAST and opcode not in ONLY
        if full and not pmtu:
            self._pmtu = pmtu = frame.payload
        elif pmtu and (frame.payload > pmtu or (full and frame.payload < pmtu)):
            text = f"a payload of {frame.payload} bytes, and the PMTU is {pmtu}"
            self._find(frame, "payload", text, Needs.NOTHING)
        before_psn, before_msn, before_address, before_key = self._before
        self._before = (psn, msn, address, r_key)
        if msn == before_msn and pmtu and opcode not in ONLY:
            wanted = (before_address + (psn - before_psn) * pmtu) % (1 << 64)
            if (address, r_key) != (wanted, before_key):
                self._before = _NO_WRITE
                text = (
                    f"PSN {frame.psn:#x} has VA {address:#x} and R_Key {r_key:#x}; PSN"
                    f" {before_psn & PSN_MASK:#x} of its message implies {wanted:#x}"
                    f" and {before_key:#x}"
                )
                self._find(frame, "reth", text, Needs.NOTHING)
