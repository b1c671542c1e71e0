"""The checks of a request that need none of its QP's changing state."""

from amaranth.hdl import Module, Mux, Signal

from mrc_driver.commands import Op
from mrc_driver.config import NicConfig
from mrc_rtl.descriptors import ENDPOINT_QP, Opcode, Trim
from mrc_rtl.host.contract import Table, context_of, mtu_bits, qp_exists
from mrc_rtl.host.regions import Regions
from mrc_rtl.lib.bits import any_by_part, named
from mrc_rtl.lib.block import Declared, Struct, assign, field
from mrc_rtl.lib.pipeline import Pipeline
from mrc_rtl.serial import larger

_ONLY = (Opcode.WRITE_ONLY, Opcode.WRITE_ONLY_IMM)
_LAST = (Opcode.WRITE_LAST, Opcode.WRITE_LAST_IMM)
_IMMEDIATE = (Opcode.WRITE_LAST_IMM, Opcode.WRITE_ONLY_IMM)


class Screened(Declared):
    exists = field()  # the QP number is one of this NIC's
    endpoint = field()  # 7.3: an endpoint request, which comes to QP 2
    probe = field()
    immediate = field()
    ends = field()  # its message
    only = field()  # and begins it
    headers_only = field()
    has_payload = field()
    asks = field()  # 7.5.2: for a SACK, by AckReq, a mark or being a resend
    weight = field(13)  # 7.5.2: towards the next SACK
    differs = field(4)  # the source is not the QP's peer, if any of these is set
    sized = field()  # 6.3.5: the payload suits the opcode and the MTU
    within = field()  # and is no longer than the DMA length
    agrees = field()  # 6.2.2.2: the DMA length can be that of the whole message


class Screening:
    """Runs while a request is offered and waits, so it costs no cycle.

    `context` is of the offered request. The rest is of the waiting one, from its second cycle.
    """

    def __init__(
        self,
        m: Module,
        config: NicConfig,
        bus: Struct,
        pipeline: Pipeline,
        offered: Struct,
        packet: Struct,
    ) -> None:
        context = named(m, context_of(offered.transport.dest_qp, config))
        self.context = Signal.like(context, name="request_context", reset_less=True)
        m.d.sync += self.context.eq(context)
        paths = Table(m, config, bus, Op.SET_PATH, "dest_ip", "ipv6", "log_mtu", "pd")
        path = paths.read_registered(context, enable=pipeline.advance)

        # 6.2.2.2, 6.3.5: the key and the bounds are checked for each packet.
        regions, early = Regions(m, config, bus, "remote_write"), offered.transport.ext.write
        region = regions.table.read_registered(regions.row(early.r_key), enable=pipeline.advance)
        last = Signal(65, name="last_address", reset_less=True)
        with m.If(pipeline.advance):
            m.d.sync += last.eq(early.va + named(m, offered.payload_length - 1, 13))
        bth, length, write = packet.transport, packet.payload_length, packet.transport.ext.write
        allowed, self.bus_address = regions.check(region, write.r_key, path.pd, write.va, last)

        self.x = x = Screened("screened", config)
        # An empty write touches no memory, and so needs no key.
        self.allowed = named(m, allowed | ~x.has_payload)
        size = named(m, mtu_bits(path.log_mtu), 3)
        mtu, below = named(m, 256 << size, 13), named(m, ~(-256 << size), 12)
        only, is_last = (named(m, bth.opcode.matches(*codes)) for codes in (_ONLY, _LAST))
        full = bth.opcode.matches(Opcode.WRITE_FIRST, Opcode.WRITE_MIDDLE)
        exact, short = named(m, length == mtu), named(m, ~(length & ~below[:]).any() & ~length[12])
        remainder = is_last & ((write.dma_length ^ length) & below).any()
        long = named(m, write.dma_length[13:].any())
        m.d.sync += assign(
            x,
            exists=qp_exists(bth.dest_qp, config),
            endpoint=(bth.opcode == Opcode.ENDPOINT_REQUEST) & (bth.dest_qp == ENDPOINT_QP),
            probe=bth.opcode == Opcode.PROBE,
            immediate=bth.opcode.matches(*_IMMEDIATE),
            ends=only | is_last,
            only=only,
            headers_only=packet.trim != Trim.NONE,
            has_payload=length != 0,
            asks=bth.ack_req | bth.rtx | packet.ce,
            weight=larger(length, 1024),
            differs=any_by_part(packet.source_ip ^ path.dest_ip, 4) | (packet.ipv6 ^ path.ipv6),
            sized=full & exact | (only | is_last & (length != 0)) & (exact | short),
            within=long | (write.dma_length[:13] >= length),
            agrees=Mux(
                only,
                ~long & (write.dma_length[:13] == length),
                (long | (write.dma_length[:13] > mtu)) & ~remainder,
            ),
        )
