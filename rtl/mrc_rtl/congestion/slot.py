"""The interface that a congestion-control algorithm fills."""

from collections.abc import Mapping
from typing import Any, ClassVar

from amaranth.hdl import Module, Signal, unsigned
from amaranth.lib import data, enum, stream, wiring
from amaranth.lib.wiring import In, Out

from mrc_driver.commands import Op
from mrc_driver.config import NicConfig
from mrc_rtl.host.contract import COMMAND_BUS, Table, low
from mrc_rtl.lib.block import Block, assign, view
from mrc_rtl.lib.sequencer import Sequencer, Source
from mrc_rtl.lib.streams import Fifo


class Cause(enum.IntEnum, shape=unsigned(2)):
    START = 0
    SACK = 1
    NACK = 2
    TIMER = 3


FEEDBACK = data.StructLayout(
    {
        "context": 14,
        "profile": 12,
        "cause": 2,
        "now": 32,  # ticks of 128 ns
        "inflight": 24,  # nominal bytes, after `acked` and a NACKed packet have left it
        "acked": 24,
        "lost": 24,  # the NACKed packet, or all that this SACK or timer showed to be lost
        "rtt": 16,
        "rtt_valid": 1,
        "ecn": 1,
        "trimmed": 1,
        "penalty": 7,
        "restore": 1,
        "short": 1,  # the RTT may be of a packet well under the MTU, which crosses switches faster
    }
)
WINDOW = data.StructLayout({"context": 14, "cwnd": 24})


class CongestionControl(Block):
    """An engine of its own, so that an algorithm may take many cycles and hold up no packet.

    A subclass lists its per-QP registers in STATE, which are zero at a QP's start, and defines
    its steps in `define_steps`: the first is "ENTER", and the last goes on to "DONE".
    """

    STATE: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, config: NicConfig) -> None:
        self._config = config
        super().__init__(
            {
                "bus": In(COMMAND_BUS),
                "feedback": In(stream.Signature(FEEDBACK)),
                "room": Out(1),  # for the feedback of every event under way
                "window": Out(stream.Signature(WINDOW)),  # at the start, and at each change
                "idle": Out(1),
            }
        )

    def prepare(self, m: Module) -> None:
        """Add any logic that runs beside the steps."""

    def define_steps(self, m: Module, s: Any, profile: Any, feedback: Any) -> None:
        """`s` has `cwnd` and STATE, `profile` the fields of CC, `feedback` those of FEEDBACK."""
        raise NotImplementedError

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config = self._config
        depth = 16 if config.bank_count == 1 else 32
        m.submodules.inbox = inbox = Fifo(FEEDBACK, depth)
        m.submodules.windows = windows = Fifo(WINDOW, 4)
        wiring.connect(m, wiring.flipped(self.feedback), inbox.i)
        wiring.connect(m, windows.o, wiring.flipped(self.window))
        window_room = Signal()
        m.d.sync += window_room.eq(windows.level < 4)
        engine = Sequencer(m, {"cwnd": 24, **self.STATE}, config.qps, window_room)
        s, first = engine.s, inbox.o.payload
        profiles = Table(m, config, self.bus, Op.SET_CC)
        profile = profiles.held(low(first.profile, config.profiles), engine.load)
        feedback = view(FEEDBACK, "event")
        old_cwnd = Signal(24, reset_less=True)
        changed = engine.outbox("window", windows.i.valid)
        with m.If(engine.load):
            m.d.sync += feedback.eq(first)
        m.d.comb += assign(windows.i.payload, context=engine.context, cwnd=s.cwnd)
        m.d.comb += self.idle.eq(engine.idle & (inbox.level == 0))
        m.d.sync += self.room.eq(inbox.level < depth - 2 * config.bank_count - 1)
        self.prepare(m)

        starting = feedback.cause == Cause.START
        with engine.steps({0: Source(inbox.o.valid, first.context, inbox.o.ready, "BEGIN")}):
            with m.State("BEGIN"):
                m.d.sync += old_cwnd.eq(s.cwnd)
                with m.If(starting):
                    s.clear(m)
                m.next = "ENTER"
            self.define_steps(m, s, profile, feedback)
            with m.State("DONE"):
                m.d.sync += changed.eq(starting | (s.cwnd != old_cwnd))
                engine.finish()
        return m
