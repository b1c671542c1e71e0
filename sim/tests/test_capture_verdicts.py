"""`mrc check` says `ok` only of what it could check, and fails a responder that does too little."""

import gzip
import json
import random
import struct
import subprocess
import sys
import time
from functools import cache

import pytest
from capture_tools import (
    FLAGS,
    HEADER,
    PSN,
    at_host,
    block,
    checked,
    edited,
    field,
    pcap,
    pcapng,
    recorded,
    texts,
    wire,
)

from mrc_sim.captures import CaptureError

REPLIES = ("sack", "ack", "nack")


@cache
def clean(qps=1, count=40, dialect="default"):
    """Both ends of QPs that each send a message of three packets every 20 us, and lose nothing."""
    nic = {"preset": "tiny", "mtu": 512, "dialect": dialect}
    first = recorded({"nic": nic, "flow": [{"src": 0, "dst": 1, "bytes": 1500, "qps": qps}]})[1]

    def repeated(seen, n):
        seen = edited(seen, PSN, seen.packet.psn + 3 * n, 3)._replace(
            time_ns=seen.time_ns + 20_000 * n
        )
        at, size, step = {"data": (2, 2, 1), "sack": (13, 3, 3), "ack": (1, 3, 1)}[seen.packet.kind]
        return edited(seen, HEADER + at, field(seen, HEADER + at, size) + step * n, size)

    return sorted(repeated(seen, n) for n in range(count) for seen in first)


@cache
def dead_peer():
    """A requestor's writes as they leave it. Nothing comes back."""
    faults = [{"kind": "gray", "target": f"plane:{plane}", "loss": 1.0} for plane in range(2)]
    nic = {"preset": "tiny", "timeout_us": 10, "retry_linear": 4, "retry_exponential": 0}
    return recorded({"nic": nic, "fault": faults, "flow": [{"src": 0, "dst": 1, "bytes": 99}]})[1]


def judged(frames, **readings):
    report, violations = checked(pcapng(frames, flags=True), **readings)
    return report.verdict, {rule for _, rule in violations}


def all_say(frames, words):
    said = texts(pcapng(frames, flags=True))
    return len(said) >= 3 and all(words in text and "has no SACK" in text for text in said)


def without(frames, *kinds):
    return [seen for seen in frames if seen.packet.kind not in kinds]


def is_trimmed(seen):
    return seen.packet.traffic_class >> 2 in (44, 46)


def of_host(frames, host):
    return [seen for seen in frames if seen.host == host]


def arrived(frames):
    return [seen._replace(host=1, inbound=True, time_ns=seen.time_ns + 2000) for seen in frames]


@pytest.mark.parametrize("kind", [{}, {"incast": True}], ids=str)
def test_sound_traffic_is_ok_at_either_end_and_at_both(kind):
    for frames in (wire(**kind)[1], at_host(0, **kind), at_host(1, **kind), clean(), clean(4)):
        assert judged(frames) == judged(frames, complete=True) == ("ok", set())
    assert checked(pcap(at_host(1, **kind)))[0].verdict == "ok"


def test_a_responder_that_answers_nothing():
    sent = dead_peer()
    assert judged(sorted(sent + arrived(sent))) == ("violations", {"reply"})
    assert judged(arrived(sent), complete=True) == ("violations", {"reply"})
    assert judged(without(of_host(clean(), 1), *REPLIES), complete=True)[1] == {"reply"}


def test_silence_that_the_network_or_the_capture_may_explain():
    sent = dead_peer()
    forwarded = [seen._replace(time_ns=seen.time_ns + 4000) for seen in sent]
    stops = [seen for n, seen in enumerate(clean()) if n < 200 or seen.packet.kind == "data"]
    for frames in (sent, arrived(sent), sorted(arrived(sent) + forwarded), stops, []):
        assert judged(frames) == ("inconclusive", set())
    for kinds in (REPLIES, ("data",)):
        assert judged(without(clean(), *kinds)) == ("inconclusive", set())
    assert judged(sent, complete=True) == ("inconclusive", set())
    assert judged(sorted(sent + arrived(sent)), complete=False) == ("inconclusive", set())


def test_one_silent_qp_among_sound_ones_is_not_ok():
    frames = [s for s in clean(4) if s.packet.kind == "data" or s.packet.dest_qp != 4]
    assert judged(frames) == ("inconclusive", set())


