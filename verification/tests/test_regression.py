"""A slice of the random regression, and that its own checks can fail."""

from dataclasses import replace

import pytest

from mrc_sim.errors import Violation
from mrc_sim.lockstep import Mismatch
from verification import bench, cases, regression
from verification.exercise import Exercise
from verification.plan import PLAN
from verification.sampling import sample


def test_random_cases_run_clean(tmp_path):
    counts = regression.regress([cases.draw(seed, "tiny") for seed in range(24)], tmp_path, 1)
    assert counts["failures"] == 0 and counts["packets"] > 10_000 and counts["resets"] > 50


def test_bad_frames_leave_sound_qps_alone(tmp_path):
    counts = regression.regress([cases.bad_frames(seed, "tiny") for seed in range(6)], tmp_path, 1)
    assert counts["failures"] == 0 and counts["bad_frames"] > 5000 and counts["messages"] > 50


def test_a_failure_is_saved_as_a_case_that_replays_it(tmp_path, monkeypatch):
    monkeypatch.setattr("mrc_golden.wire.formats.ACK_REQ", 0x40)
    case = cases.draw(3, "tiny")
    assert regression.regress([case], tmp_path, 1)["failures"] == 1
    assert cases.Case.load(tmp_path / "seed3" / "case.toml").scenario() == case.scenario()
    with pytest.raises(Mismatch) as again:
        regression.run_case(cases.Case.load(tmp_path / "seed3" / "case.toml"), tmp_path)
    first = (tmp_path / "seed3" / "failure.txt").read_text()
    assert first.splitlines()[:-1] == str(again.value).splitlines()[:-1]


def test_a_write_outside_every_region_is_caught_without_the_model(tmp_path):
    case = replace(cases.draw(1, "tiny"), actions={"write": 1})
    engine = bench.GuardedEngine(case.scenario(), bench.library(case.build), tmp_path, False)
    exercise = Exercise(case, engine)
    for spans in engine.writable.values():
        del spans[0]
    with pytest.raises(Violation, match="outside every region"):
        exercise.run()
    engine.close()


def test_cover_points_come_from_what_a_trace_holds(tmp_path):
    quiet = {"nic": {"preset": "tiny", "mtu": 256, "rtl_hosts": [0]}}
    case = replace(cases.draw(1, "tiny"), tables=quiet, actions={"write": 1}, marks=0, trims=0)
    regression.run_case(case, tmp_path)
    points = sample(tmp_path / "host0.trace.jsonl")
    planned = {point for row in PLAN.values() for point in row}
    assert {"tx PMTU 256", "rx SACK", "cqe status SUCCESS"} <= planned & set(points)
    assert {"tx PMTU 512", "lane ICRC", "tx NACK TRIMMED"} <= planned - set(points)
