"""Golden hosts pass packets as values. Nothing may tell that from passing their bytes."""

import json
from dataclasses import replace

import pytest

from mrc_driver import registers
from mrc_golden.wire.decode import decode
from mrc_golden.wire.encode import encode
from mrc_golden.wire.packets import WITH_IMMEDIATE, WRITES, Ack, Opcode, Route, Write
from mrc_golden.wire.packets import Packet as Value
from mrc_sim.engines.golden import nic as golden_nic
from mrc_sim.fabric import Fabric, Packet
from mrc_sim.fabric.unencoded import Unencoded, for_the_wire
from mrc_sim.runner import simulate
from mrc_sim.scenario import parse_scenario

FIELDS = ("outer", "inner", "udp", "opcode", "dest_qp", "psn", "rtx", "ev", "length")
FIELDS += ("traffic_class", "destination", "flow_key")
NOISE = {"loss": 0.02, "corrupt": 0.02, "duplicate": 0.02, "jitter_ns": 500}
SETTINGS = {r.name: r.reset for r in registers.SETTINGS} | {"mac": 2, "ipv4": 4, "ipv6": 4}


def incast(ip, fabric):
    flow = {"dst": 0, "bytes": 30_001, "count": 8, "qps": 2}
    flows = [flow | {"src": n, "op": ("write", "write_imm")[n % 2]} for n in range(1, 6)]
    return parse_scenario({"nic": {"preset": "tiny", "ip": ip}, "fabric": fabric, "flow": flows})


@pytest.mark.parametrize(
    ("ip", "fabric"),
    [
        (6, NOISE),
        (4, NOISE),
        (6, {"trimming": True, "routing": "structured"}),
        (4, {"routing": "srv6"}),
    ],
)
def test_values_and_bytes_give_the_same_result_and_capture(tmp_path, monkeypatch, ip, fabric):
    def files(pcap):
        assert simulate(incast(ip, fabric), tmp_path, pcap=pcap).ok
        result = json.loads((tmp_path / "result.json").read_text()) | {"wall_s": 0}
        return result, pcap and (tmp_path / "wire.pcapng").read_bytes()

    unread, read = files(pcap=False), files(pcap=True)
    monkeypatch.setattr(golden_nic, "for_the_wire", encode)
    assert read == files(pcap=True) and unread[0] == read[0]


@pytest.mark.parametrize("ip", [4, 6])
def test_a_value_says_what_its_frame_says(tmp_path, monkeypatch, ip):
    send, opcodes = Fabric.send, set()

    def compare(fabric, host, plane, packet):
        if isinstance(packet, Unencoded):
            parsed, value = Packet(host, plane, packet.frame, 0), packet.value
            for name in FIELDS + ("payload_bytes",) * (value.opcode in WRITES):
                assert getattr(packet, name) == getattr(parsed, name), name
            to = value.route.dest_ip
            peer = SETTINGS | {"mac": value.route.dest_mac, "ipv4": to, "ipv6": to}
            if value.opcode in WRITES - WITH_IMMEDIATE:
                value = replace(value, header=value.header._replace(immdt=0))
            assert decode(packet.frame, peer)[1] == replace(value, source_qp=0)
            opcodes.add(value.opcode)
        send(fabric, host, plane, packet)

    monkeypatch.setattr(Fabric, "send", compare)
    assert simulate(incast(ip, NOISE), tmp_path).ok
    assert opcodes >= {Opcode.WRITE_MIDDLE, Opcode.WRITE_LAST_IMM, Opcode.SACK, Opcode.ACK}


@pytest.mark.parametrize(
    "change",
    [
        {"mac": 3},
        {"ipv6": 5},
        {"udp_port": 1},
        {"ev_swap": 1},
        {"dscp_trimmed": 9},
        {"dscp_trimmed_lasthop": 9},
    ],
)
def test_a_nic_that_would_read_the_frame_otherwise_gets_no_value(change):
    write = Value(Route(2, 1, 1, 3, 4, 9, 2, 0xC001), Opcode.WRITE_ONLY, 3, 0, Write(0, 1, 0, 0, 0))
    packet = for_the_wire(replace(write, tx_timestamp=0), SETTINGS)
    assert packet.value_for(SETTINGS) and packet.value_for(SETTINGS | change) is None


def test_an_ev_that_ipv4_cannot_carry_is_encoded():
    ack = Value(Route(2, 1, 0, 3, 4, 9, 0, 0x1_C001), Opcode.ACK, 3, 0, Ack(0x1F, 1))
    assert for_the_wire(ack, SETTINGS) == encode(ack, SETTINGS)
