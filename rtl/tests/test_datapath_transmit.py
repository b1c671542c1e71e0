"""Descriptors in, frames out. The bench compares every frame and every read with a reference."""

import random

import pytest
from datapath_bench import FAST, Bench, config_for
from datapath_frames import SENDER, WRITES, address, encode, example_packet, examples, random_packet

from mrc_rtl.descriptors import CONTROL_DEPTH, DATA_DEPTH, Encapsulation, Opcode

BOTH_WIDTHS = pytest.mark.parametrize("width", [64, 512])
PAGE = 0x7FFF_FFFF_F000  # the next page carries into many address bits


def plain_write(rng: random.Random):
    packet = random_packet(rng, Opcode.WRITE_MIDDLE, ipv6=1, encapsulation=Encapsulation.PLAIN)
    packet["transport"]["ts"] = 1
    return packet


@BOTH_WIDTHS
def test_example_frames_are_sent_byte_for_byte(width, monkeypatch):
    memory = b"sprayed".ljust(64)
    monkeypatch.setattr("datapath_bench.host_bytes", lambda at, count: memory[at : at + count])
    bench = Bench(config_for(width), SENDER)
    frames = []
    for example in examples():
        if "vlan" not in example["fields"]:
            packet, payload = example_packet(example["fields"])
            bench.send(packet, [(0, len(payload))])
            frames.append(bytes.fromhex(example["frame"]))
    bench.run()
    assert sorted(frame for _, frame in bench.lanes[0].sent) == sorted(frames)


@pytest.mark.parametrize(("width", "ev_swap"), [(64, 1), (512, 0)])
def test_every_opcode_in_every_encapsulation(width, ev_swap):
    rng = random.Random(1)
    settings = SENDER | {"ev_swap": ev_swap, "hop_limit": 255, "p_key": 0x8123, "udp_port": 4971}
    bench = Bench(config_for(width), settings)
    for opcode in Opcode:
        for encapsulation in Encapsulation:
            for ipv6 in (0, 1):
                packet = random_packet(rng, opcode, ipv6=ipv6, encapsulation=encapsulation)
                packet["dest_ip"] = rng.getrandbits(128 if ipv6 else 32)
                is_write = opcode <= Opcode.WRITE_ONLY_IMM
                bench.send(packet, [(rng.getrandbits(64), rng.randrange(9))] * is_write)
    bench.run()


@pytest.mark.parametrize("width", [64, 128, 512])
def test_vlan_tags_and_raw_frames_between_plain_packets(width):
    rng = random.Random(4)
    bench = Bench(config_for(width), SENDER)
    lengths = iter([*range(60, 70), *range(124, 134), 1514, 4097, 4287, 4288])
    for opcode in (Opcode.WRITE_ONLY_IMM, Opcode.SACK, Opcode.ACK):
        for encapsulation in Encapsulation:
            for ipv6 in (0, 1):
                for vlan in (rng.randrange(1, 1 << 16), 0):
                    packet = random_packet(rng, opcode, ipv6=ipv6, encapsulation=encapsulation)
                    payload = [(PAGE, rng.randrange(70))] * (opcode is Opcode.WRITE_ONLY_IMM)
                    bench.send(packet | {"vlan": vlan}, payload)
                bench.send_raw(PAGE + rng.randrange(4096), next(lengths))
    bench.run()


def test_ipv4_checksum_where_its_carry_wraps():
    rng = random.Random(2)
    bench = Bench(config_for(512), SENDER | {"ipv4": address("255.255.255.254")})
    packet = random_packet(rng, Opcode.ACK, ipv6=0, encapsulation=0, dest_ip=0xFFFF0000)
    to_zero = int.from_bytes(encode(packet, settings=bench.settings)[24:26])
    for step in range(-8, 9):
        bench.send(packet | {"dest_ip": 0xFFFF0000 + to_zero + step})
    bench.run()
    assert {0, 0xFFFE} <= {int.from_bytes(frame[24:26]) for _, frame in bench.lanes[0].sent}


@BOTH_WIDTHS
def test_short_payloads_at_every_byte_lane(width):
    rng = random.Random(3)
    size = width // 8
    bench = Bench(config_for(width), SENDER)
    for length in range(2 * size + 3):
        for offset in range(size) if size == 8 else (length % size, rng.randrange(size)):
            bench.send(
                random_packet(rng, Opcode.WRITE_ONLY), [(PAGE + 4096 - size + offset, length)]
            )
    bench.run()


