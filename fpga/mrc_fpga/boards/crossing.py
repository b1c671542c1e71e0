"""Whole frames from one clock domain to another."""

from __future__ import annotations

from typing import Any

from amaranth.hdl import Cat, Module, ResetInserter, ResetSignal, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from mrc_rtl.lib.block import Block


def beat_layout(width: int) -> data.StructLayout:
    """`bad` counts on a frame's last beat only."""
    return data.StructLayout({"data": width, "keep": width // 8, "last": 1, "bad": 1})


def from_axis(axis: Any, sink: Any) -> list[Any]:
    beat = Cat(axis.tdata, axis.tkeep, axis.tlast, axis.tuser)
    return [sink.valid.eq(axis.tvalid), sink.payload.eq(beat), axis.tready.eq(sink.ready)]


def to_axis(source: Any, axis: Any) -> list[Any]:
    beat = Cat(axis.tdata, axis.tkeep, axis.tlast, axis.tuser)
    return [axis.tvalid.eq(source.valid), beat.eq(source.payload), source.ready.eq(axis.tready)]


class FrameFifo(Block):
    """Stores and forwards: a frame is offered once it is whole, and then has no gap.

    When it is full the writer waits; or, if `lossy`, the frame is dropped whole. Without `lossy`
    no frame may be longer than `depth` beats, which is a power of two. Reset both domains from
    one source. Throughput: 1 beat per cycle on each side.
    """

    i: Any
    o: Any

    def __init__(
        self, width: int, depth: int, *, i_domain: str, o_domain: str, lossy: bool = False
    ) -> None:
        self._layout, self._depth, self._lossy = beat_layout(width), depth, lossy
        self._domains = i_domain, o_domain
        beats = stream.Signature(self._layout)
        super().__init__({"i": In(beats), "o": Out(beats)})

    def elaborate(self, platform: Any) -> Module:
        m, inner = Module(), Module()
        writer, reader = self._domains
        # A PHY's clock may stop during reset, so each side waits until the other has had its own.
        held = {name: Signal(name=f"{name}_held") for name in self._domains}
        for near, far in ((writer, reader), (reader, writer)):
            m.submodules += FFSynchronizer(ResetSignal(far), held[near], o_domain=near, init=1)
        ram: Any = Memory(shape=self._layout.size, depth=self._depth, init=[])
        m.submodules.ram = ram
        whole, read = (Signal(self._depth.bit_length(), name=name) for name in ("whole", "read"))
        freed = _sampled(inner, read, reader, writer)
        self._write(inner, ram.write_port(domain=writer), whole, freed, held[writer])
        available = _sampled(inner, whole, writer, reader)
        self._read(inner, ram.read_port(domain=reader), read, available)
        m.submodules.pointers = ResetInserter(held)(inner)
        return m

    def _write(self, m: Module, port: Any, whole: Signal, freed: Signal, held: Signal) -> None:
        sync, i = m.d[self._domains[0]], self.i
        written, full, dropping = Signal.like(whole), Signal(), Signal()
        m.d.comb += [
            full.eq(written == freed ^ self._depth),
            i.ready.eq(1 if self._lossy else ~full & ~held),
            port.addr.eq(written),
            port.data.eq(i.payload),
            port.en.eq(i.valid & i.ready & ~full & ~dropping),
        ]
        with m.If(port.en):
            sync += written.eq(written + 1)
            with m.If(i.payload.last):
                sync += whole.eq(written + 1)
        if self._lossy:
            with m.Elif(i.valid):
                sync += [written.eq(whole), dropping.eq(~i.payload.last)]

    def _read(self, m: Module, port: Any, read: Signal, available: Signal) -> None:
        sync, o = m.d[self._domains[1]], self.o
        # Block RAM is slow to answer, so a register follows it.
        fetched, beat = Signal(), Signal(self._layout.size, reset_less=True)
        m.d.comb += [port.addr.eq(read), port.en.eq(~o.valid | o.ready), o.payload.eq(beat)]
        with m.If(port.en):
            sync += [fetched.eq(read != available), o.valid.eq(fetched), beat.eq(port.data)]
            with m.If(read != available):
                sync += read.eq(read + 1)


def _sampled(m: Module, value: Value, source: str, sink: str) -> Signal:
    """A recent value, by handshake: a pointer that jumps by whole frames has no Gray code."""
    offer, copy = Signal(len(value)), Signal(len(value))
    offered, seen, taken, returned = Signal(), Signal(), Signal(), Signal()
    m.submodules += FFSynchronizer(offered, seen, o_domain=sink, reset_less=False)
    m.submodules += FFSynchronizer(taken, returned, o_domain=source, reset_less=False)
    with m.If(offered == returned):
        m.d[source] += [offer.eq(value), offered.eq(~offered)]
    with m.If(seen != taken):
        m.d[sink] += [copy.eq(offer), taken.eq(seen)]
    return copy
