"""The readings of MRC 1.0 on which its text and its implementations disagree."""

from __future__ import annotations

from dataclasses import dataclass

from mrc_driver import registers
from mrc_driver.device import DriverError
from mrc_driver.scalars import plain_fields


@dataclass(frozen=True)
class Dialect:
    """One choice for each. Both ends of a connection need the same UDP port, EV order and mask."""

    udp_port: int = registers.UDP_PORT.reset
    """7.5.5.2 names 4971, and calls it the port of RoCE, which is 4791."""
    ev_swap: bool = False
    """9.1: the source port is the EV's upper half, and the flow label its lower."""
    port_mask_shift: int = 0
    """7.5.6.1: the bit that port 1 takes in a port status update."""
    port_report_ns: float = 1e6
    """The time between repeats of a port status update. A peer's is believed for four of these."""
    dscp_trimmed: int = registers.DSCP_TRIMMED.reset
    nack_out_of_window: bool = False
    """6.3.1 drops a PSN beyond the window silently, and 7.4.4 has a NACK for it."""
    restart_timer: bool = False
    """7.4.4: a fast resend restarts the timer, as one after a NACK does."""
    coalesce: bool = True
    """7.5.2: a one-packet Write goes without AckReq if the next message is ready."""
    check_length: bool = False
    """6.2.2.2, 6.3.5: every QP refuses a DMA length that cannot be the whole message's."""
    per_direction: bool = False
    """7.5.3, 7.5.5.8: we give trim NACKs and service time even to a peer that gives none."""

    def __post_init__(self) -> None:
        plain_fields(self)

    @property
    def settings(self) -> dict[str, int]:
        """The readings that are registers."""
        return {
            name: int(value) for name, value in vars(self).items() if name in registers.REGISTERS
        }


DIALECTS = {
    "default": Dialect(),
    "spec": Dialect(
        udp_port=4971,
        port_mask_shift=1,
        restart_timer=True,
        coalesce=False,
        check_length=True,
        per_direction=True,
    ),
    "dpdk": Dialect(
        udp_port=4971,
        port_report_ns=125e6,
        dscp_trimmed=49,
        nack_out_of_window=True,
        per_direction=True,
    ),
}


def dialect_of(chosen: str | Dialect) -> Dialect:
    if isinstance(chosen, Dialect):
        return chosen
    if not isinstance(chosen, str) or chosen not in DIALECTS:
        raise DriverError(f"dialect must be one of {', '.join(DIALECTS)}, not {chosen!r}")
    return DIALECTS[chosen]
