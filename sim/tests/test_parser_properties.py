"""Properties of the four parsers: what is written is read back, and damage gives one message."""

import contextlib
import json
import tempfile
import tomllib
from pathlib import Path

import pytest
from capture_tools import Seen, at_host, checked, edited, pcap, pcapng
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from mrc_driver.verdict import Verdict
from mrc_golden.wire.decode import decode
from mrc_golden.wire.encode import encode
from mrc_golden.wire.packets import WITH_IMMEDIATE, WRITES, Opcode, Packet, Route, Sack, Write
from mrc_sim.captures import CaptureError
from mrc_sim.captures.files import CaptureFile
from mrc_sim.lockstep import Mismatch, TraceError, check_file
from mrc_sim.scenario import ScenarioError, load_scenario, parse_scenario

RELEASED = Path(__file__).parent / "data" / "released"
SCENARIO = (RELEASED / "scenario.toml").read_text()
TRACE = (RELEASED / "host0.trace.jsonl").read_text()
NIC = {"mac": 2, "ipv4": 9, "ipv6": 9, "udp_port": 4791, "p_key": 0xFFFF, "hop_limit": 64}
NIC |= {"ev_swap": 0, "dscp_trimmed": 44, "dscp_trimmed_lasthop": 46}


def seeded(examples):
    """A profile chosen with pytest's --hypothesis-profile runs more: see conftest.py."""
    scale = settings.default.max_examples / 100
    return settings(
        max_examples=round(examples * scale),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def bits(*widths):
    return [st.integers(0, (1 << width) - 1) for width in widths]


@contextlib.contextmanager
def saved(content):
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        yield Path(file.name)


@st.composite
def damaged(draw, content):
    """A few bytes replaced, put in or cut out, and perhaps the end cut off."""
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(content)))
        content = content[:at] + draw(st.binary(max_size=4)) + content[at + draw(bits(2)[0]) :]
    return content[: draw(st.none() | st.integers(0, len(content)))]


@st.composite
def packets(draw):
    ipv6, opcode = draw(st.booleans()), draw(st.sampled_from([*sorted(WRITES), Opcode.SACK]))
    kind = draw(st.integers(0, 2))
    way = Route(2, 1, ipv6, 7, 9, 24, *map(draw, bits(2, 32 if ipv6 else 16)), kind)
    if opcode == Opcode.SACK:
        signed = st.integers(-32768, 32767)
        header = st.builds(
            Sack, *bits(2, 1), signed, *bits(32, 24, 8), signed, *bits(64, 15, 24, 1, 7)
        )
    else:
        header = st.builds(Write, *bits(16, 16, 64, 32, 32, 32 * (opcode in WITH_IMMEDIATE)))
    packet = Packet(way, opcode, *map(draw, bits(24, 24)), draw(header), rtx=draw(st.booleans()))
    packet.tx_timestamp = draw(bits(16)[0])
    packet.payload = draw(st.binary(max_size=300)) if opcode in WRITES else b""
    return packet


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 300) | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


@seeded(200)
@given(packets())
def test_a_frame_decodes_to_what_was_encoded(packet):
    frame = encode(packet, NIC)
    found = decode(frame, NIC)[1]
    found.udp_length = 0
    assert found == packet
    assert not {"icrc", "length"} & {rule for _, rule in checked(pcap([Seen(0, 0, 0, frame)]))[1]}


@seeded(300)
@given(st.data(), packets())
def test_a_damaged_frame_gets_a_verdict_and_is_never_placed_wrongly(data, packet):
    frame = data.draw(damaged(encode(packet, NIC)))
    verdict, found = decode(frame, NIC)
    assert (found is not None) == (verdict in (Verdict.REQUEST, Verdict.RESPONSE))
    if found and not found.lost_payload:
        assert (found.header, found.payload) == (packet.header, packet.payload)
    assert checked(pcap([Seen(0, 0, 0, frame)]))[0].frames == 1


