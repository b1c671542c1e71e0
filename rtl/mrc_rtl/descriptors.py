"""What passes between the engines and the datapath: fields, never wire bytes or payload."""

from amaranth.hdl import signed, unsigned
from amaranth.lib import data, enum, stream, wiring
from amaranth.lib.wiring import In, Out

from mrc_driver.config import FRAME_SLOTS, MAX_SGES, NicConfig

DATA_DEPTH = 32
"""Writes that each lane accepts before it has reported any of them as `data_done`."""
CONTROL_DEPTH = 16
"""The same for all other packets and `control_done`."""


class Opcode(enum.IntEnum, shape=unsigned(8)):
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


class Encapsulation(enum.IntEnum, shape=unsigned(2)):
    PLAIN = 0
    SRV6 = 1
    SRH_COPY = 2  # segments left 0
    SRH_FURTHER = 3  # segments left 1


class Trim(enum.IntEnum, shape=unsigned(2)):
    NONE = 0
    TRIMMED = 1
    LASTHOP = 2
    NO_BUFFER = 3  # not trimmed by a switch: the lane had room for the headers only


class Reason(enum.IntEnum, shape=unsigned(8)):
    TRIMMED = 0x01
    TRIMMED_LASTHOP = 0x02
    NO_BITMAP = 0x06
    NO_PKT_BUFFER = 0x07
    NO_RESOURCE = 0x0A
    PSN_OOR_WINDOW = 0x0B
    UNEXP_EVENT = 0x19


class Syndrome(enum.IntEnum, shape=unsigned(8)):
    ACK = 0x1F
    INVALID_REQUEST = 0x61
    ACCESS_ERROR = 0x62
    OPERATION_ERROR = 0x63


ENDPOINT_QP = 2
ECN_CAPABLE = 2
SKIP_ONCE, ALWAYS_SKIP = 1, 2  # a SACK's `m`


PORT_SETTINGS = data.StructLayout(
    {
        "ipv4": 32,
        "ipv6": 128,  # also the outer source under SRv6
        "udp_port": 16,
        "p_key": 16,
        "control_p_key": 16,  # 0 if it is `p_key`
        "hop_limit": 8,
        "ev_swap": 1,  # 0: EV[31:16] is the flow label and EV[15:0] the source port; 1: reversed
        "dscp_trimmed": 6,
        "dscp_trimmed_lasthop": 6,
    }
)
"""Registers that are constant while frames flow. Addresses are big-endian integers."""

# Extension headers, by opcode. Fields of a header that are not named here are sent as constants.
WRITE = data.StructLayout(
    {"rqmsn": 16, "msn": 16, "va": 64, "r_key": 32, "dma_length": 32, "immdt": 32}
)
ACK = data.StructLayout({"syndrome": 8, "msn": 24})
SACK = data.StructLayout(
    {
        "m": 2,
        "pr": 1,
        "ack_psn_offset": signed(16),
        "entropy": 32,
        "cack_psn": 24,
        "mpr": 8,
        "sack_offset": signed(16),
        "sack_bitmap": 64,
        "ooo_count": 15,
        "restore_cwnd": 1,
        "rcv_cwnd_pen": 7,
        "rcvd_bytes": 24,
    }
)
NACK = data.StructLayout(
    {
        "reason": 8,
        "entropy": 32,
        "nack_psn": 24,
        "udp_length": 16,  # transmit only: replaces the true UDP length unless 0
    }
)
PROBE = data.StructLayout({"probe_id": 16})
ENDPOINT = data.StructLayout({"op": 2, "port_status_mask": 32})  # a response has no mask

EXTENSION = data.UnionLayout(
    {"write": WRITE, "ack": ACK, "sack": SACK, "nack": NACK, "probe": PROBE, "endpoint": ENDPOINT}
)

TRANSPORT = data.StructLayout(
    {
        "opcode": 8,
        "dest_qp": 24,
        "psn": 24,
        "ack_req": 1,
        "rtx": 1,
        # A write has a TSETH; a probe or an endpoint request has ftype 1. On receipt a write
        # needs both. Unused in responses, which always carry tx_timestamp.
        "ts": 1,
        "tsr": 1,  # receive only
        "tx_timestamp": 16,  # received as 0 in an ACK, and in a request without `ts`
        "ext": EXTENSION,
    }
)
"""The BTH and all that follows it before the payload."""

SEGMENT = data.StructLayout({"address": 64, "length": 13})

