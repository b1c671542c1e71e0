"""Serves `mrc_driver.serial_device`, which defines the requests."""

from __future__ import annotations

from typing import Any

from amaranth.hdl import Cat, Elaboratable, Module, Signal

from mrc_driver.serial_device import HEADER_BYTES, Request
from mrc_fpga.boards.uart import Uart


class Bridge(Elaboratable):
    """From a serial port to the registers (AXI-Lite) and to memory (a `WORD_PORT`)."""

    def __init__(self, uart: Uart, axil: Any, memory: Any, memory_bytes: int) -> None:
        self._uart, self._axil, self._memory, self._size = uart, axil, memory, memory_bytes

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        received, send = self._uart.received, self._uart.send
        axil, memory = self._axil, self._memory
        request, address, count = Signal(8), Signal(24), Signal(16)
        header, position = Cat(request, address, count), Signal(range(HEADER_BYTES))
        value, checksum = Signal(32), Signal(8)
        step = [address.eq(address + 1), count.eq(count - 1)]

        m.d.comb += [memory.word.eq(address[3:]), send.payload.eq(value)]
        m.d.comb += [axil.awaddr.eq(address), axil.araddr.eq(address), axil.wdata.eq(value)]
        m.d.comb += [axil.wstrb.eq(0xF), axil.bready.eq(1), axil.rready.eq(1)]
        for channel in ("aw", "w", "ar"):
            with m.If(getattr(axil, f"{channel}ready")):
                m.d.sync += getattr(axil, f"{channel}valid").eq(0)
        with m.If(received.valid):
            m.d.sync += checksum.eq(checksum + received.payload)
        with m.Elif(send.valid & send.ready):
            m.d.sync += checksum.eq(checksum + send.payload)

        with m.FSM():
            with m.State("HEADER"), m.If(received.valid):
                m.d.sync += header.eq(Cat(header[8:], received.payload))
                m.d.sync += position.eq(position + 1)
                with m.If(position == HEADER_BYTES - 1):
                    m.d.sync += position.eq(0)
                    m.next = "DECODE"
            with m.State("DECODE"), m.Switch(request):
                with m.Case(Request.MEMORY_SIZE):
                    m.d.sync += value.eq(self._size)
                    m.next = "SEND"
                with m.Case(Request.READ_REGISTER):
                    m.d.sync += axil.arvalid.eq(1)
                    m.next = "REGISTER"
                with m.Case(Request.WRITE_REGISTER):
                    m.next = "VALUE"
                with m.Case(Request.READ):
                    m.next = "READ"
                with m.Case(Request.WRITE):
                    m.next = "WRITE"
                with m.Case(Request.CLEAR):
                    m.next = "CLEAR"
                with m.Default():
                    m.d.sync += checksum.eq(~checksum)
                    m.next = "CHECKSUM"
            with m.State("VALUE"), m.If(received.valid):
                m.d.sync += [value.eq(Cat(value[8:], received.payload)), count.eq(count - 1)]
                with m.If(count == 1):
                    m.d.sync += [axil.awvalid.eq(1), axil.wvalid.eq(1)]
                    m.next = "REGISTER"
            with m.State("REGISTER"):
                with m.If(axil.bvalid):
                    m.next = "CHECKSUM"
                with m.If(axil.rvalid):
                    m.d.sync += value.eq(axil.rdata)
                    m.next = "SEND"
            with m.State("READ"):
                m.d.comb += memory.read.eq(1)
                m.next = "FETCHED"
            with m.State("FETCHED"):
                m.d.sync += value.eq(memory.r_data.word_select(address[:3], 8))
                m.next = "SEND"
            with m.State("SEND"):
                m.d.comb += send.valid.eq(1)
                with m.If(send.ready):
                    m.d.sync += [*step, value.eq(value >> 8)]
                    with m.If(count == 1):
                        m.next = "CHECKSUM"
                    with m.Elif(request == Request.READ):
                        m.next = "READ"
            with m.State("WRITE"), m.If(received.valid):
                m.d.comb += memory.strobes.eq(1 << address[:3])
                m.d.comb += memory.w_data.eq(received.payload.replicate(8))
                m.d.sync += step
                with m.If(count == 1):
                    m.next = "CHECKSUM"
            with m.State("CLEAR"):
                m.d.comb += memory.strobes.eq(0xFF)
                m.d.sync += [address.eq(address + 8), count.eq(count - 1)]
                # By way of DECODE, which leaves every other cycle to the NIC.
                m.next = "DECODE"
                with m.If(count == 1):
                    m.next = "CHECKSUM"
            with m.State("CHECKSUM"):
                m.d.comb += [send.valid.eq(1), send.payload.eq(checksum)]
                with m.If(send.ready):
                    m.d.sync += checksum.eq(0)
                    m.next = "HEADER"
        return m