@seeded(60)
@given(
    st.lists(st.tuples(st.integers(0, 2**40), st.binary(max_size=99)), max_size=5),
    st.sampled_from([pcap, pcapng]),
    st.sampled_from("<>"),
)
def test_a_capture_gives_back_its_packets(written, form, order):
    frames = [Seen(1000 * time_us, 0, True, data) for time_us, data in written]
    with saved(form(frames, order=order)) as path, contextlib.closing(CaptureFile(path)) as file:
        assert [(p[0] // 1000, p[4]) for p in file] == written


@seeded(300)
@given(st.data(), st.sampled_from([pcap, lambda frames: pcapng(frames, flags=True)]))
def test_a_damaged_capture_gives_a_report_or_one_message(data, form):
    try:
        report, violations = checked(data.draw(damaged(form(at_host(1)[40:46]))))
    except CaptureError as error:
        assert "\n" not in str(error)
    else:
        assert len(violations) == report.violation_count


@seeded(150)
@given(st.lists(st.tuples(st.integers(0, 119), st.integers(8, 48), *bits(8)), max_size=30))
def test_any_fields_in_a_flow_give_a_report(edits):
    frames = at_host(1)[:120]
    for n, at, value in edits:
        if frames[n].packet.udp + at < len(frames[n].frame):
            frames[n] = edited(frames[n], at, value)
    report, violations = checked(pcap(frames), complete=True)
    assert len(violations) == report.violation_count and report.frames == 120


@seeded(200)
@given(damaged(SCENARIO.encode()))
@example(b"seed = " + b"[" * 5000)
@example(b"seed = " + b"9" * 5000)
def test_a_damaged_scenario_loads_or_gives_one_message(content):
    with saved(content) as path:
        try:
            assert load_scenario(path).flow
        except ScenarioError as error:
            assert "\n" not in str(error) and str(path) in str(error)


@seeded(300)
@given(st.data(), JSON)
def test_any_value_in_a_scenario_is_taken_or_its_key_is_named(data, value):
    tables = tomllib.loads(SCENARIO)
    places = [tables, tables["nic"], tables["fabric"], tables["flow"][0], tables["fault"][0]]
    table = data.draw(st.sampled_from(places))
    table[data.draw(st.sampled_from(sorted(table)) | st.text())] = value
    try:
        assert parse_scenario(tables).nic.config.planes
    except ScenarioError as error:
        assert ": " in str(error) and "\n" not in str(error)


def verdict_on(content):
    with saved(content) as path:
        try:
            return check_file(path)
        except (TraceError, Mismatch) as error:
            return str(error)


@seeded(60)
@given(damaged(TRACE.encode()))
def test_a_damaged_trace_passes_whole_or_the_line_is_named(content):
    verdict = verdict_on(content)
    assert verdict == 522 or "line " in verdict


@seeded(250)
@given(st.data(), bits(3)[0] | bits(16)[0] | bits(32)[0] | JSON)
def test_any_value_in_a_trace_without_checksums_is_judged(data, value):
    records = [json.loads(line) for line in TRACE.splitlines()]
    records = [{k: v for k, v in record.items() if k not in ("n", "crc")} for record in records]
    record = data.draw(st.sampled_from([records[0]["config"], *records]))
    record[data.draw(st.sampled_from(sorted(record)))] = value
    verdict = verdict_on("\n".join(map(json.dumps, records)).encode())
    assert verdict == 522 or "line " in verdict


SAVES = [
    *((encoding, "\r\n") for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
    *(("utf-16-le", "\n"), ("utf-16-be", "\n"), ("utf-8", "\r")),
]


@pytest.mark.parametrize(("encoding", "newline"), SAVES)
def test_files_as_editors_save_them_give_the_same_result(encoding, newline):
    scenario, trace = SCENARIO, TRACE
    for word in ("tiny", "mrc", "nscc", "ecmp", "write_imm", "down", "port:0:1"):
        scenario = scenario.replace(f'"{word}"', f'"{word.upper()}"')
    for word in ("mrc-trace", "requestor", "lane0", "end"):
        trace = trace.replace(f'"{word}"', f'"{word.title()}"')
    with saved(scenario.replace("\n", newline).encode(encoding)) as path:
        assert load_scenario(path) == load_scenario(RELEASED / "scenario.toml")
    assert verdict_on(trace.replace("\n", newline).encode(encoding)) == 522


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"= false", b"= False", "true and false in lower case"),
        (b'"tiny"', "\u201ctiny\u201d".encode(), "straight quotes"),
        (b"seed = 3", b"seed = 3 # \xb5s", "line 1 is not UTF-8"),
        (b"[nic]", b"[NIC]", "the nearest is 'nic'"),
    ],
)
def test_a_scenario_that_an_editor_spoilt_names_the_cause(old, new, message):
    content = SCENARIO.encode().replace(old, new)
    with saved(content) as path, pytest.raises(ScenarioError, match=message):
        load_scenario(path)
