"""`LinkPartner` on a design that has a reset, and as a judge of what it sees."""

from pathlib import Path

import cocotb
import pytest
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, RisingEdge, Timer
from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner

from mrc_cocotb.partner import LinkPartner
from mrc_driver.verbs import Access, connect
from mrc_fpga import tools
from mrc_sim.errors import InputError

MESSAGE = bytes(range(1, 201))


def test_partners_on_a_link(tmp_path):
    tools.require("icarus")
    runner, source = get_runner("icarus"), Path(__file__).parent / "data" / "waking_link.v"
    runner.build(sources=[source], hdl_toplevel="waking_link", build_dir=tmp_path)
    assert get_results(runner.test(Path(__file__).stem, "waking_link")) == (6, 0)


async def write_across(dut, meanwhile):
    """Post one packet, let `meanwhile` work the reset, and return how often it was resent."""
    Clock(dut.clk, 5, "ns").start(start_high=False)
    a = LinkPartner(dut, dut.clk, [("a_in", "a_out")], reset=dut.rst, host=0)
    b = LinkPartner(dut, dut.clk, [("b_in", "b_out")], reset=dut.rst, host=1)
    a_pd, b_pd = a.context.alloc_pd(), b.context.alloc_pd()
    source, target = bytearray(MESSAGE), bytearray(len(MESSAGE))
    a_pd.reg_mr(source)
    target_mr = b_pd.reg_mr(target, Access.REMOTE_WRITE)
    sender = a_pd.create_qp(a.context.create_cq(), base_rtt_ns=2000)
    connect(sender, b_pd.create_qp(b.context.create_cq()))
    sender.post_send(source, target_mr.remote())
    await meanwhile(dut)
    await a.wait(sender.send_cq)
    target_mr.sync()
    assert target == MESSAGE
    assert not any(n for name, n in b.context.nic.counters().items() if name.startswith("drop"))
    return a.context.nic.counters()["tx_retransmits"]


async def release_late(dut):
    await ClockCycles(dut.clk, 200)
    dut.rst.value = 0


@cocotb.test()
async def reset_is_not_driven_yet(dut):
    assert not dut.rst.value.is_resolvable
    assert await write_across(dut, release_late) == 0


@cocotb.test()
async def reset_is_high_already(dut):
    dut.rst.value = 1
    await RisingEdge(dut.rst)
    assert await write_across(dut, release_late) == 0


@cocotb.test()
async def reset_cuts_a_frame(dut):
    async def pulse(dut):
        await RisingEdge(dut.a_in_tvalid)
        await ClockCycles(dut.clk, 5)
        dut.rst.value = 1
        await release_late(dut)

    assert await write_across(dut, pulse) == 1


def judged_pair(dut, **options):
    """A partner that captures, a second as the far side of the design, and a posted write."""
    Clock(dut.clk, 5, "ns").start(start_high=False)
    dut.rst.value = 0
    ours = LinkPartner(dut, dut.clk, [("a_in", "a_out")], host=0, capture="a.pcapng", **options)
    theirs = LinkPartner(dut, dut.clk, [("b_in", "b_out")], host=1, **options)
    a_pd, b_pd = ours.context.alloc_pd(), theirs.context.alloc_pd()
    source = bytearray(MESSAGE)
    a_pd.reg_mr(source)
    target = b_pd.reg_mr(bytearray(len(MESSAGE)), Access.REMOTE_WRITE)
    sender = a_pd.create_qp(ours.context.create_cq(), base_rtt_ns=1000)
    connect(sender, b_pd.create_qp(theirs.context.create_cq()))
    sender.post_send(source, target.remote())
    return ours, theirs, sender


@cocotb.test()
async def a_sound_design_passes_in_its_dialect(dut):
    ours, theirs, sender = judged_pair(dut, dialect="spec")
    assert ours.check().verdict == "inconclusive"
    await ours.wait(sender.send_cq)
    report = ours.check()
    assert (report.verdict, report.qps[0].payload_bytes) == ("ok", len(MESSAGE))
    assert ours.check(udp_ports=(4791,)).mrc_frames == 0
    with pytest.raises(InputError, match="needs a capture"):
        theirs.check()


@cocotb.test()
async def a_mute_design_fails(dut):
    ours, theirs, _ = judged_pair(dut)
    theirs.hooks.append(lambda frame: frame.drop())
    await Timer(15, "us")
    with pytest.raises(AssertionError, match=r"frame 1: reply .*has answered nothing"):
        ours.check()
    assert ours.check(complete=False).verdict == "inconclusive"


@cocotb.test()
async def a_wrong_icrc_fails(dut):
    ours, theirs, _ = judged_pair(dut)
    theirs.hooks.append(lambda frame: frame.replace(frame.frame[:-4] + bytes(4)))
    await Timer(2, "us")
    with pytest.raises(AssertionError, match=r"icrc .*SACK: the iCRC is 00000000"):
        ours.check()