@pytest.mark.parametrize(("width", "planes"), [(64, 2), (128, 1), (256, 1), (512, 1)])
def test_gather_with_stalls_on_every_channel(width, planes):
    rng = random.Random(4)
    bench = Bench(config_for(width, planes), SENDER, stall=0.3)
    lengths = [0, 0, 1, 2, 3, *range(width // 8 - 1, width // 8 + 2), width // 3]
    for n in range(44):
        segments = [(PAGE + 4096 - rng.randrange(130), rng.choice(lengths)) for _ in range(3)]
        if n % 40 == 5:
            segments = [(PAGE + 2047, 2050), (PAGE + 4095, 2), (PAGE + 3001, 2044)]
        bench.send(random_packet(rng, Opcode.WRITE_ONLY_IMM), segments, rng.randrange(planes))
        if n % 4 == 0:
            bench.send(random_packet(rng, Opcode.SACK), plane=rng.randrange(planes))
    bench.run()


@BOTH_WIDTHS
def test_a_read_error_drops_only_its_frame(width):
    rng = random.Random(5)
    bench = Bench(config_for(width), SENDER, stall=0.1)
    bench.bad_addresses = [PAGE + 512]
    good, bad = (PAGE + 3, 70), (PAGE + 512, 1)
    cases = [[good], [bad], [good], [bad, good], [], [good, bad], [(PAGE + 413, 100)], [good]]
    for segments in [*cases, [good, (PAGE + 512, 0)], [good, (PAGE + 400, 200), good]]:
        bench.send(plain_write(rng), segments)
    bench.blocked.add("read_fault")
    bench.run_for(300)
    bench.send(random_packet(rng, Opcode.ACK))
    bench.run_until(lambda: not bench.lanes[0].controls_open)
    bench.blocked.clear()
    bench.run()
    assert len(bench.lanes[0].sent) == 6


@pytest.mark.parametrize("channel", ["tx0", "ar0", "r0"])
def test_a_stalled_lane_takes_its_share_and_holds_up_no_other(channel):
    rng = random.Random(6)
    bench = Bench(config_for(64, 2), SENDER)
    bench.blocked.add(channel)
    for _ in range(DATA_DEPTH):
        bench.send(plain_write(rng), [(PAGE + 7, 2), (PAGE + 70, 1), (PAGE + 700, 3)])
    for _ in range(CONTROL_DEPTH):
        bench.send(random_packet(rng, Opcode.ACK, encapsulation=0))
    bench.send(plain_write(rng), [(PAGE, 100)], plane=1)
    bench.run_until(lambda: bench.lanes[1].sent, limit=800)
    bench.blocked.clear()
    bench.run()


def test_control_passes_queued_data_and_reads_wait_for_room():
    rng = random.Random(7)
    bench = Bench(config_for(512), SENDER)
    lane = bench.lanes[0]
    bench.blocked.add("tx0")
    for n in range(12):
        bench.send(plain_write(rng), [(PAGE + n, 4096)])
    bench.run_for(550)
    assert lane.expected_reads, "more was read than the buffer holds"
    assert not lane.read_beats and not lane.axi["rvalid"], "R waits for the MAC"
    sack = random_packet(rng, Opcode.SACK)
    bench.send(sack)
    bench.run_for(10)
    bench.blocked.clear()
    bench.run()
    assert lane.sent[1][1] == encode(sack)


@pytest.mark.parametrize(("width", "count"), [(64, 5), (512, 16)])
def test_full_frames_leave_with_no_idle_cycle_despite_host_latency(width, count):
    rng = random.Random(8)
    config = config_for(width)
    bench = Bench(config, SENDER, latency=config.clock_mhz)
    lane = bench.lanes[0]
    for _ in range(count):
        bench.send(plain_write(rng), [(PAGE + rng.randrange(4096), 4096)])
    for sent in range(1, 2 * count - 4, 2):
        bench.run_until(lambda sent=sent: len(lane.sent) >= sent)
        bench.send(random_packet(rng, Opcode.SACK, encapsulation=0))
    bench.run()
    frames = [frame for _, frame in lane.sent[1:]]
    cycles = lane.sent[-1][0] - lane.sent[0][0]
    assert cycles == sum(-(-len(frame) // bench.size) for frame in frames)
    assert cycles < sum(bench.wire_cycles(len(frame)) for frame in frames)


def test_a_fast_nic_takes_a_write_and_a_reply_in_every_two_cycles():
    rng = random.Random(10)
    bench = Bench(FAST, SENDER)
    for n in range(24):
        bench.send(plain_write(rng), [(PAGE + rng.randrange(4096), 64)], plane=n % 2)
        bench.send(random_packet(rng, Opcode.SACK, encapsulation=0), plane=n // 3 % 2)
    # Longer headers and more segments take longer, but lose nothing.
    for _ in range(30):
        segments = [(PAGE + rng.randrange(4096), rng.choice([0, 1, 70])) for _ in range(3)]
        packet = random_packet(rng, vlan=rng.choice([0, 5]))
        is_write = packet["transport"]["opcode"] in WRITES
        bench.send(packet, segments * is_write, plane=rng.randrange(2))
    bench.run()
    assert bench.accepted[47] - bench.accepted[0] == 47


def test_a_narrow_bus_takes_a_cycle_per_header_beat_and_three_more():
    rng = random.Random(11)
    bench = Bench(config_for(64, 2), SENDER)
    for n in range(9):
        bench.send(plain_write(rng), [(PAGE, 64)], plane=n % 2)
    bench.run()
    assert bench.accepted[-1] - bench.accepted[0] <= 8 * (13 + 3)


def test_small_writes_take_three_cycles_and_their_headers_two():
    rng = random.Random(9)
    bench = Bench(config_for(512), SENDER)
    for _ in range(100):
        bench.send(plain_write(rng), [(PAGE + rng.randrange(4096), 64)])
    bench.run()
    sent = bench.lanes[0].sent
    assert sent[-1][0] - sent[9][0] <= 90 * 3
    assert bench.accepted[22] - bench.accepted[2] == 20 * 2
