"""The requestor under loss: NACKs, the timer, fast resends, the window and bad paths.

A timer may run up to four times as long as it is set to, as in RC. One resend of a packet may come
before its time, since fast loss detection is left to the design (6.2.3).
"""

from collections.abc import Callable
from itertools import pairwise

from mrc_cocotb.conform.case import requestor
from mrc_cocotb.conform.receiver import Receiver
from mrc_cocotb.conform.tester import Inconclusive, equal, require
from mrc_cocotb.conform.wire import Packet
from mrc_driver import Status
from mrc_golden.wire.packets import WRITES, Mark, Reason

_SLACK = 4
# A timer starts before its packet has left the port.
_EARLY = 0.75
_BATCH, _MOST_PACKETS = 40, 1200


def _lose_first(r: Receiver, length: int = 16, immediate: int | None = None) -> Packet:
    """Every copy of the first packet is lost, and all else arrives."""
    r.loses = lambda packet: packet.opcode in WRITES and r.number(packet) == 0
    r.post(length, immediate)
    require(r.serve(lambda: r.copies(0)), "the first packet was not sent")
    return r.copies(0)[0]


def _resent_after(r: Receiver, reason: Reason, immediate: int | None = None) -> list[Packet]:
    # Probes are lost too, so that nothing but the NACK tells of the loss.
    r.loses = lambda _: True
    r.post(r.mtu - 3, immediate)
    (first,) = r.collect()
    r.tester.send(r.nack(first, reason))
    again = r.resend_of(0)
    # A design that probes with data may have sent that anyway, but it may do so only once.
    r.tester.send(r.nack(again, reason))
    r.loses = lambda packet: packet.opcode not in WRITES
    r.resend_of(0, 32 * r.tester.patience_ns)
    r.succeeds()
    return r.copies(0)


@requestor("7.5.3")
def trimmed_nack_draws_a_resend(r: Receiver) -> None:
    _resent_after(r, Reason.TRIMMED)


@requestor("7.5.3")
def last_hop_nack_draws_a_resend(r: Receiver) -> None:
    _resent_after(r, Reason.TRIMMED_LASTHOP)


@requestor("7.4.4")
def no_bitmap_nack_draws_a_resend(r: Receiver) -> None:
    _resent_after(r, Reason.NO_BITMAP)


@requestor("7.4.4")
def no_buffer_nack_draws_a_resend(r: Receiver) -> None:
    _resent_after(r, Reason.NO_PKT_BUFFER)


@requestor("7.4.4")
def no_resource_nack_draws_a_resend(r: Receiver) -> None:
    _resent_after(r, Reason.NO_RESOURCE)


@requestor("7.4.4")
def out_of_window_nack_draws_a_resend(r: Receiver) -> None:
    _resent_after(r, Reason.PSN_OOR_WINDOW)


@requestor("7.4.4")
def resend_has_rtx(r: Receiver) -> None:
    for again in _resent_after(r, Reason.NO_RESOURCE)[1:]:
        equal("rtx in a resend", again.rtx, 1)


@requestor("7.4.4")
def resend_repeats_the_request(r: Receiver) -> None:
    first, *others = _resent_after(r, Reason.NO_RESOURCE, immediate=0x1234)
    for again in others:
        for field in ("opcode", "msn", "rqmsn", "va", "r_key", "dma_length", "immediate"):
            equal(f"{field} in a resend", getattr(again, field), getattr(first, field))
        require(again.payload == first.payload, "a resend has another payload")


@requestor("7.4.4", retry_linear=1, retry_exponential=1)
def nacks_use_up_the_retries(r: Receiver) -> None:
    r.loses = lambda _: True
    r.post()
    r.collect()
    # A resend that nothing asked for may count as a retry, or not.
    r.tester.pause(8 * r.tester.patience_ns)
    nacks = unasked = len(r.writes) - 1
    while nacks < min(len(r.writes), 5):
        r.tester.send(r.nack(r.writes[nacks], Reason.NO_RESOURCE))
        nacks += 1
        r.serve(lambda: len(r.writes) > nacks or r.completions())  # noqa: B023
    r.completed(Status.RETRY_EXC_ERR)
    equal("the number of resends, with 2 retries", len(r.writes) - 1, *{2, 2 + unasked})


