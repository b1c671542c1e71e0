"""Why the export uses two private names of Amaranth, beside its netlist."""

import subprocess
import sys

from amaranth.hdl import Module
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from mrc_fpga.export import convert
from mrc_fpga.modules import read_modules


class Idle(wiring.Component):
    i: In(stream.Signature(0, always_ready=True))
    undriven: Out(3)

    def elaborate(self, platform):
        return Module()


def test_port_direction_lets_us_choose_the_ports_and_keep_their_directions():
    """Amaranth's public choice includes ports of no bits, which Verilog cannot declare. And a
    public list of ports would make an output that nothing drives into an input."""
    ports = read_modules(convert(Idle(), "idle"))["idle"].ports
    assert sorted(ports) == [("input", 1, "i__valid"), ("output", 3, "undriven")]


def test_must_use_silence_spares_the_user_a_warning():
    """A repeated lane, and the core that is made only for its ports, are never elaborated.
    Amaranth would warn of each, and its public switch is for a whole source file."""

    def warnings(statement):
        script = (
            "from amaranth.hdl import Fragment, Module\n"
            "from mrc_driver import preset\n"
            "from mrc_fpga.signature import MrcNic, core_signature\n"
            f"Fragment.get(Module(), None); {statement}(preset('tiny'))"
        )
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
        return done.stderr

    assert b"UnusedElaboratable" in warnings("MrcNic")
    assert warnings("core_signature") == b""
