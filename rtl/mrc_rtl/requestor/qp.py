"""The requestor's state per QP, and what all of its steps share."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value, signed

from mrc_driver.commands import Op, QpState
from mrc_driver.config import FIRST_QP, MAX_WIMM, PAGE, NicConfig
from mrc_driver.rings import EVENT_CQ, CqeKind
from mrc_driver.trace import RequestorEvent as Event
from mrc_rtl.congestion.slot import Cause
from mrc_rtl.host.contract import COMMAND_BUS, COUNTS, Table, low, mtu_bits
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Fields, assign, held, view
from mrc_rtl.lib.sequencer import Sequencer
from mrc_rtl.requestor.record_pool import SENT_BITS

QUEUES = ("send", "fetch", "complete", "probe")
"""Work that a QP does by itself. It waits in one queue for each, at most once."""
OUTLIVES_RESET = (*(f"queued_{name}" for name in QUEUES), "stale_fetches")
STRIKE_BITS, BRAKE_BITS, REST_BITS = 3, 6, 8


def state_shapes(config: NicConfig) -> dict[str, Any]:
    slot, count = range(config.wqes), range(config.wqes + 1)
    balanced = config.planes if config.planes > 1 else 0
    return {
        "state": 2,
        "error": 4,
        "error_psn": 24,
        **{f"queued_{name}": 1 for name in QUEUES},
        # MPR window: acked_psn <= cack_psn < next_psn.
        **dict.fromkeys(("next_psn", "cack_psn", "acked_psn"), 24),
        "mpr": 6,
        # Work queue: a list of slots from head to tail, of which `current` is being sent.
        **dict.fromkeys(("posted", "fetched", "completed", "msn", "rqmsn"), 16),
        **dict.fromkeys(("head", "current", "tail", "newest"), slot),
        **dict.fromkeys(("sent", "unsent"), count),
        "fetching": 6,
        "stale_fetches": 7,
        "tail_psn": 24,
        "mid_message": 1,
        "held_back": 1,  # `current` may not start, and nothing has woken the QP since
        "newest_length": 13,
        "wimm": range(MAX_WIMM + 1),
        # Retransmission queue.
        "first_page": 24 - (PAGE - 1).bit_length(),
        "pages": range(config.mpr // PAGE + 2),
        "open_page": range(config.pages),
        **dict.fromkeys(("scan_psn", "resend_from", "resend_to"), 24),
        "resend_pending": 1,
        "written_off": 26,  # bytes declared lost and not yet resent
        # Congestion window.
        "cwnd": 24,
        "inflight": signed(32),
        "rcvd_bytes": 24,
        "rtt_peak": 20,  # the slowest recent RTT, with 4 fraction bits
        "rtt_latest": 16,
        "pace": 24,  # ticks between packets, while cwnd is below one
        "random": 8,
        "unheard": 1,  # no response has come since the last write
        "answer_by": SENT_BITS,
        "unanswered": 1,  # none came for a round trip: only the timer lets packets go
        "unblocked": 1,  # the timer found nothing in flight: one packet may pass cwnd
        # Timers.
        **dict.fromkeys(("timer_armed", "tail_armed", "round_armed", "pace_armed"), 1),
        **dict.fromkeys(("timer_at", "tail_at", "round_at", "pace_at", "sent_at"), 32),
        "margin": 21,  # added to the timeout, if that follows the RTT
        "ack_retries": 5,
        "solicit_ack": 1,
        "tail_due": 1,
        "tail_serial": 7,
        "tail_sent": SENT_BITS,
        # EV selection and path health.
        "current_rows": config.planes * (config.rows_per_plane - 1).bit_length(),
        "proven": config.planes,  # these planes have an EV that came through unmarked
        "proven_evs": config.planes * (config.evs_per_plane - 1).bit_length(),
        "evs_bad": 9,
        "empty_planes": config.planes,
        "probing": 1,
        "probe_from": range(config.evs + 1),
        "round_serial": 7,
        "receiving": 1,
        "check_reverse": 1,
        "fruitless": 3,  # rounds since an EV last went bad, or a bad one answered
        # Balance between planes.
        **dict.fromkeys(("congested", "silent", "resting", "used", "tightened"), config.planes),
        "strikes": balanced * STRIKE_BITS,
        "brakes": balanced * BRAKE_BITS,
        "rests": balanced * REST_BITS,
    }


class Qp:
    """The QP of the running event. Methods add logic to the step that calls them.

    Registers that follow the state, such as `outstanding`, are valid from the second step on.
    """

    def __init__(self, m: Module, whole: NicConfig, io: Any) -> None:
        config = whole.per_bank
        self.m, self.config, self.io = m, config, io
        self.engine = engine = Sequencer(m, state_shapes(config), config.qps, io.turn)
        self.s, self.context, self.event = engine.s, engine.context, engine.event
        s = self.s
        self._bank = low(io.number, whole.bank_count)
        self.number = Cat(self._bank, self.context)
        """The context as the rest of the NIC counts it."""

        bus = view(COMMAND_BUS, "own_bus")
        m.d.comb += [bus.eq(io.bus), bus.index.eq(self.local(io.bus.index))]
        with m.If(io.bus.index[: len(self._bank)] != self._bank):
            m.d.comb += bus.write.eq(0)
        fields = ("dest_ip", "ipv6", "profile", "peer_ports", "log_mtu", "generation")
        tables = (
            Table(m, config, bus, Op.SET_PATH, *fields),
            Table(m, config, bus, Op.SET_REQUESTOR),
        )
        path, options = (table.read(engine.next_context) for table in tables)
        self.path, self.options = view(path.shape(), "path"), view(options.shape(), "options")
        self.running = named(m, s.state == QpState.RUNNING)

        # What the trace port reports beside the state.
        self.now = Signal(32, reset_less=True)
        self.ports = Signal(config.planes)
        self.plane = Signal(range(config.planes))
        self.traced = Signal()
        self.chose = Signal()
        self.yielded = Signal()

        self.outstanding = Signal(14, reset_less=True)
        self.unacked = Signal(24, reset_less=True)
        self.any_unacked = Signal()
        self.oldest = Signal(24, name="oldest_psn", reset_less=True)
        """cack_psn + 1."""
        self.log_mtu = Signal(3, reset_less=True)
        self.mtu = Signal(13, reset_less=True)
        self.first_expiry = Signal(32, reset_less=True)
        self.next_round = Signal(32, reset_less=True)
        self.round_wait = Signal(19, reset_less=True)
        """In a PROBE event `next_round` is this far off."""
        self.margin = named(m, Mux(self.options.follow_timeout, s.margin, 0))
        self.in_doubt = named(m, (s.evs_bad != 0) | s.silent.any())
        """Some EV or plane needs probes."""
        self.wake = Fields("wake", dict.fromkeys(QUEUES, 1))
        self.wake_now = Fields("wake_now", dict.fromkeys(QUEUES, 1))
        """A cycle sooner than `wake`, for an event's first step and a condition that is simple."""
        self.lost = Signal(26, name="lost_bytes", reset_less=True)
        self.notice = Fields(
            "notice", {"valid": 1, "kind": 4, "status": 4, "index": 16, "value": 16}
        )
        self.feedback = held(m, io.feedback.payload, "signals")
        self._feedback = engine.outbox("feedback", io.feedback.valid)
        self._error = engine.outbox("error", io.error.valid)
        self.counts: Any = Signal(COUNTS, name="counting")
        counted = Signal(COUNTS.size)
        first_wait = Signal(28, reset_less=True)
        self.first_wait = named(m, first_wait + self.margin)
        self._retries = Signal(6, reset_less=True)
        m.d.comb += [io.error.payload.eq(self.number), io.finished.eq(engine.finished)]
        m.d.comb += io.counts.eq(Mux(engine.write_back, counted, 0))
        m.d.sync += [
            counted.eq(Mux(engine.write_back, 0, counted | Value.cast(self.counts))),
            io.post.unsettled.eq(io.post.done | io.post.unsettled & ~engine.write_back),
            self.outstanding.eq(self.age(s.cack_psn)),
            self.any_unacked.eq(self.age(s.acked_psn) != 0),
            self.oldest.eq(s.cack_psn + 1),
            self.unacked.eq(self.age(s.acked_psn)),
            self.mtu.eq(256 << self.log_mtu),
            self._retries.eq(self.options.retry_linear + self.options.retry_exponential),
            self.first_expiry.eq(self.now + self.first_wait),
            self.next_round.eq(
                self.now
                + Mux(self.event == Event.PROBE, self.round_wait, self.options.probe_interval)
            ),
        ]
        with m.If(io.post.done):
            m.d.sync += io.post.valid.eq(0)
        with m.If(engine.load):
            m.d.sync += [self.path.eq(path), self.options.eq(options)]
            m.d.sync += self.log_mtu.eq(mtu_bits(path.log_mtu))
            m.d.sync += first_wait.eq(wait_ticks(options.timeout))
            m.d.sync += [self.now.eq(io.now), self.ports.eq(io.ports), self.lost.eq(0)]
            m.d.sync += [self.traced.eq(1), self.chose.eq(0), self.yielded.eq(0), self.plane.eq(0)]
            m.d.sync += self.notice.valid.eq(0)

    def local(self, number: Any) -> Any:
        """This bank's index of one of the NIC's contexts."""
        return number[len(self._bank) :]

    def shared_slot(self, slot: Any) -> Any:
        return Cat(slot, self._bank)

    def age(self, psn: Any) -> Any:
        """How many PSNs were sent after this one."""
        return (self.s.next_psn + ~psn)[:24]

    def exhausted(self, resends: Any) -> Any:
        return (self.options.retry_exponential < 25) & (resends >= self._retries)

    def finish(self) -> None:
        """End the event, after any notice that an earlier step set."""
        with self.m.If(self.notice.valid):
            self.m.next = "NOTIFY"
        with self.m.Else():
            self.engine.finish()

    def nothing_to_do(self) -> None:
        """End an event that changed nothing of the protocol's state, and leave it untraced."""
        self.m.d.sync += self.traced.eq(0)
        self.engine.finish()

    def set_notice(self, kind: CqeKind, *, status: Any = 0, index: Any = 0, value: Any = 0) -> None:
        self.m.d.sync += assign(
            self.notice, valid=1, kind=kind, status=status, index=index, value=value
        )

    def name_qp(self, cqe: Any) -> None:
        self.m.d.comb += assign(cqe, qp=self.number + FIRST_QP, generation=self.path.generation)

    def notify_step(self, endpoint_reply: Any) -> None:
        m, post, notice = self.m, self.io.post, self.notice
        with m.State("NOTIFY"):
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

    def begin_feedback(self, cause: Cause) -> Any:
        """Tell congestion control, once the event has ended. Returns the fields to fill in."""
        m, feedback = self.m, self.feedback
        m.d.sync += [self._feedback.eq(1), feedback.eq(0)]
        m.d.sync += assign(
            feedback, context=self.number, profile=self.options.cc, cause=cause, now=self.now
        )
        return feedback

    def fail(self, status: Any, psn: Any = None, *, tell_responder: bool = True) -> None:
        """A running QP enters ERROR. The message that holds `psn`, or the oldest, gets `status`."""
        m, s = self.m, self.s
        m.d.sync += assign(s, error=status, error_psn=s.acked_psn + 1 if psn is None else psn)
        m.d.sync += self._error.eq(tell_responder)
        m.next = "FAIL"

    def fail_step(self) -> None:
        m, s = self.m, self.s
        with m.State("FAIL"):
            m.d.sync += assign(s, state=QpState.ERROR, resend_pending=0, inflight=0, probing=0)
            m.d.sync += assign(s, timer_armed=0, tail_armed=0, round_armed=0, pace_armed=0)
            m.d.comb += [self.counts.qp_errors.eq(1), self.wake.complete.eq(1)]
            self.set_notice(CqeKind.QP_ERROR, status=s.error)
            m.next = "RELEASE"

    def answered(self) -> None:
        """A response has come from the peer."""
        self.m.d.sync += assign(self.s, unheard=0, unanswered=0)
        with self.m.If(self.s.unanswered & self.in_doubt):
            self.plan_round()

    def plan_round(self) -> None:
        with self.m.If(~self.s.round_armed & ~self.s.probing):
            self.m.d.sync += assign(self.s, round_armed=1, round_at=self.next_round)


def wait_ticks(exponent: Any) -> Any:
    """1.024 us times 2^exponent, where any exponent above 24 counts as 24."""
    return Cat(Const(0, 3), *(exponent == n for n in range(24)), exponent >= 24)


def nominal_size(length: Any, immediate: Any) -> Any:
    """UDP, BTH, METH, TSETH, RETH and iCRC are 48 bytes, and the nominal size adds 40."""
    return Cat(Const(0, 2), length[2:] + length[:2].any() + immediate + (48 + 40) // 4)[:13]
