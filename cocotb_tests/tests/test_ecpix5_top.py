"""The ECPIX-5's whole top level, worked through its serial port as a real board would be."""

import random
from collections import Counter
from pathlib import Path

import cocotb
import pytest
from cocotb.task import bridge, resume
from cocotb.triggers import RisingEdge
from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner
from ecpix5_bench import BAUD, LINK_AT_100M, LINK_UP, Cable, Wire, wait_us

from mrc_driver import (
    DriverError,
    FixedWindow,
    Nic,
    QpOptions,
    SerialDevice,
    Status,
    auto_evs,
    registers,
)
from mrc_fpga import export, tools
from mrc_fpga.boards import ecpix5

LENGTH = 4096 + 901
OPTIONS = QpOptions(base_rtt_ns=60_000, congestion=FixedWindow(16384))


def test_the_board_completes_writes_both_ways_under_loss(tmp_path):
    tools.require("icarus")
    top = tmp_path / "top.v"
    top.write_text(ecpix5.verilog(ecpix5.Ecpix5(BAUD, phy_reset_us=1)))
    cells = Path(__file__).parent / "data" / "ecp5_cells.v"
    runner = get_runner("icarus")
    sources = [cells, top, export.cached_verilog(ecpix5.CONFIG)]
    runner.build(sources=sources, hdl_toplevel=ecpix5.TOP, build_dir=tmp_path)
    assert get_results(runner.test(Path(__file__).stem, ecpix5.TOP)) == (1, 0)


@cocotb.test(timeout_time=5, timeout_unit="ms")
async def board(dut):
    dut.button_n.value = 1
    dut.uart_rx.value = 1
    wire = Wire(dut)
    await RisingEdge(dut.phy_reset_n)
    await bridge(script)(Cable(dut), wire)


def script(cable, wire):
    device = SerialDevice(cable)
    assert device.memory_bytes == ecpix5.MEMORY_BYTES
    for status, link in ((LINK_AT_100M, 0), (LINK_UP, 1)):
        report(wire, status)
        assert device.read32(registers.LINK.offset) == link
    write_both_ways(device, wire)

    # Half a request is on the line, as after a script that was killed.
    cable.write(b"\x05\x00")
    device = SerialDevice(cable)
    assert device.read32(registers.COUNTERS["tx_packets"].offset) == 0
    device.write(3, b"stale")
    assert device.read(2, 7)[1:6] == b"stale"
    assert device.alloc(1) == 0 and device.read(0, 9) == bytes(9)
    with pytest.raises(DriverError, match="cannot allocate"):
        device.alloc(ecpix5.MEMORY_BYTES)


@resume
async def report(wire, status):
    wire.report(status)


def write_both_ways(device, wire):
    ours = Nic(device, mac=0x020000000001, ipv6="fd00::1", seed=1)
    theirs = Nic(wire.peer, mac=0x020000000002, ipv6="fd00::2", seed=2)
    assert ours.config == ecpix5.CONFIG
    near, near_cq, near_qp = open_end(ours)
    far, far_cq, far_qp = open_end(theirs)
    # Few EVs, since each takes several requests to load.
    near_qp.connect(far_qp.address(), ours.create_ev_profile(auto_evs([1], 4, 1)))
    far_qp.connect(near_qp.address())

    seen = Counter()
    fates = {("in", 1): "corrupt", ("in", 2): "lost", ("out", 2): "lost"}

    def fate(direction, frame):
        if len(frame) > 900:
            seen[direction] += 1
            cocotb.log.info("data frame %d %s", seen[direction], direction)
            return fates.pop((direction, seen[direction]), None)

    wire.fate = fate
    message = bytearray(random.Random(1).randbytes(LENGTH))
    wire.peer.write(far.address, bytes(message))
    far_qp.post_write(far.sge(0, LENGTH), near.address + 3, near.r_key, wr_id=1)
    assert completion(far_cq) == (1, Status.SUCCESS)
    assert device.read(near.address, 12) == bytes(3) + message[:9]
    assert device.read(near.address + LENGTH, 6) == message[-3:] + bytes(3)

    # The same bytes go back, which checks them all without the slow serial line.
    message[4090:4101] = b"from a host"
    device.write(near.address + 3 + 4090, b"from a host")
    near_qp.post_write(near.sge(3, LENGTH), far.address + 8193, far.r_key, wr_id=2)
    assert completion(near_cq) == (2, Status.SUCCESS)
    assert wire.peer.read(far.address + 8192, LENGTH + 2) == b"\0" + message + b"\0"
    assert not fates
    assert device.read32(registers.COUNTERS["drop_mac_error"].offset) == 1
    assert device.read32(registers.COUNTERS["tx_retransmits"].offset) >= 1


def open_end(nic):
    size = 8192 if isinstance(nic.device, SerialDevice) else 16384
    region = nic.register_memory(nic.device.alloc(size), size, remote_write=True)
    cq = nic.create_cq(16)
    return region, cq, nic.create_qp(cq, OPTIONS, send_depth=16)


def completion(cq):
    while not (done := cq.poll()):
        wait_us(10)
    (only,) = done
    return only.wr_id, only.status