def test_acks_without_the_sacks_that_are_due():
    assert judged(without(clean(), "sack")) == ("violations", {"sack-due"})
    assert judged(without(of_host(clean(), 0), "sack")) == ("inconclusive", set())


def test_one_missed_sack_counts_only_in_a_complete_capture():
    frames = of_host(clean(), 1)
    frames.remove([seen for seen in frames if seen.packet.kind == "sack"][9])
    report, violations = checked(pcapng(frames, flags=True))
    assert violations == [] and "1 SACKs were due" in report.notes[0]
    [(number, rule)] = checked(pcapng(frames, flags=True), complete=True)[1]
    assert rule == "sack-due" and field(frames[number - 1], FLAGS) & 0x80


def test_sacks_without_the_acks_that_are_due():
    frames = without(clean(), "ack")
    for part in (frames, of_host(frames, 1), without(clean(4), "ack")):
        assert judged(part) == judged(part, complete=True) == ("violations", {"ack-due"})
    for number, _ in checked(pcapng(frames, flags=True))[1]:
        assert frames[number - 1].inbound and field(frames[number - 1], FLAGS) & 0x80
    assert judged(without(wire()[1], "ack"), complete=True) == ("violations", {"ack-due"})


def test_missing_acks_that_the_network_or_the_capture_may_explain():
    frames = without(clean(), "ack")
    assert judged(of_host(frames, 0), complete=True) == ("inconclusive", set())
    assert judged(of_host(frames, 1)[:4], complete=True) == ("inconclusive", set())
    assert judged(frames, complete=False) == ("inconclusive", set())
    report, violations = checked(pcap(frames), complete=True)
    assert violations == [] and "lack their transport ACK" in report.doubts[0]
    lost = [s for s in clean() if s.packet.kind != "ack" or not s.inbound]
    assert judged(lost, complete=True) == ("ok", set())


def test_acks_that_stop_count_only_in_a_complete_capture():
    frames = [s for s in of_host(clean(), 1) if s.packet.kind != "ack" or s.packet.psn < 100]
    assert judged(frames) == ("inconclusive", set())
    assert judged(frames, complete=True) == ("violations", {"ack-due"})


def test_a_qp_that_has_failed_or_may_be_gone_misses_no_ack():
    frames = of_host(clean(), 1)
    first = frames[:5]
    assert [seen.packet.kind for seen in first[3:]] == ["sack", "ack"]
    other = [edited(s, 13, 9, 3) for s in without(frames[-5:], "sack", "ack")][:1]
    assert judged(first[:4] + other, complete=True) == ("inconclusive", set())
    nak = edited(first[4], HEADER, 0x62)
    assert judged([*first[:4], nak, *without(frames[5:], "ack")], complete=True)[1] == set()


def test_acks_may_be_merged_slow_or_ahead_of_the_first_sack():
    def moved(frames, by_ns):
        return sorted(
            s._replace(time_ns=s.time_ns + by_ns * (s.packet.kind == "ack")) for s in frames
        )

    frames = of_host(clean(), 1)
    merged = [s for s in frames if s.packet.kind != "ack" or s.packet.psn % 12 == 11]
    assert judged(merged, complete=True) == ("ok", set())
    slow = moved(frames, 300_000)
    assert judged(slow, complete=True) == ("ok", set())
    assert judged(slow[:150], complete=True)[1] == judged(slow[90:130], complete=True)[1] == set()
    frames = of_host(clean(4, count=1), 1)
    late = [s._replace(time_ns=s.time_ns + 3000 * (s.packet.kind == "sack")) for s in frames]
    assert judged(sorted(late), complete=True) == ("ok", set())


def marked(seen):
    return seen._replace(frame=seen.frame[:15] + bytes([seen.frame[15] | 0x30]) + seen.frame[16:])


@pytest.mark.parametrize(
    ("change", "says"), [(marked, "ECN mark"), (lambda s: edited(s, FLAGS, 0x30), "is a resend")]
)
def test_a_mark_and_a_resend_each_make_a_sack_due(change, says):
    """Each message's first packet comes 20 us before the rest."""
    frames, later = [], 0
    for seen in of_host(clean(), 1):
        frames.append(seen._replace(time_ns=seen.time_ns + later))
        if field(seen, 8) == 0xC6:
            frames[-1], later = change(frames[-1]), later + 20_000
    assert all_say(frames, says)


