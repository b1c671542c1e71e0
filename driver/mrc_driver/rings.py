"""Entries of the rings in host memory. Both are little-endian."""

from enum import IntEnum

from mrc_driver.layout import Layout

WQE_BYTES = 64
CQE_BYTES = 32
INDEX_MODULUS = 1 << 16
MAX_RING = 1 << 15
EVENT_CQ = 0
"""The completion ring that takes the NIC's own events."""


class WqeOp(IntEnum):
    WRITE = 1
    WRITE_IMM = 2


class Status(IntEnum):
    """Completion statuses, with the names and numbers of verbs."""

    SUCCESS = 0
    LOC_LEN_ERR = 1
    LOC_QP_OP_ERR = 2
    LOC_PROT_ERR = 4
    WR_FLUSH_ERR = 5
    BAD_RESP_ERR = 7
    REM_INV_REQ_ERR = 9
    REM_ACCESS_ERR = 10
    REM_OP_ERR = 11
    RETRY_EXC_ERR = 12


class CqeKind(IntEnum):
    SEND = 1
    RECEIVE = 2
    RECEIVES_FLUSHED = 3
    QP_ERROR = 4
    EV_STATE = 5
    LINK = 6
    PEER_PORTS = 7
    ENDPOINT_REPLY = 8
    FRAME_RECEIVED = 9
    FRAME_SENT = 10


KINDS = {
    CqeKind.SEND: "`index` is the work request's. Unsignalled ones before it have succeeded",
    CqeKind.RECEIVE: "`index` is the receive's, `value` the immediate, `length` the message's",
    CqeKind.RECEIVES_FLUSHED: "The QP failed: no further receive will complete",
    CqeKind.QP_ERROR: "`status` is the cause; WR_FLUSH_ERR if the responder or host failed it",
    CqeKind.EV_STATE: "`index` is the EV, and `value` 1 for GOOD or 2 for ASSUMED_BAD",
    CqeKind.LINK: "`value` is the new `link_up`",
    CqeKind.PEER_PORTS: "A port status update: `address`, request id in `index`, mask in `value`",
    CqeKind.ENDPOINT_REPLY: "From `address`: id in `index`, op in `length`, RTT ticks in `value`",
    CqeKind.FRAME_RECEIVED: "Plane `value` has filled its next slot with `length` bytes",
    CqeKind.FRAME_SENT: "Plane `value` has finished its SEND_FRAME",
}

WQE = Layout(
    "wqe",
    remote_address=64,
    address0=(64, "Gather list: virtual addresses"),
    address1=64,
    address2=64,
    r_key=32,
    immediate=32,
    length0=(32, "Gather list: lengths. An entry of length 0 is not looked at"),
    length1=32,
    length2=32,
    l_key0=24,
    op=(8, "1 Write, 2 Write with Immediate"),
    l_key1=24,
    signalled=(1, "Write a completion even on success"),
    reserved0=7,
    l_key2=24,
    reserved1=8,
)
CQE = Layout(
    "cqe",
    kind=8,
    status=(8, "As in verbs. Beside an `address`: 1 for IPv6. Of a frame: 1 for an AXI error"),
    index=16,
    value=32,
    address=128,
    length=32,
    qp=(24, "QP number"),
    generation=7,
    owner=(1, "1 on the first pass through the ring, 0 on the second, and so on"),
)
