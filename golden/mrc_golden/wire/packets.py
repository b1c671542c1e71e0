"""MRC packets as values, with the specification's names."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple


class Opcode(IntEnum):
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
ENDPOINT_QP = 2


class Syndrome(IntEnum):
    ACK = 0x1F
    INVALID_REQUEST = 0x61
    ACCESS_ERROR = 0x62
    OPERATION_ERROR = 0x63


class Reason(IntEnum):
    TRIMMED = 0x01
    TRIMMED_LASTHOP = 0x02
    NO_BITMAP = 0x06
    NO_PKT_BUFFER = 0x07
    NO_RESOURCE = 0x0A
    PSN_OOR_WINDOW = 0x0B
    UNEXP_EVENT = 0x19


class Mark(IntEnum):
    """A SACK's `m`."""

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


class Nack(NamedTuple):
    reason: int
    entropy: int
    nack_psn: int


class Probe(NamedTuple):
    probe_id: int


class Endpoint(NamedTuple):
    op: int
    port_status_mask: int = 0


Header = Write | Ack | Sack | Nack | Probe | Endpoint | None


class Route(NamedTuple):
    """All that comes before the BTH and differs from packet to packet."""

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


@dataclass(slots=True)
class Packet:
    route: Route
    opcode: int
    dest_qp: int
    psn: int
    header: Header
    """None if the opcode is unknown or the packet was trimmed."""
    source_qp: int = 0
    """On the wire only in spdcid or dpdcid; 0 in a packet received."""
    ack_req: bool = False
    rtx: bool = False
    tx_timestamp: int | None = None
    tsr: bool = False
    payload: bytes = b""
    udp_length: int = 0
    """As received. To send: 0 for the true length."""
    lost_payload: Reason | None = None
    """Why a packet received has only its headers."""
