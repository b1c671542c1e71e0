"""The headers on the wire. Each is one big-endian integer; bytes are swapped only at a beat."""

from typing import Any

from amaranth.hdl import Cat, Const, Mux, Value
from amaranth.lib import data

from mrc_rtl.descriptors import Opcode


def _header(**fields: int) -> data.StructLayout:
    """Fields in wire order. Those named `reserved...` are sent as zero."""
    return data.StructLayout(dict(reversed(fields.items())))


ETHERNET = _header(dest=48, source=48, ethertype=16)
VLAN = _header(tag=16, ethertype=16)
IPV4 = _header(
    version=4,
    ihl=4,
    dscp=6,
    ecn=2,
    total_length=16,
    identification=16,
    reserved=1,
    dont_fragment=1,
    more_fragments=1,
    fragment_offset=13,
    ttl=8,
    protocol=8,
    checksum=16,
    source=32,
    dest=32,
)
IPV6 = _header(
    version=4,
    dscp=6,
    ecn=2,
    label_high=4,
    label=16,
    payload_length=16,
    next_header=8,
    hop_limit=8,
    source=128,
    dest=128,
)
SRH = _header(next_header=8, length=8, type=8, segments_left=8, reserved=32, segment=128)
UDP = _header(source_port=16, dest_port=16, length=16, checksum=16)
BTH = _header(
    opcode=8,
    se=1,
    m=1,
    pad=2,
    version=4,
    p_key=16,
    congestion=8,
    dest_qp=24,
    ack_req=1,
    reserved0=1,
    rtx=1,
    ts=1,
    reserved1=4,
    psn=24,
)
METH = _header(rqmsn=16, msn=16)
TSETH = _header(tx_timestamp=16, tsr=1, reserved=11, ftype=4)
RETH = _header(va=64, r_key=32, dma_length=32)
IMMDT = _header(immdt=32)
AETH = _header(syndrome=8, msn=24)
SETH = _header(  # with its CC_STATE
    reserved0=9,
    m=2,
    reserved1=3,
    pr=1,
    reserved2=1,
    ack_psn_offset=16,
    entropy=32,
    spdcid=16,
    dpdcid=16,
    reserved3=8,
    cack_psn=24,
    cc_type=4,
    cc_fl=4,
    mpr=8,
    sack_offset=16,
    sack_bitmap=64,
    tx_timestamp=16,
    reserved4=1,
    ooo_count=15,
    restore_cwnd=1,
    rcv_cwnd_pen=7,
    rcvd_bytes=24,
)
NETH = _header(
    reserved0=16,
    reason=8,
    vendor_info=8,
    entropy=32,
    spdcid=16,
    dpdcid=16,
    reserved1=8,
    nack_psn=24,
    cc_type=4,
    cc_fl=4,
    reserved2=8,
    tx_timestamp=16,
)
PETH = _header(
    reserved0=24, vendor_info=8, probe_id=16, reserved1=16, spdcid=16, dpdcid=16, tseth=32
)
ERTH = _header(
    reserved0=14, op=2, reserved1=8, vendor_info=8, port_status_mask=32, reserved2=32, tseth=32
)
EETH = _header(reserved0=12, op=2, reserved1=210, tx_timestamp=16, reserved2=48)

ETHERTYPE_IPV4 = 0x0800
ETHERTYPE_IPV6 = 0x86DD
ETHERTYPE_VLAN = 0x8100
PROTOCOL_IPV4 = 4
PROTOCOL_UDP = 17
PROTOCOL_IPV6 = 41
PROTOCOL_ROUTING = 43
SRH_LENGTH = 2
SRH_TYPE = 4
ECN_CE = 3
FTYPE_TIMESTAMP = 1
NACK_CC_TYPE = 2
ICRC_BYTES = 4


def size(*headers: data.Layout) -> int:
    """In bytes."""
    return sum(header.size for header in headers) // 8


MAX_EXTENSION = size(SETH)
MAX_REQUEST = size(METH, TSETH, RETH, IMMDT)
TUNNEL_SIZES = (0, size(IPV6), size(IPV6, SRH))
"""Bytes between Ethernet and the inner IP header: none, SRv6, SRv6 with an SRH."""
RX_TUNNEL_SIZES = (*TUNNEL_SIZES, size(IPV6, SRH) + 16)
"""A received SRH may have a second segment."""

_CONTROL_HEADERS = {
    Opcode.ACK: AETH,
    Opcode.ENDPOINT_REQUEST: ERTH,
    Opcode.ENDPOINT_RESPONSE: EETH,
    Opcode.SACK: SETH,
    Opcode.NACK: NETH,
    Opcode.PROBE: PETH,
}


def is_write(opcode: Value) -> Value:
    return opcode.matches(*range(Opcode.WRITE_FIRST, Opcode.WRITE_ONLY_IMM + 1))


def has_immediate(opcode: Value) -> Value:
    return opcode.matches(Opcode.WRITE_LAST_IMM, Opcode.WRITE_ONLY_IMM)


def is_response(opcode: Value) -> Value:
    return opcode.matches(Opcode.ACK, Opcode.SACK, Opcode.NACK, Opcode.ENDPOINT_RESPONSE)


def is_control(opcode: Value) -> Value:
    """A reliability or endpoint packet, which has a P_Key of its own."""
    return opcode.matches(*(code for code in _CONTROL_HEADERS if code != Opcode.ACK))


def is_mrc(bth: Any) -> Value:
    return Value.cast((bth.opcode[5:] == 0b110) & (bth.version == 0))


def is_our_srh(srh: Any) -> Value:
    """It has one or two segments, none of them left, and IP follows it."""
    return Value.cast(
        srh.next_header.matches(PROTOCOL_IPV4, PROTOCOL_IPV6)
        & srh.length.matches(SRH_LENGTH, 2 * SRH_LENGTH)
        & (srh.type == SRH_TYPE)
        & (srh.segments_left == 0)
    )


def size_with_extension(opcode: Value, ts: Value, others: int) -> Value:
    """`others` plus the bytes between the BTH and the payload, as a table with no adder."""
    write = others + size(METH, RETH)
    result = Mux(
        has_immediate(opcode),
        Mux(ts, write + size(TSETH, IMMDT), write + size(IMMDT)),
        Mux(ts, write + size(TSETH), write),
    )
    result = Mux(is_write(opcode), result, others)
    for code, header in _CONTROL_HEADERS.items():
        result = Mux(opcode == code, others + size(header), result)
    return result


def pack(header: data.StructLayout, **values: Any) -> Value:
    """A header with these fields and zero in the rest."""
    parts = []
    for name, field in header:
        value = values.pop(str(name), 0)
        if isinstance(value, int):
            value = Const(value, field.width)
        parts.append(Cat(value, Const(0, field.width - len(value))))
    if values:
        raise TypeError(f"no such header fields: {', '.join(values)}")
    return Value.cast(Cat(parts))


def join(*parts: Value, fill_to: int = 0) -> Value:
    """`parts` in wire order, followed by zeros if they are fewer than `fill_to` bytes."""
    zeros = max(0, 8 * fill_to - sum(len(part) for part in parts))
    return Cat(Const(0, zeros), *reversed(parts))


def cut(wire: Value, offset: int, count: int) -> Value:
    """`count` bytes from byte `offset` on."""
    top = len(wire) - 8 * offset
    return wire[top - 8 * count : top]


def view(header: data.StructLayout, wire: Value, offset: int = 0) -> Any:
    """The header at byte `offset`."""
    return data.View(header, cut(wire, offset, size(header)))
