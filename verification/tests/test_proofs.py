"""The quick proofs hold, and fail on a block with a fault in it."""

import pytest

from mrc_rtl.lib import pipeline
from verification.formal import library, solver
from verification.formal.proofs import PROOFS


@pytest.mark.parametrize("name", ["pool", "forwarding", "region", "stages_overlapped", "bursts"])
def test_it_holds(tmp_path, name):
    assert solver.prove(PROOFS[name], tmp_path)[1] is None


def test_a_pool_that_loses_an_entry_fails(tmp_path, monkeypatch):
    class Leaky(library.FreeList):
        def elaborate(self, platform):
            m = super().elaborate(platform)
            with m.If(self.give.payload == 2):
                m.d.comb += m.submodules.used.i.valid.eq(0)
            return m

    monkeypatch.setattr(library, "FreeList", Leaky)
    assert "is_in_one_place" in solver.prove(library.pool, tmp_path)[1]


def test_an_assertion_of_the_rtl_that_does_not_hold_fails_the_proof(tmp_path, monkeypatch):
    expect = pipeline.expect
    monkeypatch.setattr(pipeline, "expect", lambda m, holds, text: expect(m, ~holds, text))
    assert (
        "before_its_QP_has_been_compared" in solver.prove(PROOFS["stages_overlapped"], tmp_path)[1]
    )


def test_a_proof_whose_assumptions_rule_out_its_cover_fails(tmp_path):
    def idle():
        harness, claim = library.pool()
        harness.assume(~harness.block.take.ready)
        return harness, claim

    assert solver.prove(idle, tmp_path)[1].startswith("cover")