def test_a_sack_is_due_when_the_gap_below_an_ack_req_closes():
    """Each message's first packet comes last. The SACK for its AckReq is all that it gets."""
    frames, held, later = [], None, 0
    for seen in of_host(clean(), 1):
        if field(seen, 8) == 0xC6 and frames:
            held = seen
            continue
        seen = seen._replace(time_ns=seen.time_ns + later)
        if seen.packet.kind == "sack" and held:
            cack = held.packet.psn - 1
            seen = edited(edited(seen, PSN, cack, 3), HEADER + 13, cack, 3)
            seen = edited(edited(seen, HEADER + 2, 3, 2), HEADER + 20, 0, 8)
            frames += [seen, held._replace(time_ns=seen.time_ns + 1000)]
            later += 20_000
        else:
            frames.append(seen)
    assert all_say(frames, "closes the last gap")


def test_probes_that_get_no_answer():
    frames = [s for s in at_host(1) if s.packet.kind != "sack" or not field(s, HEADER + 1) & 2]
    assert all_say(frames, "is a probe")


def test_sacks_may_be_merged_and_slow():
    frames = of_host(clean(), 1)
    slow = [s if s.inbound else s._replace(time_ns=s.time_ns + 300_000) for s in frames]
    assert judged(sorted(slow), complete=True) == ("ok", set())
    assert judged(sorted(slow)[30:70], complete=True)[1] == set()
    asking = [edited(s, FLAGS, 0x90) if s.packet.kind == "data" else s for s in frames]
    assert judged(asking, complete=True) == ("ok", set())


@pytest.mark.parametrize("qps", [1, 4])
@pytest.mark.parametrize("host", [0, 1])
def test_an_ack_of_packets_that_never_came_on_a_qp_with_no_sack(host, qps):
    frames = without(of_host(clean(qps), host), "sack")
    assert "claim" not in judged(frames)[1]
    n = [n for n, seen in enumerate(frames) if seen.packet.kind == "ack"][5]
    frames[n] = edited(frames[n], PSN, frames[n].packet.psn + 30, 3)
    assert (n + 1, "claim") in checked(pcap(frames))[1]


def test_an_ack_of_a_lost_packet_on_a_qp_with_no_sack():
    frames = without(of_host(clean(), 1), "sack")
    frames = [seen for seen in frames if (seen.packet.kind, seen.packet.psn) != ("data", 7)]
    report, violations = checked(pcap(frames))
    assert [rule for _, rule in violations] == ["claim"] and "PSN 0x7" in texts(pcap(frames))[0]
    assert report.qps[0].acks == 40


def test_an_ack_of_a_qp_that_the_capture_does_not_show():
    frames = without(of_host(clean(), 0), "sack")
    ack = next(seen for seen in frames if seen.packet.kind == "ack")
    frames.insert(1, edited(edited(ack, 13, 9, 3), PSN, 500, 3)._replace(time_ns=frames[0].time_ns))
    assert checked(pcap(frames))[1] == []


@pytest.mark.parametrize("kind", [{}, {"incast": True}], ids=str)
def test_no_part_of_a_sound_capture_has_a_violation(kind):
    frames, rng = at_host(1, **kind), random.Random(2)
    for _ in range(25):
        start = rng.randrange(len(frames))
        part = frames[start : start + rng.randrange(1, 500)]
        assert judged(part)[1] == judged(part, complete=True)[1] == set()
    for _ in range(5):
        lossy = [s for s in frames if s.packet.kind not in REPLIES or rng.random() < 0.9]
        assert judged(lossy)[1] == set()


