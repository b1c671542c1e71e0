"""Frames in; verdicts, descriptors and writes out. The bench compares each with a reference."""

import random
from collections import Counter

import pytest
from datapath_bench import FAST, Bench, config_for
from datapath_frames import (
    EXTENSION_NAME,
    RECEIVER,
    WRITES,
    decode,
    encode,
    example_packet,
    examples,
    icrc,
    random_packet,
    with_vlan,
)

from mrc_driver.config import MAX_FRAME
from mrc_driver.verdict import Verdict
from mrc_rtl.descriptors import Encapsulation, Opcode

BOTH_WIDTHS = pytest.mark.parametrize("width", [64, 512])
GOOD = {Verdict.REQUEST, Verdict.RESPONSE}
ARRIVING = (Encapsulation.PLAIN, Encapsulation.SRV6, Encapsulation.SRH_COPY)


def frame_of(rng: random.Random, opcode: int | None = None, length: int = 0, **fixed) -> bytes:
    packet = random_packet(rng, opcode, **{"encapsulation": rng.choice(ARRIVING)} | fixed)
    return encode(packet, rng.randbytes(length * (packet["transport"]["opcode"] in WRITES)))


def write_of(rng: random.Random, length: int) -> bytes:
    return frame_of(rng, Opcode.WRITE_ONLY, length, ipv6=1, encapsulation=0)


def patched(frame: bytes, at: int, patch: bytes) -> bytes:
    """A plain frame with other bytes at `at`, and the iCRC that is right for that."""
    frame = frame[:at] + patch + frame[at + len(patch) : -4]
    return frame + icrc(frame[14:])


def test_the_reference_reads_the_example_frames_as_described():
    for example in examples():
        verdict, found, payload = decode(bytes.fromhex(example["frame"]))
        sent, wanted_payload = example_packet(example["fields"])
        assert verdict in GOOD and payload == wanted_payload
        if verdict == Verdict.REQUEST:
            assert found["entropy"] == sent["entropy"]
            assert found["udp_length"] == example["fields"]["udp_length"]
        name = EXTENSION_NAME[sent["transport"]["opcode"]]
        assert (
            found["transport"].pop("ext")[name].items()
            <= sent["transport"].pop("ext")[name].items()
        )
        assert found["transport"] == sent["transport"] | {"tsr": 0}


@BOTH_WIDTHS
def test_example_frames_are_received(width):
    bench = Bench(config_for(width), RECEIVER)
    for example in examples():
        bench.receive(bytes.fromhex(example["frame"]), offset=0x341)
    bench.run()
    assert Counter(bench.lanes[0].verdicts) == {Verdict.REQUEST: 9, Verdict.RESPONSE: 5}


@pytest.mark.parametrize(("width", "ev_swap"), [(64, 0), (512, 1)])
def test_every_opcode_in_every_encapsulation(width, ev_swap):
    rng = random.Random(1)
    bench = Bench(config_for(width), RECEIVER | {"ev_swap": ev_swap})
    for opcode in [*Opcode, 0xC4, 0xC5, 0xCC]:
        for encapsulation in ARRIVING:
            for ipv6 in (0, 1):
                frame = frame_of(rng, opcode, 5, ipv6=ipv6, encapsulation=encapsulation)
                frame = with_vlan(frame) if rng.getrandbits(1) else frame
                bench.receive(frame + rng.randbytes(rng.choice([2, 3, 70])))  # Ethernet padding
    bench.run()
    assert set(bench.lanes[0].verdicts) == GOOD


@BOTH_WIDTHS
def test_short_payloads_at_every_byte_lane(width):
    rng = random.Random(2)
    size = width // 8
    bench = Bench(config_for(width), RECEIVER)
    for length in range(2 * size + 3):
        for offset in range(size) if size == 8 else (length % size, rng.randrange(size)):
            frame = frame_of(rng, rng.choice(WRITES), length)
            bench.receive(frame, offset=4096 - size + offset, paced=True)
    bench.run()


@pytest.mark.parametrize(("width", "planes"), [(64, 2), (128, 1), (256, 1), (512, 1)])
def test_mixed_traffic_with_gaps_refusals_and_stalls(width, planes):
    rng = random.Random(3)
    bench = Bench(config_for(width, planes), RECEIVER, stall=0.3)
    for n in range(55):
        frame = frame_of(rng, None, rng.randrange(width))
        if n % 50 == 7:
            frame = frame_of(rng, Opcode.WRITE_LAST, 4096)
        offset = None if n % 5 == 0 else 4096 - rng.randrange(200)
        bench.receive(frame, offset=offset, plane=rng.randrange(planes), error=n % 11 == 0)
    bench.run()


