"""The responder: check, admit and answer each request."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field

from mrc_driver.commands import Op, QpState
from mrc_driver.config import FIRST_QP, MAX_WIMM, MPR_UNIT
from mrc_golden.responder.commit import Commit, Kind, Pending
from mrc_golden.responder.sack_bitmap import SackBitmap
from mrc_golden.responder.stash import Immediate, Stash
from mrc_golden.serial import ADDRESS_MASK, PSN_MASK, psn_diff, stamp_diff
from mrc_golden.shared import Command, Entry, Shared, from_peer, mtu_of
from mrc_golden.wire.formats import ECN_CE
from mrc_golden.wire.packets import (
    ENDPOINT_QP,
    LAST,
    ONLY,
    WITH_IMMEDIATE,
    Ack,
    Mark,
    Nack,
    Opcode,
    Packet,
    Probe,
    Reason,
    Sack,
    Syndrome,
    Write,
)

COMMANDS = (Op.SET_MR, Op.START_RESPONDER, Op.FAIL_QP, Op.RESET_QP, Op.SEND_ENDPOINT)
NOTE_EVERY = 32
"""Packets per plane after which the requestor is asked to check the paths that replies take."""

# The counter for each NAK.
_REFUSALS = {
    Syndrome.INVALID_REQUEST: "drop_invalid_request",
    Syndrome.ACCESS_ERROR: "drop_access",
    Syndrome.OPERATION_ERROR: "drop_no_receive",
}


@dataclass(slots=True)
class ResponderQp:
    """The responder's half of a QP. 7.5 lists most of this state."""

    state: QpState = QpState.RESET
    bitmap: SackBitmap = field(default_factory=SackBitmap)
    stash: Stash = field(default_factory=Stash)
    trigger_cnt: int = 0
    rcvd_bytes: int = 0
    admitted: int = 0
    ack_wanted: bool = False
    """An AckReq packet arrived above a gap. This is the prev_ar of 7.5.2."""
    ack_owed: bool = False
    """cack_psn has moved since the last transport ACK."""


class Responder:
    """The responder halves of all QPs, and the inputs that wait for them.

    Each public method is one step, and returns the context that it concerned, if any.
    """

    def __init__(self, shared: Shared, commit: Commit) -> None:
        self._shared, self._commit = shared, commit
        self._options = shared.tables[Op.SET_RESPONDER]
        self.qps: defaultdict[int, ResponderQp] = defaultdict(ResponderQp)
        self.commands: deque[Command] = deque()
        self.doorbells: deque[dict[str, int]] = deque()
        self.requests: list[deque[Packet]] = [deque() for _ in range(shared.config.planes)]

    def command(self) -> int | None:
        op, context, argument = self.commands.popleft()
        if op is Op.SEND_ENDPOINT:
            plane = argument.ev % self._shared.config.evs // self._shared.config.evs_per_plane
            self._commit.queue.append(Pending(Kind.ENDPOINT_SEND, 0, plane=plane, options=argument))
        elif op is Op.START_RESPONDER and self.qps[context].state is QpState.RESET:
            # 7.5: cack_psn and max_rcv_psn start one before the first PSN.
            bitmap = SackBitmap(argument.psn - 1 & PSN_MASK, argument.msn - 1 & PSN_MASK)
            self.qps[context] = ResponderQp(QpState.RUNNING, bitmap, Stash(argument.msn & 0xFFFF))
        elif op is Op.FAIL_QP:
            self._fail(context)
        elif op is Op.RESET_QP:
            self.qps[context] = ResponderQp()
        self._commit.queue.append(Pending(Kind.RESET if op is Op.RESET_QP else Kind.FENCE, context))
        return None if op in (Op.SET_MR, Op.SEND_ENDPOINT) else context

    def requestor_error(self) -> int:
        context = self._shared.requestor_errors.popleft()
        self._fail(context)
        return context

    def commit_error(self) -> int:
        context = self._commit.errors.popleft()
        if self._fail(context):
            self._shared.notes.append((context, True))
        return context

    def doorbell(self) -> int:
        doorbell = self.doorbells.popleft()
        qp = self.qps[doorbell["queue"]]
        if qp.state is QpState.RUNNING:
            qp.stash.posted = doorbell["index"]
        return doorbell["queue"]

    def request(self, plane: int, now: int) -> int | None:
        shared, packet = self._shared, self.requests[plane].popleft()
        context = packet.dest_qp - FIRST_QP
        # 7.3: an endpoint request comes to QP 2, and needs no connection.
        if packet.dest_qp == ENDPOINT_QP and packet.opcode == Opcode.ENDPOINT_REQUEST:
            self._commit.queue.append(Pending(Kind.ENDPOINT_ANSWER, 0, now, plane, packet))
            return None
        if not 0 <= context < shared.config.qps:
            shared.counters["drop_request_qp"] += 1
            return None
        if self.qps[context].state is not QpState.RUNNING:
            shared.counters["drop_request_qp"] += 1
        elif not from_peer(shared.paths[context], packet):
            shared.counters["drop_request_source"] += 1
        else:
            _Request(self, context, packet, plane, now).answer()
        return context

    def _fail(self, context: int) -> bool:
        """Put a running QP in ERROR and flush its receives. Returns whether it was running."""
        qp, options = self.qps[context], self._options[context]
        if qp.state is not QpState.RUNNING:
            return False
        qp.state = QpState.ERROR
        if options.max_wimm:
            self._commit.queue.append(Pending(Kind.FLUSH, context, options=options))
        return True


