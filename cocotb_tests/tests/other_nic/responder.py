"""The device's responder. PSNs are counted from the first, and never wrap."""

from collections import deque

from mrc_cocotb.conform.wire import PSNS, signed
from mrc_driver import Completion, CompletionOp, Status
from mrc_golden.wire.packets import LAST, ONLY, WITH_IMMEDIATE, WRITES, Opcode

ACK, INVALID, ACCESS, OPERATION = 0x1F, 0x61, 0x62, 0x63


class Responder:
    def __init__(self, qp):
        self.qp, self.design, self.breaks = qp, qp.design, qp.breaks
        self.contrary, self.first = qp.design.contrary, qp.connection.peer_psn
        self.receives, self.held, self.asked = deque(), {}, set()
        self.expected = self.bytes = self.immediates = self.last_id = 0
        self.msn = 0xFFFFFE * self.contrary

    def take(self, packet, trimmed):
        n = self.expected + signed(packet.psn - self.first - self.expected, 24)
        if self.breaks("responder_psn_wraps"):
            n = packet.psn - self.first
        if self.breaks("psn_half_the_space_ahead_is_dropped") and n > 1 << 22:
            n -= PSNS
        window = self.design.mpr + self.breaks("psn_beyond_the_window_is_dropped")
        if packet.opcode == Opcode.ENDPOINT_REQUEST:
            self._endpoint(packet)
        elif packet.opcode == Opcode.PROBE:
            self._probe(packet, n, trimmed)
        elif trimmed:
            self._trimmed(packet, n)
        elif n < self.expected or n in self.held:
            self._duplicate(packet, n)
        elif n < self.expected + window - self.breaks("whole_window_is_tracked"):
            self._new(packet, n)
        elif self.contrary:
            self._nack(packet, 0x0B)

    def _endpoint(self, packet):
        if not (self.breaks("endpoint_ids_have_no_order") and packet.psn < self.last_id):
            self.last_id = packet.psn
            self._reply(Opcode.ENDPOINT_RESPONSE, packet, qp=2, psn=packet.psn, op=packet.op)

    def _probe(self, packet, n, trimmed):
        if self.breaks("probe_takes_no_psn") and n == self.expected:
            self.expected += 1
        if self.breaks("probe_psn_is_neither_read_nor_reflected") and n > self.design.mpr:
            return
        if trimmed and self.contrary:
            self._nack(packet, 1)
        elif not (trimmed and self.breaks("probe_marked_as_trimmed_is_answered")):
            self._sack(packet, packet.probe_id, pr=1, psn=0)

    def _trimmed(self, packet, n):
        if self.breaks("trimmed_packet_does_not_count_as_received") and n == self.expected:
            self.expected += 1
        if n >= self.expected or not self.breaks("trimmed_duplicate_draws_a_nack"):
            last_hop = packet.dscp == self.design.dscp_trimmed_lasthop and not self.contrary
            self._nack(packet, 1 + last_hop, udp_length=packet.udp_length)

    def _duplicate(self, packet, n):
        below = n < self.expected
        if self.breaks("duplicate_is_acknowledged") or (
            self.breaks("very_old_duplicate_is_acknowledged") and n < -self.design.mpr
        ):
            return
        if self.breaks(f"duplicate{'' if below else '_above_a_hole'}_is_not_placed_again"):
            self._place(packet)
        if self.breaks("duplicate_immediate_completes_once"):
            self._complete(packet)
        self._ack(packet)

    def _new(self, packet, n):
        if n > self.expected and self.breaks("packets_out_of_order_are_kept"):
            return
        opens = packet.opcode in (Opcode.WRITE_FIRST, *ONLY)
        alone = not opens and n > self.expected and n - 1 not in self.held
        if alone and self.breaks("opcodes_may_arrive_in_any_sequence"):
            return self._refuse(packet, INVALID)
        if syndrome := self._error(packet):
            return self._refuse(packet, syndrome)
        self.held[n] = packet
        self.bytes += packet.udp_length + 40 * (not self.breaks("rcvd_bytes_counts_nominal_sizes"))
        if not self.contrary:  # Placing out of order is only a SHOULD.
            self._place(packet)
        if self._completes_early(packet, n):
            self._complete(packet)
            self.held[n] = packet.but(opcode=packet.opcode - 1)
        if packet.ack_req:
            self.asked.add(n)
        while ready := self.held.pop(self.expected, None):
            if self.contrary:
                self._place(ready)
            if not self._complete(ready):
                return self._refuse(ready, OPERATION)
            self.msn += ready.opcode in LAST | ONLY or self.breaks("ack_msn_counts_messages")
            self.expected += 1
        due = {asked for asked in self.asked if asked < self.expected}
        self.asked -= due
        forgets = self.breaks("sack_follows_when_the_holes_below_an_ack_request_close")
        if packet.ack_req if forgets else due or not self.contrary:
            self._sack(packet, n - self.expected + 1)
        if self.breaks("ack_does_not_pass_a_hole"):
            self._ack(packet, psn=packet.psn)
        elif packet.ack_req if self.breaks(_ACK_OWED) else due:
            self._ack(packet)

    def _completes_early(self, packet, n):
        earlier = [p for k, p in self.held.items() if k < n and p.msn == packet.msn]
        if self.breaks("immediate_waits_for_its_own_message"):
            return packet.opcode == Opcode.WRITE_LAST_IMM and not earlier
        rules = "immediate_waits_for_earlier_writes", "immediates_complete_in_the_order_sent"
        return packet.opcode == Opcode.WRITE_ONLY_IMM and self.breaks(*rules)

    def _error(self, packet):
        breaks, mtu, length = self.breaks, self.design.mtu, len(packet.payload)
        memory = self.qp.device.regions.get(packet.r_key)
        if breaks("wrong_r_key_is_refused"):
            memory = memory or next(iter(self.qp.device.regions.values()))
        start = packet.va - memory.address if memory else 0
        room = len(memory.data) - breaks("write_may_fill_its_region") if memory else 0
        if breaks("write_that_wraps_the_address_space_is_refused") and packet.va + length > 2**64:
            return None
        if breaks("bounds_are_checked_in_each_packet") and packet.opcode in LAST:
            return None
        stashed = sum(held.opcode in WITH_IMMEDIATE for held in self.held.values())
        stash = self.design.max_wimm - breaks("max_wimm_immediates_are_stashed")
        full = packet.opcode in WITH_IMMEDIATE and stashed >= stash
        op = packet.opcode
        checks = [
            ("unsupported_opcode_is_refused", INVALID, op not in WRITES),
            ("short_first_packet_is_refused", INVALID, op == 0xC6 and length < mtu),
            ("short_middle_packet_is_refused", INVALID, op == 0xC7 and length < mtu),
            ("empty_last_packet_is_refused", INVALID, op in LAST and not length),
            ("payload_above_the_mtu_is_refused", INVALID, length > mtu),
            (_ONLY_SHORT, INVALID, op in ONLY and length != packet.dma_length),
            (_LAST_LONG, INVALID, op in WRITES and length > packet.dma_length),
            (None, OPERATION if breaks("immediate_beyond_the_stash_is_refused") else INVALID, full),
            (None, ACCESS, not memory),
            ("region_without_remote_write_is_refused", ACCESS, memory and not memory.remote_write),
            ("write_before_the_region_is_refused", ACCESS, start < 0),
            ("write_past_the_region_is_refused", ACCESS, start + length > room),
        ]
        if op not in WRITES:
            checks = checks[:1]
        return next((code for rule, code, bad in checks if bad and not (rule and breaks(rule))), 0)

    def _place(self, packet):
        if memory := self.qp.device.regions.get(packet.r_key):
            payload = packet.payload + bytes(packet.pad * self.breaks("pad_bytes_are_not_placed"))
            for at, byte in enumerate(payload, packet.va - memory.address):
                if 0 <= at < len(memory.data):
                    memory.data[at] = byte

    def _complete(self, packet):
        """False if there is no receive for it, or it is not the one expected."""
        if packet.opcode not in WITH_IMMEDIATE:
            return packet.rqmsn < 2 or not self.breaks("rqmsn_of_a_plain_write_is_ignored")
        if not self.receives:
            return self.breaks("immediate_without_a_receive_is_refused")
        self.immediates += 1
        if self.breaks("rqmsn_may_start_at_zero") and packet.rqmsn != self.immediates:
            return False
        if self.breaks("rqmsn_may_start_anywhere_and_wrap") and packet.rqmsn > self.immediates:
            return False
        wr_id, op = self.receives.popleft(), CompletionOp.RECEIVE
        done = Completion(wr_id, Status.SUCCESS, self.qp.number, op, 0, packet.immediate)
        self.qp.device.completions.append(done)
        return True

    def _refuse(self, packet, syndrome):
        self._ack(packet, syndrome=syndrome, psn=packet.psn)
        self.qp.failed = not self.breaks("qp_takes_nothing_after_an_invalid_opcode")

    def _reply(self, opcode, cause, **fields):
        stamp = cause.stamp * (cause.ftype == 1)
        private = cause.tsr and not self.breaks("service_time_leaves_a_private_timestamp_alone")
        idle = self.breaks(
            "endpoint_response_has_the_service_time"
            if opcode == Opcode.ENDPOINT_RESPONSE
            else "service_time_is_added_to_the_timestamp"
            if cause.ftype
            else "service_time_is_reported_without_a_timestamp"
        )
        if self.qp.connection.service_time and not private and not idle:
            stamp += self.design.latency_ns // 128
        ids = [self.qp.connection.peer_qp, self.qp.number][:: -1 if self.contrary else 1]
        usual = {
            "plane": cause.plane ^ self.contrary,
            "psn": self.first + self.expected - 1,
            "rtx": cause.rtx,
            "entropy": (cause.label & 0xFFFF) << 16 | cause.port,
            "stamp": stamp,
            "spdcid": ids[0],
            "dpdcid": ids[1],
        }
        self.qp.send(opcode, **usual | fields)

    def _ack(self, cause, **fields):
        self._reply(Opcode.ACK, cause, **{"syndrome": ACK, "msn": self.msn, "rtx": 0} | fields)

    def _nack(self, cause, reason, **fields):
        psn = cause.psn
        self._reply(Opcode.NACK, cause, reason=reason, psn=psn, nack_psn=psn, cc_type=2, **fields)

    def _sack(self, cause, offset, **fields):
        cack = self.expected - 1
        if self.breaks("cack_psn_stops_at_the_first_hole"):
            cack = max(self.held, default=cack)
        if self.breaks("cack_psn_starts_below_the_first_psn"):
            cack = max(cack, 0)
        base = cack + 1 if self.contrary else max(cack, max(self.held, default=0) - 63)
        bits = [n <= cack or n in self.held for n in range(base, base + 64)]
        self._reply(
            Opcode.SACK,
            cause,
            m=cause.ecn == 3,
            ack_psn_offset=offset,
            cack_psn=self.first + cack,
            mpr=self.design.mpr // 128 * (self.qp.connection.dynamic_mpr or self.contrary),
            sack_offset=base - cack,
            bitmap=sum(bit << n for n, bit in enumerate(bits[:: -1 if self.contrary else 1])),
            ooo_count=len(self.held),
            rcvd_bytes=-(-self.bytes // 256),
            **fields,
        )


_ACK_OWED = "ack_request_above_a_hole_is_answered_when_it_closes"
_ONLY_SHORT = "only_packet_short_of_its_dma_length_is_refused"
_LAST_LONG = "last_packet_above_its_dma_length_is_refused"
