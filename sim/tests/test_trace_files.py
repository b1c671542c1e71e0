"""Traces as a bench that is not ours may write them."""

import json
import re
from pathlib import Path

import pytest

from mrc_sim.lockstep import Mismatch, TraceError, check_file, compare_files

RELEASED = Path(__file__).parent / "data" / "released" / "host0.trace.jsonl"
MANUAL = Path(__file__).parents[2] / "docs/test/lockstep.md"


@pytest.fixture
def records():
    lines = map(json.loads, RELEASED.read_text().splitlines())
    return [{k: v for k, v in record.items() if k not in ("n", "crc")} for record in lines]


def saved(folder, records, **options):
    path = folder / "trace.jsonl"
    path.write_text("".join(json.dumps(record, **options) + "\n" for record in records))
    return path


@pytest.mark.parametrize("name", ["time_ns", "event", "context", "psn", "data", "ports", "plane"])
def test_fields_of_a_users_own_change_no_verdict(tmp_path, records, name):
    for record in records[1:]:
        record.setdefault(name, 0.5)
    path = saved(tmp_path, records)
    assert check_file(path) == compare_files(RELEASED, path) == 522
    [record for record in records if record.get("kind") == "requestor"][5]["next_psn"] ^= 1
    with pytest.raises(Mismatch, match="requestor state next_psn"):
        check_file(saved(tmp_path, records))
    with pytest.raises(Mismatch, match=r"(?s)differ in next_psn.* requestor +qp=3 event=[A-Z]"):
        compare_files(RELEASED, path)


def test_an_indented_trace_is_told_what_to_change(tmp_path, records):
    with pytest.raises(TraceError, match=r"line 1: .* one whole object on each line"):
        check_file(saved(tmp_path, records, indent=2))


def test_the_manuals_header_begins_a_trace(tmp_path):
    header = json.loads(re.search(r"```json\n(.*?)```", MANUAL.read_text(), re.S)[1])
    assert check_file(saved(tmp_path, [header, {"cycle": 0, "kind": "end", "drained": 1}])) == 1


@pytest.mark.parametrize("revision", [0, 99, "2", 1.0, True, None, [1]])
def test_a_trace_of_an_unknown_revision_is_refused(tmp_path, records, revision):
    records[0]["revision"] = revision
    wanted = rf"line 1: NIC revision {re.escape(repr(revision))}; this program knows 1 to \d"
    with pytest.raises(TraceError, match=wanted):
        check_file(saved(tmp_path, records))
