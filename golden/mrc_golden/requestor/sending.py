"""What a QP sends next: new packets, resends and probes."""

from __future__ import annotations

from enum import Enum, auto

from mrc_driver.commands import QpState
from mrc_driver.config import FIRST_QP
from mrc_driver.profile import EvState
from mrc_golden.requestor.qp import TAIL_PROBE, RequestorQp
from mrc_golden.requestor.retransmission_queue import Loss, Record
from mrc_golden.requestor.work_queue import Message
from mrc_golden.serial import PSN_MASK, TIME_MASK, earlier, time_diff
from mrc_golden.shared import IllegalStep, Segment
from mrc_golden.wire.formats import ECN_CAPABLE
from mrc_golden.wire.packets import Header, Opcode, Packet, Probe


class Want(Enum):
    """The kinds of packet that a QP may have to send, most urgent first."""

    TAIL_PROBE = auto()
    SOLICIT = auto()
    """The newest packet again: all has arrived, but the transport ACK has not come."""
    RESEND = auto()
    NEW = auto()


def wanted(qp: RequestorQp) -> Want | None:
    """What the QP may send now, if anything."""
    if qp.state is not QpState.RUNNING:
        return None
    if qp.tail_due:
        return Want.TAIL_PROBE
    # Policy, against 7.4.4: this resend ignores cwnd, since all data has left the network.
    if qp.solicit_ack:
        return Want.SOLICIT
    window = qp.window
    if qp.pacer.until is not None:
        return None
    # 8.3.1, 7.4.4: new packets and resends need cwnd > inflight.
    # Policy, against those: one may go if nothing is outstanding or the timer found nothing in
    # flight, or a lost SACK could leave `inflight` high for good.
    # Policy: an unanswered QP waits for its timer, so that a dead peer costs little.
    if (qp.cwnd <= qp.queue.inflight or qp.unanswered) and window.outstanding and not qp.unblocked:
        return None
    # Policy: resends go first, since the oldest gap holds the MPR window shut.
    if qp.queue.queued:
        return Want.RESEND
    if not qp.work.unsent or not window.allows(window.next_psn):
        return None
    message = qp.work.unsent[0]
    starts_wimm = message.immediate and window.next_psn == message.first_psn
    # 6.3.3 leaves it to software to keep within the peer's max_wimm. Policy: the NIC does it, since
    # an overrun is fatal.
    if message.status or (starts_wimm and qp.wimm >= qp.options.max_wimm):
        return None
    return Want.NEW


def planes_for(qp: RequestorQp, want: Want, ports: int) -> int:
    """The planes that the packet may take. Policy: a QP that hears nothing tries them all."""
    usable = qp.usable_planes(ports)
    if qp.unanswered:
        return usable
    return qp.planes.open(usable) if want is Want.NEW else qp.planes.awake(usable)