class _Request:
    """The handling of one packet from the peer of a running QP."""

    def __init__(
        self, responder: Responder, context: int, packet: Packet, plane: int, now: int
    ) -> None:
        self._responder, self._shared = responder, responder._shared
        self._packet, self._plane, self._now = packet, plane, now
        self._context, self._qp = context, responder.qps[context]
        self._path = self._shared.paths[context]
        self._repeat = False
        self._options: Entry = responder._options[context]

    def answer(self) -> None:
        packet, bitmap, counters = self._packet, self._qp.bitmap, self._shared.counters
        window = min(self._options.mpr * MPR_UNIT, self._shared.config.mpr)
        if packet.opcode == Opcode.PROBE:
            # 7.4.6: a probe draws a SACK. Policy: and an ACK, in case the last one was lost.
            # Policy, against 7.5.3: a trimmed probe gets no NACK, as it has no PSN to name.
            if packet.lost_payload:
                counters["drop_trimmed"] += 1
            else:
                self._sack()
                self._ack()
        elif bitmap.is_duplicate(packet.psn, window):
            # 6.3.1: a duplicate is acknowledged again, and not placed.
            # Policy, against 7.5.3: a trimmed one gets no NACK, as no resend is needed.
            counters["drop_duplicate"] += 1
            self._repeat = True
            if not packet.lost_payload:
                # 7.5.2.2: ack_psn_offset has 16 bits, so an older one gets only the ACK.
                if psn_diff(packet.psn, bitmap.cack_psn) >= -(1 << 15):
                    self._sack()
                self._ack()
        elif bitmap.distance(packet.psn) >= window:
            # 6.3.1 drops it silently, yet 7.4.4 has a NACK for it. Policy: a register chooses.
            counters["drop_out_of_window"] += 1
            if self._shared.settings["nack_out_of_window"]:
                self._nack(Reason.PSN_OOR_WINDOW)
        elif packet.lost_payload:
            counters["drop_trimmed"] += 1
            # 7.5.3: a trimmed packet is never placed, and is NACKed if that was negotiated. One
            # that found no buffer always is.
            if self._options.trim_nack or packet.lost_payload is Reason.NO_PKT_BUFFER:
                self._nack(packet.lost_payload)
        elif not isinstance(packet.header, Write) or not self._well_formed(packet.header):
            self._refuse(Syndrome.INVALID_REQUEST)  # 6.3.5: a bad opcode or length
        else:
            self._write(packet.header)

    def _well_formed(self, header: Write) -> bool:
        """6.3.5: whether the length suits the opcode, and an immediate value has room."""
        packet, mtu = self._packet, mtu_of(self._path)
        length, whole = len(packet.payload), header.dma_length
        if packet.opcode in WITH_IMMEDIATE:
            room = min(self._options.max_wimm, MAX_WIMM)
            if self._qp.stash.ahead(header.rqmsn) >= room:
                return False
        if packet.opcode in ONLY:
            return length <= mtu and length == whole
        if packet.opcode in LAST:
            fits, agrees = 0 < length <= mtu, (whole - length) % mtu == 0
        else:
            fits, agrees = length == mtu, True
        # The DMA length is the message's in 6.2.2.2, but 6.3.5 compares it with the packet's.
        # Policy: a peer may send either, unless `check_length` is set.
        return fits and (not self._options.check_length or (agrees and whole > mtu))

    def _write(self, header: Write) -> None:
        """Check a write's rights, and place it. 6.3.1, 6.3.2: that is done in any order."""
        shared, packet, qp = self._shared, self._packet, self._qp
        region = None
        # 6.2.2.2, 6.3.5: the key and bounds are checked for each packet. Policy: an empty write
        # touches no memory, and so needs no key.
        if packet.payload:
            region = shared.region(header.r_key, 32, self._path.pd, header.va, len(packet.payload))
            if not region or not region.remote_write:
                return self._refuse(Syndrome.ACCESS_ERROR)
        if packet.opcode in WITH_IMMEDIATE:
            # 6.3.3: there is no RNR retry, so a missing receive is fatal. Policy: it is checked now
            # and not at completion, so that the NAK can name this packet.
            if not qp.stash.has_receive(header.rqmsn):
                return self._refuse(Syndrome.OPERATION_ERROR)
            qp.stash.put(header.rqmsn, Immediate(packet.psn, header.immdt, header.dma_length))
        if region:
            self._queue(Kind.WRITE, packet.psn)
            shared.out.place(self._plane, header.va + region.offset & ADDRESS_MASK, packet.payload)
        return self._admit()

    def _admit(self) -> None:
        """Record a new packet, complete the receives that it frees, and reply if that is due."""
        shared, packet, qp, bitmap = self._shared, self._packet, self._qp, self._qp.bitmap
        marked = packet.route.ecn == ECN_CE
        shared.counters["rx_admitted"] += 1
        if marked:
            shared.counters["rx_ecn"] += 1
        qp.admitted += 1
        if qp.admitted % (NOTE_EVERY * shared.config.planes) == 0:
            shared.notes.append((self._context, False))
        # 8.3.1: count the nominal size. UEC 3.6.13.9: not for duplicates or trimmed packets.
        qp.rcvd_bytes = qp.rcvd_bytes + packet.udp_length + 40 & 0xFFFFFFFF
        qp.trigger_cnt += max(len(packet.payload), 1024)  # 7.5.2
        moved = bitmap.record(packet.psn, packet.opcode in LAST or packet.opcode in ONLY)
        qp.ack_owed |= moved
        if qp.stash.held:
            for index, immediate in qp.stash.release(bitmap.cack_psn):
                entry = self._queue(Kind.RECEIVE, immediate.psn)
                entry.receive = (index, immediate.value, immediate.length)

        # 7.5.2: a SACK follows enough bytes, AckReq, a mark or a resend. After an AckReq above a
        # gap, another follows when the gaps close.
        whole = bitmap.cack_psn == bitmap.max_rcv
        gap_closed = qp.ack_wanted and whole
        qp.ack_wanted = (qp.ack_wanted or packet.ack_req) and not whole
        over = qp.trigger_cnt > self._options.sack_threshold
        if over or packet.ack_req or marked or packet.rtx or gap_closed:
            self._sack()
            if qp.ack_owed:
                self._ack()
        else:
            bitmap.note_silent(packet.psn, moved)

    def _sack(self) -> None:
        """Queue a SACK. 7.5.2.3: it reflects the packet's entropy and ECN mark."""
        packet, qp, bitmap = self._packet, self._qp, self._qp.bitmap
        probe = packet.header if isinstance(packet.header, Probe) else None
        qp.trigger_cnt = 0
        offset, bits = bitmap.take_slice()
        self._queue(Kind.REPLY, bitmap.cack_psn).reply = Sack(
            m=Mark.SKIP_ONCE if packet.route.ecn == ECN_CE else Mark.NONE,
            pr=probe is not None,
            ack_psn_offset=(
                stamp_diff(probe.probe_id, 0) if probe else psn_diff(packet.psn, bitmap.cack_psn)
            ),
            entropy=packet.route.entropy,
            cack_psn=bitmap.cack_psn,
            # 7.5.4: 0 unless dynamic MPR is on. 7.5.2 would have it in every SACK.
            mpr=self._options.mpr if self._options.dynamic_mpr else 0,
            sack_offset=offset,
            sack_bitmap=bits,
            ooo_count=bitmap.ooo_count,
            rcvd_bytes=qp.rcvd_bytes + 255 >> 8 & PSN_MASK,  # 7.5.5.4: units of 256, rounded up
        )

    def _ack(self) -> None:
        """Queue a transport ACK. 7.5.5: its PSN is cack_psn.

        6.3.1 asks for ACKs as in RC. Policy: one goes with each SACK for which cack_psn has moved,
        so that no rule of its own is needed.
        """
        self._qp.ack_owed = False
        bitmap = self._qp.bitmap
        self._queue(Kind.REPLY, bitmap.cack_psn).reply = Ack(Syndrome.ACK, bitmap.msn)

    def _nack(self, reason: Reason) -> None:
        packet = self._packet
        self._queue(Kind.REPLY, packet.psn).reply = Nack(reason, packet.route.entropy, packet.psn)

    def _refuse(self, syndrome: Syndrome) -> None:
        """Queue a NAK, and fail both halves of the QP (6.3.5)."""
        self._shared.counters[_REFUSALS[syndrome]] += 1
        # A NAK acknowledges nothing, so messages that are whole get their ACK first.
        if self._qp.ack_owed:
            self._ack()
        self._queue(Kind.REPLY, self._packet.psn).reply = Ack(syndrome, self._qp.bitmap.msn)
        self._responder._fail(self._context)
        self._shared.notes.append((self._context, True))

    def _queue(self, kind: Kind, psn: int) -> Pending:
        entry = Pending(kind, self._context, self._now, self._plane, self._packet, psn)
        entry.options, entry.repeat = self._options, self._repeat
        self._responder._commit.queue.append(entry)
        return entry
