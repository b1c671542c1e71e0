"""The responder drops what is not for it, and refuses what is invalid.

Each bad request has the next expected PSN, since a responder may judge packets in order.
"""

from mrc_cocotb.conform.case import responder
from mrc_cocotb.conform.sender import Sender, is_nak, only
from mrc_cocotb.conform.tester import equal, require
from mrc_golden.wire.packets import Opcode, Syndrome

_SEND_ONLY, _ROCE_CNP = 0xC4, 0x81


@responder("6.2.2.1")
def request_with_a_bad_icrc_is_dropped(s: Sender) -> None:
    write = s.write()
    frame = s.tester.frame(write)
    s.ignores(frame[:-9] + bytes([frame[-9] ^ 0x10]) + frame[-8:], write)


@responder("6.2.2.1")
def icrc_leaves_out_the_variant_fields(s: Sender) -> None:
    s.accepts(s.write(hops=3, ecn=3, variant=0xC0))


@responder("6.3.1")
def wrong_transport_version_is_dropped(s: Sender) -> None:
    write = s.write()
    s.ignores(write.but(tver=1), write)


@responder("6.3.1")
def wrong_p_key_is_dropped(s: Sender) -> None:
    write = s.write()
    s.ignores(write.but(p_key=write.p_key ^ 0x1230), write)


@responder("6.3.1")
def request_to_an_unknown_qp_is_dropped(s: Sender) -> None:
    write = s.write()
    s.ignores(write.but(qp=write.qp ^ 0x800000), write)


@responder("7.5.5.2")
def other_udp_port_is_not_mrc(s: Sender) -> None:
    write = s.write()
    s.ignores(write.but(udp_port=9), write)


@responder("6.3.1")
def opcode_of_another_transport_is_dropped(s: Sender) -> None:
    write = s.write()
    s.ignores(write.but(opcode=_ROCE_CNP, ack_req=0, payload=bytes(16)), write)


@responder("6.3.5")
def unsupported_opcode_is_refused(s: Sender) -> None:
    s.refuses(Syndrome.INVALID_REQUEST, s.write(opcode=_SEND_ONLY))


@responder("6.3.5")
def short_first_packet_is_refused(s: Sender) -> None:
    first, _ = s.message(2 * s.mtu)
    s.refuses(Syndrome.INVALID_REQUEST, first.but(payload=first.payload[4:]))


@responder("6.3.5")
def short_middle_packet_is_refused(s: Sender) -> None:
    first, middle, _ = s.message(3 * s.mtu)
    s.refuses(Syndrome.INVALID_REQUEST, first, middle.but(payload=middle.payload[4:]))


@responder("6.3.5")
def empty_last_packet_is_refused(s: Sender) -> None:
    first, last = s.message(s.mtu + 4)
    s.refuses(Syndrome.INVALID_REQUEST, first, last.but(payload=b""))


@responder("6.3.5")
def payload_above_the_mtu_is_refused(s: Sender) -> None:
    first, last = s.message(s.mtu + 4)
    whole = first.but(opcode=Opcode.WRITE_ONLY, ack_req=1, payload=first.payload + last.payload)
    s.refuses(Syndrome.INVALID_REQUEST, whole)


@responder("6.3.5")
def only_packet_short_of_its_dma_length_is_refused(s: Sender) -> None:
    s.refuses(Syndrome.INVALID_REQUEST, s.write(16, dma_length=17))


@responder("6.3.5")
def last_packet_above_its_dma_length_is_refused(s: Sender) -> None:
    first, last = s.message(s.mtu + 64)
    s.refuses(Syndrome.INVALID_REQUEST, first, last.but(dma_length=8))


@responder("6.3.5")
def wrong_r_key_is_refused(s: Sender) -> None:
    s.refuses(Syndrome.ACCESS_ERROR, s.write(r_key=s.region.key ^ 0x4000_0040))
    s.holds()


@responder("6.3.5")
def region_without_remote_write_is_refused(s: Sender) -> None:
    region = s.register(16, remote_write=False)
    s.refuses(Syndrome.ACCESS_ERROR, s.write(16, va=region.address, r_key=region.key))
    s.untouched(region, 16)


@responder("6.2.2.2")
def write_may_fill_its_region(s: Sender) -> None:
    region = s.register(16)
    s.deliver(s.write(16, va=region.address, r_key=region.key))


@responder("6.2.2.2")
def write_past_the_region_is_refused(s: Sender) -> None:
    s.refuses(Syndrome.ACCESS_ERROR, s.write(16, va=s.region.address + s.size - 15))
    s.untouched(s.region, s.size)


@responder("6.2.2.2")
def write_before_the_region_is_refused(s: Sender) -> None:
    s.refuses(Syndrome.ACCESS_ERROR, s.write(16, va=s.region.address - 1))
    s.holds()


@responder("6.2.2.2")
def write_that_wraps_the_address_space_is_refused(s: Sender) -> None:
    s.refuses(Syndrome.ACCESS_ERROR, s.write(16, va=2**64 - 8))
    s.holds()


@responder("6.2.2.2")
def bounds_are_checked_in_each_packet(s: Sender) -> None:
    first, last = s.message(s.mtu + 16)
    start = s.region.address + s.size - s.mtu - 15
    # A responder may also refuse the first packet, whose DMA length gives the fault away.
    naks = filter(is_nak, s.exchange(first.but(va=start), last.but(va=start + s.mtu)))
    equal("the list of NAK syndromes", [nak.syndrome for nak in naks][:1], [Syndrome.ACCESS_ERROR])
    s.untouched(s.region, s.size, start=s.size - 15)


@responder("10.2.1")
def qp_takes_nothing_after_an_invalid_opcode(s: Sender) -> None:
    write = s.write()
    s.refuses(Syndrome.INVALID_REQUEST, write.but(opcode=_SEND_ONLY))
    for ack in only(Opcode.ACK, s.exchange(write)):
        require(is_nak(ack), f"a QP in the error state sent {ack}")
    s.holds()
