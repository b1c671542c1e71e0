"""The bench's own options, each on a short script."""

from itertools import pairwise

import pytest

from mrc_cocotb.testing import scripted
from mrc_driver import Status
from mrc_sim.errors import InputError

EVERYWHERE = ("golden", "verilator", "icarus", "verilator-stock")


@scripted(on=EVERYWHERE, nic={"mtu": 256, "first_psn": 0xFFFFFF})
def test_one_script_runs_on_every_engine(net):
    a, _ = net.connect()
    lost = net.drop(lambda packet: packet.kind == "data" and packet.psn == 0)
    net.write(a, 700, src_offset=3, dst_offset=4090)
    assert net.wait() == [Status.SUCCESS]
    assert len(lost) == 1
    assert 0 in [packet.psn for packet in net.frames if packet.kind == "data" and packet.rtx]


@pytest.mark.parametrize("stalled", [0, 1])
@scripted(on=("verilator", "verilator-stock"), stalls=0.3, nic={"mtu": 1024})
def test_random_stalls_and_a_stopped_port(net, stalled):
    a, b = net.connect()
    net.hosts[stalled].card.stall("tx0", 1000)
    began_ps = net.fabric.now_ps
    for end in (a, b):
        net.write(end, 6000, src_offset=1)
    assert net.wait() == [Status.SUCCESS] * 2
    first = next(p for p in net.frames if (p.src, p.plane) == (stalled, 0))
    assert first.time_ps - began_ps > 1000 * 5000


@scripted()
def test_ports_run_at_the_link_rate_and_no_faster(net):
    a, _ = net.connect()
    net.write(a, 16 * 4096)
    net.wait()
    sent = [packet for packet in net.frames if (packet.src, packet.plane) == (0, 0)]
    spare_ps = [q.time_ps - p.time_ps - (len(q.frame) + 24) * 800 for p, q in pairwise(sent)]
    assert min(spare_ps) == 0 and spare_ps.count(0) >= 4


@scripted()
def test_a_script_fails_on_wrong_data_and_on_waiting_in_vain(net):
    a, _ = net.connect()
    message = net.write(a, 100)
    net.wait()
    message.target.memory.write(message.target.address + 9, b"\0")
    with pytest.raises(AssertionError, match="byte 9 is 0x00"):
        message.check()
    message.checked = False
    with pytest.raises(AssertionError, match="still waiting"):
        net.run_until(lambda: False, limit_us=1)


@scripted(on="golden")
def test_a_script_may_ask_for_its_engine_and_its_folder(net, engine, tmp_path):
    assert engine == "golden" and (tmp_path / "wire.pcapng").exists()


@pytest.mark.parametrize("on", [("golden", "verilater"), "rtl", ()])
def test_an_unknown_engine_is_refused_with_the_known_ones(on):
    with pytest.raises(InputError, match="golden, verilator, icarus"):
        scripted(on=on)
