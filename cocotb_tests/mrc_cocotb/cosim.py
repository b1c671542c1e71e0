"""`mrc cosim`: a scenario's flows, with the exported Verilog as its RTL hosts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from mrc_cocotb.build import Design, build
from mrc_cocotb.jobs import Job
from mrc_cocotb.simulator import Simulator
from mrc_cocotb.user_verilog import check_ports
from mrc_cocotb.wrapper import Wrapper
from mrc_fpga import tools
from mrc_fpga.export import cached_verilog
from mrc_golden.congestion.nscc import Nscc
from mrc_golden.congestion.slot import Algorithm
from mrc_sim import outputs
from mrc_sim.engines.engine import rtl_hosts_of
from mrc_sim.result import OnProgress, Result
from mrc_sim.runner import run_flows
from mrc_sim.scenario import Scenario


def cosimulate(
    scenario: Scenario,
    out: Path,
    *,
    simulator: str = "verilator",
    verilog: Path | None = None,
    waves: bool = False,
    stalls: float = 0,
    stock: bool = False,
    congestion: Algorithm = Nscc,
    announce: Callable[[str], None] = lambda _: None,
    on_progress: OnProgress = lambda _: None,
) -> Result:
    """Run the flows and fill the folder `out`. `announce` is told of each slow step.

    `congestion` is the model of the algorithm in a `verilog` that has its own.
    """
    rtl_hosts = rtl_hosts_of(scenario)
    wrapper = Wrapper(replace(scenario.nic.config, trace=True), len(rtl_hosts), stock)
    tools.require(simulator)
    if verilog:
        check_ports(verilog, wrapper, scenario.nic.preset)
    out = outputs.prepare(out)

    if not verilog:
        announce(f"Exporting preset {scenario.nic.preset}")
    design = Design(simulator, verilog or cached_verilog(wrapper.config), wrapper, waves)
    built = build(design, out / outputs.BUILD_LOG, announce)

    announce("Setting up the hosts")
    waves_file = out / outputs.WAVES[simulator] if waves else None
    job = Job(
        scenario,
        rtl_hosts,
        out,
        partial(run_flows, out=out, pcap=True),
        stalls,
        verilog,
        congestion,
    )
    with closing(Simulator(design, built, out / outputs.SIMULATOR_LOG, waves_file)) as process:
        result: Result = process.run(job, on_progress)
    return result
