"""What is checked, and the choices that the user makes where sources conflict."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

from mrc_driver import Dialect, registers
from mrc_driver.dialect import dialect_of

RULES = {
    "icrc": ("6.2.2", "The iCRC is RoCEv2's, from the inner IP header on"),
    "length": ("6.2.2", "Frame, IP and UDP lengths agree, and fit the opcode's headers"),
    "opcode": ("6.2.2", "The opcode is one of the twelve, and the BTH version is 0"),
    "udp-checksum": ("7.5.5", "The UDP checksum is 0"),
    "payload": ("6.2.2", "First and Middle carry one PMTU, Last and Only no more"),
    "reth": ("6.2.2", "DMA length, address and R_Key agree with the rest of the message"),
    "field": ("7.5.5", "A control packet's fields agree with each other, and none is reserved"),
    "syndrome": ("6.3.5", "An AETH is an ACK or one of the three fatal NAKs"),
    "endpoint": ("7.5.6", "Endpoint operations go to QP 2"),
    "window": ("6.3.1", "No PSN is sent above cack_psn + MPR"),
    "claim": ("7.5", "A SACK or ACK claims only PSNs that have arrived"),
    "rtx": ("6.2.2", "Every retransmission sets rtx, and no first transmission does"),
    "rtx-echo": ("7.5.2.3", "A SACK or NACK copies rtx from its request"),
    "entropy": ("7.5.2.1", "A SACK or NACK reflects its request's EV"),
    "reply": ("6.3.1", "A responder answers the writes that reach it"),
    "sack-due": ("7.5.2", "A SACK follows AckReq, a mark, a resend, a probe, or a gap's closing"),
    "ack-due": ("6.3.1", "A transport ACK follows AckReq, once cack_psn has passed that write"),
}
"""Per rule: the clause of MRC 1.0 on its subject, and what must hold."""


class Needs(IntEnum):
    """What must be true of the capture for a finding to be a violation."""

    NOTHING = 0
    EVERY_PACKET = 1
    THE_START = 2
    """And that it began before the QP's first message."""


class Finding(NamedTuple):
    frame: int
    """Numbered from 1, as Wireshark does."""
    rule: str
    text: str
    needs: Needs = Needs.NOTHING

    @property
    def clause(self) -> str:
        return RULES[self.rule][0]


@dataclass(frozen=True)
class Readings:
    """The defaults accept every reading that can be told from the frames alone."""

    udp_ports: tuple[int, ...] = (4791, 4971)
    trimmed_dscps: tuple[int, ...] = (44, 46)
    ev_swap: bool = False
    """EV[31:16] is the source port, and EV[15:0] the flow label."""
    bitmap_reversed: bool = False
    """The most significant bit of sack_bitmap is its base."""
    dma_length: Literal["message", "packet", "either"] = "either"
    spdcid: Literal["requestor", "responder", "either"] = "either"
    p_key: int | None = None
    """Of control packets."""
    mpr: int | None = None
    """In packets."""
    complete: bool | None = None
    """Whether the capture has every packet that passed its ports. None: judge by the capture."""

    @classmethod
    def of(cls, dialect: str | Dialect) -> Readings:
        """Only the readings of this dialect, where it has one."""
        chosen = dialect_of(dialect)
        return cls(
            udp_ports=(chosen.udp_port,),
            trimmed_dscps=(chosen.dscp_trimmed, registers.DSCP_TRIMMED_LASTHOP.reset),
            ev_swap=chosen.ev_swap,
            dma_length="message" if chosen.check_length else "either",
        )
