"""The interface that a congestion-control algorithm fills."""

from collections.abc import Mapping
from typing import Any, ClassVar

from amaranth.hdl import Module, Signal, unsigned
from amaranth.lib import data, enum, stream, wiring
from amaranth.lib.wiring import In, Out

from mrc_driver.commands import Op
from mrc_driver.config import NicConfig
from mrc_rtl.host.contract import COMMAND_BUS, Table, low
from mrc_rtl.lib.block import Block, Struct, assign
from mrc_rtl.lib.contracts import expect
from mrc_rtl.lib.pipeline import Pipeline, overlaps
from mrc_rtl.lib.sequencer import Source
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
_WINDOWS = 16
_UNDER_WAY = 4  # events in the pipeline, and one whose window is not yet counted


class CongestionControl(Block):
    """An engine of its own, so that an algorithm may take many cycles and hold up no packet.

    A subclass lists its per-QP registers in STATE, which are zero at a QP's start, and defines
    its steps in `define_steps`: the first is "ENTER", and the last goes on to "DONE".
    """

    STATE: ClassVar[Mapping[str, Any]] = {}
    FIRST: ClassVar[str] = "BEGIN"
    """This step lets a cycle pass before "ENTER". A subclass may name a step of its own instead."""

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

    def define_steps(self, m: Module, s: Struct, profile: Struct, feedback: Struct) -> None:
        """`s` has `cwnd` and STATE, `profile` the fields of CC, `feedback` those of FEEDBACK."""
        raise NotImplementedError

    def finish(self) -> None:
        """In a step: end the event there, which is a cycle sooner than going on to "DONE"."""
        self._pipeline.finish()

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config = self._config
        depth = 16 if config.bank_count == 1 else 32
        m.submodules.inbox = inbox = Fifo(FEEDBACK, depth)
        m.submodules.windows = windows = Fifo(WINDOW, _WINDOWS)
        wiring.connect(m, wiring.flipped(self.feedback), inbox.i)
        wiring.connect(m, windows.o, wiring.flipped(self.window))
        self._pipeline = pipeline = Pipeline(m, config, overlap=overlaps(config))
        s, loading, _ = pipeline.keep_fields({"cwnd": 24, **self.STATE})
        offered = inbox.o.payload
        waiting = pipeline.waiting(offered, "feedback")
        feedback = pipeline.running(waiting, "feedback")
        profiles = Table(m, config, self.bus, Op.SET_CC)
        profile = profiles.read_registered(
            low(waiting.profile, config.profiles), enable=pipeline.load
        )
        old_cwnd = Signal(24, reset_less=True)
        with m.If(pipeline.load):
            m.d.sync += old_cwnd.eq(loading.cwnd)
        changed = (feedback.cause == Cause.START) | (s.cwnd != old_cwnd)
        m.d.comb += windows.i.valid.eq(pipeline.write_back & changed)
        m.d.comb += assign(windows.i.payload, context=pipeline.context, cwnd=s.cwnd)
        with m.If(windows.i.valid):
            expect(m, windows.i.ready, "a new window finds no room")
        window_room = Signal()
        m.d.sync += window_room.eq(windows.level < _WINDOWS - _UNDER_WAY)
        m.d.comb += self.idle.eq(pipeline.idle & (inbox.level == 0))
        m.d.sync += self.room.eq(inbox.level < depth - 2 * config.bank_count - 1)
        self.prepare(m)

        source = Source(inbox.o.valid & window_room, offered.context, inbox.o.ready, self.FIRST)
        with pipeline.steps({0: source}, afresh=waiting.cause == Cause.START):
            if self.FIRST == "BEGIN":
                with m.State("BEGIN"):
                    m.next = "ENTER"
            self.define_steps(m, s, profile, feedback)
            with m.State("DONE"):
                self.finish()
        return m
