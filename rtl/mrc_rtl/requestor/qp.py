"""The QP of the running event, and what all steps of a bank share."""

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value, ValueLike

from mrc_driver.commands import Op, QpState
from mrc_driver.config import FIRST_QP, NicConfig
from mrc_driver.rings import EVENT_CQ, CqeKind
from mrc_driver.trace import RequestorEvent as Event
from mrc_rtl.congestion.slot import Cause
from mrc_rtl.host.contract import COMMAND_BUS, COUNTS, Table, low, mtu_bits
from mrc_rtl.host.ring_port import batch_size
from mrc_rtl.lib.bits import drive, named
from mrc_rtl.lib.block import Block, Declared, Struct, assign, field, held, view
from mrc_rtl.lib.contracts import Followers
from mrc_rtl.lib.sequencer import Sequencer
from mrc_rtl.requestor.state import State
from mrc_rtl.requestor.steps import Step

QUEUES = ("send", "fetch", "complete", "probe")
"""Work that a QP does by itself. It waits in one queue for each, at most once."""
OUTLIVES_RESET = (*(f"queued_{name}" for name in QUEUES), "stale_fetches")


class Wake(Declared):
    """Pulses that put the QP in a queue."""

    send = field()
    fetch = field()
    complete = field()
    probe = field()


class Notice(Declared):
    """An entry for the host's event ring, which the event posts as it ends."""

    valid = field()
    kind = field(4)
    status = field(4)
    index = field(16)
    value = field(16)


