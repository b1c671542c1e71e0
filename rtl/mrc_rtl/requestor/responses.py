"""Whose response it is, and what a QP makes of a NACK or a transport ACK."""

from amaranth.hdl import Mux, ValueLike

from mrc_driver.rings import CqeKind, Status
from mrc_rtl.congestion.slot import Cause
from mrc_rtl.descriptors import ENDPOINT_QP, Reason, Syndrome
from mrc_rtl.lib.block import Declared, assign, field
from mrc_rtl.requestor.parts import Parts
from mrc_rtl.requestor.path_health import News
from mrc_rtl.requestor.qp import Qp
from mrc_rtl.requestor.record_pool import Loss
from mrc_rtl.requestor.reply import Reply
from mrc_rtl.requestor.sacks import Sacks
from mrc_rtl.requestor.sending import TAIL_PROBE
from mrc_rtl.requestor.steps import Step

_STALE_BITS = 14  # a SACK so far behind is useless, and may be of an earlier connection
# 6.2.4: a NAK fails the work request, as in RC.
_NAK_STATUS = {
    Syndrome.INVALID_REQUEST: Status.REM_INV_REQ_ERR,
    Syndrome.ACCESS_ERROR: Status.REM_ACCESS_ERR,
    Syndrome.OPERATION_ERROR: Status.REM_OP_ERR,
}


class Nack(Declared):
    fatal = field()  # 7.4.4: one reason fails the QP
    known = field()  # and six others ask for a resend


class Responses:
    """A transport ACK takes 4 cycles if a SACK came before it, and a NACK 9."""

    def __init__(self, qp: Qp, parts: Parts) -> None:
        self._qp, self._parts, self._rtt, self._queue = qp, parts, parts.rtt, parts.queue
        self.reply = Reply(qp)
        self._sacks = Sacks(qp, parts, self.reply)

    def steps(self) -> None:
        self._check_steps()
        self._sacks.steps()
        self._nack_steps()
        self._ack_step()

    def _check_steps(self) -> None:
        qp, m, s, x = self._qp, self._qp.m, self._qp.s, self.reply.standing
        reply, packet, bth = self.reply.taken, self.reply.packet, self.reply.bth
        sack = bth.ext.sack
        probe_id = sack.ack_psn_offset.as_unsigned()  # 7.4.6
        with m.State(Step.RESPONSE):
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
            with m.If(reply.is_sack):
                self._sacks.locate()
            m.d.sync += qp.plane.eq(packet.plane)
            self._parts.work.look_at(s.head)
            self._rtt.take_echo(bth.tx_timestamp, sack.pr)
            m.next = Step.RESPONSE_CHECK
        with m.State(Step.RESPONSE_CHECK):
            qp.rely_on(qp.outstanding, qp.unacked)
            m.d.sync += assign(
                x,
                outstanding=x.age < qp.outstanding,
                unacked=x.age < qp.unacked,
                future=x.age[23],
                cause_known=x.cause_age < qp.outstanding,
                stale=x.age[_STALE_BITS:].any(),
                covers_head=self._parts.work.age >= x.age,
            )
            with m.If(x.endpoint):
                rtt = self._rtt.echoed  # 6.5.2
                qp.set_notice(CqeKind.ENDPOINT_REPLY, status=packet.ipv6, index=bth.psn, value=rtt)
                m.next = Step.NOTIFY
            with m.Elif(~x.running | ~x.from_peer):
                m.d.comb += assign(
                    qp.counts, drop_response_qp=~x.running, drop_response_source=x.running
                )
                qp.finish()
            with m.Elif(reply.is_sack):
                self._sacks.begin()
            with m.Elif(reply.is_nack):
                m.next = Step.NACK_PAGE
            with m.Else():
                m.next = Step.ACK

    def _nack_steps(self) -> None:
        qp, m, reply, queue = self._qp, self._qp.m, self.reply, self._queue
        reason, record, found = reply.bth.ext.nack.reason, queue.record, queue.found
        x, standing = Nack("nack", qp.whole), reply.standing
        with m.State(Step.NACK_PAGE):
            m.d.sync += assign(x, fatal=reason == Reason.UNEXP_EVENT, known=reason.matches(*Reason))
            m.next = Step.NACK_LOAD
        with m.State(Step.NACK_LOAD):
            queue.load(queue.psn)
            m.next = Step.NACK_JUDGE
        with m.State(Step.NACK_JUDGE):
            self._rtt.measure(record.sent, 1)
            m.next = Step.NACK
        with m.State(Step.NACK):
            qp.rely_on(found.arrived, found.queued, found.resent, found.exhausted)
            # Or else one loss would cost two retries.
            current = ~(found.arrived | found.queued).any() & (reply.bth.rtx == found.resent)
            with m.If(Mux(x.fatal, standing.unacked, x.known & standing.outstanding & current)):
                m.d.comb += qp.counts.rx_nacks.eq(1)
                with m.If(x.fatal):
                    qp.fail(Status.REM_OP_ERR, reply.taken.psn)
                with m.Elif(found.exhausted):
                    qp.fail(Status.RETRY_EXC_ERR)  # 7.4.4: each NACK is a retry
                with m.Else():
                    qp.answered()
                    queue.declare_lost(Loss.NACKED)
            with m.Else():
                reply.ignore()
        with m.State(Step.NACK_TAKEN):
            trimmed = reason.matches(Reason.TRIMMED, Reason.TRIMMED_LASTHOP)
            sample = self._rtt.sample
            self._rtt.rely_on_sample()
            m.d.comb += self._parts.balance.news.queue_long.eq(trimmed)
            # 8.5: the packet's size and RTT go to congestion control.
            m.d.sync += assign(
                qp.begin_feedback(Cause.NACK),
                inflight=reply.inflight(),
                lost=record.size,
                rtt=sample.rtt,
                rtt_valid=sample.valid,
                # What was NACKed came as a header alone, for part of its way at least.
                short=sample.valid,
                trimmed=trimmed,
            )
            # 9.3.1: a trim puts the EV in SKIP, unless it was on the last hop.
            with m.If(reason == Reason.TRIMMED):
                self._parts.health.tell(record.ev, News.MARKED)
            with m.Else():
                qp.finish()

    def _ack_step(self) -> None:
        qp, m, s, x = self._qp, self._qp.m, self._qp.s, self.reply.standing
        syndrome, psn = self.reply.bth.ext.ack.syndrome, self.reply.taken.psn
        is_ack = syndrome[5:7] == 0
        with m.State(Step.ACK):
            m.d.comb += qp.counts.rx_acks.eq(x.unacked | is_ack & ~x.future)
            with m.If(x.unacked & is_ack):
                m.d.sync += assign(s, acked_psn=psn, ack_retries=0, solicit_ack=0)
                m.d.comb += qp.wake.complete.eq((s.sent != 0) & x.covers_head)
                qp.answered()
                with m.If(x.outstanding | s.unanswered):
                    m.d.comb += qp.wake.send.eq((s.unsent != 0) | s.resend_pending)
                with m.If(x.outstanding):  # 7.2.1: an ACK may stand for a SACK
                    self._parts.window.advance(psn)
                    m.next = Step.RELEASE_SOON
                with m.Else():
                    qp.finish()
            with m.Elif(x.unacked):
                status: ValueLike = Status.BAD_RESP_ERR
                for code, meaning in _NAK_STATUS.items():
                    status = Mux(syndrome == code, meaning, status)
                qp.fail(status, psn)
            with m.Elif(is_ack & ~x.future):
                qp.finish()
            with m.Else():
                self.reply.ignore()
