"""The trace ports of a `trace=true` build: one event per commit of an engine."""

from enum import IntEnum

from mrc_driver.config import NicConfig
from mrc_driver.layout import Layout


class RequestorEvent(IntEnum):
    COMMAND = 0
    WINDOW = 1
    NOTE = 2
    READ_FAULT = 3
    RESPONSE = 4
    DOORBELL = 5
    FETCH = 6
    WQE = 7
    TIMER = 8
    COMPLETE = 9
    PROBE = 10
    SEND = 11


class ResponderEvent(IntEnum):
    COMMAND = 0
    REQUESTOR_ERROR = 1
    COMMIT_ERROR = 2
    DOORBELL = 3
    REQUEST = 4


class RingEvent(IntEnum):
    DOORBELL = 0
    IRQ_CLEAR = 1
    LINK = 2
    FRAME = 3


BATCHED_EVENTS = frozenset({RequestorEvent.FETCH, RequestorEvent.WQE, RequestorEvent.COMPLETE})
"""One of these may stand for up to eight steps of the model, which `plane` counts."""

FRAME_SENT = 8
"""In `link` of a FRAME event."""

# In each layout the free choices and inputs come first; the model predicts the rest.
LANE = Layout("lane", verdict=4)
COMMAND = Layout("command", op=8, index=24)
RING = Layout("ring", event=2, link=(8, "`link_up`; for FRAME the plane, plus 8 if it sent"))
REQUESTOR_INPUTS = Layout(
    "requestor",
    event=4,
    context=14,
    now=32,
    ports=(8, "link_up and port_enable, as sampled"),
    plane=(3, "Of the packet taken or sent. For FETCH, WQE, COMPLETE: work requests, less one"),
    chose=(1, "A plane was chosen; for a probe, that it had room"),
    yielded=(1, "The QP's turn ends with this packet"),
)
REQUESTOR_STATE = Layout(
    "requestor",
    state=2,
    next_psn=24,
    cack_psn=24,
    acked_psn=24,
    scan_psn=24,
    mpr=6,
    cwnd=24,
    inflight=32,
    resend_pending=1,
    timer_armed=1,
    timer_at=32,
    fetched=16,
    completed=16,
    wimm=6,
    evs_bad=9,
    empty_planes=8,
    rtt_peak=20,
)
RESPONDER_INPUTS = Layout("responder", event=3, context=14, now=32, plane=3)
RESPONDER_STATE = Layout(
    "responder",
    state=2,
    cack_psn=24,
    max_rcv=24,
    low=24,
    ooo_count=13,
    trigger_cnt=21,
    rcvd_bytes=32,
    msn=24,
    rqmsn=16,
    ack_wanted=1,
)
COMMIT = Layout(
    "commit",
    now=32,
    ports=8,
    routed=(1, "A plane was found for the replies"),
    row=(3, "The row of EVs that they take theirs from"),
)


def _joined(inputs: Layout, state: Layout) -> Layout:
    return Layout(inputs.name, **{f.name: (f.bits, f.doc) for f in (*inputs, *state)})


REQUESTOR = _joined(REQUESTOR_INPUTS, REQUESTOR_STATE)
RESPONDER = _joined(RESPONDER_INPUTS, RESPONDER_STATE)


def trace_ports(config: NicConfig) -> dict[str, Layout]:
    """Port `trace_<name>` for each entry; bit n of `trace_valid` belongs to entry n."""
    lanes = {f"lane{plane}": LANE for plane in range(config.planes)}
    return lanes | {
        "command": COMMAND,
        "ring": RING,
        "responder": RESPONDER,
        "commit": COMMIT,
        "requestor": REQUESTOR,
    }
