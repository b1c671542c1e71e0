"""The Lua dissector, field by field against the model's decoder. Needs tshark on the PATH."""

import itertools
import json
import random
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

import pytest

from mrc_driver.commands import Encapsulation
from mrc_driver.ports.link import Link
from mrc_golden.wire.decode import decode
from mrc_golden.wire.encode import encode
from mrc_golden.wire.packets import (
    WITH_IMMEDIATE,
    WRITES,
    Ack,
    Endpoint,
    Nack,
    Opcode,
    Packet,
    Probe,
    Reason,
    Route,
    Sack,
    Write,
)
from mrc_sim import fabric
from mrc_sim.captures.writer import Capture

STORED = Path(__file__).parents[2] / "rtl" / "tests" / "data" / "frames.jsonl"
SETTINGS = {"mac": 2, "ipv4": 9, "ipv6": 9, "udp_port": 4791, "p_key": 0xFFFF, "hop_limit": 64}
SETTINGS |= {"ev_swap": 0, "dscp_trimmed": 44, "dscp_trimmed_lasthop": 46}
ENCAPSULATIONS = (Encapsulation.PLAIN, Encapsulation.SRV6, Encapsulation.SRH_COPY)


@pytest.fixture
def tshark(tmp_path):
    command = [sys.executable, "-m", "mrc_cli", "dissector", "--out", tmp_path]
    subprocess.run(command, check=True)

    def tshark(frames, *options, snap=None):
        """Per frame, each of the dissector's fields by its last name."""
        path = tmp_path / "wire.pcapng"
        with path.open("wb") as file:
            capture = Capture(file)
            capture.add_host(0, 1)
            for frame in frames:
                capture.write(0, 0, "tx", 0, frame)
        if snap:
            subprocess.run(["editcap", "-s", str(snap), path, path := tmp_path / "cut"], check=True)
        command = ["tshark", "-X", f"lua_script:{tmp_path / 'mrc.lua'}", "-r", path, *options]
        done = subprocess.run([*command, "-T", "json"], capture_output=True, text=True, timeout=60)
        assert done.returncode == 0 and "Lua" not in done.stderr, done.stderr
        assert "Lua Error" not in done.stdout
        layers = [p["_source"]["layers"] for p in json.loads(done.stdout, object_pairs_hook=flat)]
        assert len(layers) == len(frames)
        return layers

    return tshark


def flat(pairs):
    """Lifts our fields out of their subtrees, which all have the same key."""
    found = {}
    for key, value in pairs:
        if isinstance(value, dict) and key not in ("_source", "layers"):
            found |= {key: True, **value}
        elif key.startswith("mrc."):
            name = {"mrc.bth.m": "migration"}.get(key, key.rpartition(".")[2])
            found[name] = value if name in ("payload", "short", "reserved") else number(value)
        else:
            found[key] = value
    return found


def number(text):
    return {"True": 1, "False": 0}.get(text) or int(text, 0)


def random_packet(rng, opcode, ipv6, encapsulation):
    def bits(*widths):
        return [rng.getrandbits(width) for width in widths]

    def signed():
        return rng.randrange(-32768, 32768)

    route = Route(2, 1, ipv6, 7, 9, 24, 2, rng.getrandbits(32), encapsulation, *bits(128, 128))
    header = {
        Opcode.ACK: Ack(*bits(8, 24)),
        Opcode.SACK: Sack(
            *bits(2, 1), signed(), *bits(32, 24, 8), signed(), *bits(64, 15, 24, 1, 7)
        ),
        Opcode.NACK: Nack(rng.choice(list(Reason)), *bits(32, 24)),
        Opcode.PROBE: Probe(*bits(16)),
        Opcode.ENDPOINT_REQUEST: Endpoint(*bits(2, 32)),
        Opcode.ENDPOINT_RESPONSE: Endpoint(*bits(2)),
    }.get(opcode, Write(*bits(16, 16, 64, 32, 32, 32)))
    packet = Packet(route, opcode, *bits(24, 24), header, *bits(16, 1, 1))
    packet.tx_timestamp = rng.choice([None, rng.getrandbits(16)])
    packet.payload = rng.randbytes(rng.choice([0, 1, 2, 3, 256])) if opcode in WRITES else b""
    return packet


def as_decoded(frame, settings=SETTINGS):
    packet = decode(frame, settings)[1]
    fields = {
        name: getattr(packet, name) for name in ("opcode", "dest_qp", "psn", "ack_req", "rtx")
    }
    fields |= {"ev": packet.route.entropy, **(packet.header._asdict() if packet.header else {})}
    if packet.opcode not in WITH_IMMEDIATE:
        fields.pop("immdt", None)
    if packet.opcode == Opcode.ENDPOINT_RESPONSE:
        del fields["port_status_mask"]
    if packet.tx_timestamp is not None:
        fields["tx_timestamp"] = packet.tx_timestamp
    if packet.payload:
        fields["payload"] = packet.payload.hex(":")
    if packet.lost_payload:
        return fields | {"trimmed": 1}
    return fields | {"icrc": int.from_bytes(frame[-4:], "little")}


def every_kind(settings=SETTINGS):
    rng = random.Random(1)
    for opcode, ipv6, kind, vlan, _ in itertools.product(
        Opcode, (0, 1), ENCAPSULATIONS, (b"", b"\x81\x00\x00\x07"), range(3)
    ):
        frame = encode(random_packet(rng, opcode, ipv6, kind), settings)
        yield frame[:12] + vlan + frame[12:]