@BOTH_WIDTHS
def test_each_reason_to_drop_spares_the_next_frame(width):
    rng = random.Random(4)
    v6 = write_of(rng, 8)
    v4 = frame_of(rng, Opcode.ACK, ipv6=0, encapsulation=0)
    empty = write_of(rng, 0)
    cases = [
        (v4[:59], Verdict.RUNT),
        (v4[:1], Verdict.RUNT),
        (v4[:60], Verdict.MALFORMED),
        (v6.ljust(MAX_FRAME), Verdict.REQUEST),
        (v6.ljust(MAX_FRAME + 1), Verdict.OVERSIZE),
        (v6.ljust(8192) + v6, Verdict.OVERSIZE),
        (with_vlan(with_vlan(v6)), Verdict.FOREIGN),
        (frame_of(rng, encapsulation=Encapsulation.SRH_FURTHER), Verdict.FOREIGN),
        (frame_of(rng, encapsulation=Encapsulation.SRV6)[:64], Verdict.FOREIGN),
        (patched(v4, 20, b"\x20"), Verdict.FOREIGN),  # more fragments
        (patched(v4, 20, b"\x00"), Verdict.RESPONSE),  # may be fragmented, but is not
        (patched(v4, 16, bytes(2)), Verdict.MALFORMED),
        (patched(v4, 42, b"\xdc"), Verdict.MALFORMED),  # too short for a SACK
        (patched(v6 + b"?", 19, bytes([v6[19] + 1])), Verdict.MALFORMED),
        (patched(empty, 63, b"\x10"), Verdict.MALFORMED),  # no room for its pad
        (patched(v6, 58, b"\xff\xff"), Verdict.REQUEST),  # the UDP length is not checked
        (v6[:-1], Verdict.MALFORMED),
        (v6[:-1] + bytes([v6[-1] ^ 0x80]), Verdict.ICRC),
    ]
    bench = Bench(config_for(width), RECEIVER)
    for frame, _ in cases:
        bench.receive(frame)
        bench.receive(v6)
    bench.receive(v4[:20], error=True)
    bench.run()
    wanted = [verdict for _, first in cases for verdict in (first, Verdict.REQUEST)]
    assert bench.lanes[0].verdicts == [*wanted, Verdict.MAC_ERROR]


@pytest.mark.parametrize(("width", "stride"), [(64, 5), (512, 1)])
def test_a_flipped_bit_in_any_header_byte(width, stride):
    rng = random.Random(5)
    bench = Bench(config_for(width), RECEIVER)
    for frame in (
        frame_of(rng, Opcode.WRITE_ONLY, 3, ipv6=0, encapsulation=Encapsulation.PLAIN),
        frame_of(rng, Opcode.ACK, ipv6=0, encapsulation=Encapsulation.SRV6),
        with_vlan(frame_of(rng, Opcode.SACK, ipv6=1, encapsulation=Encapsulation.SRH_COPY)),
    ):
        for at in range(0, len(frame), stride):
            for bit in (rng.randrange(4), rng.randrange(4, 8)):
                bench.receive(frame[:at] + bytes([frame[at] ^ 1 << bit]) + frame[at + 1 :])
    bench.run()
    assert set(bench.lanes[0].verdicts) >= GOOD | {Verdict.FOREIGN, Verdict.ICRC}


def test_reserved_bits_and_timestamp_formats():
    rng = random.Random(6)
    bench = Bench(config_for(512), RECEIVER)
    for opcode in Opcode:
        packet = random_packet(rng, opcode, ipv6=1, encapsulation=0)
        packet["transport"]["ts"] = 1
        frame = encode(packet)
        for flags in (0x0000, 0x8001, 0x8009, 0x7FF1):
            noise = bytearray(rng.randbytes(len(frame) - 78))
            if len(noise) >= 16:
                noise[6:8] = noise[14:16] = flags.to_bytes(2)
            bench.receive(patched(frame, 70, bytes([frame[70] | 0x5F]) + frame[71:74] + noise))
    bench.run()
    assert set(bench.lanes[0].verdicts) == GOOD


@BOTH_WIDTHS
def test_trimmed_packets_need_their_bth_or_probe_id_and_no_icrc(width):
    rng = random.Random(7)
    bench = Bench(config_for(width), RECEIVER)
    wanted = []
    for encapsulation, udp in zip(ARRIVING, (54, 94, 118), strict=True):
        for opcode, dscp in ((Opcode.WRITE_FIRST, 9), (Opcode.WRITE_LAST, 10), (Opcode.PROBE, 9)):
            frame = frame_of(rng, opcode, 40, ipv6=1, encapsulation=encapsulation, dscp=dscp)
            least = udp + (28 if opcode == Opcode.PROBE else 20)
            for kept in (least - 1, least, len(frame)):
                bench.receive(frame[:kept])
            wanted += [Verdict.MALFORMED, Verdict.REQUEST, Verdict.REQUEST]
    bench.receive(frame_of(rng, Opcode.SACK, dscp=9)[:-4])
    tunnelled = frame_of(rng, Opcode.WRITE_ONLY, 40, dscp=9, encapsulation=Encapsulation.SRV6)
    bench.receive(tunnelled[:14] + b"\x60\x00" + tunnelled[16:])  # only the inner DSCP says so
    bench.run()
    assert bench.lanes[0].verdicts == [*wanted, Verdict.MALFORMED, Verdict.REQUEST]
    assert len(bench.lanes[0].written) == 1


