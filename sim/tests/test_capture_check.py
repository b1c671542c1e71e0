"""`mrc check`: each rule can fail, and sound traffic passes however it was captured."""

import gzip
import json
import random
import struct
import subprocess
import sys
import tracemalloc

import pytest
from capture_tools import (
    FLAGS,
    HEADER,
    PSN,
    Seen,
    at_host,
    block,
    checked,
    edited,
    field,
    pcap,
    pcapng,
    wire,
    with_fcs,
)

from mrc_sim.captures import RULES, CaptureError


def tagged(seen):
    return seen.frame[:12] + b"\x88\xa8\x00\x05\x81\x00\x00\x07" + seen.frame[12:]


def cooked(seen):
    return struct.pack(">HHH8x", 0 if seen.inbound else 4, 1, 6) + seen.frame[12:]


def cooked2(seen):
    head = struct.pack(">2xIHBB8x", 3, 1, 0 if seen.inbound else 4, 6)
    return seen.frame[12:14] + head + seen.frame[14:]


FORMS = {
    "pcap": pcap,
    "big-endian": lambda frames: pcap(frames, order=">"),
    "microseconds": lambda frames: pcap(frames, nano=False),
    "gzip": lambda frames: gzip.compress(pcap(frames), 1),
    "vlan": lambda frames: pcap(frames, wrap=tagged),
    "cooked": lambda frames: pcap(frames, link=113, wrap=cooked),
    "cooked2": lambda frames: pcap(frames, link=276, wrap=cooked2),
    "raw-ip": lambda frames: pcap(frames, link=101, wrap=lambda seen: seen.frame[14:]),
    "fcs": lambda frames: pcap(frames, link=0x2400_0001, wrap=with_fcs),
    "snap-128": lambda frames: pcap(frames, snap=128),
    "pcapng": pcapng,
    "pcapng-big-endian-gzip": lambda frames: gzip.compress(pcapng(frames, order=">", flags=True)),
    "pcapng-simple": lambda frames: pcapng(frames, simple=True),
    "two-sections": lambda frames: pcapng(frames[:99]) + pcapng(frames[99:], order=">"),
}


def nth(frames, kind, n, *, inbound=None, rtx=False):
    """The index of the nth such frame of the flow from host 0 to host 1."""
    return [
        index
        for index, seen in enumerate(frames)
        if (seen.packet.kind, seen.packet.rtx, seen.packet.dest_qp) == (kind, rtx, 3)
        and inbound in (None, seen.inbound)
    ][n]


@pytest.mark.parametrize(
    "kind", [{}, {"ip": 4}, {"routing": "srv6"}, {"corrupt": 0.05}, {"incast": True}], ids=str
)
def test_our_own_traffic_passes_and_is_summed_up_as_the_simulator_counts_it(kind):
    content, _, result = wire(**kind)
    report, violations = checked(content, mpr=128, complete=True, spdcid="requestor")
    assert violations == []
    assert sorted((qp.packets, qp.evs) for qp in report.qps) == sorted(
        (flow.packets, flow.evs_used) for flow in result.flows
    )
    assert sum(qp.resends for qp in report.qps) >= sum(f.retransmits for f in result.flows) > 0
    assert all(qp.reordered for qp in report.qps)
    assert any(qp.trimmed and qp.nacks for qp in report.qps) == ("incast" in kind)
    assert any("damaged on the way" in note for note in report.notes) == ("corrupt" in kind)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_file_gives_the_same_summary_and_the_same_violation(form):
    frames = at_host(1)
    report, violations = checked(FORMS[form](frames))
    assert violations == [] and report.qps == checked(pcap(frames))[0].qps
    n = nth(frames, "sack", 9)
    frames[n] = edited(frames[n], HEADER + 4, 0x12345, 4)
    assert checked(FORMS[form](frames))[1] == [(n + 1, "entropy")]


