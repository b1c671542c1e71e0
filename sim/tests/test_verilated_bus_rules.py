"""The C++ loop's bus rules, against a stand-in for the NIC that breaks one on request."""

import re
from contextlib import closing
from dataclasses import replace

import pytest

from mrc_driver.config import preset
from mrc_fpga.export import cached_verilog
from mrc_sim.engines.verilated import library
from mrc_sim.engines.verilated.build import build

CONFIG = replace(preset("tiny"), trace=True)
READ = {"m_axi_data0_arvalid": 1, "m_axi_data0_arburst": 1, "m_axi_data0_arsize": 3}
WRITE = {f"m_axi_ring_{pin}": 1 for pin in ("awvalid", "awburst", "wvalid", "wlast")}
WRITE |= {"m_axi_ring_awsize": 3, "m_axi_ring_wstrb": 0x0F}
FRAME = {"m_axis_tx1_tvalid": 1, "m_axis_tx1_tkeep": 0xFF, "m_axis_tx1_tlast": 1}
LAWFUL = READ | WRITE | FRAME | {"s_axis_rx0_tready": 1}
BREACHES = {
    "data0: a burst is not full-width INCR": {"m_axi_data0_arburst": 0},
    "data0: a burst crosses 4 KiB": {"m_axi_data0_araddr": 4088, "m_axi_data0_arlen": 1},
    "ring: a burst has a hole in its strobes": {"m_axi_ring_wstrb": 0b101},
    "ring: a burst has the wrong number of beats": {"m_axi_ring_awlen": 1},
    "ring: a burst has no strobes, or some below its address": {"m_axi_ring_awaddr": 1},
    "ring: a burst has no last beat": {"m_axi_ring_wstrb": 0xFF, "m_axi_ring_wlast": 0},
    "plane 1: valid fell inside a frame": {"m_axis_tx1_tvalid": "odd", "m_axis_tx1_tlast": 0},
    "plane 1: keep leaves a hole": {"m_axis_tx1_tkeep": 0b101},
    "plane 1: tuser marks": {"m_axis_tx1_tuser": 1},
    "plane 0: receive is not ready": {"s_axis_rx0_tready": 0},
    "s_axil answered with no request": {"s_axil_bvalid": 1},
}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """It has the NIC's ports, and breaks rule N while a register write offers N."""
    text = cached_verilog(CONFIG).read_text()
    module = text[text.index("module mrc_nic(") :].partition("endmodule")[0]
    lines = [
        module.partition(";")[0] + ";",
        *re.findall(r"^ *(?:in|out)put (?:\[\d+:0\] )?\w+;", module, re.M),
        "reg odd = 0; always @(posedge clk) odd <= !odd;",
    ]
    for pin in sorted(set(LAWFUL).union(*BREACHES.values())):
        arms = [
            f"s_axil_wdata == {number} ? {pins[pin]} : "
            for number, pins in enumerate(BREACHES.values(), 1)
            if pin in pins
        ]
        lines.append(f"assign {pin} = {''.join(arms)}{LAWFUL.get(pin, 0)};")
    folder = tmp_path_factory.mktemp("stand_in")
    (folder / "nic.v").write_text("\n".join([*lines, "endmodule", ""]))
    return build(CONFIG, folder / "nic.v", folder / "build.log", lambda _: None)


def violations(path, number):
    with closing(library.Loop(path, 5000, 500_000, 10)) as loop:
        loop.calls.mrc_add_nic(loop.handle)
        loop.calls.mrc_access(loop.handle, 0, True, 0, number)
        loop.calls.mrc_receive(loop.handle, 0, 0, bytes(64), 64, False)
        while loop.cycle < 1000:
            for kind, *_, data in library.unpack_actions(loop.run(1000)):
                if kind == library.VIOLATION:
                    yield data.decode()


def test_lawful_traffic_passes(stand_in):
    assert not list(violations(stand_in, 0))


@pytest.mark.parametrize(("number", "rule"), list(enumerate(BREACHES, 1)))
def test_each_rule_can_fail(stand_in, number, rule):
    assert rule in next(violations(stand_in, number))
