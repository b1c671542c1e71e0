"""The conformance suite judges rightly: on legal devices, on faulty ones and on wrecks."""

import json
import random
import re
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path

import pytest
from other_nic.device import Contrary, Device, Plain
from other_nic.faults import MISREADS, MISSENDS
from other_nic.responder import Responder

from mrc_cocotb.conform import Adapter, Connection, own_nic, runner, targets, wire
from mrc_cocotb.conform.case import Verdict
from mrc_cocotb.conform.cases import CASES, select
from mrc_cocotb.conform.tester import Frame
from mrc_driver.dialect import DIALECTS
from mrc_golden.congestion.nscc import Nscc
from mrc_sim.engines.engine import Engine
from mrc_sim.errors import InputError

ROOT = Path(__file__).parents[2]
BASICS = ("write_is_placed", "psns_start_where_agreed")


def run(name, device):
    return CASES[name].run(device, device.design, lambda _: None)


def not_passed(outcome_of):
    outcomes = {name: outcome_of(name) for name in CASES}
    return {name: (o.verdict, o.reason) for name, o in outcomes.items() if o.verdict != "pass"}


def test_a_legal_device_passes_everything():
    assert not_passed(lambda name: run(name, Device(Plain))) == {}


def test_a_device_that_chooses_otherwise_wherever_it_may_passes_too():
    assert not_passed(lambda name: run(name, Device(Contrary))) == {
        "tseth_says_that_it_has_a_timestamp": ("skipped", "the design sends no TSETH")
    }


@pytest.mark.parametrize("dialect", DIALECTS)
def test_our_model_passes_everything(dialect):
    scenario = own_nic.scenario(preset="200g", dialect=dialect)
    design = type("Wide", (own_nic.OwnNic,), {"dialect": dialect, "mpr": scenario.nic.config.mpr})

    def outcome_of(name):
        return own_nic.run_on_engine(name, Engine(scenario), lambda _: None, design)

    assert not_passed(outcome_of) == {}


class Skewed(Nscc):
    def update(self, profile, feedback):
        return super().update(profile, feedback) + 1


def test_on_our_rtl_a_lockstep_mismatch_fails_its_test_and_no_other(tmp_path):
    cases = select(["write_carries_its_data", "6.4"])
    with targets.own_rtl("verilator", tmp_path, print) as target:

        def job(name):
            return replace(target.job(name), congestion=Skewed if name == cases[0].name else Nscc)

        bad, good = runner.run_suite(replace(target, job=job), cases, tmp_path).results
    assert (bad.outcome.verdict, good.outcome.verdict) == ("fail", "pass")
    assert "Mismatch" in bad.outcome.reason and "Traceback" not in bad.outcome.reason
    assert (tmp_path / "failures/write_carries_its_data.jsonl").stat().st_size


def test_each_test_fails_on_the_device_with_its_one_fault():
    assert MISREADS.keys() | MISSENDS.keys() <= CASES.keys()
    assert [name for name in CASES if run(name, Device(Plain, name)).verdict != "fail"] == []


def test_no_fault_is_so_gross_that_any_test_would_notice():
    def is_gross(fault):
        return any(run(name, Device(Plain, fault)).verdict != "pass" for name in BASICS)

    assert set(filter(is_gross, CASES)) == set(BASICS)


class Dead(Device):
    def transmit(self, packet):
        pass


class Deaf(Device):
    def send(self, plane, frame, limit_ns):
        return False

    transmit = Dead.transmit


class Garbling(Device):
    """Each frame is cut short, or has one wrong bit where the iCRC covers it."""

    def receive(self, limit_ns):
        if frame := super().receive(limit_ns):
            rng, data = random.Random(frame.data), bytearray(frame.data)
            data[-rng.randint(1, 12)] ^= 1
            return frame._replace(data=bytes(data[: rng.choice([len(data), rng.randint(1, 61)])]))


class Babbling(Device):
    def receive(self, limit_ns):
        return Frame(self.now_ns, 0, bytes(60))


class Crashing(Device):
    def call(self, method, *arguments):
        return 1 // (method != "connect")


@pytest.mark.parametrize(
    ("wreck", "reason"),
    [
        (Dead, r"within the patience|no SACK|not sent|list of"),
        (Deaf, r"did not take a frame|not sent|list of"),
        (Garbling, r"bad frame|other frames"),
        (Crashing, r"the adapter's `connect` raised ZeroDivisionError"),
    ],
)
def test_a_wreck_fails_every_test_with_a_reason(wreck, reason):
    outcomes = {name: run(name, wreck(Plain)) for name in CASES}
    wrong = {
        n: o for n, o in outcomes.items() if o.verdict != "fail" or not re.search(reason, o.reason)
    }
    assert wrong == {}


