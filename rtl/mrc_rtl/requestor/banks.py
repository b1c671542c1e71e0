"""The requestor as a whole: its banks, and what they share."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value, ValueLike, signed
from amaranth.lib import wiring

from mrc_driver.config import NicConfig
from mrc_rtl.descriptors import Opcode
from mrc_rtl.host.contract import context_of, low, qp_exists
from mrc_rtl.lib.bits import named, round_robin, select, tree
from mrc_rtl.lib.block import Block, Struct, assign, copy, repeated, view
from mrc_rtl.lib.streams import Fifo
from mrc_rtl.requestor.cutter import ORDER, Cutter
from mrc_rtl.requestor.engine import PAUSE, Engine
from mrc_rtl.requestor.intake import CHECKED, UNDER_WAY, Intake
from mrc_rtl.requestor.ports import REPLY, requestor_signature
from mrc_rtl.requestor.sending import TAIL_PROBE
from mrc_rtl.requestor.state import CHECKED_DEPTH

_REPLY_CYCLES = 40  # that a bank takes for a SACK, an ACK and the completions that follow
_REPLIES_AT_ONCE = 16


class Requestor(Block):
    """Each bank is an engine with its own QPs and pools; a QP's bank is its context's low bits.

    Banks run their events side by side but commit them in turn. So the rest of the NIC sees
    one engine, and packets, ring reads and the trace all keep one order.
    """

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(requestor_signature(config))

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config = self._config
        self._banks = banks = [Engine(config) for _ in range(config.bank_count)]
        for n, bank in enumerate(banks):
            m.submodules[f"bank{n}"] = repeated(platform, "bank", bank)
            shared = ("bus", "settings", "now", "ports", "lanes", "ring_room", "feedback_room")
            m.d.comb += [bank.number.eq(n), *copy(bank, self, shared)]
            wiring.connect(m, bank.post, wiring.flipped(self.posts[n]))
        m.submodules.intake = intake = Intake(config)
        m.submodules.orders = orders = Fifo(ORDER, 4, quick=True)
        m.submodules.cutter = cutter = Cutter(config)
        wiring.connect(m, wiring.flipped(self.fetched), intake.i)
        wiring.connect(m, intake.store, cutter.store)
        wiring.connect(m, orders.o, cutter.i)
        wiring.connect(m, cutter.o, wiring.flipped(self.outgoing))
        m.d.comb += [intake.bus.eq(self.bus), cutter.translated.eq(intake.translated)]
        m.d.comb += cutter.next_slot.eq(intake.slot.payload)
        for bank, numbers in zip(banks, cutter.numbers, strict=True):
            wiring.connect(m, bank.numbers, numbers)

        contended = Signal()
        m.d.sync += contended.eq(Cat(bank.contends for bank in banks).any())
        m.d.comb += [bank.contended.eq(contended) for bank in banks]
        self._deal_inputs(m)
        room, waiting = self._deal_work(m, intake)
        m.d.comb += intake.room.eq(room & ~cutter.needed)
        # While an order waits, no slot is freed: its message must still be there to be cut.
        holder = self._take_turns(m, stalled=orders.o.valid & ~orders.o.ready)
        outputs = {"order": orders.i, "trace": self.trace}
        outputs |= {name: getattr(self, name) for name in ("ring_read", "feedback", "error")}
        for name, sink in outputs.items():
            sources = [getattr(bank, name) for bank in banks]
            m.d.comb += sink.valid.eq(Cat(source.valid for source in sources).any())
            payload = select(holder, [source.payload for source in sources])
            m.d.comb += Value.cast(sink.payload).eq(payload)

        order, counts = orders.i.payload, [Value.cast(bank.counts) for bank in banks]
        m.d.sync += [
            *assign(self.queued, plane=order.plane, payload_length=order.length),
            self.queued.data.eq(orders.i.valid & ~order.probe),
            self.queued.control.eq(orders.i.valid & order.probe),
            self.counts.eq(tree(lambda a, b: a | b, counts)),
            self.command_done.eq(Cat(bank.command_done for bank in banks).any()),
        ]
        parts = (*banks, intake, cutter)
        m.d.comb += self.idle.eq(
            Cat(part.idle for part in parts).all() & (orders.level == 0) & ~waiting
        )
        asked = orders.i.valid & (order.ack_req | order.probe)
        if len(banks) > 1:
            # Counted with the others, several banks' path probes would leave data no share.
            path_probe = named(m, orders.i.valid & order.probe & ((order.psn & TAIL_PROBE) == 0))
            self._pace_probes(m, path_probe)
            asked &= ~path_probe
        self._pace_replies(m, asked)
        self._share_reverse(m)
        return m

    def _pace_replies(self, m: Module, asked: Value) -> None:
        """Replies take longer than the packets that ask for them, and a lane drops what it cannot
        queue. So sending pauses while too many were asked for, and short messages bunch up."""
        owed = Signal(range(4 * _REPLIES_AT_ONCE * _REPLY_CYCLES), name="reply_cycles_owed")
        step = Signal(signed(8))
        affordable = Signal()
        m.d.sync += step.eq(Mux(asked, _REPLY_CYCLES, Mux(owed > 1, -1, 0)))
        m.d.sync += owed.eq(owed + step)
        m.d.sync += affordable.eq((owed < _REPLIES_AT_ONCE * _REPLY_CYCLES) & self.feedback_room)
        m.d.comb += [bank.may_send.eq(affordable) for bank in self._banks]

    def _pace_probes(self, m: Module, sent: Value) -> None:
        """All banks together probe no more often than one would."""
        owed = Signal(range(4 * len(self._banks) * PAUSE), name="probe_cycles_owed")
        may_probe = Signal()
        m.d.sync += owed.eq(owed + Mux(sent, PAUSE, Mux(owed != 0, -1, 0)))
        m.d.sync += may_probe.eq(owed < PAUSE // 2)
        m.d.comb += [bank.may_probe.eq(may_probe) for bank in self._banks]

    def _take_turns(self, m: Module, stalled: Value) -> Signal:
        """The turn stays where it is until another bank wants it, so one busy bank never waits."""
        count = len(self._banks)
        holder = Signal(count, init=1)
        turn = Signal(count)
        others = named(m, Cat(bank.finished for bank in self._banks) & ~turn)
        following = named(m, Mux(others.any(), round_robin(m, others, holder), holder))
        m.d.sync += turn.eq(Mux(stalled, 0, following))
        with m.If(~stalled):
            m.d.sync += holder.eq(following)
        m.d.comb += [bank.turn.eq(turn[n]) for n, bank in enumerate(self._banks)]
        return holder

    def _deal(
        self, m: Module, source: Struct, context: Value, sinks: list[Struct], payload: ValueLike
    ) -> None:
        bank = named(m, low(context, len(sinks)))
        for n, sink in enumerate(sinks):
            m.d.comb += [
                sink.valid.eq(source.valid & (bank == n)),
                Value.cast(sink.payload).eq(payload),
            ]
        m.d.comb += source.ready.eq(
            Cat(sink.ready & (bank == n) for n, sink in enumerate(sinks)).any()
        )

    def _deal_inputs(self, m: Module) -> None:
        contexts = {
            "command": self.bus.index,
            "doorbell": self.doorbell.payload.queue,
            "window": self.window.payload.context,
            "note": self.note.payload.context,
            "read_fault": context_of(self.read_fault.payload.source_qp, self._config),
        }
        for name, context in contexts.items():
            source, sinks = getattr(self, name), [getattr(bank, name) for bank in self._banks]
            self._deal(m, source, context, sinks, source.payload)

        bth, reply = self.response.payload.transport, view(REPLY, "reply")
        sack, nack = bth.ext.sack, bth.ext.nack
        is_sack, is_nack = bth.opcode == Opcode.SACK, bth.opcode == Opcode.NACK
        cause = Mux(is_sack, sack.cack_psn + sack.ack_psn_offset, nack.nack_psn)
        m.d.comb += assign(
            reply,
            packet=self.response.payload,
            context=context_of(bth.dest_qp, self._config),
            exists=qp_exists(bth.dest_qp, self._config),
            is_sack=is_sack,
            is_nack=is_nack,
            is_endpoint=bth.opcode == Opcode.ENDPOINT_RESPONSE,
            psn=Mux(is_sack, sack.cack_psn, Mux(is_nack, nack.nack_psn, bth.psn)),
            cause=cause,
        )
        sinks = [bank.response for bank in self._banks]
        if len(sinks) > 1:  # so that a bank in a long event does not hold up the others' replies
            for n, bank in enumerate(self._banks):
                m.submodules[f"replies{n}"] = queue = Fifo(REPLY, _REPLIES_AT_ONCE)
                wiring.connect(m, queue.o, bank.response)
                sinks[n] = queue.i
        else:  # the sum would reach far into the bank, which loads it only after the offer's cycle
            held_cause = Signal(24, reset_less=True)
            m.d.sync += held_cause.eq(cause)
            m.d.comb += reply.cause.eq(held_cause)
        self._deal(m, self.response, reply.context, sinks, reply)

    def _deal_work(self, m: Module, intake: Intake) -> tuple[Value, Value]:
        """Returns whether the next request's bank has room for it, and whether any waits here."""
        banks, checked = self._banks, intake.o
        bank = named(m, low(self.fetched.payload.context, len(banks)))
        slots = Cat(each.slot.payload for each in banks)
        slot = slots.word_select(bank, len(banks[0].slot.payload))
        m.d.comb += intake.slot.payload.eq(Cat(slot, bank))
        m.d.comb += [
            each.slot.ready.eq(intake.slot.ready & (bank == n)) for n, each in enumerate(banks)
        ]
        if len(banks) == 1:
            wiring.connect(m, checked, banks[0].checked)
            return intake.idle, Value.cast(0)
        # So that a bank in a long event does not hold up the others' work.
        queues = [Fifo(CHECKED, CHECKED_DEPTH, quick=True) for _ in banks]
        room = Signal(len(banks), name="checked_room")
        for n, (queue, each) in enumerate(zip(queues, banks, strict=True)):
            m.submodules[f"checked{n}"] = queue
            wiring.connect(m, queue.o, each.checked)
            m.d.sync += room[n].eq(queue.level < CHECKED_DEPTH - UNDER_WAY)
        self._deal(m, checked, checked.payload.context, [q.i for q in queues], checked.payload)
        return room.bit_select(bank, 1), Cat(queue.level for queue in queues).any()

    def _share_reverse(self, m: Module) -> None:
        ours, theirs = self.reverse, [bank.reverse for bank in self._banks]
        asked = Signal(len(theirs))
        m.d.sync += asked.eq(1 << low(ours.context, len(theirs)))
        m.d.comb += [copy(port, ours, ("context", "row")) for port in theirs]
        m.d.comb += ours.bad.eq(select(asked, [port.bad for port in theirs]))
        m.d.comb += ours.changing.eq(Cat(port.changing for port in theirs).any())
