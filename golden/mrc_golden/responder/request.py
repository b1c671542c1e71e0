"""What the responder does with one packet from the peer of a running QP."""

from __future__ import annotations

from dataclasses import dataclass, field

from mrc_driver.commands import Op, QpState
from mrc_driver.config import MAX_WIMM, MPR_UNIT
from mrc_golden.responder.commit import Commit, Kind, Pending
from mrc_golden.responder.sack_bitmap import SackBitmap
from mrc_golden.responder.stash import Immediate, Stash
from mrc_golden.serial import ADDRESS_MASK, PSN_MASK, psn_diff, stamp_diff
from mrc_golden.shared import Entry, Shared, mtu_of
from mrc_golden.wire.formats import ECN_CE
from mrc_golden.wire.packets import (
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

    def fail(self, context: int, options: Entry, commit: Commit) -> bool:
        """Enter ERROR and flush the receives, if the QP is running. Returns whether it was."""
        if self.state is not QpState.RUNNING:
            return False
        self.state = QpState.ERROR
        if options.max_wimm:
            commit.queue.append(Pending(Kind.FLUSH, context, options=options))
        return True


class Request:
    """Checks, admits and answers one packet."""

    def __init__(
        self,
        shared: Shared,
        commit: Commit,
        qp: ResponderQp,
        context: int,
        packet: Packet,
        plane: int,
        now: int,
    ) -> None:
        self._shared, self._commit = shared, commit
        self._packet, self._plane, self._now = packet, plane, now
        self._context, self._qp = context, qp
        self._path = self._shared.paths[context]
        self._repeat = False
        self._options: Entry = shared.tables[Op.SET_RESPONDER][context]

    def answer(self) -> None:
        packet, bitmap, counters = self._packet, self._qp.bitmap, self._shared.counters
        window = min(self._options.mpr * MPR_UNIT, self._shared.config.mpr)
        if packet.opcode == Opcode.PROBE:
            self._probe()
        elif bitmap.is_duplicate(packet.psn, window):
            counters["drop_duplicate"] += 1
            self._repeat = True
            self._duplicate()
        elif bitmap.distance(packet.psn) >= window:
            # 6.3.1 drops it silently, yet 7.4.4 has a NACK for it. Policy: a register chooses.
            counters["drop_out_of_window"] += 1
            if self._shared.settings["nack_out_of_window"]:
                self._nack(Reason.PSN_OOR_WINDOW)
        elif packet.lost_payload:
            counters["drop_trimmed"] += 1
            self._payload_lost(packet.lost_payload)
        elif not isinstance(packet.header, Write) or not self._well_formed(packet.header):
            self._refuse(Syndrome.INVALID_REQUEST)  # 6.3.5: a bad opcode or length
        else:
            self._write(packet.header)

    def _probe(self) -> None:
        """7.4.6: a probe draws a SACK, trimmed or not. Policy: and an ACK, lest one was lost."""
        self._sack()
        self._ack()

    def _duplicate(self) -> None:
        """6.3.1: a duplicate is acknowledged again, and not placed. 7.5.3: unless it is trimmed."""
        if self._packet.lost_payload:
            return self._payload_lost(self._packet.lost_payload)
        # 7.5.2.2: ack_psn_offset has 16 bits, so an older one gets only the ACK.
        if psn_diff(self._packet.psn, self._qp.bitmap.cack_psn) >= -(1 << 15):
            self._sack()
        return self._ack()

    def _payload_lost(self, reason: Reason) -> None:
        """7.5.3: a trim is NACKed if that was negotiated, and a lack of buffer always is."""
        if self._options.trim_nack or reason is Reason.NO_PKT_BUFFER:
            self._nack(reason)

    def _well_formed(self, header: Write) -> bool:
        """6.3.5: whether the length suits the opcode, and an immediate value has room."""
        packet, mtu = self._packet, mtu_of(self._path)
        length, whole = len(packet.payload), header.dma_length
        if packet.opcode in WITH_IMMEDIATE:
            room = min(self._options.max_wimm, MAX_WIMM)
            if self._qp.stash.span_with(header.rqmsn) > room:
                return False
        if packet.opcode in ONLY:
            return length <= mtu and length == whole
        if packet.opcode in LAST:
            fits, agrees = 0 < length <= mtu, (whole - length) % mtu == 0
        else:
            fits, agrees = length == mtu, True
        return fits and self._within(whole, agrees and whole > mtu)

    def _within(self, dma_length: int, is_of_the_message: bool) -> bool:
        """6.3.5: a payload is no longer than its DMA length, which 6.2.2.2 makes the message's.

        Policy: a peer may send the packet's instead, unless `check_length` is set.
        """
        if self._options.check_length:
            return is_of_the_message
        return len(self._packet.payload) <= dma_length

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
        self._qp.fail(self._context, self._options, self._commit)
        self._shared.notes.append((self._context, True))

    def _queue(self, kind: Kind, psn: int) -> Pending:
        entry = Pending(kind, self._context, self._now, self._plane, self._packet, psn)
        entry.options, entry.repeat = self._options, self._repeat
        self._commit.queue.append(entry)
        return entry
