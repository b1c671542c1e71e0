"""All that touches payload: a lane per plane, and the header logic that they share."""

from typing import Any

from amaranth.hdl import Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from mrc_driver.config import NicConfig
from mrc_rtl.datapath.buses import axi4_signature, axis_signature
from mrc_rtl.datapath.rx_checker import PARSED
from mrc_rtl.datapath.rx_decoder import ARRIVAL, PacketDecoder
from mrc_rtl.datapath.rx_lane import RxLane, used_bits
from mrc_rtl.datapath.rx_row_queue import RowLoader
from mrc_rtl.datapath.tx_headers import HeaderBuilder
from mrc_rtl.datapath.tx_lane import TxLane
from mrc_rtl.datapath.tx_rows import RowBuilder
from mrc_rtl.datapath.words import NARROW, registered
from mrc_rtl.descriptors import READ_FAULT, SLOW_LANE, DatapathSignature
from mrc_rtl.lib.block import assign, copy, repeated
from mrc_rtl.lib.streams import Merge, Stage


def header_width(config: NicConfig) -> int:
    """Above 400 Gb/s, the builder needs a plain packet's headers in one beat."""
    fast = config.planes * config.link_gbps > 400 and config.data_width >= 512
    return 1024 if fast else config.data_width


def lanes_are_far(config: NicConfig) -> bool:
    """Whether they may be on another die, so that every wide bus goes from register to register."""
    return config.planes > 1 and config.data_width >= 512


