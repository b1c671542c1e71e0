"""The responder and trimmed packets."""

from mrc_cocotb.conform.case import responder
from mrc_cocotb.conform.sender import Sender, only
from mrc_cocotb.conform.tester import equal, require
from mrc_cocotb.conform.wire import PSNS, Packet
from mrc_golden.wire.packets import Opcode, Reason

NACK = Opcode.NACK
_THROUGH_METH, _THROUGH_TSETH = 24, 28


def _trimmed(s: Sender, packet: Packet, keep: int = _THROUGH_TSETH) -> bytes:
    return s.tester.frame(packet.but(dscp=s.tester.dscp_trimmed), keep)


@responder("7.5.3")
def trimmed_packet_is_never_placed(s: Sender) -> None:
    write = s.write()
    # A switch marks a short packet and leaves it whole, so only the DSCP tells.
    marks = (s.tester.dscp_trimmed, s.design.dscp_trimmed_lasthop)
    s.exchange(*(write.but(dscp=dscp) for dscp in marks if dscp is not None))
    s.holds()
    s.accepts(write)


@responder("7.5.3")
def trimmed_packet_does_not_count_as_received(s: Sender) -> None:
    first, second = s.write(s.mtu), s.write(s.mtu)
    s.exchange(_trimmed(s, first), _trimmed(s, second))
    sack = s.state()
    equal(
        "the pair of cack_psn and ooo_count",
        [sack.cack_psn, sack.ooo_count],
        [(first.psn - 1) % PSNS, 0],
    )
    s.accepts(first.but(rtx=1), second.but(rtx=1))


@responder("7.5.3", "trim_nack")
def trimmed_packet_draws_a_nack(s: Sender) -> None:
    equal("the NACK's reason", s.reply(NACK, _trimmed(s, s.write(s.mtu))).reason, Reason.TRIMMED)


@responder("7.5.3", "trim_nack", "dscp_trimmed_lasthop")
def last_hop_trim_draws_a_nack(s: Sender) -> None:
    write = s.write(s.mtu, dscp=s.design.dscp_trimmed_lasthop)
    nack = s.reply(NACK, s.tester.frame(write, _THROUGH_TSETH))
    equal("the NACK's reason", nack.reason, Reason.TRIMMED, Reason.TRIMMED_LASTHOP)


@responder("7.5.3", "trim_nack")
def trim_without_a_tseth_draws_a_nack(s: Sender) -> None:
    write = s.write(s.mtu)
    equal("nack_psn", s.reply(NACK, _trimmed(s, write, _THROUGH_METH)).nack_psn, write.psn)


@responder("7.5.3", "trim_nack")
def trimmed_duplicate_draws_a_nack(s: Sender) -> None:
    write = s.write(s.mtu)
    s.deliver(write)
    equal("nack_psn", s.reply(NACK, _trimmed(s, write.but(rtx=1))).nack_psn, write.psn)


@responder("7.4.6", "trim_nack")
def probe_marked_as_trimmed_is_answered(s: Sender) -> None:
    replies = s.exchange(s.probe(dscp=s.tester.dscp_trimmed))
    # 7.4.6 asks for a SACK, and 7.5.3 for a NACK.
    answers = only(NACK, replies) + [sack for sack in only(Opcode.SACK, replies) if sack.pr]
    require(answers, "neither a SACK nor a NACK came within the patience")


@responder("7.5.5.6", "trim_nack")
def nack_names_the_trimmed_psn(s: Sender) -> None:
    s.empty_writes(5)
    write = s.write(s.mtu)
    nack = s.reply(NACK, _trimmed(s, write))
    equal("the NACK's BTH PSN and nack_psn", [nack.psn, nack.nack_psn], [write.psn] * 2)


@responder("7.5.5.6", "trim_nack")
def nack_carries_the_original_udp_length(s: Sender) -> None:
    write = s.write(200)
    equal("its UDP length", s.reply(NACK, _trimmed(s, write)).udp_length, write.true_udp_length)


@responder("7.5.5.6", "trim_nack")
def nack_echoes_the_timestamp(s: Sender) -> None:
    nack = s.reply(NACK, _trimmed(s, s.write(s.mtu, ts=1, ftype=1, tsr=1, stamp=0xCAFE)))
    equal("the NACK's cc_type and tx_timestamp", [nack.cc_type, nack.stamp], [2, 0xCAFE])


@responder("7.5.2.1", "trim_nack")
def nack_reflects_the_entropy(s: Sender) -> None:
    write = s.write(s.mtu, port=0xDADA)
    equal("the NACK's entropy", s.reply(NACK, _trimmed(s, write)).entropy, s.entropy(write))


@responder("7.5.3", "trim_nack")
def nack_copies_rtx(s: Sender) -> None:
    write = s.write(s.mtu)
    for rtx in (0, 1):
        equal("the NACK's rtx", s.reply(NACK, _trimmed(s, write.but(rtx=rtx))).rtx, rtx)


@responder("7.5.5.1", "trim_nack")
def nack_uses_the_control_dscp(s: Sender) -> None:
    equal("its DSCP", s.reply(NACK, _trimmed(s, s.write(s.mtu))).dscp, s.design.dscp_control)
