"""What a QP makes of a SACK, a NACK or a transport ACK."""

from typing import Any

from amaranth.hdl import Mux, Signal, signed

from mrc_driver.config import PAGE
from mrc_driver.rings import CqeKind, Status
from mrc_rtl.congestion.slot import Cause
from mrc_rtl.descriptors import (
    ALWAYS_SKIP,
    ENDPOINT_QP,
    SKIP_ONCE,
    Reason,
    Syndrome,
)
from mrc_rtl.lib.block import Fields, assign, view
from mrc_rtl.requestor.parts import Parts
from mrc_rtl.requestor.path_health import News
from mrc_rtl.requestor.ports import REPLY
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.requestor.record_pool import PAGE_BITS, Loss
from mrc_rtl.requestor.sending import TAIL_PROBE
from mrc_rtl.serial import at_least_zero, saturate

_STALE_BITS = 14  # a SACK so far behind is useless, and may be of an earlier connection
_NAK_STATUS = {
    Syndrome.INVALID_REQUEST: Status.REM_INV_REQ_ERR,
    Syndrome.ACCESS_ERROR: Status.REM_ACCESS_ERR,
    Syndrome.OPERATION_ERROR: Status.REM_OP_ERR,
}


class Responses:
    """An ACK takes 5 cycles, and a SACK about 18, or more if it shows losses."""

    def __init__(self, qp: Qp, parts: Parts) -> None:
        self._qp, self._parts, self._rtt = qp, parts, parts.rtt
        self._window, self._queue, self._health = parts.window, parts.queue, parts.health
        self._reply = view(REPLY, "response")
        self.packet, self._bth = self._reply.packet, self._reply.packet.transport
        with qp.m.If(qp.engine.load):
            qp.m.d.sync += self._reply.eq(qp.io.response.payload)
        flags = "running endpoint from_peer outstanding unacked future cause_known fatal known"
        flags += " stale laggard full_size our_tail_probe"
        self._x = Fields(
            "reply",
            {
                "age": 24,
                "cause_age": 24,
                "newly": signed(24),
                "bits": 3 * PAGE,
                **dict.fromkeys(flags.split(), 1),
            },
        )

    def steps(self) -> None:
        self._check_steps()
        self._sack_steps()
        self._nack_steps()
        self._ack_step()

    def _ignore(self) -> None:
        self._qp.m.d.comb += self._qp.counts.drop_response_psn.eq(1)
        self._qp.finish()

    def _check_steps(self) -> None:
        qp, m, s, x, packet, bth = self._qp, self._qp.m, self._qp.s, self._x, self.packet, self._bth
        sack, counts = bth.ext.sack, qp.counts
        reply, probe_id, rtt = self._reply, sack.ack_psn_offset.as_unsigned(), self._rtt.echoed
        with m.State("RESPONSE"):
            m.d.sync += assign(
                x,
                running=reply.exists & qp.running & ~reply.is_endpoint,
                endpoint=reply.is_endpoint & (bth.dest_qp == ENDPOINT_QP),
                from_peer=(packet.source_ip == qp.path.dest_ip) & (packet.ipv6 == qp.path.ipv6),
                age=qp.age(reply.psn),
                cause_age=qp.age(reply.cause),
                our_tail_probe=(probe_id & TAIL_PROBE).any() & (probe_id[8:15] == s.tail_serial),
                newly=sack.rcvd_bytes - s.rcvd_bytes,
            )
            m.d.sync += self._queue.psn.eq(reply.cause)
            m.d.sync += qp.plane.eq(packet.plane)
            self._rtt.take_echo(bth.tx_timestamp, sack.pr)
            m.next = "RESPONSE_CHECK"
        with m.State("RESPONSE_CHECK"):
            m.d.sync += assign(
                x,
                outstanding=x.age < qp.outstanding,
                unacked=x.age < qp.unacked,
                future=x.age[23],
                cause_known=x.cause_age < qp.outstanding,
                stale=x.age[_STALE_BITS:].any(),
            )
            with m.If(x.endpoint):
                qp.set_notice(CqeKind.ENDPOINT_REPLY, status=packet.ipv6, index=bth.psn, value=rtt)
                m.next = "NOTIFY"
            with m.Elif(~x.running | ~x.from_peer):
                m.d.comb += assign(
                    counts, drop_response_qp=~x.running, drop_response_source=x.running
                )
                qp.finish()
            with m.Elif(reply.is_sack):
                m.d.sync += self._queue.psn.eq(sack.cack_psn + sack.sack_offset)
                m.next = "SACK"
            with m.Elif(reply.is_nack):
                m.next = "NACK_PAGE"
            with m.Else():
                m.next = "ACK"

    def _inflight(self) -> Any:
        return saturate(at_least_zero(self._qp.s.inflight), 24)

    def _sack_steps(self) -> None:
        """The pool is given four PSNs in a row: the cause's, and three pages for the bitmap."""
        qp, m, s, x, queue = self._qp, self._qp.m, self._qp.s, self._x, self._queue
        sack, record = self._bth.ext.sack, queue.record
        balance, marked = self._parts.balance, sack.m == SKIP_ONCE
        cause_bit = Signal(PAGE, reset_less=True)
        with m.State("SACK"):
            m.d.sync += [
                x.bits.eq(sack.sack_bitmap << queue.psn[:PAGE_BITS]),
                queue.psn.eq(queue.psn + PAGE),
            ]
            m.d.sync += cause_bit.eq(1 << self._reply.cause[:PAGE_BITS])
            with m.If(x.stale):
                self._ignore()
            with m.Else():
                m.d.comb += [
                    qp.counts.rx_sacks.eq(1),
                    qp.wake.send.eq((s.unsent != 0) | s.resend_pending),
                ]
                qp.answered()
                m.d.comb += balance.news.heard.eq(1)
                m.d.comb += qp.counts.rx_mpr_zero.eq(qp.options.dynamic_mpr & (sack.mpr == 0))
                with m.If(x.newly > 0):
                    m.d.sync += assign(
                        s, rcvd_bytes=sack.rcvd_bytes, inflight=s.inflight - (x.newly << 8)
                    )
                m.next = "SACK_CAUSE"
        with m.State("SACK_CAUSE"):
            m.d.sync += [record.eq(queue.pool.record), queue.psn.eq(queue.psn + PAGE)]
            with m.If(x.cause_known & ~sack.pr):
                queue.mark_arrived(cause_bit)
            m.d.sync += assign(
                qp.begin_feedback(Cause.SACK),
                inflight=self._inflight(),
                acked=saturate(at_least_zero(x.newly) << 8, 24),
                ecn=marked,
                penalty=sack.rcv_cwnd_pen,
                restore=sack.restore_cwnd,
            )
            cause = queue.pool.record
            m.d.sync += x.full_size.eq(x.cause_known & (cause.size > qp.mtu))
            same_kind = x.cause_known & (self._bth.rtx == (cause.resends != 0))
            self._rtt.measure(
                Mux(sack.pr, s.tail_sent, cause.sent), Mux(sack.pr, x.our_tail_probe, same_kind)
            )
            with m.If(x.outstanding):
                self._window.advance(self._reply.psn)
                with m.If(qp.options.dynamic_mpr & (sack.mpr != 0)):
                    self._window.set_mpr(sack.mpr)
            m.next = "SACK_0"
        for n in range(3):
            with m.State(f"SACK_{n}"):
                queue.mark_arrived(x.bits[:PAGE])
                m.d.sync += x.bits.eq(x.bits[PAGE:])
                if n == 0:
                    m.d.sync += x.laggard.eq(balance.laggard)
                    m.d.comb += assign(
                        balance.news, queue_long=marked & ~sack.pr, queue_short=~marked & ~sack.pr
                    )
                if n < 2:
                    m.next = f"SACK_{n + 1}"
                else:
                    self._conclude_sack()

    def _conclude_sack(self) -> None:
        m, s, x, queue = self._qp.m, self._qp.s, self._x, self._queue
        sack, record, health = self._bth.ext.sack, queue.record, self._health
        probe_id = sack.ack_psn_offset.as_unsigned()
        serial, marked = probe_id[8:15], sack.m == SKIP_ONCE
        # A probe is small and may be on a bad path, so its RTT says nothing of the data's.
        sample = self._rtt.sample
        with m.If(sample.valid & ~sack.pr):
            self._rtt.note()
        with m.If(~x.cause_known & (self._qp.feedback.acked == 0) & ~sack.pr):
            self._rtt.overtaken()
        m.d.sync += assign(
            self._qp.feedback,
            rtt=sample.rtt,
            rtt_valid=sample.valid & ~sack.pr & ~x.laggard,
            short=~(x.full_size & sample.valid & sample.sound),
        )
        m.next = "RELEASE"
        with m.If(~sack.pr):
            # Which transmission arrived is certain only if there was one, or two and this is rtx.
            with m.If(x.cause_known & (record.resends == self._bth.rtx)):
                m.d.sync += queue.then_scan.eq(1)
                with m.If(sack.m == 0):
                    self._parts.evs.came_through(record.ev)
                with m.If(marked | (sack.m == ALWAYS_SKIP)):
                    health.tell(record.ev, Mux(marked, News.MARKED, News.LOST))
        with m.Elif((probe_id & TAIL_PROBE).any()):
            m.d.sync += queue.then_scan.eq(x.our_tail_probe)
        # "Always skip" is left unanswered, so the next round counts it as a lost probe.
        with m.Elif((serial == s.round_serial) & (sack.m != ALWAYS_SKIP)):
            health.tell(probe_id, Mux(marked, News.ANSWERED_MARKED, News.ANSWERED))

    def _nack_steps(self) -> None:
        qp, m, x, queue = self._qp, self._qp.m, self._x, self._queue
        reason, record, found = self._bth.ext.nack.reason, queue.record, queue.found
        with m.State("NACK_PAGE"):
            m.d.sync += assign(x, fatal=reason == Reason.UNEXP_EVENT, known=reason.matches(*Reason))
            m.next = "NACK_LOAD"
        with m.State("NACK_LOAD"):
            queue.load()
            self._rtt.measure(queue.pool.record.sent, 1)
            m.next = "NACK"
        with m.State("NACK"):
            fatal = x.fatal
            current = ~found.arrived & ~found.queued & (self._bth.rtx == found.resent)
            with m.If(Mux(fatal, x.unacked, x.known & x.outstanding & current)):
                m.d.comb += qp.counts.rx_nacks.eq(1)
                with m.If(fatal):
                    qp.fail(Status.REM_OP_ERR, self._reply.psn)
                with m.Elif(found.exhausted):
                    qp.fail(Status.RETRY_EXC_ERR)
                with m.Else():
                    qp.answered()
                    queue.declare_lost(Loss.NACKED)
            with m.Else():
                self._ignore()
        with m.State("NACK_TAKEN"):
            trimmed, sample = (
                reason.matches(Reason.TRIMMED, Reason.TRIMMED_LASTHOP),
                self._rtt.sample,
            )
            m.d.comb += self._parts.balance.news.queue_long.eq(trimmed)
            m.d.sync += assign(
                qp.begin_feedback(Cause.NACK),
                inflight=self._inflight(),
                lost=record.size,
                rtt=sample.rtt,
                rtt_valid=sample.valid,
                # What was NACKed came as a header alone, for part of its way at least.
                short=sample.valid,
                trimmed=trimmed,
            )
            with m.If(reason == Reason.TRIMMED):
                self._health.tell(record.ev, News.MARKED)
            with m.Else():
                qp.finish()

    def _ack_step(self) -> None:
        qp, m, s, x = self._qp, self._qp.m, self._qp.s, self._x
        syndrome = self._bth.ext.ack.syndrome
        is_ack = syndrome[5:7] == 0
        with m.State("ACK"):
            m.d.comb += qp.counts.rx_acks.eq(x.unacked | is_ack & ~x.future)
            with m.If(x.unacked & is_ack):
                m.d.sync += assign(s, acked_psn=self._reply.psn, ack_retries=0, solicit_ack=0)
                m.d.comb += qp.wake.complete.eq(s.sent != 0)
                qp.answered()
                with m.If(x.outstanding | s.unanswered):
                    m.d.comb += qp.wake.send.eq((s.unsent != 0) | s.resend_pending)
                with m.If(x.outstanding):
                    self._window.advance(self._reply.psn)
                    m.next = "RELEASE_SOON"
                with m.Else():
                    qp.finish()
            with m.Elif(x.unacked):
                status: Any = Status.BAD_RESP_ERR
                for code, meaning in _NAK_STATUS.items():
                    status = Mux(syndrome == code, meaning, status)
                qp.fail(status, self._reply.psn)
            with m.Elif(is_ack & ~x.future):
                qp.finish()
            with m.Else():
                self._ignore()