def assert_agrees(frames, seen, settings=SETTINGS):
    for frame, fields in zip(frames, seen, strict=True):
        wanted = as_decoded(frame, settings)
        assert {name: fields.get(name) for name in wanted} == wanted, frame.hex()
        assert ("payload" in fields) == ("payload" in wanted) and "short" not in fields


def test_every_opcode_in_every_encapsulation(tshark):
    frames = list(every_kind())
    assert len(frames) == 12 * 2 * 3 * 2 * 3
    assert_agrees(frames, tshark(frames))


def test_an_ev_that_is_another_protocols_port(tshark):
    packet, frames = random_packet(random.Random(3), Opcode.SACK, 1, 0), []
    for port in (0, 7, 53, 67, 123, 161, 443, 1718, 4789):
        packet.route = packet.route._replace(entropy=port)
        frames.append(encode(packet, SETTINGS))
    assert_agrees(frames, tshark(frames))


def test_the_stored_frames(tshark):
    stored = [json.loads(line) for line in STORED.read_text().splitlines()]
    for case, fields in zip(
        stored, tshark([bytes.fromhex(c["frame"]) for c in stored]), strict=True
    ):
        wanted = case["fields"]["ext"] | {
            k: case["fields"][k] for k in ("p_key", "pad", "se", "ts")
        }
        assert {name: fields.get(name) for name in wanted} == wanted, case["name"]


def test_trimmed_packets(tshark):
    packets = [fabric.Packet(0, 0, frame, 0) for frame in every_kind()]
    packets = [packet for packet in packets if packet.kind == "data"]
    for n, packet in enumerate(packets):
        packet.trim((44, 46)[n % 2])
    frames = [packet.frame.ljust(60, b"\0") for packet in packets]
    assert_agrees(frames, tshark(frames))


def test_packets_trimmed_to_24_bytes_and_trimmed_probes(tshark):
    packets = [fabric.Packet(0, 0, frame, 0) for frame in every_kind()]
    frames = []
    for packet in (packet for packet in packets if packet.kind in ("data", "probe")):
        whole = packet.frame
        packet.trim(44)
        kept = packet.udp + 24 if packet.kind == "data" else len(whole)
        frames.append((packet.frame + whole[len(packet.frame) :])[:kept].ljust(60, b"\0"))
    for frame, fields in zip(frames, tshark(frames), strict=True):
        wanted = as_decoded(frame)
        assert all(fields[name] == wanted[name] for name in ("psn", "dest_qp", "ev", "trimmed"))
        assert "short" not in fields and "icrc" not in fields


def test_an_srh_of_two_segments(tshark):
    frames = []
    for opcode in Opcode:
        packet = random_packet(random.Random(opcode), opcode, 1, Encapsulation.SRH_COPY)
        frame = bytearray(encode(packet, SETTINGS))
        frame[18:20] = (int.from_bytes(frame[18:20]) + 16).to_bytes(2)
        frame[55], frame[58] = 4, 1
        frames.append(bytes(frame[:78] + frame[62:]))
    assert_agrees(frames, tshark(frames))


def test_a_congestion_notification_is_left_to_roce(tshark):
    packet = random_packet(random.Random(4), Opcode.ACK, 1, 0)
    packet.opcode = 0x81
    [fields] = tshark([encode(packet, SETTINGS)])
    assert "infiniband" in fields and "mrc" not in fields


def test_the_preferences(tshark):
    settings = SETTINGS | {"udp_port": 5000, "ev_swap": 1}
    frames = list(every_kind(settings))[::7]
    assert not any("mrc" in fields for fields in tshark(frames))
    assert_agrees(
        frames, tshark(frames, "-o", "mrc.ports:5000", "-o", "mrc.ev_swap:true"), settings
    )


@pytest.mark.parametrize("snap", [63, 70, 78, 96, 128])
def test_a_snap_length_gives_fewer_fields_and_no_wrong_one(tshark, snap):
    frames = list(every_kind())[::3]
    seen = tshark(frames, snap=snap)
    for frame, fields in zip(frames, seen, strict=True):
        wanted = as_decoded(frame)
        wanted.pop("payload", None)
        assert all(fields.get(name, value) == value for name, value in wanted.items())
        assert "short" not in fields
    assert any("psn" in fields for fields in seen)


def test_plain_roce_and_bad_frames(tshark):
    rng = random.Random(2)
    roce, reserved, short = (random_packet(rng, Opcode.ACK, 1, 0) for _ in range(3))
    roce.opcode, reserved.opcode, short.opcode = 0x11, 0xC1, Opcode.SACK
    roce, reserved, short = tshark([encode(packet, SETTINGS) for packet in (roce, reserved, short)])
    assert "infiniband" in roce and "mrc" not in roce
    assert "reserved" in reserved and "short" in short


def test_tagged_frames_are_mrc_and_the_drivers_own_are_not(tshark):
    packet = random_packet(random.Random(3), Opcode.SACK, 1, 0)
    packet.route = packet.route._replace(vlan=7)
    ips = [ip_address("10.0.0.1"), ip_address("fd00::1")]
    link = Link(2, ips, vlan=7)
    own = [make(ip) for make in (link.solicit, link.announce) for ip in ips]
    tagged, *others = tshark([encode(packet, SETTINGS), *own])
    assert "vlan" in tagged and "mrc" in tagged
    assert [("arp" in f, "icmpv6" in f, "mrc" in f) for f in others] == [(1, 0, 0), (0, 1, 0)] * 2
