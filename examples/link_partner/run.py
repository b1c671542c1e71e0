"""Two golden NICs write through flaky_link.v. This is the cocotb test, and what starts it."""

import sys
from pathlib import Path

import cocotb
import numpy as np
from cocotb.clock import Clock
from cocotb_tools.runner import get_results, get_runner

from mrc_cocotb.partner import LinkPartner
from mrc_driver.verbs import Access, connect


@cocotb.test()
async def a_write_crosses_the_link(dut):
    Clock(dut.clk, 5, "ns").start(start_high=False)
    a = LinkPartner(dut, dut.clk, [("a_in", "a_out")], host=0)
    b = LinkPartner(dut, dut.clk, [("b_in", "b_out")], host=1)
    a.hooks.append(lambda frame: frame.drop() if frame.psn == 2 and not frame.rtx else None)

    source, target = np.arange(500), np.zeros(500, int)
    a_pd, b_pd = a.context.alloc_pd(), b.context.alloc_pd()
    a_pd.reg_mr(source)
    target_mr = b_pd.reg_mr(target, Access.REMOTE_WRITE)
    sender = a_pd.create_qp(a.context.create_cq(), mtu=256, base_rtt_ns=2000)
    connect(sender, b_pd.create_qp(b.context.create_cq()))
    sender.post_send(source, target_mr.remote())
    await a.wait(sender.send_cq)

    target_mr.sync()
    assert np.array_equal(source, target)
    marked = b.context.nic.counters()["drop_mac_error"]
    resent = a.context.nic.counters()["tx_retransmits"]
    print(f"{marked} frames marked bad, {resent} packets resent")


if __name__ == "__main__":
    runner, design = get_runner("icarus"), {"hdl_toplevel": "flaky_link", "build_dir": "out/link"}
    source = Path(__file__).with_name("flaky_link.v")
    runner.build(sources=[source], timescale=("1ns", "1ps"), always=True, **design)
    tests, failures = get_results(runner.test(test_module="run", **design))
    sys.exit(failures or not tests)
