"""The quick proofs hold, and fail on a block with a fault in it."""

from functools import partial

import pytest
from amaranth.hdl import Cat, Module, Signal
from amaranth.lib.wiring import In

from mrc_rtl.lib import pipeline
from mrc_rtl.lib.block import Block
from mrc_rtl.lib.contracts import Followers
from verification.formal import library, solver
from verification.formal.harness import Claim, Harness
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


def test_a_follower_that_is_used_a_step_too_soon_fails(tmp_path):
    def proof(delay):
        m = Module()
        block = Block({"go": In(1), "value": In(8)})
        block.elaborate = lambda _: m
        held, doubled, since = Signal(8), Signal(9), Signal(3)
        followers = Followers(m)
        followers.follow(doubled, held + held)
        takes = block.go & (since == 0)
        m.d.sync += since.eq(Cat(takes, since))
        with m.If(takes):
            m.d.sync += held.eq(block.value)
        with m.If(since[delay]):
            followers.rely_on(doubled)
        harness = Harness(block, by_writes=True)
        harness.cover("a use", since[delay])
        return harness, Claim("", 6, True, 6, by_gates=True)

    assert solver.prove(partial(proof, 1), tmp_path)[1] is None
    assert solver.prove(partial(proof, 0), tmp_path)[1].startswith("induction")


def test_a_proof_whose_assumptions_rule_out_its_cover_fails(tmp_path):
    def idle():
        harness, claim = library.pool()
        harness.assume(~harness.block.take.ready)
        return harness, claim

    assert solver.prove(idle, tmp_path)[1].startswith("cover")