@BOTH_WIDTHS
def test_an_error_in_any_burst_is_reported_for_its_packet(width):
    rng = random.Random(8)
    bench = Bench(config_for(width), RECEIVER, stall=0.1)
    starts = [bench.receive(write_of(rng, 100), offset=4050) for _ in range(5)]
    bench.bad_addresses = [starts[1], starts[3] + 99]
    bench.run()
    assert [error for _, error in bench.lanes[0].written] == [False, True, False, True, False]


def test_write_data_does_not_wait_for_awready_nor_written_precede_b():
    bench = Bench(config_for(64), RECEIVER)
    lane = bench.lanes[0]
    bench.blocked = {"aw0", "b0"}
    bench.receive(write_of(random.Random(9), 64))
    bench.run_until(lambda: len(lane.write_beats) == 8, limit=100)
    bench.blocked.remove("aw0")
    bench.run_for(30)
    assert not lane.written
    bench.blocked.clear()
    bench.run()


@pytest.mark.parametrize("channel", ["w0", "requests"])
def test_a_full_buffer_drops_payloads_but_nothing_else(channel):
    rng = random.Random(10)
    bench = Bench(config_for(512), RECEIVER)
    lane = bench.lanes[0]
    bench.allow_overflow = True
    bench.blocked.add(channel)
    for length in [4096] * 7 + [2000, 4096] + [20] * 12:
        bench.receive(write_of(rng, length), offset=rng.randrange(4096))
    bench.receive(frame_of(rng, Opcode.SACK))
    bench.receive(frame_of(rng, Opcode.PROBE))
    bench.run_until(lambda: not lane.arriving and not lane.expected_packets[Verdict.RESPONSE])
    assert lane.verdicts[:10] == [Verdict.REQUEST] * 8 + [Verdict.NO_BUFFER, Verdict.REQUEST]
    assert lane.verdicts[-2:] == [Verdict.RESPONSE, Verdict.REQUEST]
    for _ in range(3):
        bench.receive(write_of(rng, 1000))
    bench.receive(frame_of(rng, Opcode.SACK))
    bench.run_until(lambda: not lane.arriving)
    assert lane.verdicts[-2:] == [Verdict.NO_BUFFER, Verdict.RESPONSE]
    bench.blocked.clear()
    bench.run()
    bench.receive(write_of(rng, 4096))
    bench.run()
    assert lane.verdicts[-1] == Verdict.REQUEST


@pytest.mark.parametrize(
    ("channel", "held", "free"),
    [
        ("requests", Opcode.PROBE, Opcode.ACK),
        ("responses", Opcode.ACK, Opcode.PROBE),
        ("placement", Opcode.PROBE, Opcode.ACK),
    ],
)
def test_a_full_queue_does_not_stop_the_other(channel, held, free):
    rng = random.Random(11)
    bench = Bench(config_for(512), RECEIVER)
    lane = bench.lanes[0]
    bench.allow_overflow = True
    bench.blocked.add(channel)
    for opcode in [held] * 70 + [free] * 70:
        bench.receive(frame_of(rng, opcode, ipv6=0, encapsulation=0), paced=True)
    bench.run_until(lambda: not lane.arriving)
    assert Verdict.OVERFLOW not in lane.verdicts[:32] + lane.verdicts[70:]
    assert lane.verdicts[69] == Verdict.OVERFLOW
    bench.blocked.clear()
    bench.run()


def test_two_narrow_lanes_take_small_writes_at_line_rate():
    rng = random.Random(14)
    bench = Bench(config_for(64, 2), RECEIVER)
    for n in range(60):
        bench.receive(write_of(rng, 64), offset=rng.randrange(4096), plane=n % 2, paced=True)
    bench.run()
    for lane in bench.lanes:
        assert lane.written[-1][0] - lane.written[1][0] <= lane.rx_free_at * 28 / 30 + 4


def test_a_fast_nic_gives_each_engine_a_packet_in_every_two_cycles():
    rng = random.Random(13)
    bench = Bench(FAST, RECEIVER)
    bench.blocked = {"requests", "responses"}
    for n in range(40):
        bench.receive(write_of(rng, 8), offset=rng.randrange(4096), plane=n % 2)
        bench.receive(frame_of(rng, Opcode.SACK), plane=n % 2)
    bench.run_until(lambda: not any(lane.arriving for lane in bench.lanes))
    bench.blocked.clear()
    bench.run_for(2 * 40 + 2)
    assert not any(queue for lane in bench.lanes for queue in lane.expected_packets.values())
    bench.run()


@pytest.mark.parametrize(
    ("width", "length", "count"), [(64, 4096, 4), (512, 4096, 16), (512, 64, 150)]
)
def test_line_rate_despite_host_latency(width, length, count):
    rng = random.Random(12)
    config = config_for(width)
    bench = Bench(config, RECEIVER, latency=config.clock_mhz)
    lane = bench.lanes[0]
    for _ in range(count):
        bench.receive(write_of(rng, length), offset=rng.randrange(4096), paced=True)
    bench.run()
    assert len(lane.written) == count
    assert lane.written[-1][0] - lane.written[0][0] <= lane.rx_free_at * (count - 1) / count + 4
