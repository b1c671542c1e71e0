"""Each check of the bench, shown to fail on a few lines of Verilog that break its rule."""

import json
from dataclasses import replace

import pytest

from mrc_cocotb.cosim import cosimulate
from mrc_cocotb.simulator import SimulatorStopped
from mrc_cocotb.wrapper import Wrapper
from mrc_driver import preset, registers
from mrc_sim.errors import InputError
from mrc_sim.scenario import parse_scenario

TINY = replace(preset("tiny"), trace=True)
SCENARIO = parse_scenario(
    {"nic": {"preset": "tiny", "rtl_hosts": [0]}, "flow": [{"src": 0, "dst": 1, "bytes": 1}]}
)


def stub(tmp_path, outputs, config=TINY, extra=""):
    """A module whose outputs are 0 unless given. `n` counts the cycles since reset."""
    ports = Wrapper(config, 1).ports
    lines = ["module mrc_nic(input clk, input rst"]
    lines += [
        f", {'input' if inward else 'output'} [{bits - 1}:0] {name}" for name, bits, inward in ports
    ]
    lines += ["); reg [31:0] n = 0; always @(posedge clk) n <= rst ? 0 : n + 1;", extra]
    lines += [f"assign {name} = {outputs.get(name, 0)};" for name, _, inward in ports if not inward]
    path = tmp_path / "stub.v"
    path.write_text("\n".join([*lines, "endmodule\n"]))
    return path


def run(tmp_path, verilog):
    return cosimulate(SCENARIO, tmp_path / "out", simulator="icarus", verilog=verilog)


def bus(prefix, **fields):
    return {prefix + name: value for name, value in fields.items()}


def burst(prefix, **fields):
    return bus(prefix, **{"valid": "n == 3", "size": 3, "burst": 1, **fields})


def write(**fields):
    beat = bus("m_axi_data1_w", **{"valid": "n == 1", "last": 1, "strb": 255, **fields})
    return burst("m_axi_data1_aw") | beat


def sending(**fields):
    return bus("m_axis_tx1_t", **{"valid": "n >= 2", "keep": 255, **fields})


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"m_axi_ring_wdata": "n == 5 ? 1'bx : 0"}, "cycle 5: output m_axi_ring_wdata is X"),
        (sending(valid="n == 2"), "cycle 3: m_axis_tx1_tvalid fell inside a frame"),
        (sending(data="n"), "m_axis_tx1_t* changed while waiting for ready"),
        (sending(valid="n >= 2 && n < 7"), "m_axis_tx1_tvalid fell before ready"),
        (sending(keep=127), "leaves a hole"),
        (sending(keep=5, last=1), "leaves a hole"),
        (sending(user=1, last=1), "marks the NIC's own frame as bad"),
        (burst("m_axi_data0_ar", addr=4088, len=1), "2 beats at 0xff8 cross a 4 KiB boundary"),
        (burst("m_axi_ring_aw", size=2), "not full-width INCR"),
        (write(strb=5), "strobes 0x5"),
        (write(valid="n < 2", last="n == 1"), "has 2 beats, not 1"),
        (write(valid=1, last=0), "last is missing"),
        ({"s_axil_bvalid": "n == 4"}, "s_axil_bvalid rose with no request"),
        ({}, "register 0x0 has not answered"),
    ],
)
def test_a_broken_rule_fails_the_run(tmp_path, outputs, message):
    result = run(tmp_path, stub(tmp_path, outputs))
    assert not result.ok and message in result.errors[0]
    assert result.flows[0].status == "UNFINISHED"


def answering(values):
    """Outputs for a register file that can only be read."""
    choices = "".join(f"asked == {offset} ? {value} : " for offset, value in values.items())
    extra = """reg [15:0] asked = 0; reg due = 0;
        always @(posedge clk) begin due <= s_axil_arvalid && !due; asked <= s_axil_araddr; end"""
    return bus("s_axil_", arready="!due", rvalid="due", rdata=choices + "0"), TINY, extra


def test_verilog_with_other_parameters_is_refused(tmp_path):
    other = replace(TINY, qps=32)
    values = {r.offset: int(getattr(other, name)) for name, r in registers.PARAMETERS.items()}
    verilog = stub(tmp_path, *answering({registers.ID.offset: registers.MAGIC, **values}))
    with pytest.raises(InputError, match=r"made with qps = 32, .* preset tiny has 16"):
        run(tmp_path, verilog)


def of_revision(tmp_path, revision, **parameters):
    """As an earlier release exported it, with no slow path."""
    older = replace(TINY, slow_path=False, **parameters)
    values = {r.offset: int(getattr(older, name)) for name, r in registers.PARAMETERS.items()}
    values |= {registers.ID.offset: registers.MAGIC, registers.REVISION.offset: revision}
    return stub(tmp_path, *answering(values))


@pytest.mark.parametrize(("reads", "revision"), [(0, 1), (2, 2)])
def test_an_earlier_releases_verilog_is_judged_by_its_own_revision(tmp_path, reads, revision):
    result = run(tmp_path, of_revision(tmp_path, reads))
    assert result.mismatches == 0 and "has not answered" in result.errors[0]  # it takes no writes
    header = (tmp_path / "out/host0.trace.jsonl").read_text().partition("\n")[0]
    assert json.loads(header)["revision"] == revision


def test_an_earlier_releases_verilog_may_have_its_smaller_pool_of_work_requests(tmp_path):
    nic = SCENARIO.nic.model_copy(update={"parameters": (("wqes", 4096),)})
    scenario = SCENARIO.model_copy(update={"nic": nic})
    out, verilog = tmp_path / "out", of_revision(tmp_path, 2, wqes=2048)
    assert cosimulate(scenario, out, simulator="icarus", verilog=verilog).mismatches == 0
    header = (out / "host0.trace.jsonl").read_text().partition("\n")[0]
    assert json.loads(header)["config"]["wqes"] == 2048
    with pytest.raises(InputError, match="wqes = 1024"):
        cosimulate(scenario, out, simulator="icarus", verilog=of_revision(tmp_path, 2, wqes=1024))


def test_verilog_of_a_later_revision_is_refused(tmp_path):
    with pytest.raises(InputError, match="is of revision 99"):
        run(tmp_path, of_revision(tmp_path, 99))


@pytest.mark.parametrize(
    ("config", "edit", "message"),
    [
        (replace(TINY, planes=4), ("", ""), "has planes = 4"),
        (replace(TINY, data_width=128), ("", ""), "m_axi_ring_wdata of width 128"),
        (TINY, ("trace_", "other_"), "no trace ports"),
        (TINY, ("mrc_nic", "top"), "no module mrc_nic"),
        (TINY, ("always", "allways"), r"stub\.v does not compile: .*stub\.v:\d+"),
    ],
)
def test_the_wrong_verilog_is_refused(tmp_path, config, edit, message):
    verilog = stub(tmp_path, {}, config)
    verilog.write_text(verilog.read_text().replace(*edit))
    with pytest.raises(InputError, match=message):
        run(tmp_path, verilog)


def test_a_simulator_that_stops_is_reported(tmp_path):
    verilog = stub(tmp_path, {}, extra="always @(posedge clk) if (n == 9) $finish;")
    with pytest.raises(SimulatorStopped, match=r"sim\.log"):
        run(tmp_path, verilog)
