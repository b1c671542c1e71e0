"""The AXI4 master that reads work requests and writes completions."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from mrc_driver.config import NicConfig
from mrc_driver.rings import CQE_BYTES, WQE_BYTES
from mrc_rtl.datapath import buses
from mrc_rtl.host.contract import COUNTS, CQE, WQE
from mrc_rtl.lib.block import Block
from mrc_rtl.lib.streams import Fifo

RING_READ = data.StructLayout({"address": 64, "context": 14})
FETCHED = data.StructLayout({"wqe": WQE, "error": 1, "context": 14})
RING_WRITE = data.StructLayout({"address": 64, "cqe": CQE, "interrupt": 1})
OUTSTANDING = 32
"""Reads, and writes: enough for one of each per 32 ns at 1 us of host latency."""


class RingPort(Block):
    """One burst per entry, in order."""

    def __init__(self, config: NicConfig) -> None:
        self._beat = config.data_bytes
        super().__init__(
            {
                "axi": Out(buses.axi4_signature(config.data_width)),
                "read": In(stream.Signature(RING_READ)),
                "read_room": Out(1),  # for two more, so that an engine need not wait on `read`
                "fetched": Out(stream.Signature(FETCHED)),
                "write": In(stream.Signature(RING_WRITE)),
                "interrupt": Out(1),
                "counts": Out(COUNTS),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        for channel, size in (("ar", WQE_BYTES), ("aw", CQE_BYTES)):
            constants = {
                "len": max(size // self._beat, 1) - 1,
                "size": self._beat.bit_length() - 1,
                "burst": buses.BURST_INCR,
                "cache": buses.CACHE_BUFFERABLE_MODIFIABLE,
                "prot": buses.PROT_NONSECURE_DATA,
            }
            m.d.comb += [getattr(self.axi, channel + name).eq(v) for name, v in constants.items()]
        self._reads(m)
        self._writes(m)
        return m

    def _reads(self, m: Module) -> None:
        axi, read, fetched = self.axi, self.read, self.fetched
        m.submodules.addresses = addresses = Fifo(64, 4)
        m.submodules.contexts = contexts = Fifo(14, OUTSTANDING)
        m.d.comb += [
            read.ready.eq(addresses.i.ready & contexts.i.ready),
            addresses.i.valid.eq(read.valid & read.ready),
            addresses.i.payload.eq(read.payload.address),
            contexts.i.valid.eq(read.valid & read.ready),
            contexts.i.payload.eq(read.payload.context),
            axi.arvalid.eq(addresses.o.valid),
            axi.araddr.eq(addresses.o.payload),
            addresses.o.ready.eq(axi.arready),
            axi.rready.eq(~fetched.valid),
            fetched.payload.context.eq(contexts.o.payload),
            contexts.o.ready.eq(fetched.valid & fetched.ready),
        ]
        m.d.sync += self.read_room.eq((addresses.level < 3) & (contexts.level < OUTSTANDING - 1))
        entry, error = Signal(WQE.size, reset_less=True), Signal()
        m.d.comb += [fetched.payload.wqe.eq(entry), fetched.payload.error.eq(error)]
        with m.If(axi.rvalid & axi.rready):
            m.d.sync += entry.eq(Cat(entry[len(axi.rdata) :], axi.rdata))
            m.d.sync += [error.eq(error | axi.rresp[1]), fetched.valid.eq(axi.rlast)]
        with m.If(fetched.valid & fetched.ready):
            m.d.sync += [fetched.valid.eq(0), error.eq(0)]

    def _writes(self, m: Module) -> None:
        axi, write = self.axi, self.write
        m.submodules.interrupts = interrupts = Fifo(1, OUTSTANDING)
        entry, left = Signal(CQE.size), Signal(range(max(CQE_BYTES // self._beat, 2)))
        m.d.comb += [
            write.ready.eq(~axi.awvalid & ~axi.wvalid & interrupts.i.ready),
            interrupts.i.valid.eq(write.valid & write.ready),
            interrupts.i.payload.eq(write.payload.interrupt),
            axi.wdata.eq(entry.replicate(2)),
            axi.wlast.eq(left == 0),
            axi.bready.eq(interrupts.o.valid),
            interrupts.o.ready.eq(axi.bvalid),
            self.counts.ring_write_faults.eq(axi.bvalid & axi.bready & axi.bresp[1]),
        ]
        m.d.sync += self.interrupt.eq(axi.bvalid & axi.bready & interrupts.o.payload)
        with m.If(axi.awready):
            m.d.sync += axi.awvalid.eq(0)
        with m.If(axi.wvalid & axi.wready):
            m.d.sync += [entry.eq(entry >> len(axi.wdata)), left.eq(left - 1)]
            m.d.sync += axi.wvalid.eq(~axi.wlast)
        with m.If(write.valid & write.ready):
            address, ones = write.payload.address, (1 << CQE_BYTES) - 1
            upper_half = address[5] if self._beat > CQE_BYTES else 0
            m.d.sync += [
                axi.awvalid.eq(1),
                axi.awaddr.eq(address & -self._beat),
                axi.wvalid.eq(1),
                axi.wstrb.eq(Mux(upper_half, ones << CQE_BYTES, ones)),
                entry.eq(write.payload.cqe),
                left.eq(axi.awlen),
            ]
