"""Build the NIC with the algorithm of aimd.py, and run it in lockstep with that file's model.

python examples/custom_cc/run.py [OUT [SIMULATOR]]
"""

import sys
from dataclasses import replace
from pathlib import Path

from aimd import AimdModel, AimdRtl

from mrc_cocotb.cosim import cosimulate
from mrc_fpga.export import TOP, convert
from mrc_rtl.nic import MrcNic
from mrc_sim.scenario import parse_scenario


def main(out: str = "out/custom_cc", simulator: str = "verilator") -> int:
    scenario = parse_scenario(
        {
            "nic": {"preset": "tiny", "mtu": 256, "rtl_hosts": [0]},
            "fabric": {"loss": 0.1, "link_delay_ns": 100},
            "flow": [{"src": 0, "dst": 1, "bytes": 10_000}],
        }
    )
    verilog = Path(out, "mrc_nic.v")
    verilog.parent.mkdir(parents=True, exist_ok=True)
    verilog.write_text(convert(MrcNic(replace(scenario.nic.config, trace=True), AimdRtl), TOP))
    result = cosimulate(
        scenario, Path(out), simulator=simulator, verilog=verilog, congestion=AimdModel
    )
    print(f"{result.events_checked} events checked, {result.mismatches} mismatches", *result.errors)
    return 0 if result.ok else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
