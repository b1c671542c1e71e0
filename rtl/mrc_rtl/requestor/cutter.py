"""Turns (work request, PSN) into a packet's headers and the places of its payload."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value, signed
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from mrc_driver.config import MAX_SGES, NicConfig
from mrc_rtl.descriptors import ECN_CAPABLE, Opcode
from mrc_rtl.lib.block import Block, Struct, assign, copy, view
from mrc_rtl.lib.ram import Ram
from mrc_rtl.router import OUTGOING
from mrc_rtl.serial import at_least_zero

MESSAGE = data.StructLayout(
    {
        "va": 64,
        "r_key": 32,
        "immdt": 32,
        "immediate": 1,
        # Of each segment in the message; the last is its length.
        "ends": data.ArrayLayout(32, MAX_SGES),
    }
)
TRANSLATED = data.StructLayout({"segments": MAX_SGES, "slot": 14, "address": 64})
"""A message's source address on the bus, for those of its segments whose bit is set."""
_NUMBERS = data.StructLayout({"msn": 16, "rqmsn": 16, "first_psn": 24})
NUMBERED = data.StructLayout({**_NUMBERS.members, "slot": 14})
"""A message's place in its QP."""
_WHOLE = data.StructLayout(
    {**MESSAGE.members, **_NUMBERS.members, "addresses": data.ArrayLayout(64, MAX_SGES)}
)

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
                "store_slot": In(range(config.wqes)),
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
        stored = self._look_up(m, orders[0].slot)
        second, third, fourth = (view(_WHOLE, f"message{n}") for n in (1, 2, 3))
        offset = Signal(31, reset_less=True)
        later = Signal(2, reset_less=True)
        # Per segment: from the packet's first byte to the segment's end, and then within one MTU.
        ahead = [Signal(signed(33), name=f"ahead{n}", reset_less=True) for n in range(MAX_SGES)]
        within = [Signal(13, name=f"within{n}", reset_less=True) for n in range(MAX_SGES)]
        skipped = [Signal(31, name=f"skipped{n}", reset_less=True) for n in range(MAX_SGES)]
        mtu = Signal(13, reset_less=True)
        last = Signal()
        out = view(OUTGOING, "out")
        m.d.comb += self.o.payload.eq(out)
        with m.If(self.o.ready):
            m.d.sync += self.o.valid.eq(0)
        with m.If(advance):
            m.d.sync += Cat(valid, self.o.valid).eq(Cat(self.i.valid, valid))
            m.d.sync += [
                new.eq(old) for new, old in zip(orders, [self.i.payload, *orders], strict=False)
            ]
            m.d.sync += [second.eq(stored), third.eq(second), fourth.eq(third)]
            m.d.sync += offset.eq((orders[0].psn - stored.first_psn)[:23] << 8 << orders[0].log_mtu)

            m.d.sync += [third.va.eq(second.va + offset), mtu.eq(256 << orders[1].log_mtu)]
            m.d.sync += later.eq(Cat(offset != 0, later[0]))
            for n in range(MAX_SGES):
                m.d.sync += ahead[n].eq(second.ends[n] - offset)
                m.d.sync += skipped[n].eq(
                    at_least_zero(offset - second.ends[n - 1]) if n else offset
                )

                m.d.sync += within[n].eq(Mux(ahead[n] > mtu, mtu, at_least_zero(ahead[n])))
                m.d.sync += fourth.addresses[n].eq(third.addresses[n] + skipped[n])
            m.d.sync += last.eq(ahead[-1] <= mtu)

            self._assemble(m, out, orders[3], fourth, within, later[1], last)
        return m

    def _look_up(self, m: Module, earlier_slot: Value) -> Struct:
        """The message of the order that was taken last, whose slot is `earlier_slot`."""
        config, slot, translated = self._config, self.i.payload.slot, self.translated

        def read(ram: Ram) -> Value:
            return Value.cast(ram.read(slot, enable=self.i.ready, old_row=False))

        messages = Ram(m, "messages", MESSAGE, config.wqes)
        with m.If(self.store.valid):
            messages.write(self.store_slot, self.store.payload)
        addresses = [Ram(m, f"addresses{n}", 64, config.wqes) for n in range(MAX_SGES)]
        for ours, ram in zip(translated.segments, addresses, strict=True):
            with m.If(ours):
                ram.write(translated.slot, translated.address)
        # One RAM per bank, since banks append their requests side by side.
        share = config.per_bank.wqes
        numbers = [Ram(m, f"numbers{n}", _NUMBERS, share) for n in range(config.bank_count)]
        for port, ram in zip(self.numbers, numbers, strict=True):
            with m.If(port.valid):
                ram.write(port.payload.slot, port.payload)
        bank = earlier_slot[(share - 1).bit_length() : (config.wqes - 1).bit_length()]
        numbered = Cat(map(read, numbers)).word_select(bank, _NUMBERS.size)
        return _WHOLE(Cat(read(messages), numbered, *map(read, addresses)))

    @staticmethod
    def _assemble(
        m: Module,
        out: Struct,
        order: Struct,
        message: Struct,
        within: list[Signal],
        later: Value,
        last: Value,
    ) -> None:
        packet, bth = out.packet, out.packet.transport
        final = Mux(later, Opcode.WRITE_LAST, Opcode.WRITE_ONLY) + message.immediate
        m.d.sync += out.eq(0)
        m.d.sync += [
            *copy(out, order, ("context", "profile", "ev")),
            *assign(out, has_qp=1, has_ev=1),
        ]
        m.d.sync += [
            *copy(packet, order, ("plane", "dscp")),
            packet.ecn.eq(ECN_CAPABLE),
            bth.ts.eq(1),
        ]
        m.d.sync += copy(bth, order, ("psn", "ack_req", "rtx", "tx_timestamp"))
        m.d.sync += bth.opcode.eq(
            Mux(last, final, Mux(later, Opcode.WRITE_MIDDLE, Opcode.WRITE_FIRST))
        )
        m.d.sync += copy(bth.ext.write, message, ("va", "r_key", "immdt", "msn", "rqmsn"))
        m.d.sync += [
            bth.ext.write.dma_length.eq(message.ends[MAX_SGES - 1]),
            packet.payload_length.eq(within[-1]),
        ]
        for n, segment in enumerate(packet.segments):
            length = within[n] - within[n - 1] if n else within[n]
            m.d.sync += assign(segment, address=message.addresses[n], length=length)
        with m.If(order.probe):
            m.d.sync += assign(bth, opcode=Opcode.PROBE, psn=0)
            m.d.sync += [bth.ext.probe.probe_id.eq(order.psn), packet.payload_length.eq(0)]
