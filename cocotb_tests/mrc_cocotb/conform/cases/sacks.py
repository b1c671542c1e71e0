"""The responder's SACKs, and its answers to reliability probes.

Most causes of a SACK are only a SHOULD (7.5.2). So these tests draw one with a probe, or with an
AckReq that has no hole below it.
"""

from mrc_cocotb.conform.case import responder
from mrc_cocotb.conform.sender import Sender, only
from mrc_cocotb.conform.tester import equal, require
from mrc_cocotb.conform.wire import PSNS, signed
from mrc_golden.wire.packets import Mark, Opcode

SACK = Opcode.SACK
_SCATTERED = (0, 1, 3, 4, 8, 30, 62, 65, 66, 90, 126)


@responder("7.5.2")
def ack_request_draws_a_sack(s: Sender) -> None:
    write = s.write()
    sack = s.reply(SACK, write)
    equal("the SACK's cack_psn and pr", [sack.cack_psn, sack.pr], [write.psn, 0])


@responder("7.5.2")
def sack_follows_when_the_holes_below_an_ack_request_close(s: Sender) -> None:
    first, second = s.empty_writes(2)
    last = s.write()
    s.exchange(last, first)
    equal("cack_psn", s.reply(SACK, second).cack_psn, last.psn)


@responder("7.5", peer_psn=0)
def cack_psn_starts_below_the_first_psn(s: Sender) -> None:
    equal("cack_psn before any write", s.state().cack_psn, PSNS - 1)


@responder("7.5")
def cack_psn_stops_at_the_first_hole(s: Sender) -> None:
    writes = s.empty_writes(6)
    s.exchange(*(writes[n] for n in (0, 1, 3, 5)))
    equal("cack_psn", s.state().cack_psn, writes[1].psn)
    s.exchange(writes[2])
    equal("cack_psn after the hole is filled", s.state().cack_psn, writes[3].psn)


def _scatter(s: Sender) -> None:
    writes = s.empty_writes(max(_SCATTERED) + 1)
    s.exchange(*(writes[n] for n in _SCATTERED))


@responder("7.5.2.2")
def bitmap_shows_what_has_arrived(s: Sender) -> None:
    _scatter(s)
    for _ in range(3):
        sack = s.state()
        base = s.offset(sack.cack_psn + signed(sack.sack_offset, 16))
        numbers = range(base, base + 64)
        # The text does not say what the bits up to cack_psn hold.
        judged = s.bitmap([n > s.offset(sack.cack_psn) for n in numbers])
        wanted = s.bitmap([n in _SCATTERED for n in numbers])
        equal("the bitmap above cack_psn", sack.bitmap & judged, wanted & judged)


@responder("7.5.2.2")
def bitmap_lies_within_the_window(s: Sender) -> None:
    _scatter(s)
    for _ in range(3):
        offset = signed(s.state().sack_offset, 16)
        require(0 <= offset <= s.design.mpr - 63, f"sack_offset is {offset}")


@responder("7.5.2.2")
def ooo_count_is_the_packets_above_cack_psn(s: Sender) -> None:
    writes = s.empty_writes(8)
    s.exchange(*(writes[n] for n in (0, 2, 3, 3, 7)))
    equal("ooo_count", s.state().ooo_count, 3)
    s.exchange(writes[1])
    equal("ooo_count after the first hole is filled", s.state().ooo_count, 1)


@responder("7.5.2.2")
def ack_psn_offset_names_the_cause(s: Sender) -> None:
    writes = [s.write() for _ in range(3)]
    for write in reversed(writes):
        sacks = only(SACK, s.exchange(write))
        for sack in sacks:
            cause = (sack.cack_psn + signed(sack.ack_psn_offset, 16)) % PSNS
            equal("cack_psn + ack_psn_offset", cause, write.psn)
    require(sacks, "no SACK came when the last hole closed (7.5.2)")


@responder("7.5.2.1")
def sack_reflects_the_entropy(s: Sender) -> None:
    # The top four bits of the label are no part of the EV (9.1).
    for label, port in ((0xF1234, 0xD00D), (0x0FEDC, 0xC001)):
        write = s.write(label=label * (s.ip == 6), port=port)
        equal("the SACK's entropy", s.reply(SACK, write).entropy, s.entropy(write))


@responder("7.5.2.1", "ipv4", ip=4)
def missing_flow_label_is_reflected_as_zero(s: Sender) -> None:
    write = s.write()
    equal("the SACK's entropy", s.reply(SACK, write).entropy, s.entropy(write))


@responder("7.5.2.3")
def sack_copies_rtx(s: Sender) -> None:
    for rtx in (1, 0):
        equal("the SACK's rtx", s.reply(SACK, s.write(rtx=rtx)).rtx, rtx)


@responder("7.5.2.3")
def sack_reports_an_ecn_mark(s: Sender) -> None:
    marked = s.reply(SACK, s.write(ecn=3)).m
    equal("m for a marked packet", marked, Mark.SKIP_ONCE, Mark.ALWAYS_SKIP)
    equal("m for an unmarked packet", s.reply(SACK, s.write()).m, Mark.NONE, Mark.ALWAYS_SKIP)


