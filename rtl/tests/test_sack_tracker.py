"""The SACK tracker alone, against the model's bitmap; and the NIC inside a user's component."""

import random
from collections import Counter

from amaranth.hdl import Fragment, Module
from amaranth.lib import wiring
from amaranth.sim import Simulator

from mrc_driver import preset
from mrc_golden.responder.sack_bitmap import SackBitmap
from mrc_rtl.nic import MrcNic
from mrc_rtl.responder.sack_tracker import Outcome, SackTracker

MPR, MASK = 128, 0xFFFFFF


def expected(model, psn, ends_message, sack):
    if model.is_duplicate(psn, MPR):
        outcome = Outcome.DUPLICATE
    elif model.distance(psn) >= MPR:
        outcome = Outcome.OUT_OF_WINDOW
    else:
        outcome, moved = Outcome.NEW, model.record(psn, ends_message)
        if not sack:
            model.note_silent(psn, moved)
    answer = {"outcome": outcome, "cack_psn": model.cack_psn, "msn": model.msn}
    answer["ooo_count"] = model.ooo_count
    if sack:
        answer["sack_offset"], answer["sack_bitmap"] = model.take_slice()
    return answer


def traffic(rng):
    """Two QPs across the PSN wrap. Each is started again half-way, with its window in use."""
    for first in (MASK - 60, 5):
        models = {qp: SackBitmap(first - 1) for qp in (0, 3)}
        for qp in models:
            answer = {"qp": qp, "outcome": Outcome.STARTED, "cack_psn": first - 1}
            yield {"qp": qp, "psn": first, "start": 1}, answer
        for _ in range(300):
            qp = rng.choice([*models])
            ahead = rng.choice([0, rng.randrange(6), rng.randrange(6), rng.randrange(-9, MPR + 20)])
            packet = {"psn": models[qp].cack_psn + 1 + ahead & MASK}
            packet |= {"ends_message": rng.random() < 0.3, "sack": rng.random() < 0.3}
            yield {"qp": qp, **packet}, {"qp": qp, **expected(models[qp], **packet)}


def test_the_tracker_agrees_with_the_model_under_backpressure():
    rng, tracker, seen = random.Random(1), SackTracker(qps=4, mpr=MPR), Counter()
    items = list(traffic(rng))

    async def feed(ctx):
        ctx.set(tracker.i.valid, 1)
        for item, _ in items:
            ctx.set(tracker.i.payload, item)
            await ctx.tick().until(tracker.i.ready)
        ctx.set(tracker.i.valid, 0)

    async def check(ctx):
        for item, wanted in items:
            taken = False
            while not taken:
                ctx.set(tracker.o.ready, ready := rng.random() < 0.6)
                *_, valid, answer = await ctx.tick().sample(tracker.o.valid, tracker.o.payload)
                taken = ready and valid
            assert {name: answer[name] for name in wanted} == wanted, item
            seen[wanted["outcome"]] += 1

    simulator = Simulator(tracker)
    simulator.add_clock(1e-9)
    simulator.add_testbench(feed)
    simulator.add_testbench(check)
    simulator.run_until(20e-9 * len(items))
    assert seen.total() == len(items) and set(seen) == set(Outcome)


def test_the_nic_is_a_component_of_a_larger_design():
    m = Module()
    m.submodules.nic = nic = MrcNic(preset("tiny"))
    for name in ("tdata", "tkeep", "tlast", "tvalid"):
        m.d.comb += getattr(nic, f"s_axis_rx1_{name}").eq(getattr(nic, f"m_axis_tx0_{name}"))
    assert isinstance(nic, wiring.Component)
    assert [name for _, name, _ in Fragment.get(m, None).subfragments] == ["nic"]
