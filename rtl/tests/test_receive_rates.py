"""The cycles that the responder and the commit stage take together."""

import random
from dataclasses import replace

import pytest
from amaranth.hdl import Module
from amaranth.lib import wiring
from amaranth.sim import Simulator

from mrc_driver import preset
from mrc_driver.commands import ARGUMENTS, Op
from mrc_driver.config import FIRST_QP
from mrc_rtl.descriptors import Opcode
from mrc_rtl.responder.commit import Commit
from mrc_rtl.responder.engine import Responder

CONFIG = replace(preset("800g"), qps=64, mpr=256, pages=128, mrs=2, profiles=2, stash=32)
PACKETS = 480


def sprayed(skew, rng):
    """One QP's packets, each up to `skew` places late."""
    order = sorted(range(PACKETS), key=lambda psn: psn + rng.uniform(0, skew))
    return [(0, psn, False) for psn in order]


def bursts(length, skew, rng):
    """64 QPs take turns, and the last packet of each turn asks for a SACK."""
    packets = [
        (turn % 64, turn // 64 * length + n, n == length - 1)
        for turn in range(PACKETS // length)
        for n in range(length)
    ]
    return [packets[n] for n in sorted(range(PACKETS), key=lambda n: n + rng.uniform(0, skew))]


def cycles_per_packet(packets):
    """They come as fast as they are taken, and memory answers at once. Every 16th draws a SACK."""
    m = Module()
    m.submodules.responder = responder = Responder(CONFIG)
    m.submodules.commit = commit = Commit(CONFIG)
    wiring.connect(m, responder.pending, commit.pending)
    placed, bus = responder.placement, responder.bus
    m.d.comb += [commit.bus.eq(bus), commit.seal.eq(responder.seal), responder.room.eq(commit.room)]
    m.d.comb += [commit.ports.eq(-1), commit.lanes.control_room.eq(-1), commit.outgoing.ready.eq(1)]
    for plane, written in enumerate(commit.written):
        here = placed.valid & placed.payload.write & (placed.payload.plane == plane)
        m.d.sync += written.valid.eq(here)
    ends, placements = [], []
    counts = dict.fromkeys(("rx_admitted", "tx_sacks"), 0)

    async def command(ctx, op, index, **argument):
        ctx.set(bus.op, 1 << op)
        ctx.set(bus.index, index)
        ctx.set(bus.argument, ARGUMENTS[op].pack(**argument))
        if op is Op.START_RESPONDER:
            ctx.set(responder.command.valid, 1)
            await ctx.tick().until(responder.command.ready)
            ctx.set(responder.command.valid, 0)
            await ctx.tick().until(commit.fenced)
        else:
            ctx.set(bus.write, 1 << op)
            await ctx.tick()
            ctx.set(bus.write, 0)

    async def feed(ctx):
        await ctx.tick().repeat(CONFIG.qps)
        await command(ctx, Op.SET_MR, 0, last=1 << 20, remote_write=1)
        for row in range(CONFIG.rows):
            await command(ctx, Op.SET_EV_ROW, row, present=0xFFFFFFFF)
        for qp in {qp for qp, _, _ in packets}:
            await command(ctx, Op.SET_RESPONDER, qp, mpr=2, sack_threshold=16 * 1024 - 1)
            await command(ctx, Op.START_RESPONDER, qp, psn=0, msn=1)
        ctx.set(responder.request.valid, 1)
        for qp, psn, asks in packets:
            bth = {"opcode": Opcode.WRITE_ONLY, "dest_qp": FIRST_QP + qp, "psn": psn}
            bth |= {"ack_req": asks, "ext": {"write": {"dma_length": 64}}}
            packet = {"plane": psn % CONFIG.planes, "payload_length": 64, "transport": bth}
            ctx.set(responder.request.payload, packet)
            await ctx.tick().until(responder.request.ready)
        ctx.set(responder.request.valid, 0)
        await ctx.tick().repeat(2 * PACKETS)

    async def watch(ctx):
        cycle = 0  # since the first request
        pulses = commit.trace.valid, responder.counts.rx_admitted, commit.counts.tx_sacks
        ticks = ctx.tick().sample(responder.request.valid, placed.valid, *pulses)
        async for _, _, offered, answered, committed, admitted, sacked in ticks:
            placements.extend([cycle] * answered)
            cycle += bool(cycle or offered)
            ends.extend([cycle] * committed)
            counts["rx_admitted"] += admitted
            counts["tx_sacks"] += sacked

    simulator = Simulator(m)
    simulator.add_clock(4e-9)
    simulator.add_testbench(feed)
    simulator.add_testbench(watch, background=True)
    simulator.run()
    assert counts["rx_admitted"] == PACKETS and counts["tx_sacks"] >= PACKETS // 16
    assert placements[0] == 5 + packets[0][2]  # the latency, with a SACK or without
    return ends[-1] / PACKETS


@pytest.mark.parametrize("skew", [0, 8, 100])
def test_one_qp_in_any_order(skew):
    assert cycles_per_packet(sprayed(skew, random.Random(1))) < 2.8


@pytest.mark.parametrize(("length", "skew"), [(3, 0), (6, 8)])
def test_small_writes_of_many_qps(length, skew):
    assert cycles_per_packet(bursts(length, skew, random.Random(1))) < 3.5


def test_a_sack_and_an_ack_for_each_packet_keep_up_with_4096_bytes_at_800_gbps():
    assert cycles_per_packet(bursts(1, 0, random.Random(1))) < 10
