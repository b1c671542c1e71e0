"""The checks of a request that need none of its QP's changing state."""

from typing import Any

from amaranth.hdl import Module, Mux, Signal
from amaranth.lib import data
from amaranth.lib.wiring import In, Out

from mrc_driver.commands import Op
from mrc_driver.config import NicConfig
from mrc_rtl.descriptors import ENDPOINT_QP, RX_PACKET, Opcode, Trim
from mrc_rtl.host.contract import COMMAND_BUS, Table, context_of, mtu_bits, qp_exists
from mrc_rtl.host.regions import RegionCheck
from mrc_rtl.lib.block import Block, Fields, assign, copy
from mrc_rtl.serial import larger

_ONLY = (Opcode.WRITE_ONLY, Opcode.WRITE_ONLY_IMM)
_LAST = (Opcode.WRITE_LAST, Opcode.WRITE_LAST_IMM)
_IMMEDIATE = (Opcode.WRITE_LAST_IMM, Opcode.WRITE_ONLY_IMM)

_OF_PACKET = {
    **dict.fromkeys(("exists", "endpoint", "probe", "immediate", "ends", "only"), 1),
    "headers_only": 1,
    "has_payload": 1,
    "asks": 1,  # for a SACK
    "previous_psn": 24,
    "weight": 13,  # towards the next SACK
    "nominal_size": 17,
}
SCREENED = data.StructLayout(
    {
        **_OF_PACKET,
        "from_peer": 1,
        "sized": 1,  # the payload suits the opcode and the MTU, and is within the DMA length
        "agrees": 1,  # with the DMA length
        "allowed": 1,
        "bus_address": 64,
    }
)


class Screening(Block):
    """Runs while the responder chooses the request and reads its QP, so it costs no cycle.

    Latency: 1 cycle to `context` and 2 to `result`. `packet` must hold meanwhile.
    """

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(
            {
                "bus": In(COMMAND_BUS),
                "packet": In(RX_PACKET),
                "context": Out(range(config.qps)),
                "result": Out(SCREENED),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config, packet, bth = self._config, self.packet, self.packet.transport
        length, write = packet.payload_length, bth.ext.write
        context = context_of(bth.dest_qp, config)
        fields = ("dest_ip", "ipv6", "log_mtu", "pd")
        path = Table(m, config, self.bus, Op.SET_PATH, *fields).read(context)
        m.submodules.regions = regions = RegionCheck(config, remote=True)
        m.d.comb += assign(regions, bus=self.bus, key=write.r_key, pd=path.pd)
        m.d.comb += assign(regions, address=write.va, length=length)

        flags = dict.fromkeys(("last", "full", "whole", "within"), 1)
        x = Fields("seen", {**_OF_PACKET, **flags, "mtu": 13, "below": 12})
        differs = Signal(4, reset_less=True)
        m.d.sync += self.context.eq(context)
        m.d.sync += assign(
            x,
            exists=qp_exists(bth.dest_qp, config),
            endpoint=(bth.opcode == Opcode.ENDPOINT_REQUEST) & (bth.dest_qp == ENDPOINT_QP),
            probe=bth.opcode == Opcode.PROBE,
            immediate=bth.opcode.matches(*_IMMEDIATE),
            ends=bth.opcode.matches(*_ONLY, *_LAST),
            only=bth.opcode.matches(*_ONLY),
            last=bth.opcode.matches(*_LAST),
            full=bth.opcode.matches(Opcode.WRITE_FIRST, Opcode.WRITE_MIDDLE),
            headers_only=packet.trim != Trim.NONE,
            has_payload=length != 0,
            asks=bth.ack_req | bth.rtx | packet.ce,
            previous_psn=bth.psn - 1,
            weight=larger(length, 1024),
            nominal_size=packet.udp_length + 40,
            whole=write.dma_length == length,
            within=write.dma_length[13:].any() | (write.dma_length[:13] >= length),
            mtu=256 << mtu_bits(path.log_mtu),
            below=~(-256 << mtu_bits(path.log_mtu)),
        )
        mismatch = packet.source_ip ^ path.dest_ip
        m.d.sync += [differs[n].eq(mismatch.word_select(n, 32).any()) for n in range(4)]
        with m.If(packet.ipv6 != path.ipv6):
            m.d.sync += differs[0].eq(1)

        remainder = x.last & ((write.dma_length ^ length) & x.below).any()
        short_allowed = x.only | x.last & x.has_payload
        m.d.comb += copy(self.result, x, _OF_PACKET)
        m.d.comb += assign(
            self.result,
            from_peer=~differs.any(),
            sized=x.within & (x.full & (length == x.mtu) | short_allowed & (length <= x.mtu)),
            agrees=Mux(x.only, x.whole, (write.dma_length > x.mtu) & ~remainder),
            allowed=regions.allowed | ~x.has_payload,
            bus_address=regions.bus_address,
        )
        return m
