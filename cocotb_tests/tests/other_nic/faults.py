"""The faults that lie in how one packet is read or written. The others are beside their rules."""

from mrc_cocotb.conform.wire import PSNS
from mrc_golden.wire.packets import LAST, WITH_IMMEDIATE, WRITES, Opcode

ACK, SACK, NACK, PROBE = Opcode.ACK, Opcode.SACK, Opcode.NACK, Opcode.PROBE
ASKED, ANSWER = Opcode.ENDPOINT_REQUEST, Opcode.ENDPOINT_RESPONSE


def _matches(packet, which):
    if callable(which):
        return which(packet)
    return packet.opcode in ([which] if isinstance(which, int) else which)


def drops(which):
    return lambda packet: None if _matches(packet, which) else packet


def sets(which, **fields):
    """`which` is an opcode, some opcodes or a predicate. A value may be a function."""

    def change(packet):
        if not _matches(packet, which):
            return packet
        return packet.but(**{name: v(packet) if callable(v) else v for name, v in fields.items()})

    return change


def _drops_nack(reason):
    return drops(lambda p: p.opcode == NACK and p.reason == reason)


def _misreads_nak(syndrome, taken_for):
    return sets(lambda p: p.syndrome == syndrome, syndrome=taken_for)


def _swapped(packet):
    return int.from_bytes(packet.immediate.to_bytes(4), "little")


def _is_write(packet):
    return packet.opcode in WRITES


MISREADS = {
    "write_is_placed": sets(WRITES, payload=lambda p: p.payload[:-1] + p.payload[-2:-1]),
    "ipv4_write_is_placed": drops(lambda p: p.ip == 4),
    "empty_write_is_accepted": drops(lambda p: _is_write(p) and not p.payload),
    "each_packet_goes_to_its_own_address": sets(LAST, va=lambda p: p.va - 256),
    "write_with_a_tseth_is_placed": drops(lambda p: p.ts),
    "one_qp_receives_on_every_port": drops(lambda p: _is_write(p) and p.plane),
    "each_qp_has_its_own_psns": sets(WRITES, qp=lambda p: p.qp & ~1),
    "outer_srv6_header_is_taken_off": drops(lambda p: p.outer and not p.segments),
    "srh_is_taken_off": drops(lambda p: p.segments),
    "srh_of_two_segments_is_taken_off": drops(lambda p: p.segments > 1),
    "icrc_leaves_out_the_variant_fields": drops(lambda p: p.variant),
    "wrong_transport_version_is_dropped": sets(WRITES, tver=0),
    "wrong_p_key_is_dropped": sets(WRITES, p_key=0xFFFF),
    "request_to_an_unknown_qp_is_dropped": sets(WRITES, qp=lambda p: p.qp & 0x7FFFFF),
    "other_udp_port_is_not_mrc": sets(WRITES, udp_port=4791),
    "opcode_of_another_transport_is_dropped": sets(0x81, opcode=0xC1),
    "sack_reflects_the_entropy": sets(WRITES, label=lambda p: p.label >> 4),
    "probe_answer_reflects_its_entropy": sets(PROBE, port=0xC123),
    "unused_bth_fields_of_a_probe_are_ignored": drops(lambda p: p.opcode == PROBE and p.se_m),
    "last_hop_trim_draws_a_nack": drops(lambda p: p.dscp == 46),
    "trim_without_a_tseth_draws_a_nack": drops(lambda p: p.dscp == 44 and not p.va),
    "immediate_completes_a_receive": sets(WITH_IMMEDIATE, immediate=_swapped),
    "ev_probe_may_use_a_data_class": drops(lambda p: p.opcode == ASKED and p.dscp != 48),
    "unused_bth_fields_of_a_nack_are_ignored": drops(lambda p: p.opcode == NACK and p.se_m),
    "invalid_request_nak_fails_the_write": _misreads_nak(0x61, 0x1F),
    "access_nak_fails_the_write": _misreads_nak(0x62, 0x63),
    "operation_nak_fails_the_write": _misreads_nak(0x63, 0x61),
    "unexpected_event_nack_fails_the_write": sets(lambda p: p.reason == 0x19, reason=0x0A),
    "trimmed_nack_draws_a_resend": _drops_nack(0x01),
    "last_hop_nack_draws_a_resend": _drops_nack(0x02),
    "no_bitmap_nack_draws_a_resend": _drops_nack(0x06),
    "no_buffer_nack_draws_a_resend": _drops_nack(0x07),
    "no_resource_nack_draws_a_resend": _drops_nack(0x0A),
    "out_of_window_nack_draws_a_resend": _drops_nack(0x0B),
}