def test_frames_of_other_stacks_are_no_violation():
    frames = at_host(1, incast=True)
    short = [s._replace(frame=s.frame[: s.packet.udp + 24]) if is_trimmed(s) else s for s in frames]
    assert short != frames
    assert checked(pcapng(short, flags=True))[0].qps == checked(pcapng(frames, flags=True))[0].qps
    assert judged(short, complete=True) == ("ok", set())

    def renumbered(seen):
        return edited(seen, HEADER, field(seen, HEADER, 2) + 0x7FFF, 2)

    frames = [renumbered(s) if s.packet.kind == "data" else s for s in clean()]
    notification = edited(frames[-1], 8, 0x81)
    assert judged([*frames, notification], complete=True) == ("ok", set())

    def two_segments(seen):
        frame = bytearray(seen.frame)
        frame[18:20] = (int.from_bytes(frame[18:20]) + 16).to_bytes(2)
        frame[55], frame[58] = 4, 1
        return seen._replace(frame=bytes(frame[:78] + frame[62:]))

    frames = at_host(1, routing="srv6")
    assert all(seen.frame[20] == 43 for seen in frames)
    assert checked(pcap(map(two_segments, frames)))[0].qps == checked(pcap(frames))[0].qps


def test_a_trimmed_duplicate_has_its_nack_and_a_trimmed_probe_its_sack():
    def trimmed(seen):
        return seen._replace(
            frame=seen.frame[:14] + bytes([0x6B, seen.frame[15] & 0x3F]) + seen.frame[16:]
        )

    frames = at_host(1, incast=True)
    nack = next(seen for seen in frames if seen.packet.kind == "nack" and not seen.packet.rtx)
    write = next(
        s
        for s in frames
        if is_trimmed(s)
        and s.packet.psn == nack.packet.psn
        and s.packet.ev == field(nack, HEADER + 4, 4)
    )
    again = [seen._replace(time_ns=frames[-1].time_ns) for seen in (write, nack)]
    assert judged(frames + again, complete=True) == ("ok", set())
    frames = [trimmed(s) if s.packet.kind == "probe" and s.inbound else s for s in at_host(1)]
    assert judged(frames, complete=True) == ("ok", set())
    n = max(
        n
        for n, s in enumerate(frames)
        if s.packet.kind == "sack" and not s.inbound and field(s, HEADER + 1) & 2
    )
    frames[n] = edited(frames[n], HEADER + 4, 1, 4)
    assert judged(frames)[1] == {"entropy"}


def test_unknown_link_types_are_passed_over_beside_known_ones():
    loopback = block("<", 1, struct.pack("<HHI", 0, 0, 0))
    loopback += block("<", 6, struct.pack("<5I", 1, 0, 0, 60, 60) + bytes(60))
    other = clean()[0]._replace(frame=bytes(60))
    for frames, verdict in ((clean(), "ok"), ([other], "inconclusive")):
        report, _ = checked(pcapng(frames, flags=True) + loopback)
        assert report.verdict == verdict and "link type 0 were passed over" in report.notes[0]
    with pytest.raises(CaptureError, match="link type 0"):
        checked(pcapng([]) + loopback)


def test_gigabytes_of_zeros_are_refused_at_once():
    content = gzip.compress(pcap([])) + gzip.compress(bytes(1 << 24), 1) * 256
    began = time.process_time()
    with pytest.raises(CaptureError, match="is no capture"):
        checked(content)
    assert time.process_time() - began < 2


def test_the_verdict_and_the_dialect_on_the_command_line():
    def mrc(frames, *options):
        command = [sys.executable, "-m", "mrc_cli", "check", "/dev/stdin", *options]
        done = subprocess.run(command, input=pcap(frames), capture_output=True)
        return done.returncode, done.stdout.decode() + done.stderr.decode()

    def verdict(*arguments):
        status, text = mrc(*arguments, "--json")
        return status, json.loads(text)["verdict"], json.loads(text)["ok"]

    frames = of_host(clean(count=4, dialect="spec"), 1)
    assert verdict(frames, "--dialect", "spec", "--strict") == (0, "ok", True)
    assert verdict(frames, "--dialect", "default") == (0, "inconclusive", True)
    assert verdict(frames, "--dialect", "default", "--udp-port", "4971")[1] == "ok"
    status, text = mrc(frames, "--dialect", "default", "--strict")
    assert status == 1 and text.splitlines()[-1].startswith("INCONCLUSIVE: ")
    own = [edited(s, HEADER + 20, 512, 4) if field(s, 8) == 0xC6 else s for s in frames]
    assert verdict(own, "--dialect", "spec") == (1, "violations", False)
    assert verdict(own, "--dialect", "spec", "--dma-length", "either")[1] == "ok"
    assert mrc(frames, "--dialect", "roce")[0] == 2