class Qp:
    """The QP of the running event. Methods add logic to the step that calls them.

    Registers that `follow` the state, such as `outstanding`, are valid from the second step on.
    """

    def __init__(self, m: Module, whole: NicConfig, io: Block) -> None:
        config = whole.per_bank
        self.m, self.whole, self.config, self.io = m, whole, config, io
        self.batch = batch_size(whole)
        self.sends_in_runs = whole.bank_count > 1 and whole.planes > 1
        self.s = s = State("s", whole, reset_less=False)
        self.engine = engine = Sequencer(m, s, config.qps, io.turn)
        self.context, self.event = engine.context, engine.event
        followers = Followers(m)
        self.follow, self.rely_on = followers.follow, followers.rely_on
        self._bank = low(io.number, whole.bank_count)
        self.number = Cat(self._bank, self.context)
        """The context as the rest of the NIC counts it."""

        bus = view(COMMAND_BUS, "own_bus")
        m.d.comb += [bus.eq(io.bus), bus.index.eq(self.local(io.bus.index))]
        with m.If(io.bus.index[: len(self._bank)] != self._bank):
            m.d.comb += bus.write.eq(0)
        fields = ("dest_ip", "ipv6", "profile", "peer_ports", "log_mtu", "generation")
        ahead = engine.next_context
        self.path = Table(m, config, bus, Op.SET_PATH, *fields).held(ahead, engine.load)
        self.options = Table(m, config, bus, Op.SET_REQUESTOR).held(ahead, engine.load)
        self.running = named(m, s.state == QpState.RUNNING)

        # What the trace port reports beside the state.
        self.now = Signal(32, reset_less=True)
        self.ports = Signal(config.planes)
        self.plane = Signal(range(config.planes))
        self.traced = Signal()
        self.chose = Signal()
        self.yielded = Signal()
        self.more = Signal(range(self.batch))
        """The work requests that the event fetches, appends or completes, less one."""

        self.outstanding = Signal(14, reset_less=True)
        self.unacked = Signal(24, reset_less=True)
        self.any_unacked = Signal()
        self.oldest = Signal(24, name="oldest_psn", reset_less=True)
        """cack_psn + 1."""
        self.log_mtu = named(m, mtu_bits(self.path.log_mtu), 3)
        self.mtu = Signal(13, reset_less=True)
        self.first_expiry = Signal(32, reset_less=True)
        self.next_round = Signal(32, reset_less=True)
        self.round_wait = Signal(19, reset_less=True)
        """In a PROBE event `next_round` is this far off."""
        self.margin = named(m, Mux(self.options.follow_timeout, s.margin, 0))
        self.in_doubt = named(m, (s.evs_bad != 0) | s.silent.any())
        """Some EV or plane needs probes."""
        self.wake = Wake("wake", whole)
        self.wake_now = Wake("wake_now", whole)
        """A cycle sooner than `wake`, for an event's first step and a condition that is simple."""
        self.lost = Signal(26, name="lost_bytes", reset_less=True)
        self.notice = Notice("notice", whole)
        self.feedback = held(m, io.feedback.payload, "signals")
        self._feedback = engine.outbox("feedback", io.feedback.valid)
        self._error = engine.outbox("error", io.error.valid)
        self.counts: Struct = Signal(COUNTS, name="counting")
        counted = Signal(COUNTS.size)
        timeout = (
            Table(m, config, bus, Op.SET_REQUESTOR, "timeout", name="timeouts").read(ahead).timeout
        )
        first_wait = Signal(28, reset_less=True)
        self.first_wait = named(m, first_wait + self.margin)
        self._retries = Signal(6, reset_less=True)
        m.d.comb += [io.error.payload.eq(self.number), io.finished.eq(engine.finished)]
        m.d.comb += io.counts.eq(Mux(engine.write_back, counted, 0))
        m.d.sync += [
            counted.eq(Mux(engine.write_back, 0, counted | Value.cast(self.counts))),
            io.post.unsettled.eq(io.post.done | io.post.unsettled & ~engine.write_back),
        ]
        self.follow(self.outstanding, self.age(s.cack_psn))
        self.follow(self.any_unacked, self.age(s.acked_psn) != 0)
        self.follow(self.oldest, s.cack_psn + 1)
        self.follow(self.unacked, self.age(s.acked_psn))
        self.follow(self.mtu, 256 << self.log_mtu)
        self.follow(self._retries, self.options.retry_linear + self.options.retry_exponential)
        self.follow(self.first_expiry, self.now + self.first_wait)
        to_round = Mux(self.event == Event.PROBE, self.round_wait, self.options.probe_interval)
        self.follow(self.next_round, self.now + to_round)
        self.starts = named(
            m, engine.load | engine.write_back if self.sends_in_runs else engine.load
        )
        """An event may start. One that runs on from the last does so when that commits."""
        with m.If(io.post.done):
            m.d.sync += io.post.valid.eq(0)
        with m.If(engine.load):
            m.d.sync += first_wait.eq(wait_ticks(timeout))
            m.d.sync += [self.lost.eq(0), self.plane.eq(0), self.more.eq(0)]
            m.d.sync += [self.traced.eq(1), self.notice.valid.eq(0)]
        with m.If(self.starts):
            m.d.sync += [self.now.eq(io.now), self.ports.eq(io.ports)]
            m.d.sync += [self.chose.eq(0), self.yielded.eq(0)]

    def drive(self, target: Struct, **values: ValueLike) -> None:
        """Set fields that matter only in the calling step, at no cost of a gate per bit."""
        for name, value in values.items():
            drive(self.m, getattr(target, name), value)

    def local(self, number: Value) -> Value:
        """This bank's index of one of the NIC's contexts."""
        return number[len(self._bank) :]

    def shared_slot(self, slot: Value) -> Value:
        return Value.cast(Cat(slot, self._bank))

    def age(self, psn: Value) -> Value:
        """How many PSNs were sent after this one."""
        return (self.s.next_psn + ~psn)[:24]

    def exhausted(self, resends: Value) -> Value:
        """7.4.2: 25 exponential retries mean forever."""
        return Value.cast((self.options.retry_exponential < 25) & (resends >= self._retries))

    def finish(self) -> None:
        """End the event, after any notice that an earlier step set."""
        with self.m.If(self.notice.valid):
            self.m.next = Step.NOTIFY
        with self.m.Else():
            self.engine.finish()

    def nothing_to_do(self) -> None:
        """End an event that changed nothing of the protocol's state, and leave it untraced."""
        self.m.d.sync += self.traced.eq(0)
        self.engine.finish()

    def set_notice(
        self, kind: CqeKind, *, status: ValueLike = 0, index: ValueLike = 0, value: ValueLike = 0
    ) -> None:
        self.m.d.sync += assign(
            self.notice, valid=1, kind=kind, status=status, index=index, value=value
        )

    def name_qp(self, cqe: Struct) -> None:
        self.m.d.comb += assign(cqe, qp=self.number + FIRST_QP, generation=self.path.generation)

    def notify_step(self, endpoint_reply: Struct) -> None:
        m, post, notice = self.m, self.io.post, self.notice
        with m.State(Step.NOTIFY):
            m.d.sync += post.valid.eq(~post.done)
            m.d.comb += post.cq.eq(EVENT_CQ)
            m.d.comb += assign(post.cqe, kind=notice.kind, status=notice.status)
            m.d.comb += assign(post.cqe, index=notice.index, value=notice.value)
            with m.If(notice.kind == CqeKind.ENDPOINT_REPLY):
                m.d.comb += post.cqe.address.eq(endpoint_reply.source_ip)
                m.d.comb += post.cqe.length.eq(endpoint_reply.transport.ext.endpoint.op)
            with m.Else():
                self.name_qp(post.cqe)
            with m.If(post.done):
                m.d.comb += self.counts.drop_event.eq(~post.accepted)
                self.engine.finish()

    def begin_feedback(self, cause: Cause) -> Struct:
        """Tell congestion control, once the event has ended. Returns the fields to fill in."""
        m, feedback = self.m, self.feedback
        m.d.sync += [self._feedback.eq(1), feedback.eq(0)]
        m.d.sync += assign(
            feedback, context=self.number, profile=self.options.cc, cause=cause, now=self.now
        )
        return feedback

    def fail(
        self, status: ValueLike, psn: Value | None = None, *, tell_responder: bool = True
    ) -> None:
        """A running QP enters ERROR. The message that holds `psn`, or the oldest, gets `status`."""
        m, s = self.m, self.s
        m.d.sync += assign(s, error=status, error_psn=s.acked_psn + 1 if psn is None else psn)
        m.d.sync += self._error.eq(tell_responder)
        m.next = Step.FAIL

    def fail_step(self) -> None:
        m, s = self.m, self.s
        with m.State(Step.FAIL):
            m.d.sync += assign(s, state=QpState.ERROR, resend_pending=0, inflight=0, probing=0)
            m.d.sync += assign(s, timer_armed=0, tail_armed=0, round_armed=0, pace_armed=0)
            m.d.comb += [self.counts.qp_errors.eq(1), self.wake.complete.eq(1)]
            self.set_notice(CqeKind.QP_ERROR, status=s.error)
            m.next = Step.RELEASE

    def answered(self) -> None:
        """A response has come from the peer."""
        self.m.d.sync += assign(self.s, unheard=0, unanswered=0)
        with self.m.If(self.s.unanswered & self.in_doubt):
            self.plan_round()

    def plan_round(self) -> None:
        with self.m.If(~self.s.round_armed & ~self.s.probing):
            self.m.d.sync += assign(self.s, round_armed=1, round_at=self.next_round)


def wait_ticks(exponent: Value) -> Value:
    """7.4.2: 1.024 us times 2^exponent, where any exponent above 24 counts as 24."""
    return Cat(Const(0, 3), *(exponent == n for n in range(24)), exponent >= 24)


def nominal_size(length: Value, immediate: ValueLike) -> Value:
    """8.3.1: UDP, BTH, METH, TSETH, RETH and iCRC are 48 bytes, and the nominal size adds 40."""
    words = length[2:] + length[:2].any() + immediate + (48 + 40) // 4
    return Value.cast(words << 2)[:13]
