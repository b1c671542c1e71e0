"""What the responder hands to the commit stage."""

from amaranth.hdl import unsigned
from amaranth.lib import data, enum

from mrc_driver import commands
from mrc_rtl.descriptors import ACK, NACK, SACK
from mrc_rtl.host.contract import struct


class Kind(enum.IntEnum, shape=unsigned(4)):
    WRITE = 0  # wait for a payload's write response
    SACK = 1
    ACK = 2
    NACK = 3
    RECEIVE = 4
    FLUSH = 5
    FENCE = 6
    RESET = 7
    ENDPOINT_SEND = 8
    ENDPOINT_ANSWER = 9


# The peer's SID would widen every entry, and the mailbox holds it until the command has ended.
_ENDPOINT_FIELDS = [name for name in commands.ENDPOINT.fields if "peer_sid" not in name]
PENDING = data.StructLayout(
    {
        "kind": 4,
        "context": 14,
        "psn": 24,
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
                "sack": SACK,
                "ack": ACK,
                "nack": NACK,
                "receive": data.StructLayout({"cq": 14, "index": 16, "value": 32, "length": 32}),
                "endpoint": struct(commands.ENDPOINT, *_ENDPOINT_FIELDS),
            }
        ),
    }
)
MOST_PER_EVENT = 36
"""A write, 32 receives, a SACK, an ACK and one to spare."""