def send(qp: RequestorQp, now: int, ports: int, plane: int | None, yielded: bool) -> None:
    """Send one packet on `plane`. `yielded` says that it ends the QP's turn while others wait.

    With no plane, the step only finds that all queued resends have arrived after all.
    """
    want = wanted(qp)
    if want is None:
        raise IllegalStep(_why_not(qp))
    resend = want is Want.RESEND
    psn = qp.queue.next_resend() if resend else qp.window.next_psn
    if psn is None and plane is None:
        return
    if psn is None:
        raise IllegalStep("it resent a packet, but all that were queued have arrived")
    if plane is None:
        raise IllegalStep(f"it sent nothing, but PSN {psn:#x} is due")
    if not qp.usable_planes(ports) >> plane & 1:
        raise IllegalStep(f"it sent on plane {plane}, which is down, denied or without EVs")
    if not planes_for(qp, want, ports) >> plane & 1:
        raise IllegalStep(f"it sent on plane {plane}, which is silent or has had its share")
    # 7.5.4: when the window has shrunk, a resend waits until it is in range.
    if resend and not qp.window.allows(psn):
        raise IllegalStep(f"it resent PSN {psn:#x}, which is beyond the MPR window")

    lost = qp.queue.records[psn] if resend else None
    if lost and lost.loss is not Loss.NACKED:
        _judge_loss(qp, lost, now)
    # 7.4.4: a resend should not take the EV that was NACKed. Policy: nor one that lost it.
    ev = qp.evs.pick(plane, lost.ev if lost else None)
    first_wait = now + qp.rtt.timeout(qp.options, 0) & TIME_MASK
    qp.timer_at = first_wait if qp.timer_at is None else earlier(first_wait, qp.timer_at)
    if ev is None:
        return
    if want is Want.TAIL_PROBE:
        qp.tail_due, qp.tail_serial, qp.tail_sent = False, (qp.tail_serial + 1) % 128, now
        _probe(qp, now, ev, TAIL_PROBE | qp.tail_serial << 8)
        return
    qp.wrote(now)
    if want is Want.NEW:
        qp.planes.sent(plane, psn)
        _first_transmission(qp, now, ev, first_wait, yielded)
    elif lost:
        _resend(qp, now, ev, psn, lost)
    else:
        assert qp.newest
        qp.solicit_ack = False
        _again(qp, now, ev, psn - 1 & PSN_MASK, qp.newest)


def _judge_loss(qp: RequestorQp, lost: Record, now: int) -> None:
    """Count a loss against its plane, and perhaps its EV.

    Policy: this waits for the resend, so that a packet which was merely late costs no path.
    """
    plane = qp.evs.plane_of(lost.ev)
    if qp.planes.congested >> plane & 1:
        qp.planes.queue_long(plane)
    qp.planes.strike(plane)
    if qp.planes.silent:
        qp.plan_round(now)
    if qp.blames_path(lost.loss, plane) and qp.evs.retire(lost.ev):
        qp.ev_changed(lost.ev, EvState.ASSUMED_BAD, now)


def _why_not(qp: RequestorQp) -> str:
    """The message for a step that sent when `wanted` allowed nothing."""
    window = qp.window
    if qp.state is not QpState.RUNNING:
        return f"it sent in state {qp.state.name}"
    if not window.allows(window.next_psn):
        return f"it sent PSN {window.next_psn:#x}, beyond the MPR window of {window.cack_psn:#x}"
    if qp.pacer.until is not None:
        return f"it sent before its pacing let it, at tick {qp.pacer.until}"
    if qp.unanswered:
        return "it sent although its peer has stopped answering"
    if qp.cwnd <= qp.queue.inflight:
        return f"it sent with {qp.queue.inflight} bytes in flight and a cwnd of {qp.cwnd}"
    return "it sent with no work request that may start"


def _first_transmission(qp: RequestorQp, now: int, ev: int, expires: int, yielded: bool) -> None:
    window, message = qp.window, qp.work.unsent[0]
    psn, window.next_psn = window.next_psn, window.next_psn + 1 & PSN_MASK
    opcode, header, payload, size = message.packet(psn)
    qp.queue.add(psn, Record(message, size, ev, now, expires))
    qp.newest = message
    qp.wimm += message.immediate and psn == message.first_psn
    last = psn == message.last_psn
    if last:
        qp.work.sent.append(qp.work.unsent.popleft())
    # Policy, against 7.5.2: with `coalesce`, a one-packet Write has no AckReq if the next message
    # is on chip. That saves replies. Should the next be unable to start, the tail probe asks.
    followed = opcode is Opcode.WRITE_ONLY and qp.work.unsent and qp.shared.settings["coalesce"]
    # 7.5.2: AckReq is set whenever the QP may now go idle. The last two cases are those of UEC
    # 3.6.13.5 (AckRequest).
    ack_req = (
        (last and not followed)
        or yielded
        or not window.allows(window.next_psn)
        or qp.cwnd - qp.queue.inflight < message.mtu
        or qp.cwnd < qp.options.sack_threshold
    )
    qp.shared.counters["tx_packets"] += 1
    _transmit(qp, now, ev, opcode, psn, header, payload, ack_req=ack_req)