@responder("7.5.2.3")
def sack_echoes_the_timestamp(s: Sender) -> None:
    # Of a private resolution, since any responder may hide its own delay in others (7.5.5.8).
    write = s.write(ts=1, ftype=1, tsr=1, stamp=0xFEDC)
    equal("the SACK's tx_timestamp", s.reply(SACK, write).stamp, write.stamp)


@responder("7.5.5.8", "service_time", service_time=True)
def service_time_is_added_to_the_timestamp(s: Sender) -> None:
    s.check_service_time(s.reply(SACK, s.write(ts=1, ftype=1, stamp=0xFFFE)), 0xFFFE)


@responder("7.5.5.8", "service_time", service_time=True)
def service_time_is_reported_without_a_timestamp(s: Sender) -> None:
    s.check_service_time(s.reply(SACK, s.write()), 0)


@responder("7.5.5.8", "service_time", service_time=True)
def service_time_leaves_a_private_timestamp_alone(s: Sender) -> None:
    write = s.write(ts=1, ftype=1, tsr=1, stamp=0x1357)
    equal("the SACK's tx_timestamp", s.reply(SACK, write).stamp, write.stamp)


@responder("8.3.1")
def rcvd_bytes_counts_nominal_sizes(s: Sender) -> None:
    total = 0
    for lengths in ((1,), (s.mtu, 100, 0, 0, 0), (s.mtu,)):
        writes = [s.write(length) for length in lengths]
        total += sum(write.true_udp_length + 40 for write in writes)
        equal("rcvd_bytes", s.reply(SACK, *writes).rcvd_bytes, -(-total // 256))


@responder("7.5.4")
def fixed_mpr_is_zero_or_the_window(s: Sender) -> None:
    # 7.5.4 asks for 0, and 7.5.2 for the window.
    equal("the SACK's mpr", s.reply(SACK, s.write()).mpr, 0, s.design.mpr // 128)


@responder("7.5.4", "dynamic_mpr", dynamic_mpr=True)
def dynamic_mpr_is_in_every_sack(s: Sender) -> None:
    require(s.reply(SACK, s.write()).mpr, "a write's SACK has an mpr of 0")
    require(s.state().mpr, "a probe's SACK has an mpr of 0")


@responder("7.5.5")
def sack_bth_carries_cack_psn(s: Sender) -> None:
    writes = [s.write(), s.write()]
    s.exchange(writes[1])
    equal("the PSN in the SACK's BTH", s.reply(SACK, writes[0]).psn, writes[1].psn)


@responder("7.5.5.5")
def sack_names_both_qps(s: Sender) -> None:
    sack, ids = s.reply(SACK, s.write()), [s.own_qp & 0xFFFF, s.qp & 0xFFFF]
    # 7.5.1.1 has them the other way round.
    equal("the pair of spdcid and dpdcid", [sack.spdcid, sack.dpdcid], ids, ids[::-1])


@responder("7.5.5.4")
def sack_has_cc_type_0(s: Sender) -> None:
    equal("the SACK's cc_type", s.reply(SACK, s.write()).cc_type, 0)


@responder("7.5.5.3")
def sack_leaves_unused_bth_fields_zero(s: Sender) -> None:
    sack = s.reply(SACK, s.write(ts=1, ftype=1))
    for field in ("se_m", "pad", "tver", "variant", "ts", "reserved"):
        equal(f"the SACK's BTH field {field}", getattr(sack, field), 0)


@responder("7.5.5.1")
def replies_use_the_control_dscp(s: Sender) -> None:
    s.reply(SACK, s.write())
    s.deliver(s.write())
    for reply in s.replies:
        equal(f"the DSCP of {reply}", reply.dscp, s.design.dscp_control)


@responder("7.5.5.2")
def replies_have_no_udp_checksum(s: Sender) -> None:
    s.deliver(s.write())
    for reply in s.replies:
        equal(f"the UDP checksum of {reply}", reply.checksum, 0)


@responder("7.4.6")
def probe_is_answered_with_its_id(s: Sender) -> None:
    for probe_id in (0xFEDC, 1):
        sack = s.reply(SACK, s.probe(probe_id=probe_id))
        equal("the SACK's pr and ack_psn_offset", [sack.pr, sack.ack_psn_offset], [1, probe_id])


@responder("7.4.6")
def probe_answer_reflects_its_entropy(s: Sender) -> None:
    s.deliver(s.write())
    probe = s.probe(port=0xEEEE)
    equal("the SACK's entropy", s.reply(SACK, probe).entropy, s.entropy(probe))


@responder("7.4.6")
def probe_takes_no_psn(s: Sender) -> None:
    write = s.write()
    s.reply(SACK, s.probe(psn=write.psn))
    s.accepts(write)


@responder("7.4.6")
def probe_psn_is_neither_read_nor_reflected(s: Sender) -> None:
    probe = s.probe(psn=0x654321)
    require(s.reply(SACK, probe).psn != probe.psn, "the SACK reflects the probe's PSN")


@responder("7.5.5.3")
def unused_bth_fields_of_a_probe_are_ignored(s: Sender) -> None:
    equal("the SACK's pr", s.reply(SACK, s.probe(se_m=3, pad=3, variant=0x3F, reserved=15)).pr, 1)
