"""The requestor's state per QP, and what all of its steps share."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, signed

from mrc_driver.commands import Op, QpState
from mrc_driver.config import FIRST_QP, MAX_WIMM, PAGE, NicConfig
from mrc_driver.rings import EVENT_CQ, CqeKind
from mrc_rtl.congestion.slot import Cause
from mrc_rtl.host.contract import Table
from mrc_rtl.lib.bits import named
from mrc_rtl.lib.block import Fields, assign
from mrc_rtl.lib.sequencer import Sequencer
from mrc_rtl.serial import smaller

QUEUES = ("send", "fetch", "complete", "probe")
"""Work that a QP does by itself. It waits in one queue for each, at most once."""
OUTLIVES_RESET = (*(f"queued_{name}" for name in QUEUES), "stale_fetches")


def state_shapes(config: NicConfig) -> dict[str, Any]:
    slot, count = range(config.wqes), range(config.wqes + 1)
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
        **dict.fromkeys(("fetching", "stale_fetches"), 6),
        "tail_psn": 24,
        "mid_message": 1,
        "newest_length": 13,
        "wimm": range(MAX_WIMM + 1),
        # Retransmission queue.
        "first_page": 24 - (PAGE - 1).bit_length(),
        "pages": range(config.mpr // PAGE + 2),
        **dict.fromkeys(("scan_psn", "resend_from", "resend_to"), 24),
        "resend_pending": 1,
        "written_off": 26,  # bytes declared lost and not yet resent
        # Congestion window.
        "cwnd": 24,
        "inflight": signed(32),
        "rcvd_bytes": 24,
        "rtt_peak": 20,  # the slowest recent RTT, with 4 fraction bits
        "unblocked": 1,  # the timer found nothing in flight: one packet may pass cwnd
        # Timers.
        **dict.fromkeys(("timer_armed", "tail_armed", "round_armed"), 1),
        **dict.fromkeys(("timer_at", "tail_at", "round_at", "sent_at"), 32),
        "ack_retries": 5,
        "solicit_ack": 1,
        "tail_due": 1,
        "tail_serial": 7,
        "tail_sent": 16,
        # EV selection and path health.
        "current_rows": config.planes * (config.rows_per_plane - 1).bit_length(),
        "strikes": config.planes * 3,
        "evs_bad": 9,
        "empty_planes": config.planes,
        "probing": 1,
        "probe_from": range(config.evs + 1),
        "round_serial": 7,
        "receiving": 1,
        "check_reverse": 1,
    }


class Qp:
    """The QP of the running event. Methods add logic to the step that calls them.

    Registers that follow the state, such as `outstanding`, are valid from the second step on.
    """

    def __init__(self, m: Module, config: NicConfig, io: Any) -> None:
        self.m, self.config, self.io = m, config, io
        self.engine = engine = Sequencer(m, state_shapes(config), config.qps)
        self.s, self.context, self.event = engine.s, engine.context, engine.event
        s = self.s
        fields = ("dest_ip", "ipv6", "profile", "peer_ports", "log_mtu", "pd", "generation")
        self.path = Table(m, config, io.bus, Op.SET_PATH, *fields).held(
            engine.next_context, engine.load
        )
        self.options = Table(m, config, io.bus, Op.SET_REQUESTOR).held(
            engine.next_context, engine.load
        )
        self.running = named(m, s.state == QpState.RUNNING)

        # What the trace port reports beside the state.
        self.now, self.ports = Signal(32), Signal(config.planes)
        self.plane = Signal(range(config.planes))
        self.traced, self.chose, self.yielded = Signal(), Signal(), Signal()

        self.outstanding, self.unacked = Signal(14), Signal(24)
        self.log_mtu, self.mtu = Signal(3), Signal(13)
        self.first_expiry, self.next_round = Signal(32), Signal(32)
        self.wake = Fields("wake", dict.fromkeys(QUEUES, 1))
        self.lost = Signal(26, name="lost_bytes")
        self.notice = Fields(
            "notice", {"valid": 1, "kind": 4, "status": 4, "index": 16, "value": 16}
        )
        self._feedback = engine.outbox("feedback", io.feedback)
        self._error = engine.outbox("error", io.error)
        m.d.comb += io.error.payload.eq(self.context)
        log_mtu = Mux(self.path.log_mtu[2], 4, self.path.log_mtu)
        m.d.sync += [
            self.outstanding.eq(self.age(s.cack_psn)),
            self.unacked.eq(self.age(s.acked_psn)),
            self.log_mtu.eq(log_mtu),
            self.mtu.eq(256 << log_mtu),
            self.first_expiry.eq(self.now + (8 << smaller(self.options.timeout, 24)[:5])),
            self.next_round.eq(self.now + self.options.probe_interval),
        ]
        with m.If(engine.load):
            m.d.sync += [self.now.eq(io.now), self.ports.eq(io.ports), self.lost.eq(0)]
            m.d.sync += [self.traced.eq(1), self.chose.eq(0), self.yielded.eq(0), self.plane.eq(0)]
            m.d.sync += self.notice.valid.eq(0)

    def age(self, psn: Any) -> Any:
        """How many PSNs were sent after this one."""
        return (self.s.next_psn + ~psn)[:24]

    def exhausted(self, resends: Any) -> Any:
        o = self.options
        return (o.retry_exponential < 25) & (resends >= o.retry_linear + o.retry_exponential)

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
        self.m.d.comb += assign(cqe, qp=self.context + FIRST_QP, generation=self.path.generation)

    def notify_step(self, endpoint_reply: Any) -> None:
        m, post, notice = self.m, self.io.post, self.notice
        with m.State("NOTIFY"):
            m.d.comb += [post.valid.eq(1), post.cq.eq(EVENT_CQ)]
            m.d.comb += assign(post.cqe, kind=notice.kind, status=notice.status)
            m.d.comb += assign(post.cqe, index=notice.index, value=notice.value)
            with m.If(notice.kind == CqeKind.ENDPOINT_REPLY):
                m.d.comb += post.cqe.address.eq(endpoint_reply.source_ip)
                m.d.comb += post.cqe.length.eq(endpoint_reply.transport.ext.endpoint.op)
            with m.Else():
                self.name_qp(post.cqe)
            with m.If(post.done):
                m.d.comb += self.io.counts.drop_event.eq(~post.accepted)
                self.engine.finish()

    def begin_feedback(self, cause: Cause) -> Any:
        """Tell congestion control, once the event has ended. Returns the fields to fill in."""
        m, feedback = self.m, self.io.feedback.payload
        m.d.sync += [self._feedback.eq(1), feedback.eq(0)]
        m.d.sync += assign(
            feedback, context=self.context, profile=self.options.cc, cause=cause, now=self.now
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
            m.d.sync += assign(s, timer_armed=0, tail_armed=0, round_armed=0)
            m.d.comb += [self.io.counts.qp_errors.eq(1), self.wake.complete.eq(1)]
            self.set_notice(CqeKind.QP_ERROR, status=s.error)
            m.next = "RELEASE"

    def plan_round(self) -> None:
        with self.m.If(~self.s.round_armed & ~self.s.probing):
            self.m.d.sync += assign(self.s, round_armed=1, round_at=self.next_round)


def nominal_size(length: Any, immediate: Any) -> Any:
    """UDP, BTH, METH, TSETH, RETH and iCRC are 48 bytes, and the nominal size adds 40."""
    return Cat(Const(0, 2), length[2:] + length[:2].any() + immediate + (48 + 40) // 4)[:13]
