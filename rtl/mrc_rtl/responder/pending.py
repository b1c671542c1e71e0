"""What the responder hands to the commit stage."""

from amaranth.hdl import unsigned
from amaranth.lib import data, enum

from mrc_driver import commands
from mrc_driver.config import MAX_WIMM
from mrc_rtl.host.contract import struct


class Kind(enum.IntEnum, shape=unsigned(4)):
    """The upper two bits say which member of `body` the entry has."""

    WRITE = 0  # wait for a payload's write response
    SACK = 1
    ACK = 2
    NACK = 3
    RECEIVE = 4
    FLUSH = 5
    FENCE = 6
    RESET = 7
    ENDPOINT_SEND = 8
    ENDPOINT_ANSWER = 12


SACKED = {
    "m": 2,
    "pr": 1,
    "ack_psn_offset": 16,
    "mpr": 6,
    "sack_offset": 16,
    "sack_bitmap": 64,
    "ooo_count": 13,
    "rcvd_bytes": 24,
}
"""The fields of a SACK that the responder gives."""

# The peer's SID would widen every entry, and the mailbox holds it until the command has ended.
_ENDPOINT_FIELDS = [name for name in commands.ENDPOINT.fields if "peer_sid" not in name]
PENDING = data.StructLayout(
    {
        "kind": 4,
        "context": 14,
        "psn": 24,  # cack_psn in a SACK or an ACK
        "code": 8,  # an ACK's syndrome, or a NACK's reason
        "then_ack": 1,  # a SACK is followed by a transport ACK
        # Of the request, so that a write or a completion that fails can still be NACKed.
        "plane": 3,
        "admitted": 32,
        "entropy": 32,
        "rtx": 1,
        "tx_timestamp": 16,
        "add_service_time": 1,
        "penalty": 1,
        "repeat": 1,  # it answers a duplicate, so the usual EVs may be losing replies
        "body": data.UnionLayout(
            {
                "reply": data.StructLayout({**SACKED, "msn": 24, "udp_length": 16}),
                "receive": data.StructLayout({"cq": 14, "index": 16, "value": 32, "length": 32}),
                "endpoint": struct(commands.ENDPOINT, *_ENDPOINT_FIELDS),
            }
        ),
    }
)
MOST_PER_EVENT = MAX_WIMM + 2
"""A write, its receives and a SACK."""
