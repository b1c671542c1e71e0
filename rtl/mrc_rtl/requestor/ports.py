"""The ports of the requestor, and of each of its banks."""

from typing import Any

from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from mrc_driver import trace
from mrc_driver.config import NicConfig
from mrc_rtl.congestion.slot import FEEDBACK, WINDOW
from mrc_rtl.credits import LANES, QUEUED
from mrc_rtl.descriptors import READ_FAULT, RX_PACKET
from mrc_rtl.host.contract import COMMAND_BUS, COUNTS, DOORBELL, POST, SETTINGS, pulse, struct
from mrc_rtl.host.ring_port import FETCHED, RING_READ
from mrc_rtl.requestor.cutter import ORDER
from mrc_rtl.requestor.intake import CHECKED
from mrc_rtl.requestor.messages import NUMBERED
from mrc_rtl.router import OUTGOING

NOTE = data.StructLayout({"context": 14, "failed": 1})
"""From the responder: the QP has failed, or it is receiving and its paths are worth checking."""

REPLY = data.StructLayout(
    {
        "packet": RX_PACKET,
        "context": 14,
        **dict.fromkeys(("exists", "is_sack", "is_nack", "is_endpoint"), 1),
        "psn": 24,  # the one that the response is about
        "cause": 24,  # the one whose arrival caused it
    }
)


def reverse_signature(config: NicConfig) -> wiring.Signature:
    """How the commit stage reads a row's bad EVs, with 1 cycle of latency."""
    return wiring.Signature(
        {
            "context": Out(range(config.qps)),
            "row": Out(range(config.rows)),
            "bad": In(config.row_size),
            "changing": In(1),  # an event that has not yet committed has written some
        }
    )


def _common(config: NicConfig) -> dict[str, Any]:
    return {
        "bus": In(COMMAND_BUS),
        "settings": In(SETTINGS),
        "now": In(32),
        "ports": In(config.planes),
        "lanes": In(LANES),
        "command": In(stream.Signature(0)),
        "command_done": Out(1),
        "doorbell": In(stream.Signature(DOORBELL)),
        "ring_read": Out(stream.Signature(RING_READ, always_ready=True)),
        "ring_room": In(1),
        "read_fault": In(stream.Signature(READ_FAULT)),
        "feedback": Out(stream.Signature(FEEDBACK)),  # `ready` is not looked at: see the next
        "feedback_room": In(1),
        "window": In(stream.Signature(WINDOW)),
        "note": In(stream.Signature(NOTE)),
        "error": Out(stream.Signature(range(config.qps))),  # once per QP and life, so never waits
        "reverse": In(reverse_signature(config)),
        "idle": Out(1),
        "counts": Out(COUNTS),
        "trace": Out(pulse(struct(trace.REQUESTOR))),
    }


def requestor_signature(config: NicConfig) -> wiring.Signature:
    own = {
        "fetched": In(stream.Signature(FETCHED)),
        "posts": Out(POST).array(config.bank_count),
        "response": In(stream.Signature(RX_PACKET)),
        "outgoing": Out(stream.Signature(OUTGOING)),
        "queued": Out(QUEUED),
    }
    return wiring.Signature(_common(config) | own)


def engine_signature(config: NicConfig) -> wiring.Signature:
    """Contexts are those of the whole NIC. So are slots, but for those of `slot` and `numbers`."""
    own = {
        "number": In(2),
        "finished": Out(1),  # an event waits for the `turn` to commit
        "turn": In(1),
        "may_send": In(1),
        "contends": Out(1),  # as the scheduler's
        "contended": In(1),
        "slot": Out(stream.Signature(range(config.per_bank.wqes), always_valid=True)),
        "checked": In(stream.Signature(CHECKED)),
        "numbers": Out(stream.Signature(NUMBERED, always_ready=True)),
        "post": Out(POST),
        "response": In(stream.Signature(REPLY)),
        "order": Out(stream.Signature(ORDER, always_ready=True)),
    }
    if config.bank_count > 1:
        own["may_probe"] = In(1)
    return wiring.Signature(_common(config) | own)
