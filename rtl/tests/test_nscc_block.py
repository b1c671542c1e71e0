"""The RTL's NSCC alone: against the model on random feedback, and the cycles that a SACK takes."""

import random
from dataclasses import replace

import pytest
from amaranth.sim import Simulator

from mrc_driver import preset
from mrc_driver.commands import CC, Op
from mrc_golden.congestion import nscc as model
from mrc_golden.congestion.slot import Cause, Feedback
from mrc_golden.shared import Entry
from mrc_rtl.congestion.nscc import Nscc

SLOW = replace(preset("tiny"), qps=4)
FAST = replace(SLOW, data_width=512, profiles=128)
USUAL = {
    **dict(algorithm=1, cwnd=200_000, max_wnd=200_000, mtu=4096, base_rtt=40, target_qdelay=30),
    **dict(wnd_per_tick=5000, alpha=300, eta=600, fi=20_000, fi_scale=64, gamma=200, max_cut=128),
    **dict(qa_gate=3, disable_qa=0, qa_threshold=120, adjust_bytes=32_768, adjust_period=40),
    **dict(avg_shift=3, least_cwnd=64, measure_base=1),
}


def any_size(rng, bits):
    return rng.getrandbits(rng.randint(1, bits))


def drawn_profile(rng):
    odd = {f.name: any_size(rng, f.bits) for f in CC if f.name != "algorithm"}
    profile = USUAL | {name: value for name, value in odd.items() if rng.random() < 0.2}
    return profile | {"least_cwnd": rng.choice([0, 64, profile["least_cwnd"]])}


def drawn_feedback(rng, count):
    now = (1 << 32) - 3000
    for n in range(count):
        if n % 40 == 0:  # spells of calm, of queues and of loss
            marks, losses, delay = (rng.choice(x) for x in ([0, 0.5], [0, 0.1, 0.6], [4, 40, 300]))
        now += any_size(rng, 20 if rng.random() < 0.02 else 6)
        cause = rng.choices([*Cause], [0.015, 1, losses, losses / 4])[0] if n > 2 else Cause.START
        context, sack = n if n < 3 else rng.randrange(3), cause is Cause.SACK
        lost = 1 + any_size(rng, 18) if not sack or rng.random() < losses else 0
        yield {
            **dict(context=context, profile=context, cause=cause, now=now % (1 << 32), lost=lost),
            **dict(inflight=any_size(rng, 24), acked=sack * any_size(rng, rng.choice([16, 24]))),
            **dict(rtt=38 + rng.randrange(delay), rtt_valid=rng.random() < 0.9),
            **dict(ecn=sack and rng.random() < marks, short=rng.random() < 0.3),
            **dict(trimmed=cause is Cause.NACK and rng.random() < 0.7, restore=rng.random() < 0.3),
            "penalty": sack * (rng.random() < 0.05) * rng.randrange(128),
        }


def expected(profiles, items):
    qps = {}
    for item in items:
        if starts := item["cause"] is Cause.START:
            qps[item["context"]] = model.Nscc()
        qp, given = qps[item["context"]], {k: item.get(k, 0) for k in Feedback.__slots__}
        before, given["rtt"] = qp.cwnd, given["rtt"] if item.get("rtt_valid") else None
        if qp.update(Entry(**profiles[item["profile"]]), Feedback(**given)) != before or starts:
            yield item["context"], qp.cwnd


def run(config, profiles, items):
    """The windows, and the cycles that all feedback took."""
    block, windows, cycles = Nscc(config), [], []

    async def feed(ctx):
        for index, profile in enumerate(profiles):
            ctx.set(block.bus, {"write": 1 << Op.SET_CC, "index": index})
            ctx.set(block.bus.argument, CC.pack(**profile))
            await ctx.tick().repeat(2)
        ctx.set(block.bus.write, 0)
        await ctx.tick().repeat(config.qps)
        ctx.set(block.feedback.valid, 1)
        for item in items:
            ctx.set(block.feedback.payload, item | {"cause": int(item["cause"])})
            await ctx.tick().until(block.feedback.ready)
        ctx.set(block.feedback.valid, 0)
        await ctx.tick().until(block.idle)
        await ctx.tick().repeat(4)

    async def watch(ctx):
        ctx.set(block.window.ready, 1)
        async for *_, valid, new, idle in ctx.tick().sample(
            block.window.valid, block.window.payload, block.idle
        ):
            windows.extend([(new.context, new.cwnd)] * valid)
            cycles.append(not idle)

    simulator = Simulator(block)
    simulator.add_clock(4e-9)
    simulator.add_testbench(feed)
    simulator.add_testbench(watch, background=True)
    simulator.run()
    return windows, sum(cycles)


@pytest.mark.parametrize("seed", range(4))
def test_every_window_is_the_models(seed):
    rng = random.Random(seed)
    profiles, items = [drawn_profile(rng) for _ in range(3)], [*drawn_feedback(rng, 400)]
    assert run((SLOW, FAST)[seed % 2], profiles, items)[0] == [*expected(profiles, items)]


@pytest.mark.parametrize("delay", [0, 20, 50])
def test_a_sack_takes_at_most_8_cycles_while_the_window_is_at_its_most(delay):
    items = [{"context": qp, "cause": Cause.START} for qp in range(3)]
    for n in range(100):
        sack = {"cause": Cause.SACK, "now": 20 * n, "acked": 400, "inflight": 4000}
        items.append({"context": n % 3, **sack, "rtt": 40 + delay, "rtt_valid": 1})
    assert run(FAST, [USUAL | {"measure_base": 0}], items)[1] <= 8 * len(items)