def _resend(qp: RequestorQp, now: int, ev: int, psn: int, record: Record) -> None:
    qp.queue.resent(psn)
    fast = record.loss in (Loss.INFERRED, Loss.EXCUSED)
    if fast and not qp.shared.settings["restart_timer"]:
        # 7.4.4 may mean only NACKs. Policy: by default a fast resend just gets time to be answered.
        # A second loss is then mostly repaired before the MPR window closes.
        answered_by = now + qp.rtt.tail_wait(qp.options) & TIME_MASK
        if time_diff(answered_by, record.expires) > 0:
            record.expires = answered_by
    else:
        # 7.4.4: after a NACK the timer restarts at its first value. 7.4.2: after a timeout it backs
        # off.
        resends = 0 if fast or record.loss is Loss.NACKED else record.resends
        record.expires = now + qp.rtt.timeout(qp.options, resends) & TIME_MASK
    assert qp.timer_at is not None
    qp.timer_at = earlier(qp.timer_at, record.expires)
    record.ev, record.sent = ev, now
    _again(qp, now, ev, psn, record.message)


def _again(qp: RequestorQp, now: int, ev: int, psn: int, message: Message) -> None:
    """Send a packet again. 7.4.4: it has rtx set."""
    opcode, header, payload, _ = message.packet(psn)
    qp.shared.counters["tx_retransmits"] += 1
    _transmit(qp, now, ev, opcode, psn, header, payload, ack_req=True, rtx=True)


def probe_path(qp: RequestorQp, now: int, ports: int, room: bool) -> None:
    """One step of a round of path probes. Without `room` the EV waits for the next round."""
    rounds = qp.rounds
    if rounds.next_ev is None:
        raise IllegalStep("it probed a path outside a round of probes")
    reachable, silent = ports & qp.path.peer_ports, qp.planes.silent
    # One probe is enough to learn that a silent plane is back.
    checked = reachable if rounds.check_reverse else reachable & silent
    ev = qp.evs.next_probe(rounds.next_ev, reachable & ~silent, checked, rounds.turn)
    if ev is None:
        rounds.end(now, qp.rtt.probe_wait(qp.options), qp.paths_in_doubt or rounds.receiving)
        return
    rounds.next_ev = ev + 1
    if room:
        if qp.evs.probing(ev):
            qp.ev_changed(ev, EvState.ASSUMED_BAD, now)
        _probe(qp, now, ev, rounds.serial << 8 | ev)


def _probe(qp: RequestorQp, now: int, ev: int, probe_id: int) -> None:
    """Send a reliability probe. 7.4.6: it takes no PSN."""
    qp.shared.counters["tx_probes"] += 1
    _transmit(qp, now, ev, Opcode.PROBE, 0, Probe(probe_id), [])


def _transmit(
    qp: RequestorQp,
    now: int,
    ev: int,
    opcode: Opcode,
    psn: int,
    header: Header,
    payload: list[Segment],
    *,
    ack_req: bool = False,
    rtx: bool = False,
) -> None:
    shared, path = qp.shared, qp.path
    # 7.5.5.1: the DSCP says whether switches may trim, and probes go in the data class.
    # A QP may have a class of its own, and so may its resends.
    if qp.options.own_dscp:
        dscp = qp.options.dscp_retx if rtx else qp.options.dscp
    elif qp.options.trimming:
        dscp = shared.settings["dscp_trimmable_retx" if rtx else "dscp_trimmable"]
    else:
        dscp = shared.settings["dscp_no_trim"]
    route = shared.route(path, ev, dscp, ECN_CAPABLE)
    source_qp = qp.context + FIRST_QP
    # 6.2.2.3 makes the timestamp optional. Policy: always send it, so that a peer can allow for its
    # service time.
    packet = Packet(route, opcode, path.dest_qp, psn, header, source_qp, ack_req, rtx, now & 0xFFFF)
    shared.out.send(qp.evs.plane_of(ev), packet, payload)
