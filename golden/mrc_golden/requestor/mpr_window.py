"""The span of PSNs that may be in the network."""

from __future__ import annotations

from dataclasses import dataclass

from mrc_driver.config import MPR_UNIT
from mrc_golden.serial import PSN_MASK


@dataclass(slots=True)
class MprWindow:
    """The requestor's PSNs: acked_psn <= cack_psn < next_psn.

    They are compared by their distance behind next_psn. 7.2: arrival (cack_psn) and the transport
    ACK (acked_psn) are separate facts.
    """

    next_psn: int = 0
    cack_psn: int = 0
    """This and all before it have arrived."""
    acked_psn: int = 0
    """This and all before it have a transport ACK."""
    mpr: int = 0
    """6.1: the responder's window, in units of 128 packets."""

    def age(self, psn: int) -> int:
        """How many PSNs were sent after this one."""
        return self.next_psn - 1 - psn & PSN_MASK

    @property
    def outstanding(self) -> int:
        """Packets sent after cack_psn."""
        return self.age(self.cack_psn)

    @property
    def unacked(self) -> int:
        """Packets sent that have no transport ACK."""
        return self.age(self.acked_psn)

    @property
    def half_used(self) -> bool:
        return 2 * self.outstanding >= self.mpr * MPR_UNIT

    def is_outstanding(self, psn: int) -> bool:
        return self.age(psn) < self.outstanding

    def is_unacked(self, psn: int) -> bool:
        return self.age(psn) < self.unacked

    def allows(self, psn: int) -> bool:
        """7.4.4, 7.5.4: no PSN above cack_psn plus the responder's window is sent."""
        return psn - self.cack_psn & PSN_MASK <= self.mpr * MPR_UNIT
