"""The responder and Write with Immediate."""

from mrc_cocotb.conform.case import responder
from mrc_cocotb.conform.sender import Sender, is_nak
from mrc_cocotb.conform.tester import Inconclusive, equal
from mrc_golden.wire.packets import Opcode, Syndrome

ONE, TWO = "max_wimm >= 1", "max_wimm >= 2"


@responder("6.3.3", ONE)
def immediate_completes_a_receive(s: Sender) -> None:
    s.post_receives(2)
    short = s.write(5, 0x01020304)
    s.deliver(short)
    s.deliver(*(long := s.message(s.mtu + 1, 0xFFEEDDCC)))
    s.holds(short, *long)
    s.received(0x01020304, 0xFFEEDDCC)


@responder("6.3.2", ONE)
def immediate_waits_for_its_own_message(s: Sender) -> None:
    s.post_receives(1)
    first, last = s.message(s.mtu + 1, 7)
    s.exchange(last)
    s.received()
    s.reply(Opcode.ACK, first)
    s.received(7)


@responder("6.3.2", ONE)
def immediate_waits_for_earlier_writes(s: Sender) -> None:
    s.post_receives(1)
    plain, marked = s.write(), s.write(16, 7)
    s.exchange(marked)
    s.received()
    s.reply(Opcode.ACK, plain)
    s.received(7)
    s.holds(plain, marked)


@responder("6.3.2", TWO)
def immediates_complete_in_the_order_sent(s: Sender) -> None:
    s.post_receives(2)
    s.deliver(*reversed([s.write(16, 1), s.write(16, 2)]))
    s.received(1, 2)


@responder("6.3.1", ONE)
def duplicate_immediate_completes_once(s: Sender) -> None:
    s.post_receives(2)
    write = s.write(16, 7)
    s.deliver(write)
    s.deliver(write.but(rtx=1))
    s.received(7)


@responder("6.2.2.4", ONE)
def rqmsn_of_a_plain_write_is_ignored(s: Sender) -> None:
    s.post_receives(1)
    s.deliver(s.write(rqmsn=0x7777), s.write(rqmsn=1), s.write(16, 7))
    s.received(7)


@responder("6.2.2.4", ONE, rqmsn=0)
def rqmsn_may_start_at_zero(s: Sender) -> None:
    _one_at_a_time(s)


@responder("6.2.2.4", ONE, rqmsn=0xFFFE)
def rqmsn_may_start_anywhere_and_wrap(s: Sender) -> None:
    _one_at_a_time(s)


def _one_at_a_time(s: Sender) -> None:
    s.post_receives(3)
    for immediate in (1, 2, 3):
        s.deliver(s.write(16, immediate))
    s.received(1, 2, 3)


@responder("6.3.3", ONE)
def max_wimm_immediates_are_stashed(s: Sender) -> None:
    values = range(1, s.design.max_wimm + 1)
    s.post_receives(len(values))
    plain = s.write()
    s.deliver(*[s.write(0, value) for value in values], plain)
    s.received(*values)


@responder("6.3.5", ONE)
def immediate_beyond_the_stash_is_refused(s: Sender) -> None:
    values = range(1, s.design.max_wimm + 2)
    s.post_receives(len(values))
    plain, writes = s.write(), [s.write(0, value) for value in values]
    # The hole is filled at last, since a responder may hold its NAK back until then.
    naks = list(filter(is_nak, s.exchange(*writes) + s.exchange(plain)))
    if not naks:
        s.received(*values)
        raise Inconclusive("the design had room for more immediates than its max_wimm")
    equal("the NAK's syndrome", naks[0].syndrome, Syndrome.INVALID_REQUEST)


@responder("6.3.3", ONE)
def immediate_without_a_receive_is_refused(s: Sender) -> None:
    write = s.write(16, 7)
    replies = [reply for reply in s.exchange(write) if reply.opcode == Opcode.ACK]
    syndromes = [reply.syndrome for reply in replies if is_nak(reply) or reply.psn == write.psn]
    equal("the list of ACK and NAK syndromes", syndromes[:1], [Syndrome.OPERATION_ERROR])
    s.received()
