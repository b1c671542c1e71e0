"""Turns (work request, PSN) into a packet's headers and the places of its payload."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, ShapeLike, Signal, Value, signed
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from mrc_driver.config import MAX_SGES, NicConfig
from mrc_rtl.descriptors import ECN_CAPABLE, Opcode
from mrc_rtl.host.contract import low
from mrc_rtl.lib.block import Block, Struct, assign, copy, held, view
from mrc_rtl.requestor.messages import MESSAGE, NUMBERED, TRANSLATED, Messages
from mrc_rtl.router import OUTGOING
from mrc_rtl.serial import at_least_zero

ORDER = data.StructLayout(
    {
        "context": 14,
        "profile": 12,
        "slot": 14,
        "psn": 24,  # or the probe_id
        "length": 13,
        "probe": 1,
        "ev": 8,
        "plane": 3,
        "dscp": 6,
        "log_mtu": 3,
        "ack_req": 1,
        "rtx": 1,
        "tx_timestamp": 16,
    }
)


class Cutter(Block):
    """Holds the messages, so that a resend needs only its slot and PSN.

    Latency: 5 cycles. Throughput: 1 per 2 cycles, so that `o.ready` reaches no further.
    """

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(
            {
                "store": In(stream.Signature(MESSAGE, always_ready=True)),
                "next_slot": In(range(config.wqes)),
                "needed": Out(1),  # that slot is free, but a packet from it is still being cut
                "translated": In(TRANSLATED),
                "numbers": In(stream.Signature(NUMBERED, always_ready=True)).array(
                    config.bank_count
                ),
                "i": In(stream.Signature(ORDER)),
                "o": Out(stream.Signature(OUTGOING)),
                "idle": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        advance = self.i.ready
        valid = Signal(4)
        m.d.comb += advance.eq(~self.o.valid)
        m.d.comb += self.idle.eq(~valid.any() & ~self.o.valid)
        orders = [view(ORDER, f"order{n}") for n in range(4)]
        slots = [low(order.slot, self._config.wqes) for order in (self.i.payload, *orders)]
        message = Messages(m, self._config, self, slots, advance)
        m.d.comb += self.needed.eq((valid & Cat(s == self.next_slot for s in slots[1:])).any())

        # The suffixes are the stages. Per segment, `ahead` is from the packet's first byte to the
        # segment's end, `within` is that within one MTU, and `skipped` is from the segment's start.
        def per_segment(name: str, shape: ShapeLike) -> list[Signal]:
            return [Signal(shape, name=f"{name}_{n}", reset_less=True) for n in range(MAX_SGES)]

        offset1, offset2 = (Signal(31, name=f"offset{n}", reset_less=True) for n in (1, 2))
        ahead2, mtu2 = per_segment("ahead2", signed(33)), Signal(13, name="mtu2", reset_less=True)
        within3, skipped3 = per_segment("within3", 13), per_segment("skipped3", 31)
        later3, last3 = Signal(name="later3"), Signal(name="last3")
        out = held(m, self.o.payload, "out")
        with m.If(self.o.ready):
            m.d.sync += self.o.valid.eq(0)
        with m.If(advance):
            m.d.sync += Cat(valid, self.o.valid).eq(Cat(self.i.valid, valid))
            m.d.sync += [
                new.eq(old) for new, old in zip(orders, [self.i.payload, *orders], strict=False)
            ]
            # 6.2.2.2: each packet but the last carries one MTU.
            index = (orders[0].psn - message.first_psn)[:23]
            m.d.sync += offset1.eq(index << 8 << orders[0].log_mtu)
            m.d.sync += [offset2.eq(offset1), mtu2.eq(256 << orders[1].log_mtu)]
            m.d.sync += [later3.eq(offset2 != 0), last3.eq(ahead2[-1] <= mtu2)]
            for n, ahead in enumerate(ahead2):
                m.d.sync += ahead.eq(message.ends[n] - offset1)
                m.d.sync += within3[n].eq(Mux(ahead > mtu2, mtu2, at_least_zero(ahead)))
                skipped = Mux(ahead2[n - 1][-1], -ahead2[n - 1], 0) if n else offset2
                m.d.sync += skipped3[n].eq(skipped)
            final = Mux(later3, Opcode.WRITE_LAST, Opcode.WRITE_ONLY) + message.repeated.immediate
            opcode = Mux(last3, final, Mux(later3, Opcode.WRITE_MIDDLE, Opcode.WRITE_FIRST))
            self._assemble(m, out, orders[3], message, opcode, within3, skipped3)
        return m

    @staticmethod
    def _assemble(
        m: Module,
        out: Struct,
        order: Struct,
        message: Messages,
        opcode: Value,
        within: list[Signal],
        skipped: list[Signal],
    ) -> None:
        packet, bth = out.packet, out.packet.transport
        m.d.sync += out.eq(0)
        m.d.sync += copy(out, order, ("context", "profile", "ev"))
        m.d.sync += assign(out, has_qp=1, has_ev=1)
        m.d.sync += [*copy(packet, order, ("plane", "dscp")), packet.ecn.eq(ECN_CAPABLE)]
        m.d.sync += copy(bth, order, ("psn", "ack_req", "rtx", "tx_timestamp"))
        m.d.sync += assign(bth, opcode=opcode, ts=1)
        # 6.2.2.2: each has its own address, and the whole message's key and length.
        m.d.sync += copy(bth.ext.write, message.repeated, ("r_key", "immdt", "dma_length"))
        m.d.sync += copy(bth.ext.write, message.sequence, ("msn", "rqmsn"))
        m.d.sync += bth.ext.write.va.eq(message.va + skipped[0])
        m.d.sync += packet.payload_length.eq(within[-1])
        for n, segment in enumerate(packet.segments):
            length = within[n] - within[n - 1] if n else within[n]
            m.d.sync += assign(segment, address=message.addresses[n] + skipped[n], length=length)
        with m.If(order.probe):
            m.d.sync += assign(bth, opcode=Opcode.PROBE, psn=0)
            m.d.sync += [bth.ext.probe.probe_id.eq(order.psn), packet.payload_length.eq(0)]
