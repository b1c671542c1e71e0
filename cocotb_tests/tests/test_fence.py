"""Memory may be unmapped as soon as its QP is reset or its region deregistered."""

import pytest
from wire_tools import MTU, all_succeed, counters, mute, nth, quick, stall

from mrc_driver import DriverError, Status, registers
from mrc_driver.commands import Op
from mrc_driver.config import FIRST_QP

STALL_CYCLES, STALL_US = 4000, 20
READS = ("ring_r", "data0_r", "data1_r")


def accesses(host):
    """The list fills with the address of each access that the NIC makes from now on."""
    seen, memory = [], host.memory

    def noting(access):
        return lambda address, *rest: (seen.append(address), access(address, *rest))[1]

    memory.axi_read, memory.axi_write = noting(memory.axi_read), noting(memory.axi_write)
    return seen


class AmdBridge:
    """Withholds the NIC's read data while a register write is unanswered, and answers each of
    the NIC's writes as good, whatever becomes of it."""

    def __init__(self, net, host):
        self._net, self._card, self._reading = net, host.card, False
        self.lost_writes = 0
        device, write = host.nic.device, host.memory.axi_write
        device.read32 = self._read32

        def posted(address, data):
            self.lost_writes += bool(write(address, data))
            return 0

        host.memory.axi_write = posted
        self._withhold()

    def _read32(self, offset):
        self._net.run_until(lambda: not self._card.writes_pending, limit_us=2 * STALL_US)
        self._reading = True
        value = self._card.read32(offset)
        self._reading = False
        return value

    def _withhold(self):
        if self._card.writes_pending and not self._reading:
            for channel in READS:
                self._card.stall(channel, 8)
        self._net.kernel.at(self._net.kernel.now + 20_000, self._withhold)


@pytest.mark.parametrize("bridge", [False, True])
@pytest.mark.parametrize(
    "channels", [("ring_ar",), ("data0_ar", "data1_ar"), ("data1_r",), ("ring_w",)]
)
@quick(on=("verilator",))
def test_a_reset_waits_for_the_accesses_under_way(net, channels, bridge):
    a, _ = net.connect()
    if bridge:
        AmdBridge(net, a.host)
    stall(a, STALL_CYCLES, *channels)
    began = net.now_us
    net.write(a, 6 * MTU).checked = False
    net.run_for(8)
    a.qp.reset()
    assert STALL_US - 1 < net.now_us - began < STALL_US + 3
    seen = accesses(a.host)
    net.run_for(10)
    assert seen == []


@pytest.mark.parametrize("bridge", [False, True])
@quick(on=("verilator",))
def test_deregistering_waits_for_a_resend_that_is_in_a_lane(net, bridge):
    a, _ = net.connect()
    nic, message = a.host.nic, net.message(a, MTU)
    if bridge:
        AmdBridge(net, a.host)
    region = nic.register_memory(message.source.address, MTU)
    message.sges = [region.sge()]
    first = nth("data", 0, 0)
    net.fabric.hooks.append(lambda frame: first(frame) and frame.delay(8000))
    message.post()
    net.run_until(lambda: net.frames)
    stall(a, STALL_CYCLES, "data0_ar", "data1_ar")
    began, seen = net.now_us, accesses(a.host)
    assert net.wait() == [Status.SUCCESS] and counters(a)["tx_retransmits"] == 1
    assert net.now_us - began < STALL_US - 5 and message.source.address not in seen
    nic.deregister_memory(region)
    assert net.now_us - began > STALL_US - 1 and seen.count(message.source.address) == 1
    seen.clear()
    net.run_for(10)
    assert seen == []


@quick(on=("verilator",))
def test_a_fence_ends_while_other_qps_go_on_reading(net):
    (a, _), (busy, _) = net.connect(), net.connect()
    AmdBridge(net, a.host)
    message = net.write(busy, 200 * MTU)
    net.run_for(5)
    began = net.now_us
    a.qp.reset()
    assert net.now_us - began < 5 and message.status is None
    assert all_succeed(net)


@quick(on=("verilator",))
def test_a_program_that_reads_id_as_its_fence_is_not_held_up(net):
    a, _ = net.connect()
    AmdBridge(net, a.host)
    mute(net, 0)
    stall(a, STALL_CYCLES, "data0_r", "data1_r")
    net.write(a, MTU)
    net.run_for(3)
    control, began = a.host.nic.control, net.now_us
    control.command(Op.RESET_QP, a.qp.number - FIRST_QP)
    assert control.get(registers.ID) == registers.MAGIC and net.now_us - began < 1
    assert control.get(registers.DRAINED) == 0
    net.run_for(STALL_US)
    assert control.get(registers.DRAINED) == 1


@quick(on=("verilator",))
def test_no_write_is_lost_on_a_bridge_that_would_not_tell(net):
    a, b = net.connect()
    bridge, memory = AmdBridge(net, b.host), b.host.memory
    region = b.host.nic.register_memory(memory.alloc(65536), 65536, remote_write=True)
    message = net.message(a, 65536)
    message.remote_address, message.r_key = region.address, region.r_key
    message.post()
    net.run_for(5)
    stall(b, 600, "data0_aw", "data1_aw")
    net.run_for(1)
    b.host.nic.deregister_memory(region)
    assert any(memory.read(region.address, MTU))
    memory.free(region.address)
    assert net.wait() == [Status.REM_ACCESS_ERR] and bridge.lost_writes == 0


@quick(on=("verilator",))
def test_a_fence_that_does_not_end_is_an_error_and_can_be_tried_again(net):
    a, _ = net.connect()
    mute(net, 0)
    stall(a, STALL_CYCLES, "data0_r", "data1_r")
    net.write(a, MTU)
    net.run_for(3)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(DriverError, match="keep that memory"),
    ):
        patch.setattr("mrc_driver.device._FENCE_READS", 50)
        a.qp.reset()
    a.qp.reset()
    assert net.now_us > STALL_US


@quick()
def test_the_ring_of_a_destroyed_qp_is_freed_at_once_and_not_read(net):
    a, _ = net.connect()
    memory, freed, faults = a.host.memory, [], []
    read, free = memory.read, memory.free
    a.host.nic.pool._free = lambda address: (freed.append(address), free(address))
    memory.read = lambda at, size: (
        faults.extend(f for f in freed if 0 <= at - f < 16384),
        read(at, size),
    )[1]
    net.write(a, MTU)
    a.host.nic.destroy_qp(a.qp)
    assert len(freed) == 1
    net.run_for(5)
    assert faults == []
