"""The device's requestor. PSNs are counted from the first, and never wrap."""

from collections import deque
from dataclasses import dataclass

from mrc_cocotb.conform.wire import signed
from mrc_driver import Completion, Status
from mrc_golden.wire.packets import Opcode

NAKS = {0x61: Status.REM_INV_REQ_ERR, 0x62: Status.REM_ACCESS_ERR, 0x63: Status.REM_OP_ERR}


@dataclass
class Record:
    opcode: int
    fields: dict
    ev: int = 0
    resends: int = 0
    timer: int = 0
    sacked: bool = False
    hurried: bool = False


class Requestor:
    def __init__(self, qp):
        self.qp, self.design, self.breaks = qp, qp.design, qp.breaks
        self.connection, self.contrary = qp.connection, qp.design.contrary
        self.first = self.connection.first_psn
        self.records, self.work = [], deque()
        self.sent = self.acked = self.arrived = self.timer = self.expiries = 0
        self.msn, self.rqmsn = (0xFFFD, 0xFFFE) if self.contrary else (0, 0)
        self.mpr = self.connection.peer_mpr
        self.evs = deque(0xFF06 - n if self.contrary else 0xC000 + n for n in range(qp.design.evs))

    def post(self, wr_id, data, to, immediate):
        mtu, breaks = self.design.mtu, self.breaks
        starts = range(0, len(data) or 1, mtu)
        self.msn += 1
        self.rqmsn += immediate is not None or breaks("rqmsn_numbers_the_immediates")
        for start in starts:
            last = start == starts[-1]
            opcode = 0xC6 + bool(start) if not last else 0xC8 if start else 0xCA
            self.msn += bool(start) and breaks("msn_numbers_the_messages")
            fields = {
                "msn": self.msn,
                "rqmsn": self.rqmsn,
                "va": to.address + start * (not breaks("address_advances_by_the_mtu")),
                "r_key": to.key,
                "dma_length": len(data),
                "immediate": immediate or 0,
                "payload": data[start : start + mtu],
                "ack_req": last or self.contrary,
            }
            self.records.append(Record(opcode + (last and immediate is not None), fields))
        self.work.append((wr_id, len(self.records)))
        if self.qp.failed:
            self._fail(Status.WR_FLUSH_ERR)
            if breaks("failed_qp_sends_nothing"):
                self._transmit(len(self.records) - 1)
        self._send_new()

    def _send_new(self):
        edge = self.arrived + self.mpr + self.breaks("requestor_keeps_within_the_window")
        while self.sent < min(len(self.records), edge) and not self.qp.failed:
            flying = sum(not record.sacked for record in self.records[self.arrived : self.sent])
            if flying >= self.design.window:
                return
            self.sent += 1
            self._transmit(self.sent - 1)

    def _transmit(self, n, nacked=False):
        record = self.records[n]
        if not (record.resends and self.breaks("writes_get_round_a_dead_path")):
            self.evs.rotate()
            if self.evs[0] == record.ev:
                self.evs.rotate()
            record.ev = self.evs[0]
        fields = record.fields | {"psn": self.first + n, "rtx": record.resends > 0}
        if self.contrary:
            fields |= {"label": record.ev * 7 & 0xFFFFF}
        else:
            fields |= {"ts": 1, "ftype": 1, "stamp": int(self.qp.device.now_ns // 128) + 1}
        self.qp.send(record.opcode, port=record.ev, plane=record.ev % 2, **fields)
        if nacked and self.breaks("nack_leaves_the_timer_running"):
            return
        afresh = nacked and not self.breaks("nack_restarts_the_timer_at_its_first_value")
        retries = 0 if afresh else record.resends
        if not self.contrary:
            self._start_timer(record, n, retries)
        elif n == self.acked and nacked:
            self._start_timer(self, None, retries)
        elif n == self.acked and not record.resends:
            self._start_timer(self, None, 0)
            # A tail probe that is made of data.
            self.qp.device.after(4000 * self.design.patience_us, self._hurry, n)

    def _start_timer(self, owner, n, retries):
        """The contrary device has one timer for the QP, which runs slow, as RC allows."""
        c, breaks = self.connection, self.breaks
        if breaks("each_qp_has_its_own_timeout"):
            c = next(iter(self.qp.device.qps.values())).connection
        linear = 0 if breaks("linear_retries_wait_alike") else c.retry_linear
        doublings = max(0, retries - linear + self.contrary)
        doublings *= not breaks("exponential_retries_wait_twice_as_long")
        wait_ns = (1024 << c.timeout + doublings) * (1.5 if self.contrary else 1)
        owner.timer += 1
        wait_ns /= 2 if breaks("timer_does_not_expire_early") else 1
        self.qp.device.after(wait_ns, self._expire, owner, owner.timer, n)

    def _expire(self, owner, timer, n):
        n = self.acked if n is None else n
        if timer != owner.timer or not self.acked <= n < self.sent or self.qp.failed:
            return
        if self.breaks("timer_resends_a_lost_packet") or (
            self.records[n].sacked and self.breaks("timer_runs_until_the_transport_ack")
        ):
            return
        if self.contrary:
            self.expiries += 1
            self._start_timer(self, None, self.expiries)
            n = self.arrived if self.arrived < self.sent else n
        self._retry(n, self.breaks("qp_fails_when_the_retries_run_out"))

    def _retry(self, n, forever, nacked=False):
        record, c = self.records[n], self.connection
        free = record.hurried and self.contrary
        if record.resends - free >= c.retry_linear + c.retry_exponential and not forever:
            return self._fail(Status.RETRY_EXC_ERR)
        record.resends += 1
        self._transmit(n, nacked)

    def _hurry(self, n):
        record = self.records[n]
        once = record.resends and not self.breaks("sacks_draw_one_resend_at_most")
        if not (once or record.sacked or n < self.acked or self.qp.failed or record.resends > 3):
            record.hurried = True
            record.resends += 1
            self._transmit(n)

    def _fail(self, status):
        self.qp.failed = True
        while self.work:
            self._complete(status)
            status = Status.WR_FLUSH_ERR
            if self.breaks("nak_flushes_the_later_writes"):
                return

    def _complete(self, status, index=0):
        wr_id, _ = self.work[index]
        del self.work[index]
        self.qp.device.completions.append(Completion(wr_id, status, self.qp.number))

    def _number(self, psn):
        return signed(psn - self.first, 24)

    def take(self, packet):
        {Opcode.ACK: self._ack, Opcode.SACK: self._sack, Opcode.NACK: self._nack}[packet.opcode](
            packet
        )
        while self.arrived < self.sent and self.records[self.arrived].sacked:
            self.arrived += 1
        self._send_new()

    def _ack(self, packet):
        n, breaks = self._number(packet.psn), self.breaks
        if breaks("ack_of_an_unsent_psn_is_ignored"):
            n = min(n, self.sent - 1)
        if breaks("old_ack_is_ignored") and n < self.acked - 1:
            return self._fail(Status.BAD_RESP_ERR)
        if not self.acked <= n < self.sent:
            return
        if breaks("replies_may_come_on_another_plane") and packet.plane != self.records[n].ev % 2:
            return
        if packet.syndrome in NAKS:
            self._acknowledge(n)
            self._fail(NAKS[packet.syndrome])
        else:
            self._acknowledge(n + 1)

    def _acknowledge(self, count):
        for record in self.records[self.acked : count]:
            record.sacked = True
        self.acked, self.expiries = max(self.acked, count), 0
        if self.contrary:
            self._start_timer(self, None, 0)
        eager = self.breaks("ack_of_part_of_a_message_does_not_complete_it")
        while due := sum(end <= count + eager for _, end in self.work):
            backwards = self.breaks("one_ack_completes_all_earlier_messages_in_order")
            self._complete(Status.SUCCESS, (due - 1) * backwards)

    def _sack(self, packet):
        cack, breaks = self._number(packet.cack_psn), self.breaks
        cause = cack + signed(packet.ack_psn_offset, 16)
        if cack + 2 < self.arrived and breaks("overtaken_sack_does_no_harm"):
            return self._fail(Status.BAD_RESP_ERR)
        follows = self.connection.dynamic_mpr and not breaks("dynamic_mpr_shrinks_the_window")
        follows |= breaks("mpr_in_a_sack_is_ignored_unless_dynamic")
        if packet.mpr and cack >= self.arrived and follows:
            self.mpr = 128 * packet.mpr
        base = cack + signed(packet.sack_offset, 16)
        bits = [packet.bitmap >> n & 1 for n in range(64)][:: -1 if self.contrary else 1]
        listed = [base + n for n, bit in enumerate(bits) if bit]
        for n in (*range(self.arrived, cack + 1), cause, *listed):
            if 0 <= n < self.sent:
                self.records[n].sacked = True
        ev = packet.entropy & 0xFFFF
        if packet.m == 2 and ev in self.evs and not breaks("ev_reported_bad_is_left"):
            self.evs.remove(ev)
        if breaks("sack_does_not_complete_a_write"):
            self._acknowledge(cack + 1)
        ends = [end for _, end in self.work]
        if breaks("later_message_waits_for_an_earlier_one") and cause + 1 in ends[1:]:
            self._complete(Status.SUCCESS, ends.index(cause + 1))
        lead = 1 if breaks("slight_reordering_draws_no_resend") else 16
        if cause - cack > lead and not breaks("sacks_draw_a_resend_before_the_timer"):
            self._hurry(cack + 1)

    def _nack(self, packet):
        n = self._number(packet.nack_psn)
        if not self.acked <= n < self.sent:
            if self.breaks("nack_of_an_acknowledged_packet_does_no_harm"):
                self._fail(Status.BAD_RESP_ERR)
        elif packet.reason == 0x19:
            self._fail(Status.REM_OP_ERR)
        elif packet.reason in (1, 2, 6, 7, 0x0A, 0x0B):
            self._retry(n, self.breaks("nacks_use_up_the_retries"), nacked=True)
