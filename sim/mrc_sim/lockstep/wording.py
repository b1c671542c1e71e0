"""How a report shows records, and bytes that differ."""

from __future__ import annotations

from mrc_driver.config import FIRST_QP
from mrc_driver.trace import RequestorEvent, ResponderEvent, RingEvent
from mrc_sim.lockstep.trace_file import Record

RECENT_RECORDS = 12
"""How many a report shows before the one at fault."""

_EVENTS = {"requestor": RequestorEvent, "responder": ResponderEvent, "ring": RingEvent}
EVENT_NAMES = {kind: {int(e): e.name for e in events} for kind, events in _EVENTS.items()}


def summary(record: Record) -> str:
    fields = {k: v for k, v in record.items() if k not in ("n", "crc", "cycle", "kind")}
    if "event" in fields:
        fields["event"] = EVENT_NAMES[record["kind"]].get(fields["event"], fields["event"])
    if "data" in fields:
        fields["data"] = f"{len(fields['data'])}B"
    if "context" in fields:
        fields = {"qp": fields.pop("context") + FIRST_QP, **fields}
    shown = [f"{k}={v:#x}" if "psn" in k or k == "addr" else f"{k}={v}" for k, v in fields.items()]
    return f"{record['cycle']:>9} {record['kind']:<10} {' '.join(shown[:12])}"


def first_unequal(a: bytes, b: bytes) -> int | None:
    """None if one begins with the other."""
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)


def excerpt(data: bytes, at: int) -> str:
    return data[at : at + 8].hex(" ")