@requestor("7.4.4", patiences=32, retry_linear=6, retry_exponential=8)
def nack_restarts_the_timer_at_its_first_value(r: Receiver) -> None:
    r.loses = lambda _: True
    r.post()
    r.collect()
    # A timer that ran on would expire twice among the slow NACKs, which are all linear retries.
    # One that backed off would be 8 times as long after the last.
    slow, nacks = 4, 9
    for n in range(nacks):
        if n < slow:
            r.tester.pause(0.6 * r.timeout_ns)
        r.tester.send(r.nack(r.writes[-1], Reason.NO_RESOURCE))
        r.resend_of(0)
    r.tester.pause(_EARLY * r.timeout_ns)
    sent = len(r.writes)
    unasked = sent - 1 - nacks
    require(unasked <= 1, f"{unasked} resends came early, as if a NACK left the timer running")
    came = r.tester.until(lambda: len(r.writes) > sent, _SLACK * r.timeout_ns)
    waited = (r.tester.now_ns - r.writes[-1].time_ns) / r.timeout_ns
    require(came, f"after {nacks} NACKs, the timer had not expired in {waited:.2f} timeouts")


@requestor("8.5")
def nack_of_an_acknowledged_packet_does_no_harm(r: Receiver) -> None:
    r.post()
    r.succeeds()
    r.tester.send(r.nack(r.writes[0], Reason.TRIMMED))
    r.post()
    r.succeeds()


def _into_silence(r: Receiver, resends: int, timeouts: int) -> list[float]:
    """The gaps between copies of a packet that nothing answers, in units of the timeout.

    `timeouts` is how many the longest reading of 7.4.2 needs for so many resends.
    """
    r.loses = lambda _: True
    r.post()
    r.collect()
    limit_ns = (_SLACK * timeouts + 1) * r.timeout_ns
    r.tester.until(lambda: len(r.writes) > resends, limit_ns)
    found = f"{len(r.writes) - 1} resends, not {resends}, came in {limit_ns / 1000:g} us"
    require(len(r.writes) > resends, f"{found}; the timeout is {r.timeout_ns / 1000:g} us")
    return [(b.time_ns - a.time_ns) / r.timeout_ns for a, b in pairwise(r.writes)]


def _listed(gaps: list[float]) -> str:
    return f"the gaps between resends are {', '.join(f'{gap:.2f}' for gap in gaps)} timeouts"


@requestor("7.4.1", patiences=4)
def timer_resends_a_lost_packet(r: Receiver) -> None:
    _into_silence(r, 2, 2)
    r.loses = lambda _: False
    r.resend_of(0, (_SLACK + 1) * r.timeout_ns)
    r.succeeds()


@requestor("7.4.1", patiences=4)
def timer_does_not_expire_early(r: Receiver) -> None:
    gaps = _into_silence(r, 3, 3)
    require(sum(gaps[:2]) > _EARLY and gaps[2] > _EARLY, _listed(gaps))


@requestor("7.4.1", "qps >= 2", patiences=4)
def each_qp_has_its_own_timeout(r: Receiver) -> None:
    slow = Receiver(r.tester, patiences=128)
    slow.loses = lambda _: True
    slow.post()
    slow.collect()
    _into_silence(r, 3, 3)
    require(len(slow.writes) <= 2, "a QP with a timeout 32 times as long resent as often")


@requestor("7.4.1", patiences=4)
def timer_runs_until_the_transport_ack(r: Receiver) -> None:
    r.acks = False
    r.post()
    r.collect()
    r.acks = True
    asked = r.requests
    limit_ns = (_SLACK + 1) * r.timeout_ns
    # A design may count on an ACK after a probe, so any request earns one.
    came = r.tester.until(lambda: r.requests > asked, limit_ns)
    require(came, f"with its ACK lost, the design sent nothing for {limit_ns / 1000:g} us")
    r.tester.send(r.ack(0))
    r.succeeds()


@requestor("7.4.2", patiences=4, retry_linear=6)
def linear_retries_wait_alike(r: Receiver) -> None:
    gaps = _into_silence(r, 5, 5)
    require(max(gaps[2:]) < 1.75 * min(gaps[2:]), _listed(gaps))


@requestor("7.4.2", patiences=4, retry_linear=1, retry_exponential=4)
def exponential_retries_wait_twice_as_long(r: Receiver) -> None:
    gaps = _into_silence(r, 4, 15)
    require(gaps[3] > 2 * _EARLY and 1.4 < gaps[3] / gaps[2] < 3, _listed(gaps))


@requestor("7.4.2", patiences=4, retry_linear=1, retry_exponential=1)
def qp_fails_when_the_retries_run_out(r: Receiver) -> None:
    _into_silence(r, 2, 3)
    r.tester.until(r.completions, _SLACK * 7 * r.timeout_ns)
    r.completed(Status.RETRY_EXC_ERR)
    equal("the number of resends, with 2 retries", len(r.writes) - 1, 2, 3)


def _before_the_timer(r: Receiver, enough: int) -> int:
    """How often a lost packet is resent on the evidence of SACKs, counted up to `enough`."""
    end_ns = _lose_first(r, 48 * r.mtu).time_ns + _EARLY * r.timeout_ns
    r.tester.until(lambda: len(r.copies(0)) > enough, end_ns - r.tester.now_ns)
    resends = sum(packet.time_ns < end_ns for packet in r.copies(0)[1:])
    early = sum(packet.time_ns < end_ns - r.timeout_ns / 4 for packet in r.writes)
    if not resends and early < 32:
        raise Inconclusive(f"only {early} packets were sent in half a timeout")
    return resends


