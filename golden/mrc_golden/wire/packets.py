"""MRC packets as values, with the specification's names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple


class Opcode(IntEnum):
    """6.2.2: the BTH opcodes of MRC."""

    WRITE_FIRST = 0xC6
    WRITE_MIDDLE = 0xC7
    WRITE_LAST = 0xC8
    WRITE_LAST_IMM = 0xC9
    WRITE_ONLY = 0xCA
    WRITE_ONLY_IMM = 0xCB
    ACK = 0xD1
    ENDPOINT_REQUEST = 0xD8
    ENDPOINT_RESPONSE = 0xD9
    SACK = 0xDC
    NACK = 0xDD
    PROBE = 0xDE


WRITES = frozenset(range(Opcode.WRITE_FIRST, Opcode.WRITE_ONLY_IMM + 1))
WITH_IMMEDIATE = frozenset({Opcode.WRITE_LAST_IMM, Opcode.WRITE_ONLY_IMM})
ONLY = frozenset({Opcode.WRITE_ONLY, Opcode.WRITE_ONLY_IMM})
LAST = frozenset({Opcode.WRITE_LAST, Opcode.WRITE_LAST_IMM})
RESPONSES = frozenset({Opcode.ACK, Opcode.SACK, Opcode.NACK, Opcode.ENDPOINT_RESPONSE})
ENDPOINT_QP = 2  # 7.3
_CONTROL = frozenset(Opcode) - WRITES - {Opcode.ACK}


def p_key_for(opcode: int, settings: Mapping[str, int]) -> int:
    """7.5.5.3, 7.5.6: reliability and endpoint packets have a provisioned P_Key of their own."""
    return (opcode in _CONTROL and settings.get("control_p_key")) or settings["p_key"]


class Syndrome(IntEnum):
    """The AETH's first byte, as in RC. 6.4: an ACK's credit field is always 0x1F."""

    ACK = 0x1F
    INVALID_REQUEST = 0x61
    ACCESS_ERROR = 0x62
    OPERATION_ERROR = 0x63


class Reason(IntEnum):
    """7.5.5.6: why a NACK was sent."""

    TRIMMED = 0x01
    TRIMMED_LASTHOP = 0x02
    NO_BITMAP = 0x06
    NO_PKT_BUFFER = 0x07
    NO_RESOURCE = 0x0A
    PSN_OOR_WINDOW = 0x0B
    UNEXP_EVENT = 0x19


class Mark(IntEnum):
    """7.5.5.5: a SACK's `m`, which says how the request's path fared."""

    NONE = 0
    SKIP_ONCE = 1
    ALWAYS_SKIP = 2


class Write(NamedTuple):
    """METH, RETH and ImmDt."""

    rqmsn: int
    msn: int
    va: int
    r_key: int
    dma_length: int
    immdt: int = 0


class Ack(NamedTuple):
    """AETH: a transport ACK or NAK."""

    syndrome: int
    msn: int


class Sack(NamedTuple):
    """SETH and CC_STATE."""

    m: int
    pr: int
    ack_psn_offset: int
    """The probe_id when `pr` is set."""
    entropy: int
    cack_psn: int
    mpr: int
    sack_offset: int
    sack_bitmap: int
    ooo_count: int
    rcvd_bytes: int
    restore_cwnd: int = 0
    rcv_cwnd_pen: int = 0

    def with_penalty(self, penalty: int) -> Sack:
        """With none, it asks for the window to be restored."""
        return tuple.__new__(Sack, (*self[:-2], not penalty, penalty))


class Nack(NamedTuple):
    """NETH."""

    reason: int
    entropy: int
    nack_psn: int


class Probe(NamedTuple):
    """PETH: a reliability probe."""

    probe_id: int


class Endpoint(NamedTuple):
    """ERTH or EETH: an EV probe or a port status update, or the answer to one."""

    op: int
    port_status_mask: int = 0


Header = Write | Ack | Sack | Nack | Probe | Endpoint | None


class Route(NamedTuple):
    """The fields before the BTH that differ from packet to packet."""

    dest_mac: int
    source_mac: int
    ipv6: int
    source_ip: int
    dest_ip: int
    dscp: int
    ecn: int
    entropy: int
    encapsulation: int = 0
    outer_dest: int = 0
    srh_segment: int = 0
    vlan: int = 0
    """The priority and id of a tag to send; 0 for none. `decode` leaves it out."""


@dataclass(slots=True)
class Packet:
    """One packet, as it is before `encode` and after `decode`."""

    route: Route
    opcode: int
    dest_qp: int
    psn: int
    header: Header
    """None if the opcode is unknown, or for a trimmed write."""
    source_qp: int = 0
    """On the wire only in spdcid or dpdcid; 0 in a packet received."""
    ack_req: bool = False
    rtx: bool = False
    tx_timestamp: int | None = None
    tsr: bool = False
    payload: bytes = b""
    udp_length: int = 0
    """The UDP header's length field. In a packet to send, 0 stands for the true length."""
    lost_payload: Reason | None = None
    """Why a packet received has only its headers."""
