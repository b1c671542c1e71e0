"""The manual's diagrams of the headers are those of the encoder, and of the RTL."""

import re
from pathlib import Path

import pytest

from mrc_driver.commands import Encapsulation
from mrc_golden.wire import packets as p
from mrc_golden.wire.encode import encode
from mrc_rtl.datapath import headers as rtl

PAGE = (Path(__file__).parents[2] / "docs/reference/wire-format.md").read_text()
STACKS = {
    p.Opcode(int(opcode, 16)): stack.split(", ")
    for opcode, stack in re.findall(r"^\| (0x[CD]\w) \| [^|]+ \| ([^|]+) \|", PAGE, re.M)
}


def read_diagram(text: str) -> list[tuple[str, int]]:
    """Each box's name and bits. A bit is two characters wide."""
    boxes: list[tuple[str, int]] = []
    for row in re.split(r"^ *\+.*\n", text, flags=re.M)[1:-1]:
        assert 8 * int(row.split("|")[0]) == sum(bits for _, bits in boxes), row
        for cell in zip(*(line.split("|")[1:-1] for line in row.splitlines()), strict=True):
            name, _, length = "".join(part.strip() for part in cell).partition("(")
            boxes.append(
                (name.strip(), int(length.split()[0]) if length else len(cell[0]) // 2 + 1)
            )
    return boxes


DIAGRAMS = {
    header: read_diagram(text)
    for header, text in re.findall(r"^### (\w+)\n[^#]*?```text\n(.*?)```", PAGE, re.M | re.S)
}


class Full(int):
    """A value whose lowest and highest bits are set, so that it shows its field's width."""


def full(bits: int, middle: int = 0) -> Full:
    return Full(1 << bits - 1 | middle << 1 | 1)


ONE, STAMP, OURS, THEIRS, PSN = full(1), full(16, 1), full(16, 2), full(24, 1 << 14), full(24, 3)
SETTINGS = {"ev_swap": 0, "udp_port": full(16, 4), "p_key": full(16, 5), "hop_limit": full(8, 6)}
SETTINGS["ipv6"] = full(128, 7)
LABEL, PORT, DSCP, ECN = full(16, 8), full(16, 9), full(6, 10), full(2)
ROUTE = p.Route(
    full(48, 1), full(48, 2), 1, full(128, 3), full(128, 4), DSCP, ECN, LABEL << 16 | PORT
)
WRITE = p.Write(full(16, 10), full(16, 11), full(64, 1), full(32, 2), full(32, 3), full(32, 4))
SACK = p.Sack(
    m=full(2),
    pr=ONE,
    ack_psn_offset=-0x7FFD,
    entropy=full(32, 5),
    cack_psn=full(24, 4),
    mpr=full(8, 1),
    sack_offset=-0x7FFB,
    sack_bitmap=full(64, 2),
    ooo_count=full(15),
    rcvd_bytes=full(24, 5),
    restore_cwnd=ONE,
    rcv_cwnd_pen=full(7),
)
HEADERS = dict.fromkeys(p.WRITES, WRITE) | {
    p.Opcode.ACK: p.Ack(full(8, 2), full(24, 6)),
    p.Opcode.SACK: SACK,
    p.Opcode.NACK: p.Nack(full(8, 3), full(32, 6), full(24, 7)),
    p.Opcode.PROBE: p.Probe(full(16, 12)),
    p.Opcode.ENDPOINT_REQUEST: p.Endpoint(full(2), full(32, 7)),
    p.Opcode.ENDPOINT_RESPONSE: p.Endpoint(full(2)),
}


def take(header: str, frame: bytes, expected: dict[str, int]) -> bytes:
    """Check the start of `frame` against a diagram, and give the rest."""
    left = sum(bits for _, bits in DIAGRAMS[header])
    number, rest = int.from_bytes(frame[: left // 8]), frame[left // 8 :]
    for name, bits in DIAGRAMS[header]:
        left -= bits
        wanted = expected[name] if name else 0
        assert number >> left & (1 << bits) - 1 == wanted, (header, name)
        assert not isinstance(wanted, Full) or wanted.bit_length() == bits, (header, name)
    return rest


def take_ipv6(frame: bytes, following: int, source: int, dest: int) -> bytes:
    fields = {"version": 6, "dscp": DSCP, "ecn": ECN, "label": LABEL, "next_header": following}
    fields |= {"payload_length": len(frame) - 40, "source": source, "dest": dest}
    return take("IPv6", frame, fields | SETTINGS)


def take_ethernet(frame: bytes, ethertype: int) -> bytes:
    return take("Ethernet", frame, ROUTE._asdict() | {"ethertype": ethertype})


def frame_of(opcode: p.Opcode, route: p.Route = ROUTE, flag: int = 1) -> bytes:
    payload = b"x" * (opcode in p.WRITES)
    packet = p.Packet(route, opcode, THEIRS, PSN, HEADERS[opcode], OURS, payload=payload)
    packet.ack_req, packet.rtx, packet.tsr = bool(flag), not flag, True
    packet.tx_timestamp = STAMP
    return encode(packet, SETTINGS)


@pytest.mark.parametrize("flag", [0, 1])
@pytest.mark.parametrize("opcode", p.Opcode, ids=lambda opcode: opcode.name)
def test_each_opcode_has_the_headers_that_are_drawn(opcode: p.Opcode, flag: int) -> None:
    write, probe = opcode in p.WRITES, opcode is p.Opcode.PROBE
    frame = take_ethernet(frame_of(opcode, flag=flag), 0x86DD)
    frame = take_ipv6(frame, 17, ROUTE.source_ip, ROUTE.dest_ip)
    udp = {"source_port": PORT, "dest_port": SETTINGS["udp_port"], "checksum": 0}
    frame = take("UDP", frame, udp | {"length": len(frame)})
    bth = {"opcode": opcode, "se": 0, "m": 0, "pad": full(2) if write else 0, "version": 0}
    bth |= {"dest_qp": THEIRS, "a": flag, "rtx": 1 - flag, "ts": write, "psn": PSN}
    frame = take("BTH", frame, bth | SETTINGS)

    given = HEADERS[opcode]._asdict()
    fields = {name: Full(v & 0xFFFF) if v < 0 else v for name, v in given.items()}
    fields |= {"tx_timestamp": STAMP, "tsr": ONE, "ftype": 1, "rc": SACK.restore_cwnd}
    fields |= {"cc_type": 2 * (opcode is p.Opcode.NACK), "cc_fl": 0, "vendor_info": 0}
    peer = Full(THEIRS & 0xFFFF)
    fields |= {"spdcid": OURS if probe else peer, "dpdcid": peer if probe else OURS}
    for header in STACKS[opcode]:
        frame = take(header, frame, fields)
    assert frame[:-4] == b"x\0\0\0" * write


def test_ipv4_under_srv6_with_an_srh() -> None:
    route = ROUTE._replace(ipv6=0, source_ip=full(32, 8), dest_ip=full(32, 9))
    route = route._replace(encapsulation=Encapsulation.SRH_FURTHER)
    route = route._replace(outer_dest=full(128, 5), srh_segment=full(128, 6))
    frame = take_ethernet(frame_of(p.Opcode.ACK, route), 0x86DD)
    frame = take_ipv6(frame, 43, SETTINGS["ipv6"], route.outer_dest)
    srh = {"next_header": 4, "length": 2, "type": 4, "segments_left": 1}
    frame = take("SRH", frame, srh | {"segment": route.srh_segment})
    ipv4 = {"version": 4, "ihl": 5, "dscp": DSCP, "ecn": ECN, "total_length": len(frame)}
    ipv4 |= {"identification": 0, "flags": 2, "fragment_offset": 0, "protocol": 17}
    ipv4 |= {"ttl": SETTINGS["hop_limit"], "source": route.source_ip, "dest": route.dest_ip}
    rest = take("IPv4", frame, ipv4 | {"checksum": int.from_bytes(frame[10:12])})
    assert int.from_bytes(rest[:2]) == PORT


@pytest.mark.parametrize("header", sorted(DIAGRAMS.keys() - {"CC_STATE"}))
def test_a_field_that_the_rtl_names_is_where_the_rtl_has_it(header: str) -> None:
    """This also places the fields that the encoder only ever sends as 0."""
    layout = getattr(rtl, header.upper())
    left = layout.size
    for name, bits in DIAGRAMS[header] + (DIAGRAMS["CC_STATE"] if header == "SETH" else []):
        left -= bits
        if name in layout.members:
            assert (layout[name].offset, layout[name].width) == (left, bits), name
    assert left == 0


def test_the_tables_give_every_syndrome_and_reason() -> None:
    assert [code for code in p.Syndrome if f"| 0x{code:02X} | " not in PAGE] == []
    assert [code for code in p.Reason if f"| 0x{code:02X} | {code.name} |" not in PAGE] == []