@requestor("6.2.3", patiences=32)
def sacks_draw_a_resend_before_the_timer(r: Receiver) -> None:
    require(_before_the_timer(r, 1), "a packet was not resent although many later ones were SACKed")


@requestor("7.4.5", patiences=32)
def sacks_draw_one_resend_at_most(r: Receiver) -> None:
    require(_before_the_timer(r, 2) <= 1, "a packet was resent twice before its timeout")


@requestor("7.4.5")
def slight_reordering_draws_no_resend(r: Receiver) -> None:
    first = _lose_first(r, 2 * r.mtu)
    if not r.tester.until(lambda: r.copies(1)):
        raise Inconclusive("the design sends one packet at a time")
    r.loses = lambda _: False
    r.answer(first)
    r.succeeds()
    equal("the number of resends of a packet that one other overtook", len(r.copies(0)) - 1, 0)


def _stops_at(r: Receiver, window: int) -> None:
    """With the next packet lost, the design must keep within `window` of it, and then finish."""
    hole = r.posted
    r.loses = lambda packet: packet.opcode in WRITES and r.number(packet) == hole
    r.post((window + 4) * r.mtu)
    r.serve(lambda: r.writes and r.number(r.writes[-1]) >= hole + window)
    require(r.copies(hole), "the first packet was not sent")
    span = max(map(r.number, r.writes)) + 1 - hole
    require(span <= window, f"it sent {span} PSNs above cack_psn; the window is {window}")
    r.loses = lambda _: False
    r.answer(r.copies(hole)[-1])
    r.succeeds()


@requestor("7.4.4")
def requestor_keeps_within_the_window(r: Receiver) -> None:
    _stops_at(r, 128)


@requestor("7.5.4")
def mpr_in_a_sack_is_ignored_unless_dynamic(r: Receiver) -> None:
    r.sack_fields = lambda _: {"mpr": 2}
    r.post()
    r.succeeds()
    _stops_at(r, 128)


@requestor("7.5.4", "dynamic_mpr", "mpr >= 256", dynamic_mpr=True, peer_mpr=256)
def dynamic_mpr_shrinks_the_window(r: Receiver) -> None:
    r.sack_fields = lambda _: {"mpr": 1}
    r.post()
    r.succeeds()
    _stops_at(r, 128)


def _path(r: Receiver, packet: Packet) -> tuple[int, int]:
    return packet.plane, r.entropy(packet)


def _spray(r: Receiver, recurring: bool) -> int:
    """Sends a batch, or as many as it takes for the EVs to come round twice. Returns how many."""
    batch = r.post(_BATCH * r.mtu)
    while True:
        evs = len({_path(r, packet) for packet in r.collect()})
        if evs < 4:
            raise Inconclusive(f"{r.posted} packets took {evs} EVs: too few to miss one")
        r.succeeds()
        if not recurring or r.posted > 2 * evs:
            return len(r.messages)
        if r.posted >= _MOST_PACKETS:
            raise Inconclusive(f"{r.posted} packets took {evs} EVs: too many to miss one")
        r.repeat(batch)


def _next_path(r: Receiver) -> Callable[[Packet], bool]:
    """Whether a packet is on the EV of the next write."""
    chosen = len(r.writes)
    return lambda packet: len(r.writes) > chosen and _path(r, packet) == _path(r, r.writes[chosen])


@requestor("9.3.1")
def ev_reported_bad_is_left(r: Receiver) -> None:
    batches = _spray(r, recurring=True)
    on_bad = _next_path(r)
    r.sack_fields = lambda packet: {"m": Mark.ALWAYS_SKIP * on_bad(packet)}
    r.loses = lambda packet: packet.opcode not in WRITES and on_bad(packet)
    r.post()
    r.succeeds()
    later = r.post(_BATCH * r.mtu)
    for _ in range(batches - 1):
        r.succeeds()
        r.repeat(later)
    packets = r.collect()[later.numbers.start :]
    uses = sum(map(on_bad, packets))
    # How an EV recovers is free, so it may be tried once more.
    require(uses <= 1, f"{uses} of {len(packets)} packets took an EV reported as ALWAYS_SKIP")


@requestor("9.3.1", patiences=8)
def writes_get_round_a_dead_path(r: Receiver) -> None:
    # The next write meets the dead path, so its EV need not recur.
    _spray(r, recurring=False)
    r.loses = _next_path(r)
    r.post(24 * r.mtu)
    r.tester.until(lambda: len(r.completions()) == 2, _SLACK * 8 * r.timeout_ns)
    r.succeeds()
