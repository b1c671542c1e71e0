"""The test plan: each behaviour of the protocol, and the cover points that show it in the RTL.

A point is counted from an RTL host's trace, by `sampling.py`. Its prefix names the source: `tx` and
`rx` frames, `cqe` ring entries, `dma` bursts, the engines' trace ports, and `counter` values read.
"""

from mrc_driver.commands import Op
from mrc_driver.config import MTUS
from mrc_driver.rings import CqeKind, Status
from mrc_driver.trace import RequestorEvent, ResponderEvent
from mrc_driver.verdict import Verdict
from mrc_golden.wire.packets import Opcode, Reason, Syndrome


def _each(prefix: str, names: object) -> list[str]:
    assert isinstance(names, str | list | tuple)
    return [f"{prefix} {name}" for name in (names.split(", ") if isinstance(names, str) else names)]


def _names(members: type) -> list[str]:
    return list(members.__members__)  # type: ignore[attr-defined]


_ENCAPSULATIONS = [f"{o}IPv{v}" for o in ("", "SRv6 ", "SRH ") for v in (4, 6)]
_NACKS_SENT = "TRIMMED, TRIMMED_LASTHOP, NO_PKT_BUFFER, PSN_OOR_WINDOW, UNEXP_EVENT"

PLAN: dict[str, list[str]] = {
    "Every opcode, both ways": _each("tx", _names(Opcode)) + _each("rx", _names(Opcode)),
    "Every encapsulation, both ways": [
        *_each("tx", [*_ENCAPSULATIONS, "VLAN"]),
        *_each("rx", [*_ENCAPSULATIONS, "VLAN", "write without TSETH"]),
    ],
    "Messages are cut at the PMTU, and padded": [
        *_each("tx PMTU", MTUS),
        *_each("tx pad", [0, 1, 2, 3]),
        "tx empty write",
    ],
    "Payload moves from and to any byte": [
        *_each("dma write at byte", list(range(8))),
        *_each("dma", "write to a page end, read to a page end"),
    ],
    "Sequence numbers and the clock wrap": [
        *_each("requestor", "PSN wraps, ring index wraps, clock wraps"),
        *_each("responder", "PSN wraps, MSN wraps, RQMSN wraps"),
    ],
    "Bad frames are dropped and counted": [
        *_each("lane", _names(Verdict)),
        *_each("counter", "drop_request_qp, drop_request_source, drop_response_qp"),
        *_each("counter", "drop_response_source, drop_response_psn"),
    ],
    "The slow path": ["tx not MRC", *_each("counter", "rx_slow, drop_slow, tx_slow")],
    "Packets are placed out of order, once": [
        *_each("responder", "holds a gap, holds 64 or more, passes 32 or more at once"),
        *_each("counter", "drop_duplicate, drop_out_of_window"),
    ],
    "The MPR window": [
        *_each("requestor", "window is full, mpr grows, mpr shrinks"),
        "counter rx_mpr_zero",
    ],
    "SACKs": _each(
        "tx SACK",
        "marked, for a probe, for a resend, for a duplicate, of a later slice, with mpr,"
        " with a penalty, restoring cwnd",
    )
    + _each("rx SACK m", [0, 1, 2, 3]),
    "NACKs and trimming": [
        *_each("tx NACK", _NACKS_SENT),
        *_each("rx NACK", _names(Reason)),
        "counter drop_trimmed",
    ],
    "ACKs and NAKs": _each("tx AETH", _names(Syndrome)) + _each("rx AETH", _names(Syndrome)),
    "Loss recovery": [
        *_each("counter", "fast_losses, timeouts, tx_retransmits, tx_probes"),
        "requestor has all SACKed and waits for an ACK",
    ],
    "EV states and ports": [
        *_each("counter", "evs_retired, evs_revived, drop_reply"),
        *_each("requestor", "has an empty plane, sends with a port down"),
    ],
    "Congestion control": [
        *_each("requestor", "cwnd grows, cwnd shrinks, cwnd is full"),
        "counter rx_ecn",
    ],
    "Write with Immediate": [
        *_each("requestor", "has 32 immediates out"),
        "responder completes several receives at once",
        "counter drop_no_receive",
    ],
    "Completions, events and the interrupt": [
        *_each("cqe", _names(CqeKind)),
        *_each("counter", "drop_event, drop_receive_completion"),
        "irq rises",
    ],
    "Every error status": [
        *_each("cqe status", _names(Status)),
        *_each("counter", "drop_invalid_request, drop_access, qp_errors"),
    ],
    "Bus errors": [
        *_each("counter", "read_faults, write_faults, ring_write_faults"),
        "dma ring read fails",
    ],
    "Commands, and QPs reset under load": [
        *_each("command", _names(Op)),
        "requestor is reset with packets out",
        "responder is reset with a gap",
    ],
    "Every event of the engines, on one QP and across QPs": [
        *_each("requestor event", _names(RequestorEvent)),
        *_each("responder event", _names(ResponderEvent)),
        *_each("requestor", "same QP at once, other QP at once"),
        *_each("responder", "same QP at once, other QP at once"),
    ],
}
