"""The requestor's state per QP. Times are in ticks, and sizes in nominal bytes (8.3.1)."""

from collections.abc import Callable

from amaranth.hdl import signed

from mrc_driver.config import MAX_WIMM, PAGE, NicConfig
from mrc_rtl.host.ring_port import batch_size, most_under_way
from mrc_rtl.lib.block import Declared, field
from mrc_rtl.requestor.record_pool import PAGE_BITS, SENT_BITS

STRIKE_BITS, BRAKE_BITS, REST_BITS = 3, 6, 8
CHECKED_DEPTH = 16
"""Work requests that wait for each of several banks."""


def slots(config: NicConfig) -> range:
    return range(config.per_bank.wqes)


def _slot_count(config: NicConfig) -> range:
    return range(config.per_bank.wqes + 1)


def plane_mask(config: NicConfig) -> int:
    return config.planes


def _per_plane(bits: int) -> Callable[[NicConfig], int]:
    """A lone plane has nothing to be balanced against."""
    return lambda config: config.planes * bits if config.planes > 1 else 0


class State(Declared):
    state = field(2)  # a QpState
    error = field(4)  # the status for the work request that holds `error_psn`
    error_psn = field(24)
    # The QP waits in that queue of its bank.
    queued_send = field()
    queued_fetch = field()
    queued_complete = field()
    queued_probe = field()

    # MPR window: acked_psn <= cack_psn < next_psn.
    next_psn = field(24)
    cack_psn = field(24)  # 7.2: all up to here has arrived
    acked_psn = field(24)  # 7.2.1: and all up to here has a transport ACK
    mpr = field(6)  # 6.1: in units of 128 packets

    # Indices of the host's ring.
    posted = field(16)
    fetched = field(16)
    completed = field(16)
    msn = field(16)  # 6.2.2.4: of the newest message on chip
    rqmsn = field(16)  # and of the newest with Immediate
    # Work queue: a list of slots from head to tail, of which `current` is being sent.
    head = field(slots)
    current = field(slots)
    tail = field(slots)
    newest = field(slots)  # that of the last packet sent
    sent = field(_slot_count)
    unsent = field(_slot_count)
    fetching = field(6)  # asked for, and not yet in the list
    stale_fetches = field(lambda c: range(most_under_way(c) + CHECKED_DEPTH + 8))  # of past lives
    tail_psn = field(24)  # the first PSN of the next request to arrive
    mid_message = field()
    held_back = field()  # `current` may not start, and nothing has woken the QP since
    ring_tight = field(lambda c: int(batch_size(c) > 1))  # it refused a batch of completions
    newest_length = field(13)
    wimm = field(range(MAX_WIMM + 1))  # 6.3.3: immediates sent and not completed

    # Retransmission queue.
    first_page = field(24 - PAGE_BITS)
    pages = field(lambda c: range(c.mpr // PAGE + 2))
    open_page = field(lambda c: range(c.per_bank.pages))  # where next_psn's record will go
    scan_psn = field(24)  # all before it have been judged for a fast resend
    resend_from = field(24)
    resend_to = field(24)
    resend_pending = field()  # some packet between those two is queued
    written_off = field(26)  # bytes declared lost and not yet resent

    # Congestion window.
    cwnd = field(24)
    inflight = field(signed(32))
    rcvd_bytes = field(24)  # 8.3.1: prev_rcvd_bytes, in units of 256
    rtt_peak = field(20)  # the slowest recent RTT, with 4 fraction bits
    rtt_latest = field(16)
    pace = field(24)  # between packets, while cwnd is below one
    random = field(8)  # for the pace's jitter
    unheard = field()  # no response has come since the last write
    answer_by = field(SENT_BITS)  # when one is overdue
    unanswered = field()  # none came for a round trip: only the timer lets packets go
    unblocked = field()  # the timer found nothing in flight: one packet may pass cwnd

    # Timers: for resends, the tail probe, rounds of path probes, and pacing.
    timer_armed = field()
    tail_armed = field()
    round_armed = field()
    pace_armed = field()
    timer_at = field(32)
    tail_at = field(32)
    round_at = field(32)
    pace_at = field(32)
    sent_at = field(32)  # of the last write
    margin = field(21)  # added to the timeout, if that follows the RTT
    ack_retries = field(5)  # resends that only asked for a transport ACK
    solicit_ack = field()  # another is due
    tail_due = field()
    tail_serial = field(7)  # tells the latest tail probe's answer from older ones
    tail_sent = field(SENT_BITS)

    # EV selection and path health.
    current_rows = field(lambda c: c.planes * (c.rows_per_plane - 1).bit_length())
    proven = field(plane_mask)  # these planes have an EV that came through unmarked
    proven_evs = field(lambda c: c.planes * (c.evs_per_plane - 1).bit_length())
    evs_bad = field(9)
    empty_planes = field(plane_mask)  # the last search of these found no EV
    probing = field()  # a round is under way
    probe_from = field(lambda c: range(c.evs + 1))
    round_serial = field(7)
    receiving = field()  # the responder has had writes since the last round began
    check_reverse = field()  # so this round probes the EVs of its replies too
    fruitless = field(3)  # rounds since an EV last went bad, or a bad one answered

    # Balance between planes.
    congested = field(plane_mask)  # the latest news was an ECN mark or a trim
    silent = field(plane_mask)  # taken for dead
    resting = field(plane_mask)  # they have had their share for now
    used = field(plane_mask)  # since the brakes last eased
    tightened = field(plane_mask)  # in this span of PSNs
    strikes = field(_per_plane(STRIKE_BITS))  # losses since the plane's last SACK
    brakes = field(_per_plane(BRAKE_BITS))
    rests = field(_per_plane(REST_BITS))  # packets until the plane's next turn
