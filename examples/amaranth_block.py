"""One block of the NIC, the SACK tracker, as an Amaranth component in Amaranth's simulator."""

from amaranth.sim import Simulator

from mrc_rtl.responder.sack_tracker import Outcome, SackTracker

tracker = SackTracker(qps=4, mpr=128)


async def bench(ctx):
    ctx.set(tracker.o.ready, 1)
    packets = [{"psn": psn, "sack": 1} for psn in (100, 102, 103, 102, 101)]
    for item in [{"psn": 100, "start": 1}, *packets]:
        ctx.set(tracker.i.payload, item)
        ctx.set(tracker.i.valid, 1)
        await ctx.tick().until(tracker.i.ready)
        ctx.set(tracker.i.valid, 0)
        [answer] = await ctx.tick().sample(tracker.o.payload).until(tracker.o.valid)
        outcome = Outcome(answer.outcome).name
        print(
            f"{item['psn']} {outcome:<9} cack_psn {answer.cack_psn} bitmap {answer.sack_bitmap:b}"
        )


simulator = Simulator(tracker)
simulator.add_clock(4e-9)
simulator.add_testbench(bench)
simulator.run()
