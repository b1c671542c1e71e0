"""The responder takes valid writes, in any order, and acknowledges them."""

from mrc_cocotb.conform.case import responder
from mrc_cocotb.conform.sender import Sender, only
from mrc_cocotb.conform.tester import equal, require
from mrc_cocotb.conform.wire import PSNS, signed
from mrc_golden.wire.packets import Opcode, Reason, Syndrome


@responder("6.3.1")
def write_is_placed(s: Sender) -> None:
    s.accepts(s.write(s.mtu))


@responder("6.3.1", "ipv4", ip=4)
def ipv4_write_is_placed(s: Sender) -> None:
    s.accepts(s.write(), s.write(s.mtu))


@responder("6.2.2")
def pad_bytes_are_not_placed(s: Sender) -> None:
    s.accepts(*(s.write(length) for length in range(1, 9)))


@responder("6.3.1")
def bytes_after_the_ip_packet_are_ignored(s: Sender) -> None:
    write = s.write(13)
    s.reply(Opcode.ACK, s.tester.frame(write) + b"\xee" * 7)
    s.holds(write)


@responder("6.3.5")
def empty_write_is_accepted(s: Sender) -> None:
    s.accepts(s.write(0))


@responder("6.2.2.2")
def each_packet_goes_to_its_own_address(s: Sender) -> None:
    s.accepts(*s.message(3 * s.mtu + 5))


@responder("6.2.2.3")
def write_with_a_tseth_is_placed(s: Sender) -> None:
    s.accepts(s.write(ts=1, ftype=1, stamp=0xBEEF), s.write())


@responder("6.3.1")
def packets_out_of_order_are_kept(s: Sender) -> None:
    s.accepts(*reversed([s.write() for _ in range(5)]))


@responder("6.3.5")
def opcodes_may_arrive_in_any_sequence(s: Sender) -> None:
    packets = [*s.message(2 * s.mtu + 1), *s.message(s.mtu + 2)]
    s.accepts(*(packets[n] for n in (4, 1, 3, 2, 0)))


@responder("9.3.2", "two ports")
def one_qp_receives_on_every_port(s: Sender) -> None:
    s.accepts(*(s.write(plane=n, port=0xC000 + n) for n in range(len(s.design.ports))))


@responder("6.3.1", peer_psn=PSNS - 45)
def whole_window_is_tracked(s: Sender) -> None:
    before = s.deliver(opening := s.write())
    first, rest, last = s.write(), s.empty_writes(s.design.mpr - 2), s.write()
    after = s.deliver(last, *rest, first)
    s.holds(opening, first, last)
    equal("the rise in the AETH's MSN", (after.msn - before.msn) % PSNS, s.design.mpr)
    sack = s.state()
    equal("the pair of cack_psn and ooo_count", [sack.cack_psn, sack.ooo_count], [last.psn, 0])
    above = s.bitmap([signed(sack.sack_offset, 16) + n > 0 for n in range(64)])
    equal("the bitmap above cack_psn", sack.bitmap & above, 0)


@responder("6.3.1")
def psn_beyond_the_window_is_dropped(s: Sender) -> None:
    _is_outside(s, s.design.mpr)


@responder("6.3.1")
def psn_half_the_space_ahead_is_dropped(s: Sender) -> None:
    _is_outside(s, PSNS // 2 - 1)


def _is_outside(s: Sender, distance: int) -> None:
    good, bad = s.write(), s.write()
    for reply in s.exchange(bad.but(psn=(good.psn + distance) % PSNS)):
        # 6.3.1 asks for silence, and 7.4.4 for this NACK.
        told = reply.opcode == Opcode.NACK and reply.reason == Reason.PSN_OOR_WINDOW
        require(told, f"a PSN {distance} above the next expected one drew {reply}")
    s.accepts(good)
    equal("ooo_count", s.state().ooo_count, 0)


@responder("6.3.1")
def duplicate_is_acknowledged(s: Sender) -> None:
    first, second = s.write(), s.write()
    s.deliver(first, second)
    equal("the PSN of a duplicate's ACK", s.reply(Opcode.ACK, first.but(rtx=1)).psn, second.psn)


@responder("6.3.1")
def very_old_duplicate_is_acknowledged(s: Sender) -> None:
    write = s.write()
    s.deliver(write)
    old = s.write(psn=(write.psn - PSNS // 2 + 2) % PSNS, rtx=1)
    equal("the PSN of a duplicate's ACK", s.reply(Opcode.ACK, old).psn, write.psn)
    s.holds(write)


@responder("6.3.1")
def duplicate_is_not_placed_again(s: Sender) -> None:
    write = s.write()
    s.deliver(write)
    # Other bytes stand in for a buffer that the application has reused.
    s.exchange(write.but(rtx=1, payload=s.data(16)))
    s.holds(write)


@responder("6.3.1")
def duplicate_above_a_hole_is_not_placed_again(s: Sender) -> None:
    first, second = s.write(), s.write()
    s.exchange(second)
    s.exchange(second.but(rtx=1, payload=s.data(16)))
    equal("the ACK's PSN", s.reply(Opcode.ACK, first).psn, second.psn)
    s.holds(first, second)


@responder("7.5", peer_psn=PSNS - 3)
def responder_psn_wraps(s: Sender) -> None:
    writes = [s.write() for _ in range(6)]
    s.accepts(*(writes[n] for n in (4, 0, 3, 2, 1, 5)))


@responder("7.5", "qps >= 2")
def each_qp_has_its_own_psns(s: Sender) -> None:
    other = Sender(s.tester)
    ours, theirs = [s.write(), s.write()], other.write()
    s.accepts(*ours)
    other.accepts(theirs)


@responder("6.4")
def ack_offers_no_credits(s: Sender) -> None:
    equal("the ACK's syndrome", s.deliver(s.write()).syndrome, Syndrome.ACK)


@responder("7.5.5")
def ack_does_not_pass_a_hole(s: Sender) -> None:
    first, _, third = s.write(), s.write(), s.write()
    s.deliver(first)
    for ack in only(Opcode.ACK, s.exchange(third)):
        equal("the PSN of an ACK while the next packet is missing", ack.psn, first.psn)


@responder("6.3.1")
def ack_request_above_a_hole_is_answered_when_it_closes(s: Sender) -> None:
    first, last = s.message(s.mtu + 1)
    s.exchange(last)
    equal("the ACK's PSN", s.reply(Opcode.ACK, first).psn, last.psn)


@responder("6.3.1")
def ack_msn_counts_messages(s: Sender) -> None:
    before = s.deliver(s.write()).msn
    after = s.deliver(*s.message(2 * s.mtu + 1), s.write()).msn
    equal("the rise in the AETH's MSN over two messages", (after - before) % PSNS, 2)


@responder("9.3.5.1", "srv6", "ipv6")
def outer_srv6_header_is_taken_off(s: Sender) -> None:
    _encapsulated(s, 0)


@responder("9.3.5.1", "srv6", "ipv6")
def srh_is_taken_off(s: Sender) -> None:
    _encapsulated(s, 1)


@responder("9.3.5.1", "srv6", "ipv6")
def srh_of_two_segments_is_taken_off(s: Sender) -> None:
    _encapsulated(s, 2)


def _encapsulated(s: Sender, segments: int) -> None:
    write = s.write(s.mtu)
    s.accepts(write.but(outer=write.dest_ip, segments=segments), s.write())
