"""What stands round the ECPIX-5's pins: a serial cable, a PHY, and a golden NIC behind that."""

import cocotb
from cocotb.clock import Clock
from cocotb.queue import Queue
from cocotb.simtime import get_sim_time
from cocotb.task import resume
from cocotb.triggers import FallingEdge, SimTimeoutError, Timer, with_timeout
from cocotbext.eth import GmiiFrame, RgmiiSink, RgmiiSource

from mrc_fpga.boards.ecpix5 import CONFIG
from mrc_sim.engines.golden import GoldenNic
from mrc_sim.hosts.host import CardDevice
from mrc_sim.hosts.memory import HostMemory
from mrc_sim.kernel import NS, Kernel

BAUD = 12_500_000
BIT_NS = 80
LINK_UP, LINK_AT_100M = 0b1101, 0b1011


@resume
async def wait_us(us):
    await Timer(us, "us")


class Cable:
    """The calls of a pyserial port, for a thread that cocotb's `bridge` runs."""

    def __init__(self, dut):
        self._dut, self._received = dut, Queue()
        dut.uart_rx.value = 1
        cocotb.start_soon(self._listen())

    async def _listen(self):
        while True:
            await FallingEdge(self._dut.uart_tx)
            await Timer(BIT_NS // 2, "ns")
            bits = 0
            for n in range(9):
                await Timer(BIT_NS, "ns")
                bits |= int(self._dut.uart_tx.value) << n
            assert bits >> 8, "no stop bit"
            self._received.put_nowait(bits & 0xFF)

    @resume
    async def write(self, data):
        for byte in data:
            for n in range(10):
                self._dut.uart_rx.value = (0x200 | byte << 1) >> n & 1
                await Timer(BIT_NS, "ns")

    @resume
    async def read(self, count):
        data = bytearray()
        try:
            while len(data) < count:
                data.append(await with_timeout(self._received.get(), 100, "us"))
        except SimTimeoutError:
            pass
        return bytes(data)

    @resume
    async def send_break(self):
        for level, bits in ((0, 50), (1, 10)):
            self._dut.uart_rx.value = level
            await Timer(bits * BIT_NS, "ns")

    def reset_input_buffer(self):
        while not self._received.empty():
            self._received.get_nowait()

    def close(self):
        pass


class _WithStatus:
    """A pin of cocotbext-eth's source, which leaves out RGMII's status between frames."""

    def __init__(self, wire, name):
        self._wire, self._name, self._path = wire, name, name

    def __len__(self):
        return 4 if self._name == "data" else 1

    def setimmediatevalue(self, value):
        self._wire.drive(self._name, value)

    value = property(fset=setimmediatevalue)


class Wire:
    """A golden NIC at the far end. `fate(direction, frame)` may say "lost" or "corrupt"."""

    def __init__(self, dut):
        self._dut, self._levels = dut, {"data": 0, "ctl": 0}
        self.status, self.fate = LINK_UP, lambda direction, frame: None
        # 125 ppm fast, so that it slides past the board's own clocks.
        Clock(dut.rx_clk, 7999, "ps", period_high=4000).start()
        pins = (_WithStatus(self, name) for name in self._levels)
        self._source = RgmiiSource(*pins, dut.rx_clk)
        self._sink = RgmiiSink(dut.tx_data, dut.tx_ctl, dut.tx_clk)
        self._kernel, memory = Kernel(), HostMemory()
        self._nic = GoldenNic(CONFIG, self._kernel, memory, self._send, 100 * NS)
        self.peer = CardDevice(self._nic, memory)
        cocotb.start_soon(self._keep_time())
        cocotb.start_soon(self._listen())

    def drive(self, name, value):
        levels = self._levels
        levels[name] = value
        self._dut.rx_ctl.value = levels["ctl"]
        self._dut.rx_data.value = levels["data"] if levels["ctl"] else self.status

    def report(self, status):
        self.status = status
        self.drive("ctl", self._levels["ctl"])

    def _send(self, plane, packet):
        frame = packet if isinstance(packet, bytes) else packet.frame
        fate, encoded = self.fate("in", frame), GmiiFrame.from_payload(frame)
        # Only the FCS, so that the MAC is the one to notice.
        encoded.data[-1] ^= fate == "corrupt"
        if fate != "lost":
            self._source.send_nowait(encoded)

    async def _keep_time(self):
        while True:
            await Timer(500, "ns")
            self._kernel.run_to(int(get_sim_time("ps")))

    async def _listen(self):
        while True:
            frame = await self._sink.recv()
            assert frame.get_preamble() == b"\x55" * 7 + b"\xd5"
            assert frame.check_fcs() and not frame.error
            if self.fate("out", bytes(frame.get_payload())) != "lost":
                self._kernel.run_to(int(get_sim_time("ps")))
                self._nic.receive(0, bytes(frame.get_payload()))