@pytest.mark.parametrize("name", BASICS)
def test_a_device_that_never_stops_sending_fails(name):
    assert "sends without end" in run(name, Babbling(Plain)).reason


def test_another_udp_port_is_named_as_the_likely_cause():
    device = Device(Plain)
    device.dialect = DIALECTS["spec"]
    assert "none to UDP port 4791" in run("write_carries_its_data", device).reason


def test_a_legal_refusal_is_inconclusive(monkeypatch):
    monkeypatch.setattr(Responder, "_new", lambda self, packet, n: self._nack(packet, 0x07))
    outcome = run("write_is_placed", Device(Plain))
    assert outcome.verdict is Verdict.INCONCLUSIVE and "NO_PKT_BUFFER" in outcome.reason


def test_more_room_than_was_declared_is_inconclusive():
    modest = type("Modest", (Plain,), {"max_wimm": 1})
    outcome = CASES["immediate_beyond_the_stash_is_refused"].run(Device(Plain), modest, id)
    assert outcome.verdict is Verdict.INCONCLUSIVE


def test_a_window_of_one_packet_fails_nothing():
    timid = type("Timid", (Plain,), {"window": 1, "features": ("requestor",)})
    found = not_passed(lambda name: run(name, Device(timid)))
    assert {name: why for name, why in found.items() if why[0] == "fail"} == {}
    assert found["slight_reordering_draws_no_resend"][0] == "inconclusive"
    assert found["write_is_placed"] == ("skipped", "needs responder")


def with_evs(count):
    return type("Sprayer", (Plain,), {"evs": count})


@pytest.mark.parametrize("evs", [256, 599])
@pytest.mark.parametrize("name", ["ev_reported_bad_is_left", "writes_get_round_a_dead_path"])
def test_bad_paths_are_judged_among_many_evs(name, evs):
    device = Device(with_evs(evs))
    assert run(name, device).verdict == "pass" and len(device.regions) <= 4
    assert run(name, Device(with_evs(evs), name)).verdict == "fail"


@pytest.mark.parametrize(("evs", "reason"), [(3, "too few"), (600, "too many")])
def test_an_ev_that_cannot_be_missed_is_inconclusive(evs, reason):
    outcome = run("ev_reported_bad_is_left", Device(with_evs(evs)))
    assert outcome.verdict is Verdict.INCONCLUSIVE and reason in outcome.reason


def test_a_design_with_few_evs_is_asked_for_few_packets():
    device = Device(Plain)
    run("ev_reported_bad_is_left", device)
    assert [qp.requestor.sent for qp in device.qps.values()] == [81]


@pytest.mark.parametrize("design", [Plain, Contrary])
def test_a_timer_that_runs_on_or_backs_off_after_a_nack_fails(design):
    name = "nack_restarts_the_timer_at_its_first_value"
    for fault in (name, "nack_leaves_the_timer_running"):
        assert run(name, Device(design, fault)).verdict == "fail"


def test_the_testers_codec_reads_and_rebuilds_the_stored_frames():
    rebuilt = set()
    for line in (ROOT / "rtl/tests/data/frames.jsonl").read_text().splitlines():
        frame = bytes.fromhex(json.loads(line)["frame"])
        packet = wire.decode(frame, 4791)
        # The tester reads VLAN tags and SRv6 paths, but sends neither.
        if packet.outer is None and frame[12] != 0x81:
            assert wire.encode(packet) == frame
            rebuilt.add(packet.opcode)
    assert rebuilt >= {0xCA, 0xD1, 0xD8, 0xD9, 0xDC, 0xDD, 0xDE}


def test_tests_are_selected_by_role_clause_or_name():
    assert {case.role for case in select(["requestor"])} == {"requestor"}
    assert {case.clause for case in select(["7.5.2"])} == {
        f"7.5.2{n}" for n in ("", ".1", ".2", ".3")
    }
    assert [case.name for case in select(["*copies_rtx", "6.4"])] == [
        "ack_offers_no_credits",
        "sack_copies_rtx",
        "nack_copies_rtx",
    ]
    with pytest.raises(InputError, match="no test matches"):
        select(["6.4", "6.2.2.9"])


def test_the_page_counts_the_tests_and_describes_the_whole_adapter():
    page = (ROOT / "docs/test/conform.md").read_text()
    roles = Counter(case.role for case in CASES.values())
    assert f"{len(CASES)} tests" in page
    assert "{responder} of the responder and {requestor} of the requestor".format(**roles) in page
    names = [name for name in vars(Adapter) if not name.startswith("_")]
    names += [field.name for field in fields(Connection)]
    assert [name for name in names if not re.search(rf"`{name}[`(]", page)] == []