class Datapath(wiring.Component):  # type: ignore[type-arg]
    """Turn descriptors into frames and frames into descriptors, moving payload by DMA.

    Throughput: 1 beat per cycle in each direction of each lane. `core.tx` takes a cycle per
    header beat. `core.requests` and `core.responses` take 2 per packet, or on a narrow bus
    1 per row.
    """

    core: Any
    slow: Any
    axi: Any
    tx: Any
    rx: Any

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        width, planes = config.data_width, config.planes
        super().__init__(
            {
                "core": In(DatapathSignature(config)),
                "slow": In(SLOW_LANE).array(planes),
                "axi": Out(axi4_signature(width)).array(planes),
                "tx": Out(axis_signature(width)).array(planes),
                "rx": In(axis_signature(width)).array(planes),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        self._transmit(m, platform)
        self._receive(m, platform)
        return m

    def _transmit(self, m: Module, platform: Any) -> None:
        config, core = self._config, self.core
        width, headers, far = config.data_width, header_width(config), lanes_are_far(config)
        builder: Any = (
            RowBuilder(config.planes)
            if width == NARROW
            else HeaderBuilder(headers, width, config.planes)
        )
        m.submodules.builder = builder
        m.submodules.faults = faults = Merge(READ_FAULT, config.planes)
        m.d.comb += builder.settings.eq(core.settings)
        wiring.connect(m, wiring.flipped(core.tx), builder.i)
        # What the build leaves out is zero anyway, but each block may be synthesised alone.
        if not config.gather:
            m.d.comb += [segment.eq(0) for segment in list(builder.i.payload.segments)[1:]]
        if not config.srv6:
            m.d.comb += assign(builder.i.payload, encapsulation=0, outer_dest=0, srh_segment=0)
        wiring.connect(m, faults.o, wiring.flipped(core.read_fault))

        for plane in range(config.planes):
            lane = TxLane(width, config.tx_buffer, headers, far=far)
            m.submodules[f"tx_lane{plane}"] = repeated(platform, "tx_lane", lane)
            _join_axi(m, lane.axi, self.axi[plane])
            wiring.connect(m, lane.tx, wiring.flipped(self.tx[plane]))
            fault = faults.i[plane]
            _forward(m, lane.read_fault, fault, plane)
            m.d.comb += [
                fault.payload.source_qp.eq(lane.read_fault.payload.source_qp),
                fault.payload.psn.eq(lane.read_fault.payload.psn),
                lane.order.eq(builder.order),
                lane.piece_valid.eq(builder.piece_valid[plane]),
                lane.header_valid.eq(builder.header_valid[plane]),
                core.data_done[plane].eq(lane.data_done),
                core.control_done[plane].eq(lane.control_done),
                core.payload_read[plane].eq(lane.payload_read),
                self.slow[plane].sent.eq(lane.raw_done),
            ]

    def _receive(self, m: Module, platform: Any) -> None:
        config, core = self._config, self.core
        placed = Signal(config.planes)
        m.d.sync += placed.eq(0)
        with m.If(core.placement.valid):
            m.d.sync += placed.eq(1 << core.placement.payload.plane)
        placement = registered(m, core.placement.payload, "placement")

        lanes = [
            RxLane(
                config.data_width,
                config.rx_buffer,
                slow_path=config.slow_path,
                far=lanes_are_far(config),
            )
            for _ in range(config.planes)
        ]
        for plane, lane in enumerate(lanes):
            m.submodules[f"rx_lane{plane}"] = repeated(platform, "rx_lane", lane)
            _join_axi(m, lane.axi, self.axi[plane])
            wiring.connect(m, wiring.flipped(self.rx[plane]), lane.rx)
            slow = self.slow[plane]
            wiring.connect(m, lane.slow.received, wiring.flipped(slow.received))
            m.d.comb += [
                lane.settings.eq(core.settings),
                lane.mac.eq(core.macs[plane]),
                *copy(lane.slow, slow, ("open", "base", "consumed")),
                lane.destination.valid.eq(placed[plane]),
                lane.destination.payload.write.eq(placement.write),
                lane.destination.payload.address.eq(placement.address),
                core.verdict[plane].eq(lane.verdict),
                core.written[plane].eq(lane.written),
            ]

        for kind in ("requests", "responses"):
            decode = self._load_rows if config.data_width == NARROW else self._decode_fields
            decoder = decode(m, kind, [getattr(lane, kind) for lane in lanes])
            m.d.comb += decoder.ev_swap.eq(core.settings.ev_swap)
            wiring.connect(m, decoder.o, wiring.flipped(getattr(core, kind)))

    def _load_rows(self, m: Module, kind: str, sources: list[Any]) -> Any:
        loader = RowLoader(len(sources), responses=kind == "responses")
        m.submodules[f"load_{kind}"] = loader
        for source, sink in zip(sources, loader.i, strict=True):
            wiring.connect(m, source, sink)
        return loader

    def _decode_fields(self, m: Module, kind: str, sources: list[Any]) -> Any:
        m.submodules[f"merge_{kind}"] = merge = Merge(ARRIVAL, len(sources))
        m.submodules[f"decode_{kind}"] = decoder = PacketDecoder(responses=kind == "responses")
        for plane, source in enumerate(sources):
            if lanes_are_far(self._config):
                m.submodules[f"crossed_{kind}{plane}"] = stage = Stage(PARSED)
                wiring.connect(m, source, stage.i)
                source = stage.o
            _forward(m, source, merge.i[plane], plane)
            ends = merge.i[plane].payload.parsed, source.payload
            sink, given = (used_bits(end, response=kind == "responses") for end in ends)
            m.d.comb += sink.eq(given)
        wiring.connect(m, merge.o, decoder.i)
        return decoder


def _forward(m: Module, source: Any, sink: Any, plane: int) -> None:
    """Join the handshakes, and add the plane number, which a lane does not know."""
    m.d.comb += [
        sink.valid.eq(source.valid),
        source.ready.eq(sink.ready),
        sink.payload.plane.eq(plane),
    ]


def _join_axi(m: Module, half: Any, port: Any) -> None:
    """Connect the read or the write channels."""
    for name, member in half.signature.members.items():
        inner, outer = getattr(half, name), getattr(port, name)
        m.d.comb += outer.eq(inner) if member.flow == Out else inner.eq(outer)
