"""What the shared header builder hands to a lane."""

from typing import Any

from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from mrc_rtl.descriptors import PORT_SETTINGS, ROUTED, SEGMENT

HEADER_SLOT = 256
"""Bytes of a lane's header RAM per packet."""

FAULT = data.StructLayout({"source_qp": 16, "psn": 24})

PIECE = data.StructLayout(
    {
        "segment": SEGMENT,  # never empty
        "first": 1,
        "last": 1,
        # These two are of the whole payload.
        "offset": 7,  # the header's length, of which only the place in a beat counts
        "rows": 11,  # beats of the frame that hold payload
    }
)
"""A part of a payload."""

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
    """One bus to all lanes. `piece` and the header beats each have a strobe per lane."""
    return data.StructLayout(
        {
            "piece": PIECE,
            "header": width,
            "beat": range(HEADER_SLOT * 8 // width),
            "last": 1,
            "is_write": 1,
            "frame": FRAME,  # with the last beat
        }
    )


def builder_ports(width: int, planes: int) -> dict[str, Any]:
    """A header builder sends each packet's pieces and beats to its lane, which always has room."""
    return {
        "settings": In(PORT_SETTINGS),
        "i": In(stream.Signature(ROUTED)),
        "order": Out(order_layout(width)),
        "piece_valid": Out(planes),
        "header_valid": Out(planes),
    }
