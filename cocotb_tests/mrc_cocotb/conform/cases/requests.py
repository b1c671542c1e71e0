"""The requestor's writes, as they are first sent."""

from itertools import pairwise

from mrc_cocotb.conform.case import requestor
from mrc_cocotb.conform.cases.endpoints import SRV6_OUTERS, SRV6_PATHS
from mrc_cocotb.conform.receiver import Receiver
from mrc_cocotb.conform.tester import Skipped, equal, require
from mrc_cocotb.conform.wire import PSNS
from mrc_golden.wire.packets import Opcode

FIRST, MIDDLE, LAST, LAST_IMM, ONLY, ONLY_IMM = map(Opcode, range(0xC6, 0xCC))


def _arrives_whole(r: Receiver, *lengths: int) -> None:
    messages = [r.post(length) for length in lengths]
    packets = r.collect()
    for message in messages:
        data = b"".join(packets[n].payload for n in message.numbers)
        require(data == message.data, f"a write of {len(message.data)} bytes has other data")
    r.succeeds()


@requestor("6.2.2")
def write_carries_its_data(r: Receiver) -> None:
    _arrives_whole(r, 16, 2 * r.mtu + 8)


@requestor("6.2.2", "ipv4", ip=4)
def ipv4_write_carries_its_data(r: Receiver) -> None:
    _arrives_whole(r, r.mtu + 8)


@requestor("6.2.2")
def payload_is_padded_to_whole_words(r: Receiver) -> None:
    _arrives_whole(r, 1, 2, 3, r.mtu + 1)


@requestor("6.2.2")
def empty_write_is_one_packet(r: Receiver) -> None:
    r.post(0)
    (packet,) = r.collect()
    found = [packet.opcode, packet.dma_length, len(packet.payload)]
    equal("its opcode, DMA length and payload length", found, [ONLY, 0, 0])


@requestor("6.2.2")
def opcodes_follow_the_place_in_the_message(r: Receiver) -> None:
    for length in (r.mtu, r.mtu + 1, 4 * r.mtu):
        r.post(length)
    wanted = [ONLY, FIRST, LAST, FIRST, MIDDLE, MIDDLE, LAST]
    equal("the list of opcodes", [packet.opcode for packet in r.collect()], wanted)


@requestor("6.2.2.2")
def message_is_cut_at_the_mtu(r: Receiver) -> None:
    r.post(2 * r.mtu + 8)
    equal("the list of payload lengths", [len(p.payload) for p in r.collect()], [r.mtu, r.mtu, 8])


@requestor("6.2.2.2")
def address_advances_by_the_mtu(r: Receiver) -> None:
    start = r.post(2 * r.mtu + 8).to.address
    wanted = [start, start + r.mtu, start + 2 * r.mtu]
    equal("the list of addresses", [packet.va for packet in r.collect()], wanted)


@requestor("6.2.2.2")
def r_key_is_in_every_packet(r: Receiver) -> None:
    keys = [r.post(2 * r.mtu).to.key for _ in range(2)]
    equal("the list of R_Keys", [packet.r_key for packet in r.collect()], sorted(2 * keys))


@requestor("6.2.2.2")
def dma_length_is_that_of_the_message(r: Receiver) -> None:
    r.post(length := 2 * r.mtu + 5)
    equal("the list of DMA lengths", [packet.dma_length for packet in r.collect()], [length] * 3)


@requestor("6.2.2")
def immediate_is_in_the_last_packet(r: Receiver) -> None:
    r.post(r.mtu + 1, 0x01020304)
    r.post(4, 0xFFEEDDCC)
    found = [[packet.opcode, packet.immediate] for packet in r.collect()]
    wanted = [[FIRST, 0], [LAST_IMM, 0x01020304], [ONLY_IMM, 0xFFEEDDCC]]
    equal("the list of opcodes and immediates", found, wanted)


def _steps(numbers: list[int]) -> list[int]:
    """The specification gives no first MSN or RQMSN, so only the differences are judged."""
    return [(after - before) % (1 << 16) for before, after in pairwise(numbers)]


@requestor("6.2.2.4")
def msn_numbers_the_messages(r: Receiver) -> None:
    for length in (r.mtu + 1, 8, r.mtu + 1):
        r.post(length)
    equal("the list of steps in MSN", _steps([p.msn for p in r.collect()]), [0, 1, 1, 0])


@requestor("6.2.2.4")
def rqmsn_numbers_the_immediates(r: Receiver) -> None:
    messages = [r.post(r.mtu + 1, 1), r.post(8), r.post(r.mtu + 1, 2)]
    packets = r.collect()
    numbers = [packets[n].rqmsn for message in messages[::2] for n in message.numbers]
    equal("the list of steps in RQMSN", _steps(numbers), [0, 1, 0])


@requestor("7.5", first_psn=0xABCDEF)
def psns_start_where_agreed(r: Receiver) -> None:
    _arrives_whole(r, 8, 8)


@requestor("7.5", first_psn=PSNS - 2)
def requestor_psn_wraps(r: Receiver) -> None:
    _arrives_whole(r, 3 * r.mtu, 8)


@requestor("7.5.2")
def last_packet_before_idling_asks_for_an_ack(r: Receiver) -> None:
    for length in (8, 2 * r.mtu):
        r.post(length)
        equal("AckReq in the last packet", r.collect()[-1].ack_req, 1)


@requestor("6.2.2.1")
def first_transmission_has_no_rtx(r: Receiver) -> None:
    r.post(2 * r.mtu)
    equal("the list of rtx flags", [packet.rtx for packet in r.collect()], [0, 0])


@requestor("6.2.2.1")
def write_has_version_0_and_its_p_key(r: Receiver) -> None:
    r.post()
    (packet,) = r.collect()
    equal("its TVer and P_Key", [packet.tver, packet.p_key], [0, r.design.p_key])


@requestor("6.2.2.3")
def tseth_says_that_it_has_a_timestamp(r: Receiver) -> None:
    r.post(2 * r.mtu)
    if not (stamped := [packet for packet in r.collect() if packet.ts]):
        raise Skipped("the design sends no TSETH")
    for packet in stamped:
        equal("the TSETH's ftype", packet.ftype, 1 if packet.stamp else packet.ftype & 1)


@requestor("7.5.5.2")
def writes_have_no_udp_checksum(r: Receiver) -> None:
    r.post()
    equal("the UDP checksum", r.collect()[0].checksum, 0)


@requestor("7.5.5.1")
def writes_use_a_data_dscp(r: Receiver) -> None:
    r.post()
    equal("the DSCP", r.collect()[0].dscp, r.design.dscp_no_trim, r.design.dscp_trimmable)


@requestor("9.3.1")
def packets_are_sprayed_over_evs(r: Receiver) -> None:
    r.post(32 * r.mtu)
    paths = {(packet.plane, r.entropy(packet)) for packet in r.collect()}
    require(len(paths) > 1, "all 32 packets of a message have the same EV")


@requestor("7.4.3", "srv6", "ipv6", srv6_paths=SRV6_PATHS)
def srv6_path_is_in_the_outer_header(r: Receiver) -> None:
    r.post(8 * r.mtu)
    for packet in r.collect():
        require(packet.outer in SRV6_OUTERS, f"{packet} is on none of the SRv6 paths")
    r.succeeds()