TX_PACKET = data.StructLayout(
    {
        "plane": 3,
        "raw": 1,  # a frame of the slow path: nothing is sent but the payload
        "dest_mac": 48,
        "source_mac": 48,
        "vlan": 16,  # the tag's priority and id; 0 for no tag
        "ipv6": 1,
        "dest_ip": 128,  # IPv4 in the low 32 bits
        "dscp": 6,
        "ecn": 2,
        "entropy": 32,
        "encapsulation": 2,
        "outer_dest": 128,
        "srh_segment": 128,
        "source_qp": 16,  # with dest_qp, gives spdcid and dpdcid
        "transport": TRANSPORT,
        # Writes only. The payload is the segments in order, of which any may be empty.
        "payload_length": 13,
        "segments": data.ArrayLayout(SEGMENT, MAX_SGES),
    }
)

ROUTED = data.StructLayout({**TX_PACKET.members, "write": WRITE})
"""`write` stands in for `transport.ext.write`. The two have different sources and different places
in a header, so joining them would only cost a multiplexer."""

DATA_DONE = data.StructLayout({"valid": 1, "payload_length": 13})

READ_FAULT = data.StructLayout({"plane": 3, "source_qp": 16, "psn": 24})
"""A write that was not sent because reading its payload gave an AXI error."""

RX_PACKET = data.StructLayout(
    {
        "plane": 3,
        "source_mac": 48,
        "ipv6": 1,
        "source_ip": 128,  # IPv4 in the low 32 bits, the rest zero
        "entropy": 32,  # from the inner header; IPv4's missing half is 0
        "ce": 1,  # in either IP header
        "trim": 2,  # of a trimmed write, `transport.ext` is undefined
        "udp_length": 16,
        "payload_length": 13,  # from the IP length; 0 unless an untrimmed write
        "transport": TRANSPORT,
    }
)
"""A response has only `plane`, `ipv6`, `source_ip` and `transport`."""

PLACEMENT = data.StructLayout({"plane": 3, "write": 1, "address": 64})
"""The responder's answer to a request. `write` is never set for an empty payload."""

WRITTEN = data.StructLayout({"valid": 1, "error": 1})
RX_VERDICT = data.StructLayout({"valid": 1, "verdict": 4})

RAW = data.StructLayout({"plane": 3, "address": 64, "length": 13})
"""A frame of the slow path, in host memory."""
FRAME_NEWS = data.StructLayout({"error": 1, "length": 13})
SLOW_LANE = wiring.Signature(
    {
        "open": Out(1),
        "base": Out(64),  # of this plane's slots, and aligned to them all
        "consumed": Out(range(2 * FRAME_SLOTS)),  # by the host; it wraps
        "received": In(stream.Signature(FRAME_NEWS)),  # a slot is written, in their order
        "sent": In(WRITTEN),  # a raw packet has left the lane, or could not be read
    }
)
"""One lane's part in the slow path."""


class DatapathSignature(wiring.Signature):
    """The datapath as the engines see it. Members with one element per plane are pulses."""

    def __init__(self, config: NicConfig) -> None:
        def per_plane(layout: data.Layout) -> data.ArrayLayout:
            return data.ArrayLayout(layout, config.planes)

        super().__init__(
            {
                "settings": Out(PORT_SETTINGS),
                "macs": Out(data.ArrayLayout(48, config.planes)),  # those that frames must be to
                # The engines keep within DATA_DEPTH and CONTROL_DEPTH, so `tx` waits only for
                # the few cycles that a header takes, and never for a lane or a MAC.
                "tx": Out(stream.Signature(ROUTED)),
                # A write that is not raw has left the lane, sent or dropped for a read fault.
                "data_done": In(per_plane(DATA_DONE)),
                "control_done": In(config.planes),
                # The last read of a payload has been answered. They end in order.
                "payload_read": In(config.planes),
                "read_fault": In(stream.Signature(READ_FAULT)),
                # One for each frame, in order, before its packet is offered on a stream.
                "verdict": In(per_plane(RX_VERDICT)),
                # Each keeps the order of arrival within a plane. Neither waits for the other.
                "requests": In(stream.Signature(RX_PACKET)),
                "responses": In(stream.Signature(RX_PACKET)),
                # One for each of `requests`, in the same order.
                "placement": Out(stream.Signature(PLACEMENT, always_ready=True)),
                # One for each placement with `write`, in order, after its last AXI response.
                "written": In(per_plane(WRITTEN)),
            }
        )
