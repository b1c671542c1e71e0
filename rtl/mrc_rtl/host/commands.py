"""Runs the host's commands, one at a time."""

from typing import Any

from amaranth.hdl import Module, Signal
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out

from mrc_driver import registers, trace
from mrc_driver.commands import Op, index_limit
from mrc_driver.config import NicConfig
from mrc_rtl.host.contract import COMMAND_BUS, pulse, struct
from mrc_rtl.lib.block import Block, assign

_FOR_REQUESTOR = (Op.START_REQUESTOR, Op.FAIL_QP, Op.RESET_QP)
_FOR_RESPONDER = (Op.SET_MR, Op.START_RESPONDER, Op.FAIL_QP, Op.RESET_QP, Op.SEND_ENDPOINT)


class Commands(Block):
    """A table changes only while the engines pause, so no event sees half of a change.

    The pause is a few cycles longer than the longest event under way. A command that changes a
    QP's state then runs as an event of each engine concerned.
    """

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(
            {
                "command": In(stream.Signature(struct(registers.COMMAND_WORD))),
                "mailbox": In(registers.MAILBOX.bits),
                "bus": Out(COMMAND_BUS),
                "paused": In(1),  # every reader of a table is idle
                "requestor": Out(stream.Signature(0)),
                "responder": Out(stream.Signature(0)),
                "requestor_done": In(1),
                "responder_done": In(1),
                "quiet": In(1),  # no message is on its way between the engines
                "revoked": Out(1),  # a command has ended after which memory may be unmapped
                "trace": Out(pulse(struct(trace.COMMAND))),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config, bus, word = self._config, self.bus, self.command.payload
        op_bit = Signal.like(bus.op)
        writes = Signal.like(bus.write)
        hold = Signal(init=1)
        write = Signal()
        paused = Signal(3)
        m.d.comb += assign(bus, op=op_bit, index=word.index, argument=self.mailbox)
        m.d.comb += assign(bus, hold=hold, write=writes)
        m.d.comb += [
            self.trace.valid.eq(write),
            *assign(self.trace.payload, op=word.op, index=word.index),
        ]
        m.d.sync += [write.eq(0), writes.eq(0), paused.eq(paused << 1 | self.paused & hold)]

        m.d.sync += op_bit.eq(1 << word.op[: max(Op).bit_length()])

        running = Signal(2)
        engines = (
            (self.requestor, self.requestor_done, _FOR_REQUESTOR),
            (self.responder, self.responder_done, _FOR_RESPONDER),
        )
        for n, (port, done, ops) in enumerate(engines):
            with m.If(write & word.op.matches(*ops)):
                m.d.sync += [port.valid.eq(1), running[n].eq(1)]
            with m.If(port.ready):
                m.d.sync += port.valid.eq(0)
            with m.If(done):
                m.d.sync += running[n].eq(0)

        known = Signal(len(Op))
        for n, op in enumerate(Op):
            if limit := index_limit(config, op):
                beyond = word.index[(limit - 1).bit_length() :]
                m.d.sync += known[n].eq((word.op == op) & ~beyond.any())

        longest_wipe = max(config.qps, config.mrs, config.cqs)
        wiped = Signal(range(longest_wipe + 1))
        with m.FSM():
            with m.State("WIPE"):
                m.d.sync += wiped.eq(wiped + 1)
                with m.If(wiped == longest_wipe):
                    m.d.sync += hold.eq(0)
                    m.next = "IDLE"
            with m.State("IDLE"), m.If(self.command.valid):
                m.next = "CHECK"
            with m.State("CHECK"):
                m.next = "END"
                with m.If(known.any()):
                    m.d.sync += [hold.eq(1), paused.eq(0)]
                    m.next = "PAUSE"
            with m.State("PAUSE"), m.If(paused.all()):
                m.d.sync += [write.eq(1), writes.eq(op_bit)]
                m.next = "WRITE"
            with m.State("WRITE"):
                m.d.sync += hold.eq(0)
                m.next = "RUN"
            with m.State("RUN"), m.If(~running.any()):
                m.next = "SETTLE"
            # An error of a QP's last life must not reach its next.
            with m.State("SETTLE"), m.If(self.quiet):
                m.d.comb += self.revoked.eq(op_bit[Op.SET_MR] | op_bit[Op.RESET_QP])
                m.next = "END"
            with m.State("END"):
                m.d.comb += self.command.ready.eq(1)
                m.next = "IDLE"
        return m
