"""What runs in the guest. `edu` copies memory and sends MSIs when its registers say so."""

import mmap
import os
import select
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np

from mrc_driver import DriverError, preset, registers
from mrc_driver.verbs import Access, connect, open_device
from mrc_driver.vfio.device import VfioDevice
from mrc_sim.engines.golden import GoldenNic
from mrc_sim.kernel import US, Kernel
from mrc_sim.live.card import serve_card
from mrc_sim.live.site import Site
from mrc_sim.scenario import parse_scenario

EDU, SOCKET = "01:00.0", Path("/run/s")
IDENTITY, INVERSE, RAISE, ACKNOWLEDGE, DMA, OWN_MEMORY = 0, 4, 0x60, 0x64, 0x80, 0x40000


def refused(words, call, *arguments):
    try:
        call(*arguments)
    except DriverError as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no error with {words!r}")


def copy(device, source, target, length):
    """By DMA, through the device's own memory."""
    quads = device._words.cast("B")[DMA : DMA + 32].cast("Q")
    for step in ((source, OWN_MEMORY, length, 1), (OWN_MEMORY, target, length, 3)):
        for n, value in enumerate(step):
            quads[n] = value
        while quads[3] & 1:
            time.sleep(0.01)
    quads.release()


def locked_kib():
    return int(Path("/proc/self/status").read_text().partition("VmLck:")[2].split()[0])


def what_is_wrong_is_named():
    refused("no PCI device 0000:07:00.0", VfioDevice, "07:00.0")
    refused("not bound to the driver vfio-pci", VfioDevice, EDU)
    Path("/sys/bus/pci/drivers/vfio-pci/new_id").write_text("1234 11e8")
    with VfioDevice(EDU):
        refused("Device or resource busy", VfioDevice, EDU)


def registers_and_interrupts():
    with VfioDevice(EDU) as device:
        device.write32(INVERSE, 0x12345678)
        assert (device.read32(IDENTITY), device.read32(INVERSE)) == (0x010000ED, 0xEDCBA987)
        assert device.take_interrupts() == 0
        device.write32(RAISE, 1)
        assert select.select([device], [], [], 10)[0] and device.take_interrupts() == 1
        device.write32(ACKNOWLEDGE, 1)


def the_iommu_passes_just_what_is_mapped():
    with VfioDevice(EDU) as device:
        ring = device.alloc(5000)
        device.write(ring + 4090, b"across two pages")
        target, sealed = (np.frombuffer(mmap.mmap(-1, 8192), np.uint8)[77:177] for _ in "ab")
        before = locked_kib()
        bus, read_only = device.map(target, True), device.map(sealed, False)
        assert locked_kib() == before + 8
        copy(device, ring + 4090, bus, 16)
        copy(device, ring + 4090, read_only, 16)
        assert target[:17].tobytes() == b"across two pages\0" and not sealed.any()
        target[:] = 0
        device.unmap(bus)
        copy(device, ring + 4090, bus, 16)
        assert not target.any() and locked_kib() == before + 4
        device.free(ring)
        refused("not in memory from `alloc`", device.read, ring, 1)
    assert locked_kib() == 0


class ByDma:
    """A golden NIC's host memory: every access crosses the IOMMU."""

    def __init__(self, device):
        self._device, self._scratch = device, device.alloc(4096)

    def read(self, address, length):
        copy(self._device, address, self._scratch, length)
        return self._device.read(self._scratch, length)

    def write(self, address, data):
        self._device.write(self._scratch, data)
        copy(self._device, self._scratch, address, len(data))


class Card(VfioDevice):
    """`edu`, with a golden NIC's registers in place of its own. The port is looped back."""

    def __init__(self):
        super().__init__(EDU)
        self._kernel, self._raised = Kernel(), False
        config = preset("tiny").with_settings({"planes": "1"})
        self._nic = GoldenNic(config, self._kernel, ByDma(self), self._loop_back, US)
        self.read32 = self._nic.read32

    def _loop_back(self, plane, frame):
        self._kernel.at(
            self._kernel.now + US, self._nic.receive, plane, getattr(frame, "frame", frame)
        )

    def write32(self, offset, value):
        self._nic.write32(offset, value)
        self._kernel.run_to(self._kernel.now + 20 * US)
        self._raised &= offset != registers.IRQ_CLEAR.offset
        if self._nic.irq and not self._raised:
            self._raised = True
            super().write32(RAISE, 1)
            super().write32(ACKNOWLEDGE, 1)


def clients():
    while not SOCKET.exists():
        time.sleep(0.1)
    os.environ["MRC_SERVER"] = str(SOCKET)
    flags = [f"{sys.argv[1]}/mrc_write_bw", "-s", "1000", "-n", "3", "--check", "--write_with_imm"]
    flags += ["-p", "18515"]
    with subprocess.Popen([*flags, "--bind_source_ip", "127.0.0.1"]) as receiver:
        subprocess.run([*flags, "127.0.0.1"], check=True)
    assert receiver.returncode == 0

    source, target = np.arange(100.0), np.zeros(100)
    with open_device() as context:
        pd, cq = context.alloc_pd(), context.create_cq()
        pd.reg_mr(source)
        remote = pd.reg_mr(target, Access.REMOTE_WRITE).remote()
        connect(sender := pd.create_qp(cq), pd.create_qp(cq))
        sender.post_send(source, remote)
        cq.wait()
        assert np.array_equal(source, target) and locked_kib() > 0
    assert locked_kib() == 0


def a_served_card_reaches_the_memory_that_c_and_python_clients_pin():
    if not (child := os.fork()):
        try:
            clients()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    statuses = []

    def end_with_the_clients():
        statuses.append(os.waitpid(child, 0)[1])
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=end_with_the_clients, daemon=True).start()
    scenario = parse_scenario({})
    serve_card(Card, scenario, partial(Site.read, scenario, None, (), (), (), ()), SOCKET, print)
    assert statuses == [0]


for part in (
    what_is_wrong_is_named,
    registers_and_interrupts,
    the_iommu_passes_just_what_is_mapped,
    a_served_card_reaches_the_memory_that_c_and_python_clients_pin,
):
    part()
    print("passed:", part.__name__, flush=True)
