"""Tells the conformance suite what responder.v can do, and works its host side."""

from cocotb.triggers import RisingEdge

from mrc_cocotb.conform import Adapter, Region


class Responder(Adapter):
    ports = (("rx", "tx"),)
    features = ("responder",)
    dscp_trimmed_lasthop = None
    patience_us = 0.2

    def start(self):
        dut, self.regions = self.dut, 0
        for signal in (dut.start, dut.host_write, dut.writable, dut.length0, dut.length1):
            signal.value = 0

    async def connect(self, connection):
        dut = self.dut
        dut.peer_mac.value, dut.peer_ip.value = connection.peer_mac, int(connection.peer_ip)
        dut.peer_qp.value, dut.first_psn.value = connection.peer_qp, connection.peer_psn
        dut.start.value = 1
        await RisingEdge(dut.clk)
        dut.start.value = 0
        return 0x11

    async def register(self, data, remote_write):
        dut, n = self.dut, self.regions
        self.regions += 1
        dut[f"length{n}"].value = len(data)
        dut.writable.value = int(dut.writable.value) | remote_write << n
        for at in range(0, len(data), 8):
            dut.host_write.value, dut.host_address.value = 1, 2048 * n + at
            dut.host_in.value = int.from_bytes(data[at : at + 8], "little")
            await RisingEdge(dut.clk)
        dut.host_write.value = 0
        return Region(address=n << 32, key=0x5EC0 + n)

    async def read(self, region, length):
        dut, data = self.dut, b""
        for at in range(0, length, 8):
            dut.host_address.value = 2048 * (region.address >> 32) + at
            await RisingEdge(dut.clk)
            data += int(dut.host_out.value).to_bytes(8, "little")
        return data[:length]
