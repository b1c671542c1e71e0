"""The model's frames against stored examples, and its iCRC against scapy's."""

import json
import random
from ipaddress import ip_address
from pathlib import Path

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.l2 import Ether

from mrc_driver import registers
from mrc_driver.verdict import Verdict
from mrc_golden.wire import packets as p
from mrc_golden.wire.decode import decode
from mrc_golden.wire.encode import encode

STORED = Path(__file__).parents[2] / "rtl" / "tests" / "data" / "frames.jsonl"
EXAMPLES = {e["name"]: e for e in map(json.loads, STORED.read_text().splitlines())}
DEFAULTS = {register.name: register.reset for register in registers.SETTINGS}
HEADERS = dict.fromkeys(p.WRITES, p.Write) | {
    0xD1: p.Ack,
    0xD8: p.Endpoint,
    0xD9: p.Endpoint,
    0xDC: p.Sack,
    0xDD: p.Nack,
    0xDE: p.Probe,
}


def number(address):
    return int(ip_address(address)) if address else 0


def packet_of(fields):
    ext, kind = fields["ext"], HEADERS[fields["opcode"]]
    route = p.Route(
        int(fields["dst_mac"].replace(":", ""), 16),
        int(fields["src_mac"].replace(":", ""), 16),
        ":" in fields["src"],
        number(fields["src"]),
        number(fields["dst"]),
        fields["dscp"],
        fields["ecn"],
        fields["flow_label"] << 16 | fields["src_port"],
        ("outer_dst" in fields) + ("srh_segment" in fields),
        number(fields.get("outer_dst")),
        number(fields.get("srh_segment")),
    )
    return p.Packet(
        route,
        fields["opcode"],
        fields["dest_qp"],
        fields["psn"],
        kind(**{name: ext[name] for name in kind._fields if name in ext}),
        ack_req=fields["ack_req"],
        rtx=fields["rtx"],
        tx_timestamp=ext.get("tx_timestamp"),
        payload=bytes.fromhex(fields.get("payload", "")),
        udp_length=fields["udp_length"],
    )


def receiver(route):
    return DEFAULTS | {"mac": route.dest_mac, "ipv4": route.dest_ip, "ipv6": route.dest_ip}


@pytest.mark.parametrize("name", EXAMPLES)
def test_stored_frames_decode(name):
    packet = packet_of(EXAMPLES[name]["fields"])
    assert decode(bytes.fromhex(EXAMPLES[name]["frame"]), receiver(packet.route))[1] == packet


@pytest.mark.parametrize("name", [name for name in EXAMPLES if "vlan" not in name])
def test_stored_frames_encode(name):
    fields = EXAMPLES[name]["fields"]
    packet = packet_of(fields)
    packet.source_qp = fields["ext"].get("spdcid" if "probe" in name else "dpdcid", 0)
    if name != "nack_trimmed":
        packet.udp_length = 0
    frame = encode(packet, DEFAULTS | {"ipv6": packet.route.source_ip})
    assert frame.hex() == EXAMPLES[name]["frame"]


@pytest.mark.parametrize("name", ["write_only_ipv4", "write_only_ipv6_tseth"])
def test_the_icrc_is_scapys(name):
    rng, packet = random.Random(1), packet_of(EXAMPLES[name]["fields"])
    for length in [*range(9), 255, 4096]:
        packet.payload, packet.udp_length = rng.randbytes(length), 0
        packet.route = packet.route._replace(entropy=rng.getrandbits(32), dscp=rng.randrange(40))
        frame = encode(packet, DEFAULTS)
        parsed = Ether(frame)
        parsed[BTH].icrc = None
        assert bytes(parsed) == frame


@pytest.mark.parametrize("name", ["write_only_ipv4", "write_only_srv6_srh", "sack"])
def test_no_flipped_bit_or_cut_changes_what_a_frame_says(name):
    frame = bytes.fromhex(EXAMPLES[name]["frame"])
    good = packet_of(EXAMPLES[name]["fields"])
    for bit in range(8 * len(frame)):
        flipped = (int.from_bytes(frame) ^ 1 << bit).to_bytes(len(frame))
        packet = decode(flipped, receiver(good.route))[1]
        assert packet is None or (packet.header, packet.payload) == (good.header, good.payload)
    dropped = (Verdict.RUNT, Verdict.FOREIGN, Verdict.MALFORMED)
    assert all(decode(frame[:n], receiver(good.route))[0] in dropped for n in range(len(frame)))