@pytest.mark.parametrize("kind", [{}, {"incast": True}], ids=str)
@pytest.mark.parametrize("host", [0, 1])
def test_what_cannot_be_known_is_no_violation(kind, host):
    frames, rng = at_host(host, **kind), random.Random(1)
    views = [frames[start:] for start in range(8, len(frames), len(frames) // 25)]
    views += [[seen for seen in frames if seen.inbound == way] for way in (False, True)]
    views += [[seen for seen in frames if rng.random() < 0.9] for _ in range(3)]
    views += [
        [seen for seen in frames if seen.packet.ev % 2],
        frames[:200] + frames[len(frames) // 2 :],
    ]
    for view in views:
        assert checked(pcap(view), mpr=128)[1] == checked(pcapng(view, flags=True))[1] == []
    for snap in (20, 60, 66, 74, 80, 96):
        assert checked(pcap(frames, snap=snap))[1] == []


def test_other_traffic_is_passed_over():
    frames, rng = at_host(1), random.Random(1)
    write = frames[nth(frames, "data", 0)]
    others = [edited(write, 2, 53, 2).frame, edited(write, 8, 0x0A).frame, b"", b"\x01" * 13]
    others += [bytes(12) + kind + rng.randbytes(80) for kind in (b"\x08\x06", b"\x08\x00") * 9]
    mixed = sorted(frames + [Seen(rng.randrange(50_000), 1, True, frame) for frame in others])
    report, violations = checked(pcap(mixed))
    assert (violations, report.mrc_frames, report.frames) == ([], len(frames), len(mixed))


def plus(at, size, more):
    return lambda seen: edited(seen, at, field(seen, at, size) + more, size)


def flipped(seen):
    return seen._replace(frame=seen.frame[:-9] + bytes([seen.frame[-9] ^ 4]) + seen.frame[-8:])


BREAKS = [
    ("icrc", "data", flipped),
    ("icrc", "ack", flipped),
    ("length", "data", plus(4, 2, 4)),
    ("length", "data", lambda seen: seen._replace(frame=seen.frame[:-8])),
    ("length", "ack", lambda seen: edited(seen, 8, 0xDC)),
    ("opcode", "data", lambda seen: edited(seen, 8, 0xCC)),
    ("opcode", "sack", plus(9, 1, 1)),
    ("udp-checksum", "data", plus(6, 2, 7)),
    ("payload", "data", plus(9, 1, 0x10)),
    ("reth", "data", plus(HEADER + 8, 8, 1)),
    ("reth", "data", plus(HEADER + 16, 4, 1)),
    ("reth", "data", lambda seen: edited(seen, HEADER + 20, 3, 4)),
    ("field", "sack", plus(PSN, 3, 1)),
    ("field", "sack", lambda seen: edited(seen, HEADER + 1, 0x60)),
    ("field", "sack", plus(HEADER + 8, 4, 0x70007)),
    ("syndrome", "ack", lambda seen: edited(seen, HEADER, 0x60)),
    ("endpoint", "sack", lambda seen: edited(seen, 8, 0xD9)),
    ("window", "data", lambda seen: plus(HEADER + 2, 2, 90)(plus(PSN, 3, 5000)(seen))),
    ("claim", "sack", lambda seen: edited(seen, HEADER + 20, -1, 8)),
    ("claim", "sack", lambda seen: plus(PSN, 3, 40)(plus(HEADER + 13, 3, 40)(seen))),
    ("claim", "ack", plus(PSN, 3, 1 << 20)),
    ("rtx", "data", plus(FLAGS, 1, 0x20)),
    ("rtx-echo", "sack", plus(FLAGS, 1, 0x20)),
    ("entropy", "sack", plus(HEADER + 4, 4, 1 << 16)),
]


@pytest.mark.parametrize(("rule", "kind", "damage"), BREAKS, ids=[case[0] for case in BREAKS])
def test_a_broken_rule_is_the_first_violation_and_names_its_frame(rule, kind, damage):
    frames = at_host(0 if kind == "data" else 1)
    n = nth(frames, kind, 5)
    frames[n] = damage(frames[n])
    assert checked(pcapng(frames, flags=True))[1][0] == (n + 1, rule)


def test_every_rule_has_such_a_test():
    with_the_verdicts = {"reply", "sack-due", "ack-due"}
    assert {case[0] for case in BREAKS} == set(RULES) - with_the_verdicts


def test_a_resend_without_rtx_is_told_from_a_duplicate():
    frames = [seen for seen in at_host(0) if not seen.inbound]
    frames.insert(6, frames[5])
    assert checked(pcap(frames))[1] == []
    n = nth(frames, "data", 0, rtx=True)
    frames[n] = plus(FLAGS, 1, -0x20)(frames[n])
    assert checked(pcap(frames))[1] == [(n + 1, "rtx")]


@pytest.mark.parametrize("begin", [0, 150])
def test_a_sack_for_a_packet_that_was_sent_and_lost(begin):
    frames = wire()[1][begin:]
    psn = frames[nth(frames, "data", -9, inbound=True)].packet.psn
    lost = [
        s for s in frames if not (s.inbound and s.packet.kind == "data" and s.packet.psn == psn)
    ]
    content = pcapng(lost, flags=True)
    assert [rule for _, rule in checked(content)[1]] == ["claim"]
    dropped = block("<", 5, struct.pack("<IIIHHQI", 0, 0, 0, 5, 8, 1, 0))
    for report, violations in (checked(content, complete=False), checked(content + dropped)):
        assert violations == [] and "1 possible violations were not judged" in report.notes[-1]


def test_the_window_is_exact_when_it_is_given():
    frames = at_host(0)
    cack = frames[nth(frames, "ack", -1)].packet.psn
    last = frames[nth(frames, "data", -1)]._replace(time_ns=frames[-1].time_ns)
    for above, rules in ((128, []), (129, ["window"])):
        extra = plus(HEADER + 2, 2, 1)(edited(last, PSN, cack + above, 3))
        assert [rule for _, rule in checked(pcap([*frames, extra]), mpr=128)[1]] == rules


def test_a_qp_that_is_connected_again_starts_afresh():
    later = [seen._replace(time_ns=seen.time_ns + 10**7) for seen in at_host(1, routing="srv6")]
    assert checked(pcap(at_host(1) + later), complete=True)[1] == []


def test_the_readings():
    def sacks(change):
        return pcap([change(s) if s.packet.kind == "sack" else s for s in at_host(1)])

    def rules(content, **readings):
        return {rule for _, rule in checked(content, complete=True, **readings)[1]}

    def swapped(seen):
        ev = field(seen, HEADER + 4, 4)
        return edited(seen, HEADER + 4, ev << 16 | ev >> 16, 4)

    def reversed_bitmap(seen):
        return edited(seen, HEADER + 20, int(f"{field(seen, HEADER + 20, 8):064b}"[::-1], 2), 8)

    plain = pcap(at_host(1))
    assert (rules(sacks(swapped)), rules(sacks(swapped), ev_swap=True)) == ({"entropy"}, set())
    assert rules(sacks(reversed_bitmap)) == {"claim"}
    assert rules(sacks(reversed_bitmap), bitmap_reversed=True) == set()
    assert (rules(plain, dma_length="message"), rules(plain, dma_length="packet")) == (
        set(),
        {"reth"},
    )
    assert (rules(plain, p_key=0xFFFF), rules(plain, p_key=1)) == (set(), {"field"})
    assert checked(plain, udp_ports=(4971,))[0].mrc_frames == 0
    incast = pcap(at_host(1, incast=True))
    assert rules(incast, spdcid="responder") == {"field"}
    assert "length" in rules(incast, trimmed_dscps=(1,))


def test_a_frame_with_a_bad_fcs_is_not_held_against_its_sender():
    frames = at_host(1)
    good = frames[nth(frames, "ack", 0)]
    hurt = flipped(good).frame + with_fcs(good)[-4:]
    assert checked(pcap([good], wrap=lambda _: hurt))[1] == []
    assert checked(pcap([flipped(good)], wrap=with_fcs))[1] == [(1, "icrc")]


@pytest.mark.parametrize("form", ["pcap", "gzip", "pcapng"])
def test_a_file_that_is_cut_short_gives_what_it_has(form):
    content = FORMS[form](at_host(1))
    report, violations = checked(content[: len(content) // 2 + 1])
    assert violations == [] and report.mrc_frames > 100 and "ends inside" in report.notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "too short"),
        (b"seed = 1\n", "not a pcap or pcapng file"),
        (b"\x28\xb5\x2f\xfd....", "compressed with zstd"),
        (b"\x1f\x8b" + bytes(30), "gzip says"),
        (pcap([]) + b"\xff" * 16, "the limit is 16,777,216"),
        (pcap([Seen(0, 0, True, bytes(60))], link=105), "link type 105"),
        (pcapng([]) + bytes(12), "a block has length 0"),
        (pcap([]) + bytes(1 << 16), "is no capture"),
        (pcap([]) + b"\x01\0\0\0" * 9000, "exceeds the snap length"),
        (pcapng([]) + block("<", 99, b"") * 2000, "is no capture"),
        (pcapng([]) * 2000, "is no capture"),
        (pcapng([Seen(0, 0, True, b"")] * 2000), "is no capture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_checked_says_why(content, message):
    with pytest.raises(CaptureError, match=message):
        checked(content)


def test_memory_does_not_grow_with_the_capture(monkeypatch):
    monkeypatch.setattr("mrc_sim.captures.check.SORTED_FRAMES", 256)
    monkeypatch.setattr("mrc_sim.captures.state.REMEMBERED", 256)
    first = at_host(1)[nth(at_host(1), "data", 3)]
    peaks = []
    for count in (2000, 8000):
        content = pcap(edited(first, PSN, psn, 3) for psn in range(count))
        tracemalloc.start()
        assert checked(content)[0].qps[0].packets == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 500_000


def test_the_command(tmp_path):
    def mrc(frames, *options):
        command = [sys.executable, "-m", "mrc_cli", "check", "/dev/stdin", *options]
        done = subprocess.run(command, input=pcap(frames), capture_output=True)
        return done.returncode, done.stdout.decode() + done.stderr.decode()

    frames = at_host(1)
    status, text = mrc(frames)
    assert status == 0 and all(word in text for word in ("spray", "reordering", "resends", "OK"))
    assert mrc(frames, "--mpr", "5") == (2, "mrc: --mpr must be from 128 to 4096, not 5\n")
    frames[n := nth(frames, "ack", 0)] = flipped(frames[nth(frames, "ack", 0)])
    status, text = mrc(frames)
    assert status == 1 and f"frame {n + 1}: icrc (clause 6.2.2): ACK: the iCRC is" in text
    status, text = mrc(frames, "--json")
    report = json.loads(text)
    assert (status, report["ok"], len(report["qps"])) == (1, False, 2)
    assert [(v["frame"], v["rule"], v["clause"]) for v in report["violations"]] == [
        (n + 1, "icrc", "6.2.2")
    ]