MISSENDS = {
    "ack_offers_no_credits": sets(lambda p: p.syndrome == 0x1F, syndrome=0x05),
    "ack_request_draws_a_sack": drops(lambda p: p.opcode == SACK and not p.pr),
    "bitmap_shows_what_has_arrived": sets(SACK, bitmap=lambda p: p.bitmap >> 1),
    "bitmap_lies_within_the_window": sets(SACK, sack_offset=-64, bitmap=2**64 - 1),
    "ooo_count_is_the_packets_above_cack_psn": sets(SACK, ooo_count=0),
    "ack_psn_offset_names_the_cause": sets(SACK, ack_psn_offset=lambda p: abs(p.ack_psn_offset)),
    "missing_flow_label_is_reflected_as_zero": sets(
        lambda p: p.ip == 4, entropy=lambda p: p.entropy * 0x10001
    ),
    "sack_copies_rtx": sets(SACK, rtx=0),
    "sack_reports_an_ecn_mark": sets(SACK, m=0),
    "sack_echoes_the_timestamp": sets(SACK, stamp=0),
    "fixed_mpr_is_zero_or_the_window": sets(SACK, mpr=0xFF),
    "dynamic_mpr_is_in_every_sack": sets(lambda p: p.pr, mpr=0),
    "sack_bth_carries_cack_psn": sets(SACK, psn=lambda p: p.psn + p.ack_psn_offset),
    "sack_names_both_qps": sets(SACK, dpdcid=0),
    "sack_has_cc_type_0": sets(SACK, cc_type=2),
    "sack_leaves_unused_bth_fields_zero": sets(SACK, ts=1),
    "replies_use_the_control_dscp": sets(ACK, dscp=24),
    "replies_have_no_udp_checksum": sets(ACK, checksum=0xFFFF),
    "probe_is_answered_with_its_id": sets(
        lambda p: p.pr, ack_psn_offset=lambda p: p.ack_psn_offset & 0x7FFF
    ),
    "trimmed_packet_draws_a_nack": sets(NACK, reason=0x19),
    "nack_names_the_trimmed_psn": sets(NACK, nack_psn=0),
    "nack_carries_the_original_udp_length": sets(NACK, udp_length=0),
    "nack_echoes_the_timestamp": sets(NACK, stamp=0),
    "nack_reflects_the_entropy": sets(NACK, entropy=0),
    "nack_copies_rtx": sets(NACK, rtx=0),
    "nack_uses_the_control_dscp": sets(NACK, dscp=44),
    "ev_probe_is_answered": sets(ANSWER, op=0),
    "port_status_is_answered_in_the_control_class": sets(ANSWER, dscp=24),
    "endpoint_response_echoes_the_timestamp": sets(ANSWER, stamp=0),
    "endpoint_response_takes_an_srv6_path": sets(ANSWER, outer=None),
    "write_carries_its_data": sets(LAST, payload=lambda p: p.payload[::-1]),
    "ipv4_write_carries_its_data": drops(lambda p: _is_write(p) and p.ip == 4),
    "payload_is_padded_to_whole_words": sets(
        WRITES, payload=lambda p: p.payload + bytes(-len(p.payload) % 4)
    ),
    "empty_write_is_one_packet": drops(lambda p: _is_write(p) and not p.payload),
    "opcodes_follow_the_place_in_the_message": sets(0xC7, opcode=0xC6),
    "message_is_cut_at_the_mtu": sets(0xC7, payload=lambda p: p.payload[4:]),
    "r_key_is_in_every_packet": sets(LAST, r_key=0),
    "dma_length_is_that_of_the_message": sets(WRITES, dma_length=lambda p: len(p.payload)),
    "immediate_is_in_the_last_packet": sets(WITH_IMMEDIATE, immediate=_swapped),
    "psns_start_where_agreed": sets(WRITES, psn=lambda p: p.psn & 0xFFFF),
    "requestor_psn_wraps": sets(WRITES, psn=lambda p: p.psn + (p.psn >= PSNS)),
    "last_packet_before_idling_asks_for_an_ack": sets(LAST, ack_req=0),
    "first_transmission_has_no_rtx": sets(WRITES, rtx=1),
    "write_has_version_0_and_its_p_key": sets(WRITES, tver=1),
    "tseth_says_that_it_has_a_timestamp": sets(WRITES, ftype=0),
    "writes_have_no_udp_checksum": sets(WRITES, checksum=0x1234),
    "writes_use_a_data_dscp": sets(WRITES, dscp=48),
    "packets_are_sprayed_over_evs": sets(WRITES, port=0xC000, plane=0),
    "srv6_path_is_in_the_outer_header": sets(WRITES, outer=None),
    "resend_has_rtx": sets(WRITES, rtx=0),
    "resend_repeats_the_request": sets(lambda p: p.rtx, rqmsn=lambda p: p.rqmsn + 1),
}
