"""The AXI4 master that reads work requests and writes completions."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from mrc_driver.config import NicConfig
from mrc_driver.rings import CQE_BYTES, WQE_BYTES
from mrc_rtl.datapath import buses
from mrc_rtl.datapath.bursts import drive_address
from mrc_rtl.host.contract import COUNTS, CQE, WQE
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Block, assign, view
from mrc_rtl.lib.streams import Fifo, Stage

RING_READ = data.StructLayout({"address": 64, "more": 3, "context": 14})
"""A work request, and `more` after it."""
FETCHED = data.StructLayout({"wqe": WQE, "error": 1, "context": 14})
RING_WRITE = data.StructLayout({"address": 64, "more": 3, "cqe": CQE, "interrupt": 1})
"""A completion, and `more` after it with the next indices."""


def batch_size(config: NicConfig) -> int:
    """The most work requests that one event fetches, appends or completes."""
    return 8 if config.bank_count > 1 else 1


def _outstanding(config: NicConfig) -> int:
    """Reads, and writes: one of each per 8 or 32 ns at 1 us of host latency."""
    return 128 if config.bank_count > 1 else 32


def _events_under_way(config: NicConfig) -> int:
    return 2 * config.bank_count + 1


def most_under_way(config: NicConfig) -> int:
    """Entries that the engines have asked to read, or to write, and the host has not answered."""
    return _outstanding(config) + 2 * (_events_under_way(config) + 1) * batch_size(config)


class RingPort(Block):
    """One burst per entry, in order. A beat that is wider than an entry is read whole.

    Throughput: 1 entry per 2 cycles each way, if an entry fits a beat.
    """

    def __init__(self, config: NicConfig) -> None:
        self._beat = config.data_bytes
        self._outstanding, self._batch = _outstanding(config), batch_size(config)
        self._under_way, self._qps = _events_under_way(config), config.qps
        super().__init__(
            {
                "axi": Out(buses.axi4_signature(config.data_width)),
                "read": In(stream.Signature(RING_READ, always_ready=True)),
                "read_room": Out(1),  # for the read of every event under way
                "fetched": Out(stream.Signature(FETCHED)),
                "write": In(stream.Signature(RING_WRITE)),
                "interrupt": Out(1),
                "reads_begun": Out(range(self._batch + 1)),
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

    def _address(self, m: Module, channel: str, address: Value, size: int) -> None:
        beats = max(size // self._beat, 1)
        drive_address(m, self.axi, channel, address & -self._beat, beats - 1, 8 * self._beat)

    def _reads(self, m: Module) -> None:
        axi, read, fetched = self.axi, self.read, self.fetched
        depth, entries = 4 * self._under_way, max(self._beat // WQE_BYTES, 1)
        context, more = range(self._qps), range(self._batch)
        batch = data.StructLayout({"entry": 58, "more": more, "context": context})
        tag = data.StructLayout({"context": context, "part": range(entries)})
        m.submodules.batches = batches = Fifo(batch, 1 << depth.bit_length() - 1, quick=True)
        m.submodules.tags = tags = Fifo(tag, self._outstanding)
        asked, wanted = batches.i.payload, batches.o.payload
        m.d.comb += [
            batches.i.valid.eq(read.valid),
            *assign(asked, entry=read.payload.address[6:], more=read.payload.more),
            asked.context.eq(read.payload.context),
            self.reads_begun.eq(Mux(read.valid, asked.more + 1, 0)),
        ]
        m.d.sync += self.read_room.eq(batches.level < self._under_way)
        done = Signal(more, name="reads_issued")
        entry = named(m, wanted.entry + done, 58)
        self._address(m, "ar", entry << 6, WQE_BYTES)
        m.d.comb += [
            axi.arvalid.eq(batches.o.valid & tags.i.ready),
            tags.i.valid.eq(axi.arvalid & axi.arready),
            *assign(tags.i.payload, context=wanted.context, part=entry),
            batches.o.ready.eq(tags.i.valid & (done == wanted.more)),
        ]
        with m.If(tags.i.valid):
            m.d.sync += done.eq(Mux(batches.o.ready, 0, done + 1))

        wqe = Signal(WQE.size, reset_less=True)
        error = Signal()
        owner = Signal(context, reset_less=True)
        beat = axi.rdata.word_select(tags.o.payload.part, WQE.size) if entries > 1 else axi.rdata
        m.d.comb += assign(fetched.payload, wqe=wqe, error=error, context=owner)
        m.d.comb += axi.rready.eq((~fetched.valid | fetched.ready) & tags.o.valid)
        with m.If(fetched.valid & fetched.ready):
            m.d.sync += [fetched.valid.eq(0), error.eq(0)]
        with m.If(axi.rvalid & axi.rready):
            m.d.comb += tags.o.ready.eq(axi.rlast)
            m.d.sync += [wqe.eq(Cat(wqe[len(beat) :], beat)), owner.eq(tags.o.payload.context)]
            m.d.sync += error.eq(error & ~fetched.valid | axi.rresp[1])
            m.d.sync += fetched.valid.eq(axi.rlast)

    def _writes(self, m: Module) -> None:
        axi, write = self.axi, self.write
        if self._batch > 1:  # so that the next batch gets its place while this one is written
            m.submodules.writing = writing = Stage(RING_WRITE)
            wiring.connect(m, wiring.flipped(write), writing.i)
            write = writing.o
        m.submodules.interrupts = interrupts = Fifo(1, self._outstanding)
        done = Signal(range(self._batch), name="writes_issued")
        beat = Signal(range(max(CQE_BYTES // self._beat, 1)), name="write_beat")
        target = named(m, write.payload.address + done * CQE_BYTES, 64)
        entry = view(CQE, "entry")
        m.d.comb += [entry.eq(write.payload.cqe), entry.index.eq(write.payload.cqe.index + done)]
        self._address(m, "aw", target, CQE_BYTES)
        place = target[5 : self._beat.bit_length() - 1] if self._beat > CQE_BYTES else 0
        # A write begins once there is room for its response, and ends with its later channel.
        addressed = Signal()
        filled = Signal()
        active = named(m, write.valid & interrupts.i.ready)
        ends = named(m, addressed & filled)
        m.d.comb += [
            axi.awvalid.eq(active & ~addressed),
            axi.wvalid.eq(active & ~filled),
            axi.wdata.eq(entry.as_value().replicate(4).word_select(beat, len(axi.wdata))),
            axi.wstrb.eq(Const((1 << CQE_BYTES) - 1) << place * CQE_BYTES),
            axi.wlast.eq(beat.all()),
            write.ready.eq(ends & (done == write.payload.more[: len(done)])),
            interrupts.i.valid.eq(ends),
            interrupts.i.payload.eq(write.payload.interrupt & (done == 0)),
            axi.bready.eq(interrupts.o.valid),
            interrupts.o.ready.eq(axi.bvalid),
            self.counts.ring_write_faults.eq(axi.bvalid & axi.bready & axi.bresp[1]),
        ]
        m.d.sync += self.interrupt.eq(axi.bvalid & axi.bready & interrupts.o.payload)
        with m.If(axi.awvalid & axi.awready):
            m.d.sync += addressed.eq(1)
        with m.If(axi.wvalid & axi.wready):
            m.d.sync += [beat.eq(beat + 1), filled.eq(axi.wlast)]
        with m.If(ends):
            m.d.sync += [addressed.eq(0), filled.eq(0), done.eq(Mux(write.ready, 0, done + 1))]
