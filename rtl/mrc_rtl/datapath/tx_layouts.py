"""What the shared header builder hands to a lane."""

from amaranth.lib import data

from mrc_driver.config import MAX_SGES
from mrc_rtl.descriptors import SEGMENT

HEADER_SLOT = 256
"""Bytes of a lane's header RAM per packet."""

FAULT = data.StructLayout({"source_qp": 16, "psn": 24})

GATHER = data.StructLayout(
    {
        "segments": data.ArrayLayout(SEGMENT, MAX_SGES),
        "present": MAX_SGES,  # the segments that are not empty; at least one
        "header_length": 8,
        "rows": 11,  # beats of the frame that hold payload
    }
)

FRAME = data.StructLayout(
    {
        "raw": 1,
        "ipv6": 1,
        "ip_start": 7,
        "header_length": 8,
        "payload_end": 13,
        "payload_length": 13,
        "has_payload": 1,
        "rows": 11,
        "icrc_word": 11,  # the iCRC starts two bytes into this word: the last but one
        "fault": FAULT,
    }
)


def order_layout(width: int) -> data.StructLayout:
    """One bus to all lanes. `gather` and the header beats each have a strobe per lane."""
    return data.StructLayout(
        {
            "gather": GATHER,
            "header": width,
            "beat": range(HEADER_SLOT * 8 // width),
            "last": 1,
            "is_write": 1,
            "frame": FRAME,
        }
    )
