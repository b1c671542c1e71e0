"""What completes the requestor's work, and with which status."""

from mrc_cocotb.conform.case import requestor
from mrc_cocotb.conform.receiver import Receiver
from mrc_cocotb.conform.tester import Failure
from mrc_cocotb.conform.wire import Packet
from mrc_driver import Status
from mrc_golden.wire.packets import Reason, Syndrome

SUCCESS, FLUSHED = Status.SUCCESS, Status.WR_FLUSH_ERR


def _unacknowledged(r: Receiver, *lengths: int) -> list[Packet]:
    """Messages whose packets have all been SACKed, and none ACKed."""
    r.acks = False
    for length in lengths:
        r.post(length)
    return r.collect()


def _lost(r: Receiver, *lengths: int) -> list[Packet]:
    r.loses = lambda packet: r.number(packet) == 0
    return _unacknowledged(r, *lengths)


def _completes_nothing(r: Receiver, *frames: Packet | bytes) -> None:
    """After these, the one message must still be waiting for a sound ACK."""
    for frame in frames:
        r.tester.send(frame)
    r.completed()
    r.tester.send(r.ack(r.posted - 1))
    r.succeeds()


@requestor("7.2.1")
def sack_does_not_complete_a_write(r: Receiver) -> None:
    _unacknowledged(r, 8)
    _completes_nothing(r)


@requestor("6.2.1")
def ack_of_part_of_a_message_does_not_complete_it(r: Receiver) -> None:
    _unacknowledged(r, 3 * r.mtu)
    _completes_nothing(r, r.ack(1))


@requestor("6.2.4")
def ack_of_an_unsent_psn_is_ignored(r: Receiver) -> None:
    _unacknowledged(r, 8)
    _completes_nothing(r, r.ack(40))


@requestor("6.2.4")
def old_ack_is_ignored(r: Receiver) -> None:
    _unacknowledged(r, 8)
    _completes_nothing(r, r.ack(-5))


@requestor("6.2.2.1")
def ack_with_a_bad_icrc_is_dropped(r: Receiver) -> None:
    _unacknowledged(r, 8)
    frame = r.tester.frame(r.ack(0))
    _completes_nothing(r, frame[:-1] + bytes([frame[-1] ^ 1]))


@requestor("6.2.1")
def one_ack_completes_all_earlier_messages_in_order(r: Receiver) -> None:
    _unacknowledged(r, 8, r.mtu + 1, 8)
    r.tester.send(r.ack(3))
    r.succeeds()


@requestor("6.2.1")
def later_message_waits_for_an_earlier_one(r: Receiver) -> None:
    first, _ = _lost(r, 8, 8)
    r.completed()
    r.loses, r.acks = lambda _: False, True
    r.answer(first)
    r.succeeds()


@requestor("9.3.2", "two ports")
def replies_may_come_on_another_plane(r: Receiver) -> None:
    r.plane_shift = 1
    r.post(8)
    r.succeeds()


@requestor("8.4")
def overtaken_sack_does_no_harm(r: Receiver) -> None:
    r.post()
    stale = r.sack(r.collect()[0])
    _unacknowledged(r, 3 * r.mtu)
    r.tester.send(stale)
    r.acks = True
    r.tester.send(r.ack(3))
    r.post(2 * r.mtu)
    r.succeeds()


@requestor("7.5.5.3")
def unused_bth_fields_of_a_nack_are_ignored(r: Receiver) -> None:
    (packet,) = _lost(r, 8)
    r.tester.send(r.nack(packet, Reason.NO_RESOURCE).but(se_m=3, pad=3, variant=0x3F, reserved=15))
    r.resend_of(0)


def _nak_gives(r: Receiver, syndrome: Syndrome, status: Status) -> None:
    # 7.2: a packet may be SACKed and then NAKed.
    _unacknowledged(r, 8)
    r.tester.send(r.ack(0, syndrome))
    r.completed(status)


@requestor("6.2.4")
def invalid_request_nak_fails_the_write(r: Receiver) -> None:
    _nak_gives(r, Syndrome.INVALID_REQUEST, Status.REM_INV_REQ_ERR)


@requestor("6.2.4")
def access_nak_fails_the_write(r: Receiver) -> None:
    _nak_gives(r, Syndrome.ACCESS_ERROR, Status.REM_ACCESS_ERR)


@requestor("6.2.4")
def operation_nak_fails_the_write(r: Receiver) -> None:
    _nak_gives(r, Syndrome.OPERATION_ERROR, Status.REM_OP_ERR)


@requestor("6.2.4")
def nak_flushes_the_later_writes(r: Receiver) -> None:
    _unacknowledged(r, 8, 8, 8)
    r.tester.send(r.ack(0))
    r.completed(SUCCESS)
    r.tester.send(r.ack(1, Syndrome.ACCESS_ERROR))
    r.completed(SUCCESS, Status.REM_ACCESS_ERR, FLUSHED)


@requestor("6.2.4")
def failed_qp_sends_nothing(r: Receiver) -> None:
    _nak_gives(r, Syndrome.ACCESS_ERROR, Status.REM_ACCESS_ERR)
    r.post()
    r.completed(Status.REM_ACCESS_ERR, FLUSHED)
    for packet in r.copies(1):
        raise Failure(f"a QP in the error state sent {packet}")


@requestor("7.4.4")
def unexpected_event_nack_fails_the_write(r: Receiver) -> None:
    (packet,) = _lost(r, 8)
    r.tester.send(r.nack(packet, Reason.UNEXP_EVENT))
    r.completed(Status.REM_OP_ERR)
