"""The AXI4 master that reads work requests and writes completions."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Signal
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from mrc_driver.config import NicConfig
from mrc_driver.rings import CQE_BYTES, WQE_BYTES
from mrc_rtl.datapath import buses
from mrc_rtl.datapath.bursts import drive_address
from mrc_rtl.host.contract import COUNTS, CQE, WQE
from mrc_rtl.lib.block import Block, copy
from mrc_rtl.lib.streams import Fifo

MOST_OUTSTANDING = 64
RING_READ = data.StructLayout({"address": 64, "context": 14, "slot": 14})
FETCHED = data.StructLayout({"wqe": WQE, "error": 1, "context": 14, "slot": 14})
RING_WRITE = data.StructLayout({"address": 64, "cqe": CQE, "interrupt": 1})


class RingPort(Block):
    """One burst per entry, in order. A beat that is wider than an entry is read whole."""

    def __init__(self, config: NicConfig) -> None:
        self._beat = config.data_bytes
        # Reads, and writes: one of each per 32 or 16 ns at 1 us of host latency.
        self._outstanding = 32 if config.bank_count == 1 else MOST_OUTSTANDING
        self._under_way = 2 * config.bank_count + 1
        super().__init__(
            {
                "axi": Out(buses.axi4_signature(config.data_width)),
                "read": In(stream.Signature(RING_READ, always_ready=True)),
                "read_room": Out(1),  # for the read of every event under way
                "fetched": Out(stream.Signature(FETCHED)),
                "write": In(stream.Signature(RING_WRITE)),
                "interrupt": Out(1),
                "read_done": Out(1),
                "write_done": Out(1),
                "counts": Out(COUNTS),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        self._reads(m)
        self._writes(m)
        axi = self.axi
        m.d.sync += self.read_done.eq(axi.rvalid & axi.rready & axi.rlast)
        m.d.sync += self.write_done.eq(axi.bvalid & axi.bready)
        return m

    def _address(self, m: Module, channel: str, address: Any, size: int) -> None:
        beats = max(size // self._beat, 1)
        drive_address(m, self.axi, channel, address & -self._beat, beats - 1, 8 * self._beat)

    def _reads(self, m: Module) -> None:
        axi, read, fetched = self.axi, self.read, self.fetched
        depth, entries = 4 * self._under_way, max(self._beat // WQE_BYTES, 1)
        part = data.StructLayout({"context": 14, "slot": 14, "part": range(entries)})
        m.submodules.addresses = addresses = Fifo(58, 1 << depth.bit_length() - 1, quick=True)
        m.submodules.tags = tags = Fifo(part, self._outstanding)
        m.d.comb += [
            addresses.i.valid.eq(read.valid),
            addresses.i.payload.eq(read.payload.address[6:]),
            tags.i.valid.eq(read.valid),
            *copy(tags.i.payload, read.payload, ("context", "slot")),
            tags.i.payload.part.eq(read.payload.address[6:]),
            axi.arvalid.eq(addresses.o.valid),
            addresses.o.ready.eq(axi.arready),
            axi.rready.eq(~fetched.valid & tags.o.valid),
            *copy(fetched.payload, tags.o.payload, ("context", "slot")),
            tags.o.ready.eq(fetched.valid & fetched.ready),
        ]
        self._address(m, "ar", addresses.o.payload << 6, WQE_BYTES)
        m.d.sync += self.read_room.eq(
            (addresses.level < self._under_way) & (tags.level < self._outstanding - self._under_way)
        )
        entry = Signal(WQE.size, reset_less=True)
        error = Signal()
        beat = axi.rdata.word_select(tags.o.payload.part, WQE.size) if entries > 1 else axi.rdata
        m.d.comb += [fetched.payload.wqe.eq(entry), fetched.payload.error.eq(error)]
        with m.If(axi.rvalid & axi.rready):
            m.d.sync += entry.eq(Cat(entry[len(beat) :], beat))
            m.d.sync += [error.eq(error | axi.rresp[1]), fetched.valid.eq(axi.rlast)]
        with m.If(fetched.valid & fetched.ready):
            m.d.sync += [fetched.valid.eq(0), error.eq(0)]

    def _writes(self, m: Module) -> None:
        axi, write = self.axi, self.write
        m.submodules.interrupts = interrupts = Fifo(1, self._outstanding)
        entry = Signal(CQE.size, reset_less=True)
        target = Signal(64, reset_less=True)
        self._address(m, "aw", target, CQE_BYTES)
        left = Signal(range(max(CQE_BYTES // self._beat, 2)))
        m.d.comb += [
            write.ready.eq(~axi.awvalid & ~axi.wvalid & interrupts.i.ready),
            interrupts.i.valid.eq(write.valid & write.ready),
            interrupts.i.payload.eq(write.payload.interrupt),
            axi.wdata.eq(entry.replicate(4)),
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
            place = address[5 : self._beat.bit_length() - 1] if self._beat > CQE_BYTES else 0
            m.d.sync += [
                axi.awvalid.eq(1),
                target.eq(address),
                axi.wvalid.eq(1),
                axi.wstrb.eq(Const(ones) << place * CQE_BYTES),
                entry.eq(write.payload.cqe),
                left.eq(axi.awlen),
            ]
